//! Two rings of packets in one shared block, one each way.
//!
//! A packet starts on a cache line with a word that holds its length and the lap of the ring, so
//! a small call moves one line and the reader never writes to the ring. A packet that starts near
//! the end runs on into a margin instead of wrapping. The reader's position is the writer's
//! credit. The peer can write anything anywhere, so every value read is checked.
#![allow(unsafe_code)]

use super::bell::Bell;
use crate::memory::{Block, Raw};
use crate::wire::{HEADER_BYTES, Head, Malformed};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const LINE_BYTES: usize = 64;
const WORD_BYTES: usize = 8;
const DRAFT_BYTES: usize = 2048;
const PREFETCH_BYTES: usize = 8 << 10;
const CONTROL_BYTES: usize = 4096;
/// Control words lie two lines apart, because processors fetch lines in pairs.
const CONTROL_STRIDE: usize = 128;
const RING_BYTES: RangeInclusive<usize> = 64 << 10..=8 << 20;

/// The sizes that follow from a ring's.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub ring_bytes: usize,
}

impl Layout {
    pub fn for_messages(bytes: usize) -> Layout {
        let packet_bytes = WORD_BYTES + HEADER_BYTES + bytes;
        Layout { ring_bytes: (4 * packet_bytes).next_power_of_two().max(*RING_BYTES.start()) }
    }

    pub fn checked(ring_bytes: usize) -> Result<Layout, Malformed> {
        if !(ring_bytes.is_power_of_two() && RING_BYTES.contains(&ring_bytes)) {
            return Err(Malformed(format!("a ring of {ring_bytes} bytes is impossible")));
        }
        Ok(Layout { ring_bytes })
    }

    fn packet_bytes(self) -> usize {
        self.ring_bytes / 4
    }

    pub fn payload_bytes(self) -> usize {
        self.packet_bytes() - WORD_BYTES - HEADER_BYTES
    }

    fn ring_offset(self, writer: End) -> usize {
        CONTROL_BYTES + writer as usize * (self.ring_bytes + self.packet_bytes())
    }

    pub fn block_bytes(self) -> usize {
        CONTROL_BYTES + 2 * (self.ring_bytes + self.packet_bytes())
    }

    /// The upper half of the word of a packet at `position`.
    #[inline]
    fn stamp(self, position: u64) -> u32 {
        ((position >> self.ring_bytes.trailing_zeros()) as u32).wrapping_add(1)
    }
}

#[derive(Clone, Copy)]
pub(super) enum End {
    Client = 0,
    Server = 1,
}

/// The lines of the ring whose first word holds payload. The writer keeps track, because reading
/// the word back would be a cache miss on the path of every call.
struct StaleLines(Box<[bool]>);

impl StaleLines {
    /// Records a packet, and says whether the line after it must be cleared.
    #[inline]
    fn note_packet(&mut self, position: u64, span: u64, layout: Layout) -> bool {
        let line = |position: u64| (position as usize & (layout.ring_bytes - 1)) / LINE_BYTES;
        let (first, end) =
            (line(position), (line(position) + span as usize / LINE_BYTES).min(self.0.len()));
        self.0[first] = false;
        if end > first + 1 {
            self.0[first + 1..end].fill(true);
        }
        std::mem::take(&mut self.0[line(position + span)])
    }
}

/// The start of the open packet. Each store to the ring may wait for a line, and the next locked
/// instruction would wait with it, so small frames gather here and go in one burst.
#[repr(align(64))]
struct Draft([u8; DRAFT_BYTES]);

pub(super) struct Rings {
    draft: Draft,
    draft_bytes: usize,
    stale: StaleLines,
    block: Block,
    layout: Layout,
    own: End,
    peer: End,
    /// Where the open packet starts, counted in bytes since the first.
    written: u64,
    /// The frames in the open packet.
    open_bytes: usize,
    /// How far the peer is known to have read.
    credit: u64,
    /// The length of the last packet, if one has been published since this was last cleared.
    pub published_bytes: usize,
    read: u64,
    reported: u64,
}

impl Rings {
    pub fn new(block: Block, layout: Layout, own: End) -> Rings {
        assert!(block.len() == layout.block_bytes() && block.is_writable());
        let peer = if let End::Client = own { End::Server } else { End::Client };
        Rings {
            block,
            layout,
            own,
            peer,
            written: 0,
            open_bytes: 0,
            credit: 0,
            published_bytes: 0,
            draft: Draft([0; DRAFT_BYTES]),
            draft_bytes: 0,
            stale: StaleLines(vec![false; layout.ring_bytes / LINE_BYTES].into()),
            read: 0,
            reported: 0,
        }
    }

    #[inline]
    fn at(&self, writer: End, position: u64) -> *mut u8 {
        let offset = position as usize & (self.layout.ring_bytes - 1);
        self.block.start().wrapping_add(self.layout.ring_offset(writer) + offset)
    }

    #[inline]
    fn word(&self, writer: End, position: u64) -> &AtomicU64 {
        // SAFETY: positions are multiples of a line, so the word is aligned and inside the ring.
        unsafe { AtomicU64::from_ptr(self.at(writer, position).cast()) }
    }

    #[inline]
    fn read_position(&self, reader: End) -> &AtomicU64 {
        let offset = 2 * reader as usize * CONTROL_STRIDE;
        // SAFETY: the word is aligned and inside the control page.
        unsafe { AtomicU64::from_ptr(self.block.start().add(offset).cast()) }
    }

    #[inline]
    fn bell(&self, owner: End) -> &Bell {
        let offset = (2 * owner as usize + 1) * CONTROL_STRIDE;
        // SAFETY: a bell is one atomic word, and this one is aligned and inside the control page.
        unsafe { &*self.block.start().add(offset).cast() }
    }

    pub fn own_bell(&self) -> &Bell {
        self.bell(self.own)
    }

    #[inline]
    pub fn peer_bell(&self) -> &Bell {
        self.bell(self.peer)
    }

    /// Whether a frame with this payload fits now.
    #[inline]
    pub fn make_room(&mut self, payload_bytes: usize) -> Result<bool, Malformed> {
        assert!(payload_bytes <= self.layout.payload_bytes());
        if self.open_bytes + payload_bytes > self.layout.payload_bytes() {
            self.publish();
        }
        let end = self.written + lines(self.open_bytes + HEADER_BYTES + payload_bytes);
        if end - self.credit > self.layout.ring_bytes as u64 {
            let credit = self.read_position(self.peer).load(Acquire);
            if !(self.credit..=self.written).contains(&credit) {
                return Err(Malformed::new("the peer's position in the ring is impossible"));
            }
            self.credit = credit;
        }
        Ok(end - self.credit <= self.layout.ring_bytes as u64)
    }

    /// Adds a frame to the open packet, if it fits.
    #[inline]
    pub fn push(&mut self, head: &Head, payload: Raw<'_>) -> Result<bool, Malformed> {
        if !self.make_room(payload.len())? {
            return Ok(false);
        }
        let (at, frame_bytes) = (WORD_BYTES + self.open_bytes, HEADER_BYTES + payload.len());
        let packet = if at + frame_bytes <= DRAFT_BYTES {
            self.draft_bytes = at + frame_bytes;
            self.draft.0.as_mut_ptr()
        } else {
            self.at(self.own, self.written)
        };
        // SAFETY: the frame fits the draft, or the packet stays within `packet_bytes`, which the
        // margin covers from any start.
        unsafe {
            Raw::from(&head[..]).copy_words_to_ptr(packet.add(at));
            payload.copy_to_ptr(packet.add(at + HEADER_BYTES));
        }
        self.open_bytes += frame_bytes;
        Ok(true)
    }

    /// Lets the reader see the open packet.
    #[inline]
    pub fn publish(&mut self) {
        if self.open_bytes == 0 {
            return;
        }
        let (start, span) = (self.at(self.own, self.written), lines(self.open_bytes));
        let next = self.written + span;
        if self.stale.note_packet(self.written, span, self.layout) {
            // The reader will look there next, and old payload must not pass for a packet.
            self.word(self.own, next).store(u64::from(!self.layout.stamp(next)) << 32, Relaxed);
        }
        let draft =
            Raw::from(&self.draft.0[..std::mem::take(&mut self.draft_bytes).max(WORD_BYTES)]);
        let first_line = draft.len().min(LINE_BYTES);
        // SAFETY: the draft is the start of the packet, which lies in the ring and its margin. The
        // line that the reader polls comes last, so that it changes hands once.
        unsafe {
            if draft.len() > LINE_BYTES {
                draft.skip(LINE_BYTES).copy_to_ptr(start.add(LINE_BYTES));
            }
            draft.slice(WORD_BYTES, first_line - WORD_BYTES).copy_to_ptr(start.add(WORD_BYTES));
        }
        let word = u64::from(self.layout.stamp(self.written)) << 32 | self.open_bytes as u64;
        self.word(self.own, self.written).store(word, Release);
        (self.written, self.open_bytes, self.published_bytes) = (next, 0, span as usize);
    }

    /// Takes the lines of the next packet from the reader's cache ahead of time, on the guess that
    /// it will be as long as the last.
    #[inline]
    pub fn prepare(&self, packet_bytes: usize) {
        let free_bytes = self.layout.ring_bytes - (self.written - self.credit) as usize;
        let start = self.at(self.own, self.written);
        for offset in
            (LINE_BYTES..packet_bytes.min(free_bytes).min(PREFETCH_BYTES)).step_by(LINE_BYTES)
        {
            prefetch_for_writing(start.wrapping_add(offset));
        }
    }

    /// The frames of the next packet, if there is one.
    #[inline]
    pub fn peek(&self) -> Result<Option<Raw<'_>>, Malformed> {
        let word = self.word(self.peer, self.read).load(Acquire);
        if (word >> 32) as u32 != self.layout.stamp(self.read) {
            return Ok(None);
        }
        let bytes = word as u32 as usize;
        if !(HEADER_BYTES..=self.layout.packet_bytes() - WORD_BYTES).contains(&bytes) {
            return Err(Malformed(format!("the ring holds a packet of {bytes} bytes")));
        }
        let start = self.at(self.peer, self.read);
        // Each frame's place depends on the one before, so their misses would come one by one.
        for offset in (LINE_BYTES..(WORD_BYTES + bytes).min(PREFETCH_BYTES)).step_by(LINE_BYTES) {
            prefetch(start.wrapping_add(offset));
        }
        // SAFETY: the packet is within `packet_bytes`, which the margin covers from any start.
        Ok(Some(unsafe { Raw::new(start.add(WORD_BYTES), bytes) }))
    }

    /// Moves past a packet of `bytes`, and says whether the writer got new credit. A writer that
    /// waits has filled over half the ring, so reporting each eighth cannot strand it.
    #[inline]
    pub fn consume(&mut self, bytes: usize) -> bool {
        self.read += lines(bytes);
        let due = self.read - self.reported >= self.layout.ring_bytes as u64 / 8;
        if due {
            self.reported = self.read;
            self.read_position(self.own).store(self.read, Release);
        }
        due
    }
}

/// The room that a packet with `frame_bytes` of frames takes.
#[inline]
fn lines(frame_bytes: usize) -> u64 {
    (WORD_BYTES + frame_bytes).next_multiple_of(LINE_BYTES) as u64
}

#[inline]
fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch accesses nothing, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

#[inline]
fn prefetch_for_writing(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above. A processor without the instruction takes it for a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Rings, Rings) {
        let layout = Layout::for_messages(1024);
        let block = Block::passable(layout.block_bytes()).unwrap();
        let twin = Block::passed(block.memfd().unwrap(), block.len(), true).unwrap();
        (Rings::new(block, layout, End::Client), Rings::new(twin, layout, End::Server))
    }

    #[test]
    fn payload_that_looks_like_the_next_lap_is_not_taken_for_a_packet() {
        let (mut writer, mut reader) = pair();
        let mut random = fastrand::Rng::with_seed(1);
        let mut unread = std::collections::VecDeque::new();
        for _ in 0..20_000 {
            let forged = u64::from(writer.layout.stamp(writer.written) + 1) << 32 | 32;
            let payload = forged.to_ne_bytes().repeat(random.usize(..2000));
            let fits = writer.push(&[7; HEADER_BYTES], payload[..].into()).unwrap();
            writer.publish();
            unread.extend(fits.then_some(payload));
            while (!fits || random.bool())
                && let Some(packet) = reader.peek().unwrap()
            {
                assert!(packet.skip(HEADER_BYTES).to_vec() == unread.pop_front().unwrap());
                reader.consume(packet.len());
            }
            assert!(fits || unread.is_empty());
        }
    }

    #[test]
    fn a_scribbled_length_or_position_is_an_error() {
        let (mut writer, reader) = pair();
        writer.word(End::Client, 0).store(1 << 32 | u64::from(u32::MAX), Relaxed);
        assert!(reader.peek().is_err());
        reader.read_position(End::Server).store(u64::MAX, Relaxed);
        let outcomes = (0..100).map(|_| writer.push(&[0; HEADER_BYTES], [0; 1024][..].into()));
        assert!(outcomes.take_while(|it| *it != Ok(false)).any(|it| it.is_err()));
    }
}
