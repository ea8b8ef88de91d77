//! A link over a pair of rings. One-sided work on a region whose memory was passed to us is plain
//! loads, stores and atomics; the peer's session serves the rest.

use super::bell::Wish;
use super::gate::GATES;
use super::ring::{Layout, Rings};
use super::socket::Socket;
use crate::error::{CloseReason, Error, Result};
use crate::link::{Abilities, Interest, Interests, Keys, Link, Posted, Sink, Withdrawal, Work};
use crate::memory::{Block, Raw, Span};
use crate::wire::{Access, Head, Key, Malformed, Serial, ShmNotice, Target};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

/// How often a peer that was stopped in the middle of an access is looked at again.
const STALLED_PEER_CHECK: Duration = Duration::from_millis(10);
/// Regions past this are served instead, so a peer cannot use up our address space.
const MAX_MAPPED_BYTES: u64 = 1 << 40;
/// A peer that floods the socket must not hold the thread.
const NOTICES_AT_ONCE: usize = 512;

pub(super) struct ShmLink {
    rings: Rings,
    layout: Layout,
    socket: Socket,
    /// The peer's regions, each with its address.
    mappings: FxHashMap<Serial, (Span, u64)>,
    /// The regions that the peer was passed, by their gate.
    passed: Slab<(Serial, Span)>,
    /// It has closed its socket, so it makes no access any more.
    peer_gone: bool,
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
            passed: Slab::new(),
            peer_gone: false,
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
                Ok(Some((ShmNotice::Map { region, addr, bytes, writable }, Some(memfd)))) => {
                    self.map(region, &memfd, addr, bytes, writable);
                }
                Ok(Some(_)) => {}
                Ok(None) => return,
                Err(reason) => {
                    self.peer_gone |= matches!(reason, CloseReason::Lost(_));
                    return self.failure = self.failure.take().or(Some(reason));
                }
            }
        }
    }

    fn map(&mut self, region: Serial, memfd: &OwnedFd, addr: u64, bytes: u64, writable: bool) {
        if self.mappings.len() == GATES
            || bytes > MAX_MAPPED_BYTES - self.mapped_bytes
            || self.mappings.contains_key(&region)
        {
            return;
        }
        if let Ok(span) = Block::passed(memfd.as_fd(), bytes as usize, writable).map(Span::whole) {
            span.mark_shared();
            self.mapped_bytes += bytes;
            self.mappings.insert(region, (span, addr));
        }
    }

    /// Passes the memfd of `span`, if that gives away no byte and no right beyond those granted.
    /// Another user's process gets none, since it could keep it.
    fn pass(&self, region: Serial, span: &Span, access: Access) -> Option<()> {
        let memfd = span.block().memfd().filter(|_| span.len() == span.block().len())?;
        (access.contains(Access::READ)
            && self.socket.peer().is_ok_and(|it| super::is_own_user(&it)))
        .then_some(())?;
        let writable = access.contains(Access::WRITE);
        let read_only = match writable {
            true => None,
            false => Some(File::open(format!("/proc/self/fd/{}", memfd.as_raw_fd())).ok()?),
        };
        let notice =
            ShmNotice::Map { region, addr: span.alias(), bytes: span.len() as u64, writable };
        self.socket.send(notice, Some(read_only.as_ref().map_or(memfd, AsFd::as_fd))).ok()
    }
}

impl Link for ShmLink {
    fn abilities(&self) -> Abilities {
        Abilities {
            cheap_doorbell: true,
            flush_delivers: true,
            ..Abilities::frames_only(self.layout.payload_bytes())
        }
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

    fn reaches(&mut self, region: Serial, right: Access) -> bool {
        if !self.mappings.contains_key(&region) {
            self.read_notices();
        }
        let allows = |(span, _): &(Span, _)| !right.modifies() || span.block().is_writable();
        self.mappings.get(&region).is_some_and(allows)
    }

    fn post(&mut self, work: Work<'_>, target: &Target) -> Result<Posted> {
        let (span, addr) = &self.mappings[&target.region];
        let offset = target.addr.wrapping_sub(*addr) as usize;
        let access = || match work {
            Work::Write { from, .. } => span.write(offset, from.raw()).map(|()| 0),
            Work::Read { into } => {
                into.span.write(into.offset, span.read(offset, into.len)?).map(|()| 0)
            }
            Work::Atomic(update) => span.word(offset).map(|word| update.apply(word)),
        };
        let gate = self.rings.peer_gates().get(target.key as usize);
        let outcome = gate.and_then(|gate| gate.pass(target.region, access));
        outcome.unwrap_or_else(|| Err(Error::revoked())).map(Posted::Done)
    }

    fn expose(&mut self, region: Serial, span: &Span, access: Access) -> Result<Keys> {
        if self.passed.len() == GATES || self.pass(region, span, access).is_none() {
            return Ok(Keys::new());
        }
        let gate = self.passed.insert((region, span.clone()));
        self.rings.own_gates()[gate].open(region);
        Ok([Key { from: span.alias(), key: gate as u32 }].into())
    }

    fn withdraw(&mut self, region: Serial) -> Withdrawal {
        match self.passed.iter().find(|(_, it)| it.0 == region).map(|(gate, _)| gate) {
            Some(gate) if !self.rings.own_gates()[gate].close() => return Withdrawal::InUse,
            Some(gate) => drop(self.passed.remove(gate)),
            None => {}
        }
        Withdrawal::Done
    }

    fn stop_access(&mut self) -> bool {
        self.passed.retain(|gate, _| !self.rings.own_gates()[gate].close());
        if !self.passed.is_empty() {
            self.read_notices();
        }
        self.passed.is_empty() || self.peer_gone
    }

    fn discard(mut self: Box<Self>) {
        if self.stop_access() {
            return;
        }
        // Without the thread, the memory stays busy for good.
        let busy: Vec<_> = self.passed.iter().map(|(_, (_, span))| span.mark_busy()).collect();
        let busy = std::mem::ManuallyDrop::new(busy);
        let watch = move || {
            while !self.stop_access() {
                std::thread::sleep(STALLED_PEER_CHECK);
            }
            drop(std::mem::ManuallyDrop::into_inner(busy));
        };
        let _ = crate::spawn_thread("stalled", watch);
    }

    fn forget(&mut self, region: Serial) {
        if !self.mappings.contains_key(&region) {
            // Its memfd may still be in the socket, and must not be mapped later.
            self.read_notices();
        }
        if let Some((span, _)) = self.mappings.remove(&region) {
            self.mapped_bytes -= span.block().len() as u64;
        }
    }
}
