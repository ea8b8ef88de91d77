//! A copy that stops for good once a word has changed, even if its thread is frozen halfway.
//!
//! It is one of Linux's restartable sequences: whenever the thread loses its core or gets a signal
//! inside it, the kernel has it start over, with a look at the word. `rep movs` keeps its place in
//! registers, so no word is stored twice.
#![allow(unsafe_code)]

use crate::memory::Raw;
use std::sync::atomic::AtomicU64;

/// Proof that the calling thread has restartable sequences: where its `struct rseq` lies.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(super) struct Restartable(isize);

#[cfg(target_arch = "x86_64")]
impl Restartable {
    /// glibc has registered every thread since 2.35.
    pub fn get() -> Option<Restartable> {
        use crate::fork::PerProcess;
        static OFFSET: PerProcess<Option<isize>> = PerProcess::with(|| {
            // SAFETY: glibc gives these two constants these types.
            unsafe {
                let size = libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_size".as_ptr()).cast::<u32>();
                let offset =
                    libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_offset".as_ptr()).cast::<isize>();
                size.as_ref().filter(|&&size| size > 0).and(offset.as_ref().copied())
            }
        });
        OFFSET.get().map(Restartable)
    }

    /// Copies `from` for as long as `word` is `expected`, and says whether it has copied all.
    ///
    /// # Safety
    /// As many bytes are writable at `to`. The ranges do not overlap.
    pub unsafe fn copy_while(
        self,
        word: &AtomicU64,
        expected: u64,
        from: Raw<'_>,
        to: *mut u8,
    ) -> bool {
        let head = (to.addr().wrapping_neg() % 8).min(from.len());
        let (words, tail) = ((from.len() - head) / 8, (from.len() - head) % 8);
        let rest = |skipped: usize| (from.as_ptr().wrapping_add(skipped), to.wrapping_add(skipped));
        // SAFETY: the three parts make up the caller's ranges.
        unsafe {
            (head == 0 || self.repeat::<1>(word, expected, rest(0), head))
                && self.repeat::<8>(word, expected, rest(head), words)
                && (tail == 0 || self.repeat::<1>(word, expected, rest(from.len() - tail), tail))
        }
    }

    /// Moves `count` items of 1 or 8 bytes.
    #[inline(never)]
    unsafe fn repeat<const BYTES: usize>(
        self,
        word: &AtomicU64,
        expected: u64,
        (from, to): (*const u8, *mut u8),
        mut count: usize,
    ) -> bool {
        // SAFETY: the caller vouches for the ranges. The offset leads to this thread's `rseq_cs`
        // field, and the descriptor and the signature before the abort address are as Linux and
        // glibc define them.
        unsafe {
            std::arch::asm!(
                ".pushsection .data.rel.ro.coverb_rseq, \"aw\"",
                ".balign 32",
                "2: .quad 0, 4f, 5f - 4f, 6f",
                ".popsection",
                "3: lea {descriptor}, [rip + 2b]",
                "mov qword ptr fs:[{area} + 8], {descriptor}",
                "4: cmp qword ptr [{word}], {expected}",
                "jne 5f",
                ".if {bytes} == 8", "rep movsq", ".else", "rep movsb", ".endif",
                "5: jmp 7f",
                ".long 0x53053053",
                "6: jmp 3b",
                "7: mov qword ptr fs:[{area} + 8], 0",
                bytes = const BYTES,
                descriptor = out(reg) _,
                area = in(reg) self.0,
                word = in(reg) word.as_ptr(),
                expected = in(reg) expected,
                inout("rcx") count,
                inout("rsi") from => _,
                inout("rdi") to => _,
                options(nostack),
            );
        }
        count == 0
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl Restartable {
    pub fn get() -> Option<Restartable> {
        None
    }

    pub unsafe fn copy_while(self, _: &AtomicU64, _: u64, _: Raw<'_>, _: *mut u8) -> bool {
        unreachable!("there is no such value here")
    }
}
