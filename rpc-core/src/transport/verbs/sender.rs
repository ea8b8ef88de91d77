//! The send queue: what is staged, what is posted, and what each request holds until it completes.
//!
//! A slot is free only once a completion at or after it has been polled, so enough requests are
//! signalled that a full queue or a full packet buffer always has a completion coming.
#![allow(unsafe_code)]

use super::buffers::Packet;
use super::device::Mr;
use super::queue::Queue;
use super::sys;
use crate::error::Result;
use crate::memory::Span;
use crate::wire::Serial;
use std::collections::VecDeque;

/// Bounds how long a small call or a heartbeat queues behind bulk work.
const BYTES_IN_FLIGHT: usize = 4 << 20;

/// What a request holds, and what its completion means.
pub(super) enum Purpose {
    /// The packet buffer is free up to `end`.
    Packet {
        end: u64,
    },
    // The registration drops before the memory.
    Transfer {
        _target: Option<Mr>,
        _span: Span,
        bytes: usize,
    },
    Atomic {
        slot: usize,
    },
    Bind,
    /// What follows is posted only once this has completed, and so everything before it.
    Barrier,

    Invalidate(Serial),
}

struct Staged {
    request: sys::ibv_send_wr,
    buffer: sys::ibv_sge,
    /// Somebody waits for its completion.
    awaited: bool,
    /// It frees enough to be worth a completion of its own.
    heavy: bool,
    barrier: bool,
}

pub(super) struct Sender {
    depth: usize,
    /// Posted requests, then staged ones.
    entries: VecDeque<Purpose>,
    staged: Vec<Staged>,
    /// The number of the first entry.
    retired: u64,
    unsignalled: usize,
    transfer_bytes: usize,
    /// A post has failed. The completion of any later request would pass the lost ones off as done.
    broken: bool,
}

// SAFETY: the pointers in staged requests lead to memory and verbs objects that no thread owns.
unsafe impl Send for Sender {}

impl Sender {
    pub fn new(depth: usize) -> Sender {
        let (entries, staged) = Default::default();
        Sender {
            depth,
            entries,
            staged,
            retired: 0,
            unsignalled: 0,
            transfer_bytes: 0,
            broken: false,
        }
    }

    #[inline]
    pub fn has_slot(&self) -> bool {
        self.entries.len() < self.depth
    }

    pub fn takes_work(&self) -> bool {
        self.has_slot() && self.transfer_bytes < BYTES_IN_FLIGHT
    }

    /// Whether the last request, if any is unfinished, needs no answer from the peer.
    pub fn ends_in_bind(&self) -> bool {
        self.entries.back().is_none_or(|last| matches!(last, Purpose::Bind))
    }

    /// A number below the depth that no other unfinished request shares with the next, if that
    /// has a slot.
    pub fn next_slot(&self) -> usize {
        (self.retired as usize + self.entries.len()) % self.depth
    }

    /// Queues a request for the next [`Sender::ring`]. It may be staged without a slot.
    ///
    /// # Safety
    /// `purpose`, or the link, keeps whatever the request names valid until it is retired.
    #[inline]
    pub unsafe fn stage(
        &mut self,
        mut request: sys::ibv_send_wr,
        buffer: sys::ibv_sge,
        purpose: Purpose,
        heavy: bool,
    ) {
        request.wr_id = self.retired + self.entries.len() as u64;
        // Hardware reads a length of zero as 2 GiB.
        request.num_sge = (buffer.length > 0).into();
        if let Purpose::Transfer { bytes, .. } = purpose {
            self.transfer_bytes += bytes;
        }
        let awaited = !matches!(purpose, Purpose::Packet { .. } | Purpose::Bind);
        let barrier = matches!(purpose, Purpose::Barrier);
        self.staged.push(Staged { request, buffer, awaited, heavy, barrier });
        self.entries.push_back(purpose);
    }

    #[inline(always)]
    pub fn has_staged(&self) -> bool {
        !self.staged.is_empty()
    }

    /// Whether a request can be posted now, as it is, without passing any other.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        !(self.has_staged() || self.is_held(self.entries.len())) && self.has_slot()
    }

    /// Whether nothing may follow the `posted` requests yet.
    #[inline(always)]
    fn is_held(&self, posted: usize) -> bool {
        self.broken || (posted > 0 && matches!(self.entries[posted - 1], Purpose::Barrier))
    }

    /// Counts a request that is being posted, and returns the flag that signals it, if it must be.
    #[inline(always)]
    fn signal(&mut self, wanted: bool) -> u32 {
        let signalled = wanted || self.unsignalled >= self.depth / 2;
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        u32::from(signalled) * sys::IBV_SEND_SIGNALED
    }

    /// Does for one SEND what [`Sender::stage`] and [`Sender::ring`] would, if the way
    /// [`is_clear`](Sender::is_clear).
    ///
    /// # Safety
    /// The link keeps the packet's bytes until it is retired.
    #[inline(always)]
    pub unsafe fn post_packet(
        &mut self,
        queue: &mut Queue,
        mut packet: Packet,
        flags: u32,
    ) -> Result<()> {
        let mut request = sys::ibv_send_wr {
            wr_id: self.retired + self.entries.len() as u64,
            sg_list: &mut packet.element,
            num_sge: 1,
            opcode: sys::IBV_WR_SEND,
            send_flags: flags | self.signal(packet.heavy),
            ..Default::default()
        };
        // SAFETY: the request and its element outlive the call, and the caller vouches for the bytes.
        let outcome = unsafe { queue.post_sends(&mut request) };
        self.entries.push_back(Purpose::Packet { end: packet.end });
        self.broken = outcome.is_err();
        outcome
    }

    /// Posts the staged requests that have slots, with one doorbell.
    #[inline]
    pub fn ring(&mut self, queue: &mut Queue) -> Result<()> {
        let posted = self.entries.len() - self.staged.len();
        let count = self.staged.len().min(self.depth - posted);
        if count == 0 || self.is_held(posted) {
            return Ok(());
        }
        let count =
            self.staged[..count].iter().position(|it| it.barrier).map_or(count, |at| at + 1);
        let last_awaited = self.staged[..count].iter().rposition(|it| it.awaited);
        let chain = self.staged.as_mut_ptr();
        // SAFETY: the first `count` elements exist and do not move during the call, and `stage`'s
        // callers vouch for what they name.
        let outcome = unsafe {
            for index in 0..count {
                let staged = chain.add(index);
                (*staged).request.send_flags |=
                    self.signal(Some(index) == last_awaited || (*staged).heavy);
                (*staged).request.sg_list = &raw mut (*staged).buffer;
                if index + 1 < count {
                    (*staged).request.next = &raw mut (*staged.add(1)).request;
                }
            }
            queue.post_sends(&raw mut (*chain).request)
        };
        // After a failure part of the chain may be live, so all of it is held until the queue is gone.
        self.staged.drain(..count);
        self.broken = outcome.is_err();
        outcome
    }

    /// The next of the requests that the completion of `wr_id` shows to be finished.
    #[inline]
    pub fn retire(&mut self, wr_id: u64) -> Option<Purpose> {
        let purpose = self.entries.pop_front_if(|_| self.retired <= wr_id)?;
        self.retired += 1;
        if let Purpose::Transfer { bytes, .. } = purpose {
            self.transfer_bytes -= bytes;
        }
        Some(purpose)
    }
}
