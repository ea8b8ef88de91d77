//! Draws choices from a seed.
//!
//! Many faults need one choice several times over, as when expired calls fill every slot. So each
//! seed favours some variants and neglects others, which is known as swarm testing.

use fastrand::Rng;

pub trait Choice: Copy + 'static {
    const NAME: &str;
    const WEIGHTS: &[(Self, u32)];
}

/// One of these multiplies a variant's weight, throughout a seed.
const FAVOURS: [u32; 4] = [1, 8, 8, 64];

pub struct Dice {
    pub random: Rng,
    seed: u64,
}

impl Dice {
    pub fn new(seed: u64) -> Dice {
        Dice { random: Rng::with_seed(seed), seed }
    }

    pub fn draw<T: Choice>(&mut self) -> T {
        self.draw_if(|_| true)
    }

    /// One of the variants that are `allowed`.
    pub fn draw_if<T: Choice>(&mut self, allowed: impl Fn(T) -> bool) -> T {
        let salted = T::NAME
            .bytes()
            .fold(self.seed, |it, byte| Rng::with_seed(it).u64(..) ^ u64::from(byte));
        let (mut favours, mut total) = (Rng::with_seed(salted), 0);
        let bounds = Vec::from_iter(T::WEIGHTS.iter().map(|&(variant, weight)| {
            total += weight * FAVOURS[favours.usize(..FAVOURS.len())] * u32::from(allowed(variant));
            total
        }));
        let at = self.random.u32(..total);
        T::WEIGHTS[bounds.partition_point(|&bound| bound <= at)].0
    }

    /// True once in so many `times`.
    pub fn one_in(&mut self, times: u8) -> bool {
        self.random.u8(..times) == 0
    }
}
