//! How long whoever polls a connection spins before it sleeps.
//!
//! Where a round trip or a handler takes just longer than a brief spin, both ends would pay for the
//! spin and for a wake-up in every call. So after a run of such waits the spin is extended, for as
//! long as that covers most of them. It covers none if the peer is waiting for this very core, so
//! each trial that fails doubles the run that earns the next.

use crate::settings::PollMode;
use std::ops::RangeInclusive;
use std::time::Duration;

const BRIEF: Duration = Duration::from_micros(100);
const EXTENDED: Duration = Duration::from_millis(1);
/// Wake-ups are part of a wait that was slept through, so a spin might have covered one this long.
const PROMISING: Duration = Duration::from_millis(3);
/// The score that earns an extension.
const PRICE: RangeInclusive<u16> = 8..=1024;
/// The score with which an extension starts, and the most that it can reach.
const CREDIT: RangeInclusive<u16> = 2..=8;

pub(super) struct Patience {
    extended: bool,
    /// Up for a wait that only the extended spin covers, and down for a longer one.
    score: u16,
    price: u16,
}

impl Default for Patience {
    fn default() -> Patience {
        Patience { extended: false, score: 0, price: *PRICE.start() }
    }
}

impl Patience {
    /// Something has happened after `wait`.
    #[inline]
    pub fn learn(&mut self, wait: Duration) {
        if wait >= if self.extended { EXTENDED } else { PROMISING } {
            self.score = self.score.saturating_sub(1);
            self.extended &= self.score > 0;
        } else if wait >= BRIEF {
            self.score += 1;
            if self.extended && self.score >= *CREDIT.end() {
                (self.score, self.price) = (*CREDIT.end(), *PRICE.start());
            } else if !self.extended && self.score >= self.price {
                let price = (2 * self.price).min(*PRICE.end());
                *self = Patience { extended: true, score: *CREDIT.start(), price };
            }
        }
    }

    /// Whether to spin on after `wait`.
    #[inline]
    pub fn outlasts(&self, wait: Duration, mode: PollMode) -> bool {
        match mode {
            PollMode::Adaptive => wait < if self.extended { EXTENDED } else { BRIEF },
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

    /// How many of 10,000 waits began with the spin extended.
    fn extended_waits(mut wait: impl FnMut(usize, bool) -> Duration) -> usize {
        let mut patience = Patience::default();
        let began_extended = |&index: &usize| {
            let extended = patience.outlasts(MIDDLING, PollMode::Adaptive);
            assert!(!patience.outlasts(LONG, PollMode::Adaptive));
            patience.learn(wait(index, extended));
            extended
        };
        (0..10_000).filter(began_extended).count()
    }

    #[test]
    fn spin_is_extended_only_while_that_covers_most_waits() {
        assert_eq!(extended_waits(|_, _| Duration::from_micros(10)), 0);
        assert_eq!(extended_waits(|index, _| [MIDDLING, LONG][index % 2]), 0);
        assert!(extended_waits(|index, _| if index % 5 == 0 { LONG } else { MIDDLING }) > 9950);
        assert_eq!(extended_waits(|index, _| if index < 100 { MIDDLING } else { LONG }), 100);
    }

    #[test]
    fn spin_that_keeps_the_peer_off_the_core_is_seldom_tried() {
        assert!(extended_waits(|_, extended| if extended { LONG } else { MIDDLING }) < 50);
    }
}
