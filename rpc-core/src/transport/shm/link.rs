//! A link over a pair of rings. One-sided work on a region whose memory was passed to us is plain
//! loads, stores and atomics; the peer's session serves the rest.

use super::bell::Wish;
use super::ring::{Layout, Rings};
use super::socket::Socket;
use crate::error::{CloseReason, Result};
use crate::link::{Abilities, Interest, Interests, Link, Posted, Sink, Work, served_grant};
use crate::memory::{Block, Raw, Span};
use crate::wire::{Access, Grant, Head, Malformed, Serial, ShmNotice, Target};
use rustc_hash::FxHashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{Ordering, fence};

/// Regions past either limit are served instead, so a peer cannot use up our address space.
const MAX_MAPPINGS: usize = 256;
const MAX_MAPPED_BYTES: u64 = 1 << 40;
/// A peer that floods the socket must not hold the thread.
const NOTICES_AT_ONCE: usize = 512;

pub(super) struct ShmLink {
    rings: Rings,
    layout: Layout,
    socket: Socket,
    mappings: FxHashMap<Serial, Span>,
    mapped_bytes: u64,
    /// Reported once the ring is empty.
    failure: Option<CloseReason>,
}

impl ShmLink {
    pub fn new(rings: Rings, layout: Layout, socket: Socket) -> ShmLink {
        ShmLink {
            rings,
            layout,
            socket,
            mappings: FxHashMap::default(),
            mapped_bytes: 0,
            failure: None,
        }
    }

    #[inline]
    fn wake_peer(&self, change: Wish) {
        if self.rings.peer_bell().is_due(change) {
            self.send_wake();
        }
    }

    #[cold]
    fn send_wake(&self) {
        // If the socket is full the peer will wake anyway, and if it is closed we will hear.
        let _ = self.socket.send(ShmNotice::Wake, None);
    }

    #[inline(never)]
    fn push(&mut self, head: &Head, payload: Raw<'_>) -> bool {
        let pushed = self.rings.push(head, payload);
        self.or_fail(pushed)
    }

    #[inline]
    fn or_fail(&mut self, outcome: Result<bool, Malformed>) -> bool {
        outcome.unwrap_or_else(|fault| {
            self.failure = Some(fault.into());
            false
        })
    }

    fn read_notices(&mut self) {
        for _ in 0..NOTICES_AT_ONCE {
            match self.socket.receive() {
                Ok(Some((ShmNotice::Map { region, offset, bytes, writable }, Some(memfd)))) => {
                    self.map(region, &memfd, offset, bytes, writable);
                }
                Ok(Some(_)) => {}
                Ok(None) => return,
                Err(reason) => return self.failure = self.failure.take().or(Some(reason)),
            }
        }
    }

    fn map(&mut self, region: Serial, memfd: &OwnedFd, offset: u64, bytes: u64, writable: bool) {
        let end = offset.saturating_add(bytes);
        if self.mappings.len() == MAX_MAPPINGS
            || end > MAX_MAPPED_BYTES - self.mapped_bytes
            || self.mappings.contains_key(&region)
        {
            return;
        }
        let block = Block::passed(memfd.as_fd(), end as usize, writable);
        if let Ok(span) = block.and_then(|block| Span::whole(block).slice(offset as usize..)) {
            self.mapped_bytes += end;
            self.mappings.insert(region, span);
        }
    }
}

impl Link for ShmLink {
    fn abilities(&self) -> Abilities {
        Abilities { cheap_doorbell: true, ..Abilities::frames_only(self.layout.payload_bytes()) }
    }

    fn send(&mut self, head: &Head, payload: Raw<'_>) -> bool {
        self.rings.push_small(head, payload) || self.push(head, payload)
    }

    fn send_last(&mut self, head: &Head, payload: Raw<'_>) -> bool {
        let sent = self.rings.publish_line(head, payload) || self.send(head, payload);
        self.flush();
        sent
    }

    fn has_room(&mut self, payload_bytes: usize) -> bool {
        let room = self.rings.make_room(payload_bytes);
        self.or_fail(room)
    }

    fn flush(&mut self) {
        self.rings.publish();
        if let Some(bytes) = self.rings.take_published() {
            self.wake_peer(Wish::INPUT);
            self.rings.claim_lines(bytes);
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, CloseReason> {
        let Some(packet) = self.rings.peek()? else {
            let Some(reason) = &self.failure else { return Ok(false) };
            return Err(reason.clone());
        };
        sink.packet(packet)?;
        if self.rings.consume(packet.len()) {
            self.wake_peer(Wish::ROOM);
        }
        Ok(true)
    }

    fn poll_patiently(&mut self, sink: &mut dyn Sink) -> Result<bool, CloseReason> {
        self.rings.linger();
        self.poll(sink)
    }

    fn arm(&mut self, wants_room: bool) {
        self.rings.own_bell().wish(if wants_room { Wish::INPUT_OR_ROOM } else { Wish::INPUT });
    }

    fn disarm(&mut self) {
        self.rings.own_bell().wish(Wish::NOTHING);
        self.read_notices();
    }

    fn interests(&self) -> Interests {
        [Interest::readable(self.socket.0.as_raw_fd())].into_iter().collect()
    }

    fn reaches(&mut self, target: &Target) -> bool {
        if target.grant.mapped && !self.mappings.contains_key(&target.region) {
            self.read_notices();
        }
        target.grant.mapped && self.mappings.contains_key(&target.region)
    }

    fn post(&mut self, work: Work<'_>, target: &Target) -> Result<Posted> {
        let span = &self.mappings[&target.region];
        let offset = target.grant.addr.wrapping_sub(served_grant(span).addr) as usize;
        // Whoever sees this access by polling memory must also see the ones before it.
        fence(Ordering::SeqCst);
        match work {
            Work::Write { from, .. } => span.write(offset, from.raw())?,
            Work::Read { into } => into.span.write(into.offset, span.read(offset, into.len)?)?,
            Work::Atomic(update) => return span.atomic(offset, update).map(Posted::Done),
        }
        Ok(Posted::Done(0))
    }

    fn expose(&mut self, region: Serial, span: &Span, access: Access) -> Result<Grant> {
        let (offset, bytes) = (span.offset() as u64, span.len() as u64);
        let notice = ShmNotice::Map { region, offset, bytes, writable: access.modifies() };
        let mapped =
            span.block().memfd().is_some_and(|it| self.socket.send(notice, Some(it)).is_ok());
        Ok(Grant { mapped, ..served_grant(span) })
    }

    fn forget(&mut self, region: Serial) {
        if !self.mappings.contains_key(&region) {
            // Its memfd may still be in the socket, and must not be mapped later.
            self.read_notices();
        }
        if let Some(span) = self.mappings.remove(&region) {
            self.mapped_bytes -= span.block().len() as u64;
        }
    }
}
