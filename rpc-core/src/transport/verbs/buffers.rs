//! A connection's own registered memory, which no remote key covers: the results of atomics, a ring
//! of packets to send, and the receive buffers. Those beyond the first window are not registered,
//! and so not resident, until it is widened. Bulk data in frames gets more receive buffers, or a
//! longer ring, in the same way.
//!
//! A packet that starts near the ring's end runs on into a margin instead of wrapping.
#![allow(unsafe_code)]

use super::credits::{FIRST_WINDOW, RESERVED_RECEIVES};
use super::domain::Domain;
use super::registrations::Registered;
use super::sys;
use crate::error::Result;
use crate::memory::{Block, Hold, Pool, Raw, Span, hold_locked_memory};
use crate::settings::Settings;
use crate::wire::{HEADER_BYTES, Head, PACKET_HEADER_BYTES, packet_header};
use std::ops::Range;
use std::sync::Arc;

/// The ring holds this many full packets, and has a margin for one more.
const PACKETS_IN_FLIGHT: usize = 3;
/// 400 Gbit/s for 10 microseconds is 500,000 bytes. Credits return by half a window, so the bulk
/// window is twice that.
const BULK_RING_BYTES: usize = 640 << 10;
const BULK_WINDOW_BYTES: usize = 1 << 20;
const FIRST_RECEIVES: usize = FIRST_WINDOW as usize + RESERVED_RECEIVES;
const LINE_BYTES: usize = 64;

/// The length of a packet with one frame.
#[inline]
pub(super) fn packet_bytes(payload_bytes: usize) -> usize {
    PACKET_HEADER_BYTES + HEADER_BYTES + payload_bytes
}

fn stride(settings: &Settings) -> usize {
    packet_bytes(settings.message_buffer_bytes).next_multiple_of(LINE_BYTES)
}

/// The receive buffers of a bulk window.
pub(super) fn bulk_receives(settings: &Settings) -> usize {
    (BULK_WINDOW_BYTES / stride(settings)).min(128)
}

/// A packet that is ready to post.
pub(super) struct Packet {
    pub element: sys::ibv_sge,
    /// What [`Buffers::free_to`] takes once the device is done with it.
    pub end: u64,
    /// So much of the ring has been used since the last such packet that it must be signalled.
    pub heavy: bool,
}

pub(super) struct Buffers {
    memory: Span,
    start: *mut u8,
    registrations: Vec<Registered>,
    lkey: u32,
    ring_lkey: u32,
    /// One for each receive buffer that is registered.
    receive_lkeys: Vec<u32>,
    /// What the bulk window and ring take of the locked memory.
    holds: Vec<Hold>,
    stride: usize,
    /// The length of the results of atomics.
    results_bytes: usize,
    receives_at: usize,
    bulk_ring_at: usize,
    /// Where the ring starts in the block, and its length without the margin.
    packets_at: usize,
    ring_bytes: usize,
    /// Positions in the ring, in bytes since the first packet.
    open_at: u64,
    freed_at: u64,
    signalled_at: u64,
    /// Where `open_at` lies in the block.
    open_offset: usize,
    /// The open packet's length with its header, or 0.
    open_bytes: usize,
}

// SAFETY: `start` is that of `memory`, which belongs to no thread.
unsafe impl Send for Buffers {}

impl Buffers {
    pub fn new(
        domain: &Arc<Domain>,
        settings: &Settings,
        sends: usize,
        receives: usize,
    ) -> Result<Buffers> {
        let stride = stride(settings);
        let packets_at = (8 * sends).next_multiple_of(LINE_BYTES);
        let receives_at = packets_at + (PACKETS_IN_FLIGHT + 1) * stride;
        let bulk_ring_at = receives_at + receives * stride;
        let memory = Span::whole(Block::private(bulk_ring_at + BULK_RING_BYTES + stride)?);
        let first = memory.slice(..receives_at + receives.min(FIRST_RECEIVES) * stride)?;
        let first = Registered::exactly(domain, first, 0, &settings.pool)?;
        Ok(Buffers {
            start: memory.start(),
            memory,
            lkey: first.mr.lkey,
            ring_lkey: first.mr.lkey,
            receive_lkeys: vec![first.mr.lkey; receives.min(FIRST_RECEIVES)],
            holds: Vec::new(),
            registrations: vec![first],
            stride,
            results_bytes: packets_at,
            receives_at,
            bulk_ring_at,
            packets_at,
            ring_bytes: PACKETS_IN_FLIGHT * stride,
            open_at: 0,
            freed_at: 0,
            signalled_at: 0,
            open_offset: packets_at,
            open_bytes: 0,
        })
    }

    /// The receive buffers that are registered.
    pub fn receives(&self) -> usize {
        self.receive_lkeys.len()
    }

    fn register(&mut self, domain: &Arc<Domain>, pool: &Pool, range: Range<usize>) -> Result<u32> {
        let part = Registered::exactly(domain, self.memory.slice(range)?, 0, pool)?;
        Ok(self.registrations.push_mut(part).mr.lkey)
    }

    fn hold(&mut self, bytes: usize) -> bool {
        hold_locked_memory(bytes).map(|hold| self.holds.push(hold)).is_some()
    }

    /// Registers the receive buffers up to `receives`, and says which are new. For `bulk` there may be none.
    pub fn widen(
        &mut self,
        domain: &Arc<Domain>,
        pool: &Pool,
        receives: usize,
        bulk: bool,
    ) -> Result<Range<usize>> {
        let new = self.receives()..receives;
        if new.is_empty() || (bulk && !self.hold(new.len() * self.stride)) {
            return Ok(0..0);
        }
        let [start, end] = [new.start, new.end].map(|index| self.receives_at + index * self.stride);
        let lkey = self.register(domain, pool, start..end)?;
        self.receive_lkeys.resize(receives, lkey);
        Ok(new)
    }

    /// Moves on to the long ring, if that is longer and may be locked. No packet is open. Those in
    /// flight count as if they lay in the new ring.
    pub fn lengthen_ring(&mut self, domain: &Arc<Domain>, pool: &Pool) -> Result<()> {
        if BULK_RING_BYTES > self.ring_bytes && self.hold(BULK_RING_BYTES + self.stride) {
            self.ring_lkey = self.register(domain, pool, self.bulk_ring_at..self.memory.len())?;
            (self.packets_at, self.open_offset, self.ring_bytes) =
                (self.bulk_ring_at, self.bulk_ring_at, BULK_RING_BYTES);
        }
        Ok(())
    }

    /// Never frees the memory.
    pub fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.registrations));
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset)
    }

    #[inline]
    fn element(&self, offset: usize, bytes: usize, lkey: u32) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: self.at(offset).expose_provenance() as u64,
            length: bytes as u32,
            lkey,
        }
    }

    /// Where the result of the atomic in send slot `slot` goes.
    pub fn result_element(&self, slot: usize) -> sys::ibv_sge {
        self.element(8 * slot, 8, self.lkey)
    }

    pub fn result(&self, slot: usize) -> u64 {
        assert!(8 * slot < self.results_bytes);
        // SAFETY: the word is aligned and in the block.
        unsafe { self.at(8 * slot).cast::<u64>().read_volatile() }
    }

    #[inline]
    pub fn receive_element(&self, index: usize) -> sys::ibv_sge {
        self.element(self.receives_at + index * self.stride, self.stride, self.receive_lkeys[index])
    }

    #[inline]
    pub fn received(&self, index: usize, bytes: usize) -> Raw<'_> {
        let offset = self.receives_at + index * self.stride;
        assert!(index < self.receives());
        // SAFETY: the bytes lie in one receive buffer of the block.
        unsafe { Raw::new(self.at(offset), bytes.min(self.stride)) }
    }

    #[inline]
    pub fn open_bytes(&self) -> usize {
        self.open_bytes
    }

    /// Whether the device is done with enough of the ring for the open packet to be this long.
    #[inline]
    pub fn fits(&self, packet_bytes: usize) -> bool {
        (self.open_at - self.freed_at) as usize + packet_bytes <= self.ring_bytes
    }

    #[inline]
    pub fn open(&mut self) {
        self.open_bytes = PACKET_HEADER_BYTES;
    }

    /// Adds a frame to the open packet, which it [`fits`](Self::fits).
    #[inline]
    pub fn append(&mut self, head: &Head, payload: Raw<'_>) {
        let grown = self.open_bytes + HEADER_BYTES + payload.len();
        assert!(grown <= self.stride);
        // SAFETY: the packet stays within one stride, which the margin covers from any start.
        unsafe {
            let frame = self.at(self.open_offset + self.open_bytes);
            Raw::from(&head[..]).copy_words_to_ptr(frame);
            payload.copy_to_ptr(frame.add(HEADER_BYTES));
        }
        self.open_bytes = grown;
    }

    /// Finishes the open packet, which returns `credits`.
    #[inline]
    pub fn close(&mut self, credits: u32) -> Packet {
        let (offset, bytes) = (self.open_offset, std::mem::take(&mut self.open_bytes));
        // SAFETY: the header is the start of the open packet.
        unsafe {
            self.at(offset).cast::<[u8; PACKET_HEADER_BYTES]>().write(packet_header(credits))
        };
        self.open_at += bytes.next_multiple_of(LINE_BYTES) as u64;
        self.open_offset += bytes.next_multiple_of(LINE_BYTES);
        if self.open_offset >= self.packets_at + self.ring_bytes {
            self.open_offset -= self.ring_bytes;
        }
        let heavy = self.open_at - self.signalled_at >= self.stride as u64;
        if heavy {
            self.signalled_at = self.open_at;
        }
        Packet { element: self.element(offset, bytes, self.ring_lkey), end: self.open_at, heavy }
    }

    #[inline]
    pub fn free_to(&mut self, end: u64) {
        self.freed_at = end;
    }
}
