//! Pauses that double, with jitter, so that the clients of a restarted server do not return in step.

use std::time::Duration;

#[derive(Clone, Copy)]
pub(super) struct Backoff {
    pub step: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// A pause of between half the step and all of it. The next step is twice as long.
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.step.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.step = (self.step * 2).min(self.longest);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest_and_vary() {
        fastrand::seed(1);
        let millis = Duration::from_millis;
        let mut backoff = Backoff { step: millis(10), longest: millis(50) };
        for step in [10, 20, 40, 50, 50] {
            assert!((millis(step / 2)..=millis(step)).contains(&backoff.next_pause()));
        }
        assert_ne!(backoff.next_pause(), backoff.next_pause());
    }
}
