//! A connection's own registered memory, which no remote key covers: the results of atomics, the
//! receive buffers, and a ring of packets to send.
//!
//! A packet that starts near the ring's end runs on into a margin instead of wrapping.
#![allow(unsafe_code)]

use super::device::Domain;
use super::sys;
use crate::error::Result;
use crate::memory::{Block, Raw};
use crate::settings::Settings;
use crate::wire::{HEADER_BYTES, Head, PACKET_HEADER_BYTES, packet_header};

/// The ring holds this many full packets, and has a margin for one more.
const PACKETS_IN_FLIGHT: usize = 3;
const LINE_BYTES: usize = 64;

/// The length of a packet with one frame.
#[inline]
pub(super) fn packet_bytes(payload_bytes: usize) -> usize {
    PACKET_HEADER_BYTES + HEADER_BYTES + payload_bytes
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
    block: Block,
    lkey: u32,
    stride: usize,
    receives_at: usize,
    packets_at: usize,
    /// Positions in the ring, in bytes since the first packet.
    open_at: u64,
    freed_at: u64,
    signalled_at: u64,
    /// Where `open_at` lies in the block.
    open_offset: usize,
    /// The open packet's length with its header, or 0.
    open_bytes: usize,
}

impl Buffers {
    pub fn new(
        domain: &'static Domain,
        settings: &Settings,
        sends: usize,
        receives: usize,
    ) -> Result<Buffers> {
        let stride = packet_bytes(settings.message_buffer_bytes).next_multiple_of(LINE_BYTES);
        let receives_at = (8 * sends).next_multiple_of(LINE_BYTES);
        let packets_at = receives_at + receives * stride;
        let block = Block::private(packets_at + (PACKETS_IN_FLIGHT + 1) * stride)?;
        Ok(Buffers {
            lkey: domain.local_key(&block, &settings.pool)?.lkey,
            block,
            stride,
            receives_at,
            packets_at,
            open_at: 0,
            freed_at: 0,
            signalled_at: 0,
            open_offset: packets_at,
            open_bytes: 0,
        })
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u8 {
        self.block.start().wrapping_add(offset)
    }

    #[inline]
    fn element(&self, offset: usize, bytes: usize) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: self.at(offset).expose_provenance() as u64,
            length: bytes as u32,
            lkey: self.lkey,
        }
    }

    /// Where the result of the atomic in send slot `slot` goes.
    pub fn result_element(&self, slot: usize) -> sys::ibv_sge {
        self.element(8 * slot, 8)
    }

    pub fn result(&self, slot: usize) -> u64 {
        assert!(8 * slot < self.receives_at);
        // SAFETY: the word is aligned and in the block.
        unsafe { self.at(8 * slot).cast::<u64>().read_volatile() }
    }

    #[inline]
    pub fn receive_element(&self, index: usize) -> sys::ibv_sge {
        self.element(self.receives_at + index * self.stride, self.stride)
    }

    #[inline]
    pub fn received(&self, index: usize, bytes: usize) -> Raw<'_> {
        let offset = self.receives_at + index * self.stride;
        assert!(offset < self.packets_at);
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
        (self.open_at - self.freed_at) as usize + packet_bytes <= PACKETS_IN_FLIGHT * self.stride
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
        if self.open_offset >= self.packets_at + PACKETS_IN_FLIGHT * self.stride {
            self.open_offset -= PACKETS_IN_FLIGHT * self.stride;
        }
        let heavy = self.open_at - self.signalled_at >= self.stride as u64;
        if heavy {
            self.signalled_at = self.open_at;
        }
        Packet { element: self.element(offset, bytes), end: self.open_at, heavy }
    }

    #[inline]
    pub fn free_to(&mut self, end: u64) {
        self.freed_at = end;
    }
}
