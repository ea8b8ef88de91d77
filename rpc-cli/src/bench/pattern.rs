//! The bytes that a benchmark sends, and the cheap check that the same came back.

use coverb::{Pool, Result, SharedBuffer};

/// Successive requests start at this many places in the pattern, so that a stale reply or that of
/// a neighbouring call is wrong.
const SHIFTS: u64 = 61;
/// Every shift keeps the alignment of a cache line.
const SHIFT_BYTES: usize = 64;
/// Up to this size, comparing everything costs no more than sampling.
const COMPARE_ALL_BYTES: usize = 256;

/// Seeded random bytes in registered memory.
#[derive(Clone)]
pub struct Pattern {
    bytes: SharedBuffer,
    size_bytes: usize,
}

impl Pattern {
    pub fn new(pool: &Pool, size_bytes: usize) -> Result<Pattern> {
        let mut bytes = pool.try_alloc(size_bytes + SHIFTS as usize * SHIFT_BYTES)?;
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        Ok(Pattern { bytes: bytes.freeze(), size_bytes })
    }

    /// The pattern of a size that is no larger. It has the bytes that `new` would give it.
    pub fn shortened(&self, size_bytes: usize) -> Pattern {
        assert!(size_bytes <= self.size_bytes);
        Pattern { bytes: self.bytes.clone(), size_bytes }
    }

    #[inline]
    fn range(&self, serial: u64) -> std::ops::Range<usize> {
        let start = (serial % SHIFTS) as usize * SHIFT_BYTES;
        start..start + self.size_bytes
    }

    /// The bytes of operation number `serial`.
    #[inline]
    pub fn slice(&self, serial: u64) -> &[u8] {
        &self.bytes[self.range(serial)]
    }

    /// The same, to be sent without a copy.
    pub fn shared(&self, serial: u64) -> SharedBuffer {
        self.bytes.slice(self.range(serial)).expect("the pattern has room for every shift")
    }
}

/// Where the check of operation `serial` looks at 8 bytes: both ends, and a place that moves.
#[inline]
fn probes(len: usize, serial: u64) -> [usize; 3] {
    let last = len - 8;
    let fraction = serial.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    [0, ((u128::from(fraction) * last as u128) >> 64) as usize, last]
}

/// Compares all of a short result, and the length and some places of a long one.
#[inline]
pub fn resembles(found: &[u8], expected: &[u8], serial: u64) -> bool {
    if expected.len() <= COMPARE_ALL_BYTES {
        return found == expected;
    }
    let same = |at: usize| found[at..at + 8] == expected[at..at + 8];
    found.len() == expected.len() && probes(found.len(), serial).into_iter().all(same)
}

/// Clears what [`resembles`] will look at, so that a read that did nothing is noticed.
#[inline]
pub fn spoil(buffer: &mut [u8], serial: u64) {
    match buffer.len() {
        ..=COMPARE_ALL_BYTES => buffer.fill(0),
        len => probes(len, serial).into_iter().for_each(|at| buffer[at..at + 8].fill(0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_short_and_spoilt_results_are_noticed() {
        for size in [1, 32, 257, 100_000] {
            let pattern = Pattern::new(&Pool::default(), size).unwrap();
            let expected = pattern.slice(7);
            assert!(resembles(&pattern.shared(7), expected, 7));
            assert!(!resembles(pattern.slice(6), expected, 7));
            assert!(!resembles(&expected[..size - 1], expected, 7));
            let mut spoilt = expected.to_vec();
            spoil(&mut spoilt, 7);
            assert!(!resembles(&spoilt, expected, 7));
        }
    }

    #[test]
    fn one_wrong_byte_anywhere_is_noticed_in_time() {
        let pattern = Pattern::new(&Pool::default(), 4096).unwrap();
        for at in (0..4096).step_by(37) {
            let mut wrong = pattern.slice(0).to_vec();
            wrong[at] ^= 1;
            assert!((0..2000).any(|serial| !resembles(&wrong, pattern.slice(0), serial)), "{at}");
        }
    }
}
