//! Every seeded choice. At the instant pace each one is fixed, and each delay is zero.

use std::ops::RangeInclusive;

use crate::config::{Config, Pace};
use crate::schedule::Ticks;

pub(crate) struct Chance(Option<fastrand::Rng>);

impl Chance {
    pub fn new(config: &Config) -> Self {
        Self((config.pace != Pace::Instant).then(|| fastrand::Rng::with_seed(config.seed)))
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.0.as_mut().is_some_and(|rng| rng.u32(..odds) == 0)
    }

    pub fn pick(&mut self, range: RangeInclusive<usize>) -> usize {
        let least = *range.start();
        self.0.as_mut().map_or(least, |rng| rng.usize(range))
    }

    /// A value for a field that the verbs leave undefined.
    pub fn garbage(&mut self) -> u32 {
        self.0.as_mut().map_or(0xdead_beef, |rng| rng.u32(..))
    }

    /// The time for a doorbell, a response or an acknowledgement to take effect. A few are slow
    /// enough for the peer's program to answer first.
    pub fn latency(&mut self) -> Ticks {
        let longest = if self.one_in(32) { 256 } else { 4 };
        self.delay(1..=longest)
    }

    /// The time between two pieces of work on a busy queue.
    pub fn gap(&mut self) -> Ticks {
        Ticks::from(self.one_in(4))
    }

    /// The time for a connection event to arrive. Half are slower than data.
    pub fn event_latency(&mut self) -> Ticks {
        let longest = if self.one_in(2) { 1024 } else { 4 };
        self.delay(1..=longest)
    }

    /// The time until a sender gives up on a silent peer. As on hardware, it is long enough for
    /// news of an orderly disconnect to arrive first.
    pub fn retry_timeout(&mut self) -> Ticks {
        self.delay(500_000..=1_000_000)
    }

    fn delay(&mut self, range: RangeInclusive<Ticks>) -> Ticks {
        self.0.as_mut().map_or(0, |rng| rng.u64(range))
    }
}
