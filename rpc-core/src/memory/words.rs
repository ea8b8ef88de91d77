//! Copies that touch each aligned 8-byte word once and whole, as a card does.
//!
//! `memmove` stores the ends of a range twice and cuts it anywhere. A word that is stored twice
//! undoes what another party wrote in between, and one that is cut can be seen half written.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

const WORD_BYTES: usize = 8;
const STAGE_BYTES: usize = 4096;

/// Which sides of a copy another party may be using.
#[derive(Clone, Copy)]
pub(super) enum Shared {
    Source,
    Destination,
    Both,
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

/// Whoever sees a word of the copy also sees what this thread did before it, and what this thread
/// does afterwards comes after every load of the copy.
///
/// # Safety
/// `len` bytes are readable at `from` and writable at `to`. They may overlap if both are shared.
#[inline(never)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize, shared: Shared) {
    fence(Release);
    let ahead = to.addr().wrapping_sub(from.addr());
    // SAFETY: the caller vouches for both ranges, and `forwards` never gets a source that its own
    // stores would overrun.
    unsafe {
        match shared {
            Shared::Source => forwards(from, to, len, from.addr()),
            Shared::Destination => forwards(from, to, len, to.addr()),
            Shared::Both if ahead < len => {
                let mut snapshot = Vec::<u8>::with_capacity(len);
                forwards(from, snapshot.as_mut_ptr(), len, from.addr());
                forwards(snapshot.as_ptr(), to, len, to.addr());
            }
            Shared::Both if ahead.is_multiple_of(WORD_BYTES) => forwards(from, to, len, to.addr()),
            Shared::Both => staged(from, to, len),
        }
    }
    fence(Acquire);
}

/// Copies between ranges whose words do not line up, through a buffer.
unsafe fn staged(from: *const u8, to: *mut u8, len: usize) {
    let mut stage = [0u8; STAGE_BYTES + WORD_BYTES];
    let (mut loaded, mut stored) = (0, 0);
    // The last offset up to `limit` at which a word of `side` starts, or the end.
    let cut = |side: usize, limit: usize| match limit < len {
        true => limit - (side + limit) % WORD_BYTES,
        false => len,
    };
    while stored < len {
        let load_to = cut(from.addr(), loaded + STAGE_BYTES);
        let store_to = cut(to.addr(), load_to);
        // SAFETY: under a word is left in the stage, so it has room; both ranges are within `len`.
        unsafe {
            let (source, target) = (from.add(loaded), to.add(stored));
            let free = stage.as_mut_ptr().add(loaded - stored);
            forwards(source, free, load_to - loaded, source.addr());
            forwards(stage.as_ptr(), target, store_to - stored, target.addr());
        }
        stage.copy_within(store_to - stored..load_to - stored, 0);
        (loaded, stored) = (load_to, store_to);
    }
}

/// What is left of a copy.
struct Cursor {
    from: *const u8,
    to: *mut u8,
    left: usize,
}

impl Cursor {
    #[inline(always)]
    fn skip(&mut self, bytes: usize) {
        (self.from, self.to) = (self.from.wrapping_add(bytes), self.to.wrapping_add(bytes));
        self.left -= bytes;
    }

    /// Moves one `T`, if it is `wanted` and as much is left.
    #[inline(always)]
    unsafe fn step<T: Copy>(&mut self, wanted: bool) -> bool {
        let moves = wanted && self.left >= size_of::<T>();
        if moves {
            // SAFETY: that many bytes are left on both sides. Volatile accesses are neither
            // repeated nor merged into a call to `memmove`.
            unsafe {
                let value = self.from.cast::<Unaligned<T>>().read_volatile();
                self.to.cast::<Unaligned<T>>().write_volatile(value);
            }
            self.skip(size_of::<T>());
        }
        moves
    }
}

/// Copies in ascending order, in pieces that are aligned as a range at address `anchor` is.
#[inline]
unsafe fn forwards(from: *const u8, to: *mut u8, len: usize, anchor: usize) {
    let mut rest = Cursor { from, to, left: len };
    let at = |rest: &Cursor| anchor + (len - rest.left);
    // SAFETY: the cursor stays within the caller's ranges.
    unsafe {
        rest.step::<u8>(at(&rest) & 1 != 0);
        rest.step::<u16>(at(&rest) & 2 != 0);
        rest.step::<u32>(at(&rest) & 4 != 0);
        #[cfg(target_arch = "x86_64")]
        if rest.left >= wide::LEAST_BYTES && is_x86_feature_detected!("avx") {
            wide::copy(&mut rest);
        }
        #[cfg(target_arch = "x86_64")]
        while rest.step::<std::arch::x86_64::__m128i>(true) {}
        #[cfg(target_arch = "aarch64")]
        while rest.step::<std::arch::aarch64::uint64x2_t>(true) {}
        while rest.step::<u64>(true) {}
        rest.step::<u32>(true);
        rest.step::<u16>(true);
        rest.step::<u8>(true);
    }
}

#[cfg(target_arch = "x86_64")]
mod wide {
    use super::{Cursor, Unaligned};
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    pub const LEAST_BYTES: usize = 256;
    /// From this size the copy would only flush the caches, so it goes round them.
    const STREAM_BYTES: usize = 16 << 20;
    const BLOCK_BYTES: usize = size_of::<[__m256i; 4]>();

    /// Moves whole words, until under a block is left.
    #[target_feature(enable = "avx")]
    pub unsafe fn copy(rest: &mut Cursor) {
        // SAFETY: a block is left at each turn, and streaming stores get an aligned address.
        unsafe {
            // Stores that cross cache lines cost more than such loads.
            while rest.step::<u64>(rest.to.addr() % 64 >= 8) {}
            let streams = rest.left >= STREAM_BYTES && rest.to.addr().is_multiple_of(32);
            while rest.left >= BLOCK_BYTES {
                let (from, to) =
                    (rest.from.cast::<Unaligned<__m256i>>(), rest.to.cast::<__m256i>());
                let block = [0, 1, 2, 3].map(|index| from.add(index).read_volatile());
                for (index, vector) in block.into_iter().enumerate() {
                    match streams {
                        true => _mm256_stream_si256(to.add(index), vector.0),
                        false => to.add(index).cast::<Unaligned<__m256i>>().write_volatile(vector),
                    }
                }
                rest.skip(BLOCK_BYTES);
            }
            if streams {
                _mm_sfence();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_length_alignment_and_overlap_gives_what_memmove_gives() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes = vec![0; 20_000];
        for _ in 0..3000 {
            random.fill(&mut bytes);
            let most = random.choice([20, 600, 10_000]).unwrap();
            let (len, from, to) =
                (random.usize(..most), random.usize(..most), random.usize(..most));
            let mut expected = bytes.clone();
            expected.copy_within(from..from + len, to);
            let sides = [Shared::Both, Shared::Source, Shared::Destination];
            let shared = sides[if from.abs_diff(to) < len { 0 } else { random.usize(..3) }];
            let start = bytes.as_mut_ptr();
            // SAFETY: both ranges lie in `bytes`.
            unsafe { copy(start.add(from), start.add(to), len, shared) };
            assert!(bytes == expected, "{len} bytes from {from} to {to}");
        }
    }
}
