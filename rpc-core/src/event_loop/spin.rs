//! How long a thread polls in vain before it sleeps.
//!
//! Spinning pays only if the peer runs meanwhile. When spin after spin finds nothing, the peer is
//! slow or needs this very core, so the thread stops spinning and tries again now and then.
//!
//! A software device needs a core too, and its round trips can outlast a brief spin. There each
//! round of polling offers the core to other threads, and the spin is extended for as long as that
//! covers most waits.

use crate::settings::PollMode;
use crate::time::Time;
use std::time::Duration;

const BRIEF: Duration = Duration::from_micros(100);
const EXTENDED: Duration = Duration::from_millis(3);
/// The score that earns an extension. It can reach twice this.
const EARNED: u8 = 4;
/// So many fruitless spins in a row start a pause.
const MOST_MISSES: u8 = 8;
const PAUSE: Duration = Duration::from_millis(20);

/// What one thread has learnt about spinning.
#[derive(Clone, Copy)]
pub(crate) struct SpinPolicy {
    /// Up for a wait that only the extended spin covers, and down for a longer one.
    score: u8,
    misses: u8,
    paused: bool,
    /// No miss counts, and no pause ends, until a brief spin after this.
    mark: Time,
}

/// The time since something last happened.
#[derive(Clone, Copy, Default)]
pub(crate) struct Idle {
    since: Time,
    /// How often spinning went on.
    spins: u8,
    over: bool,
    /// Other threads should have the core before each poll.
    pub software_device: bool,
}

impl Idle {
    pub fn since(since: Time, software_device: bool) -> Idle {
        Idle { since, spins: 0, over: false, software_device }
    }

    #[inline]
    pub fn add_spins(&mut self, count: u8) {
        self.spins = self.spins.saturating_add(count);
    }
}

impl SpinPolicy {
    pub const NEW: SpinPolicy = SpinPolicy { score: 0, misses: 0, paused: false, mark: Time(0) };

    /// Whether even a short spin is worth it.
    #[inline]
    pub fn allows(&self, mode: PollMode) -> bool {
        mode == PollMode::Spin || (mode == PollMode::Adaptive && !self.paused)
    }

    /// Something has happened, which ends `idle`.
    #[inline]
    pub fn found(&mut self, idle: &mut Idle, now: Time) {
        let wait = now.since(idle.since);
        if idle.software_device && wait >= BRIEF {
            let step = if wait < EXTENDED { 1 } else { -1 };
            self.score = self.score.saturating_add_signed(step).min(2 * EARNED);
        }
        // What the first look finds may have come while the peer had this core.
        if idle.spins > 1 && !idle.over {
            self.hit();
        }
        *idle = Idle::since(now, idle.software_device);
    }

    /// Whether to poll again instead of sleeping.
    #[inline]
    pub fn spins_on(&mut self, idle: &mut Idle, now: Time, mode: PollMode) -> bool {
        self.paused &= now < self.mark.after(BRIEF);
        let extended = idle.software_device && self.score >= EARNED;
        let in_time = now.since(idle.since) < if extended { EXTENDED } else { BRIEF };
        if mode == PollMode::Spin || (self.allows(mode) && in_time && !idle.over) {
            idle.add_spins(1);
            return true;
        }
        if !std::mem::replace(&mut idle.over, true) && idle.spins > 0 && !idle.software_device {
            self.miss(now);
        }
        false
    }

    /// A spin has found what it was for.
    #[inline]
    pub fn hit(&mut self) {
        self.misses = 0;
    }

    /// A spin was in vain. Those of tasks that spin side by side count as one.
    pub fn miss(&mut self, now: Time) {
        if now >= self.mark.after(BRIEF) {
            self.misses = self.misses.saturating_add(1);
            self.paused = self.misses >= MOST_MISSES;
            self.mark = if self.paused { now.after(PAUSE - BRIEF) } else { now };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_micros(5);
    const NEAR: Duration = Duration::from_micros(20);
    const MIDDLING: Duration = Duration::from_micros(300);
    const LONG: Duration = Duration::from_millis(5);

    /// How long each of 1,000 waits spun.
    fn spins(software_device: bool, wait: impl Fn(usize) -> Duration) -> Vec<Duration> {
        let (mut policy, mut now) = (SpinPolicy::NEW, Time(1 << 40));
        let mut idle = Idle::since(now, software_device);
        let one = |index| {
            let (mut spun, wait) = (Duration::ZERO, wait(index));
            while spun < wait && policy.spins_on(&mut idle, now.after(spun), PollMode::Adaptive) {
                spun += STEP;
            }
            now = now.after(wait);
            policy.found(&mut idle, now);
            spun
        };
        (0..1000).map(one).collect()
    }

    fn extended(software_device: bool, wait: impl Fn(usize) -> Duration) -> usize {
        spins(software_device, wait).into_iter().filter(|&spun| spun > BRIEF).count()
    }

    #[test]
    fn spin_is_extended_only_on_a_software_device_and_while_that_covers_most_waits() {
        assert_eq!(extended(false, |_| MIDDLING), 0);
        assert_eq!(extended(true, |index| [MIDDLING, LONG][index % 2]), 0);
        assert!(extended(true, |index| if index % 5 == 0 { LONG } else { MIDDLING }) > 990);
        assert_eq!(extended(true, |index| if index < 100 { MIDDLING } else { LONG }), 101);
    }

    #[test]
    fn spinning_stops_while_it_finds_nothing_and_comes_back() {
        let spun = spins(false, |index| if index < 500 { MIDDLING } else { 4 * NEAR });
        assert!(spun[..500].iter().filter(|it| !it.is_zero()).count() < 20);
        assert!(spun[800..].iter().all(|&it| it == 4 * NEAR));
    }

    #[test]
    fn spinning_stops_however_rare_the_waits_are() {
        assert!(spins(false, |_| LONG).iter().filter(|it| !it.is_zero()).count() < 300);
    }

    #[test]
    fn spinning_goes_on_while_it_often_pays() {
        assert!(
            spins(false, |index| [NEAR, MIDDLING, MIDDLING][index % 3])
                .iter()
                .all(|it| !it.is_zero())
        );
    }
}
