//! Moves bytes in the program's memory. The program may be using that memory at the same time, as
//! with a real device, so no reference to it is ever formed.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use crate::chance::Chance;

/// The most bytes moved while the device's lock is held.
const MAX_PIECE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Span {
    start: *mut u8,
    len: usize,
}

pub(crate) type Spans = SmallVec<[Span; 2]>;

impl Span {
    pub fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// A span that may only be read.
    pub fn of(bytes: &[u8]) -> Self {
        Self::new(bytes.as_ptr().cast_mut(), bytes.len())
    }

    pub fn start(self) -> *mut u8 {
        self.start
    }

    pub fn addr(self) -> u64 {
        self.start.addr() as u64
    }

    /// The `len` bytes at `addr` if they lie within this span, whose first byte is `first_addr`.
    pub fn part(self, first_addr: u64, addr: u64, len: u64) -> Option<Self> {
        let offset = addr.checked_sub(first_addr)?;
        (offset.checked_add(len)? <= self.len as u64)
            .then(|| Self::new(self.start.wrapping_add(offset as usize), len as usize))
    }

    pub fn is_mapped(self) -> bool {
        self.takes_advice(libc::MADV_NORMAL)
    }

    /// Judges by the first byte.
    pub fn is_writable(self) -> bool {
        Self::new(self.start, 1).takes_advice(libc::MADV_POPULATE_WRITE)
    }

    fn takes_advice(self, advice: libc::c_int) -> bool {
        // SAFETY: the call takes no pointers.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let lead = self.start.addr() % page_bytes;
        let (page, len) = (self.start.wrapping_sub(lead).cast(), self.len.saturating_add(lead));
        // SAFETY: neither kind of advice changes any contents.
        unsafe { libc::madvise(page, len, advice) == 0 }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{:p}, +{})", self.start, self.len)
    }
}

pub(crate) fn total_len(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len).sum()
}

/// What is left of the span that holds byte `offset` of a scatter list.
fn seek(spans: &[Span], mut offset: usize) -> Span {
    for span in spans {
        if offset < span.len {
            return Span::new(span.start.wrapping_add(offset), span.len - offset);
        }
        offset -= span.len;
    }
    unreachable!("lengths are checked when a request is posted")
}

/// Copies one range of a message between two scatter lists.
///
/// # Safety
/// `from` must be readable and `to` writable.
pub(crate) unsafe fn copy(from: &[Span], to: &[Span], mut range: Range<usize>) {
    while !range.is_empty() {
        let (source, target) = (seek(from, range.start), seek(to, range.start));
        let len = range.len().min(source.len).min(target.len);
        // SAFETY: `len` is within both spans, for which the caller vouches. They may overlap.
        unsafe { std::ptr::copy(source.start, target.start, len) };
        range.start += len;
    }
}

/// # Safety
/// The spans must be readable.
pub(crate) unsafe fn gather(spans: &[Span]) -> Vec<u8> {
    let len = total_len(spans);
    let mut bytes = Vec::with_capacity(len);
    // SAFETY: the caller vouches for the source, and the copy fills the `len` reserved bytes.
    unsafe {
        copy(spans, &[Span::new(bytes.as_mut_ptr(), len)], 0..len);
        bytes.set_len(len);
    }
    bytes
}

/// Whether the spans still hold the bytes that were gathered from them.
///
/// # Safety
/// The spans must be readable.
pub(crate) unsafe fn holds(spans: &[Span], mut bytes: &[u8]) -> bool {
    spans.iter().all(|span| {
        let expected;
        (expected, bytes) = bytes.split_at(span.len);
        // SAFETY: both sides have `span.len` bytes, and the caller vouches for the span.
        unsafe { libc::memcmp(span.start.cast(), expected.as_ptr().cast(), span.len) == 0 }
    })
}

/// The order in which the pieces of a message land: backwards from a seeded one, wrapping round.
pub(crate) struct Pieces {
    message_bytes: usize,
    piece_bytes: usize,
    count: usize,
    next: usize,
    left: usize,
}

impl Pieces {
    pub fn new(message_bytes: usize, chance: &mut Chance) -> Self {
        // Cuts fall on whole words, since hardware does not tear an aligned one.
        let piece_bytes = message_bytes.div_ceil(chance.pick(1..=3)).next_multiple_of(8);
        let piece_bytes = piece_bytes.clamp(8, MAX_PIECE_BYTES);
        let count = message_bytes.div_ceil(piece_bytes).max(1);
        Self { message_bytes, piece_bytes, count, next: chance.pick(0..=count - 1), left: count }
    }

    pub fn take(&mut self) -> Range<usize> {
        let start = self.next * self.piece_bytes;
        self.next = self.next.checked_sub(1).unwrap_or(self.count - 1);
        self.left -= 1;
        start..self.message_bytes.min(start + self.piece_bytes)
    }

    pub fn all_taken(&self) -> bool {
        self.left == 0
    }
}
