//! How long whoever polls a connection spins before it sleeps.
//!
//! A software device needs a core to make progress, and its round trips can outlast a brief spin.
//! So there a fruitless poll offers the core to other threads, and the spin is extended for as
//! long as that covers most waits. Anywhere else, a wake-up adds little to a wait that long.

use crate::settings::PollMode;
use std::time::Duration;

pub(super) const BRIEF: Duration = Duration::from_micros(100);
const EXTENDED: Duration = Duration::from_millis(3);
/// The score that earns an extension. It can reach twice this.
const EARNED: u8 = 4;

pub(super) struct Patience {
    software_device: bool,
    /// Up for a wait that only the extended spin covers, and down for a longer one.
    score: u8,
}

impl Patience {
    pub fn new(software_device: bool) -> Patience {
        Patience { software_device, score: 0 }
    }

    /// Something has happened after `wait`.
    #[inline]
    pub fn learn(&mut self, wait: Duration) {
        if self.software_device && wait >= BRIEF {
            let step = if wait < EXTENDED { 1 } else { -1 };
            self.score = self.score.saturating_add_signed(step).min(2 * EARNED);
        }
    }

    /// Whether to spin on after `wait`.
    #[inline]
    pub fn outlasts(&self, wait: Duration, mode: PollMode) -> bool {
        match mode {
            PollMode::Adaptive => wait < if self.score >= EARNED { EXTENDED } else { BRIEF },
            PollMode::Spin => true,
            PollMode::Sleep => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIDDLING: Duration = Duration::from_micros(300);
    const LONG: Duration = Duration::from_millis(5);

    /// How many of 1,000 waits began with the spin extended.
    fn extended_waits(software_device: bool, wait: impl Fn(usize) -> Duration) -> usize {
        let mut patience = Patience::new(software_device);
        let began_extended = |&index: &usize| {
            let extended = patience.outlasts(MIDDLING, PollMode::Adaptive);
            assert!(!patience.outlasts(LONG, PollMode::Adaptive));
            patience.learn(wait(index));
            extended
        };
        (0..1000).filter(began_extended).count()
    }

    #[test]
    fn spin_is_extended_only_while_that_covers_most_waits() {
        assert_eq!(extended_waits(true, |_| Duration::from_micros(10)), 0);
        assert_eq!(extended_waits(true, |index| [MIDDLING, LONG][index % 2]), 0);
        assert!(extended_waits(true, |index| if index % 5 == 0 { LONG } else { MIDDLING }) > 990);
        assert_eq!(extended_waits(true, |index| if index < 100 { MIDDLING } else { LONG }), 101);
    }

    #[test]
    fn spin_is_never_extended_without_a_software_device() {
        assert_eq!(extended_waits(false, |_| MIDDLING), 0);
    }
}
