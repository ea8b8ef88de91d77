//! The bytes that the simulation sends.

use std::sync::LazyLock;

/// The bytes of message `number`, which all others lack at the same place.
pub(super) fn pattern(number: u32, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> =
        LazyLock::new(|| (0..310_000).map(|at| fastrand::Rng::with_seed(at).u8(..)).collect());
    &NOISE[number as usize % 10_000..][..len]
}
