//! Hints to the processor about cache lines that change hands. None changes what a program computes.
#![allow(unsafe_code)]

/// The addresses of some lines that will soon be used. They need not stay valid.
#[derive(Default)]
pub(crate) struct Lines {
    pub read: [usize; 3],
    pub written: usize,
}

impl Lines {
    #[inline]
    pub fn prefetch(&self) {
        if self.written != 0 {
            self.read.into_iter().for_each(|it| prefetch(std::ptr::without_provenance(it)));
            prefetch_for_writing(std::ptr::without_provenance(self.written));
        }
    }
}

#[inline]
pub(crate) fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch accesses nothing, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

/// Takes the line from the other cores, so that a later store need not wait for that.
#[inline]
pub(crate) fn prefetch_for_writing(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above. The intrinsic would give an ordinary prefetch at the baseline's features.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}
