//! A link over one reliable queue pair. Frames that are queued together share a SEND.
#![allow(unsafe_code)]

use super::buffers::{Buffers, bulk_receives, packet_bytes};
use super::cm::Id;
use super::credits::{Credits, FIRST_WINDOW, RESERVED_RECEIVES};
use super::device::Limits;
use super::domain::Scope;
use super::keys::{Closing, Keys};
use super::library::{api, text};
use super::probe::{Probe, Word};
use super::queue::Queue;
use super::registrations::{self, Registered, Whole};
use super::registry::OpenDevice;
use super::sender::{Purpose, Sender};
use super::shared::SharedQueues;
use super::sys;
use super::ticker::Ticker;
use crate::error::{CloseReason, Error, Result};
use crate::link::{
    self, Abilities, Action, Atomics, Interests, Link, Posted, SharedInterest, Sink, Withdrawal,
    Work,
};
use crate::memory::{CardId, Pool, Raw, Span};
use crate::settings::Settings;
use crate::wire::{
    Access, Atomic, Extent, HEADER_BYTES, Head, Malformed, PACKET_HEADER_BYTES, QueueSetup, Serial,
    returned_credits,
};
use std::task::Waker;
use std::time::Duration;

/// Marks the `wr_id` of a receive. After a failure, nothing else tells it from a send.
const RECEIVE: u64 = 1 << 63;
const WORK_BYTES: usize = 1 << 20;
const PATIENT_POLLS: usize = 16;
/// The window is widened when the peer has used it up, or has sent this many packets with a payload.
const NARROW_PACKETS: u32 = 64;
/// An end takes the buffers for bulk data once this many packets, at least half full, have passed.
const BULK_PACKETS: u32 = 32;
const RECEIVE_QUEUE_DEPTH: usize = 8;
/// 400 Gbit/s for 10 microseconds is 62 pieces of 8 KiB, and slots come back by batches. Soft-RoCE
/// gains nothing from more than half, and rounds the depth plus one up to a power of two.
const SEND_QUEUE_DEPTH: usize = 127;
const NUDGE_PERIOD: Duration = Duration::from_millis(50);

pub(super) struct VerbsLink {
    pub queue: Queue,
    keys: Keys,
    sender: Sender,
    buffers: Buffers,
    /// On iWARP.
    probe: Option<Probe>,
    pool: Pool,
    credits: Credits,
    own: QueueSetup,
    abilities: Abilities,
    /// [`Link::has_room`] has promised to take the next frame.
    promised: bool,
    /// Reported once the completion queue is empty.
    failure: Option<CloseReason>,
    /// The packets until the window is widened, or 0 if it will not be.
    narrow_packets: u32,
    /// The receives of the widened window, which is not yet the bulk one.
    wide_receives: usize,
    /// The full packets until the bulk window, and until the long ring, or 0 if those will not come.
    until_bulk_window: u32,
    until_long_ring: u32,
    immediates: bool,
    /// See [`VerbsLink::nudge_until_heard`].
    nudge: Option<Ticker>,
    /// There is a failure to report, or a peer to nudge.
    needs_attention: bool,
}

impl VerbsLink {
    /// Builds the queues and posts the receives. On failure the id comes back if it still exists.
    pub fn new(
        id: Id,
        settings: &Settings,
        shared: Option<&SharedQueues>,
    ) -> Result<VerbsLink, (Option<Id>, Error)> {
        let wide_receives =
            settings.receive_queue_depth.unwrap_or(RECEIVE_QUEUE_DEPTH) + RESERVED_RECEIVES;
        let prepare = || {
            let device = OpenDevice::of(&id)?;
            let (domain, limits) = (device.domain_for_connection()?, &device.context.limits);
            let most = limits.attributes.max_qp_wr.min(limits.attributes.max_cqe / 2) as usize;
            let sends = settings
                .send_queue_depth
                .unwrap_or(SEND_QUEUE_DEPTH >> u8::from(limits.is_soft_roce()));
            let sends = sends.min(most - Sender::spare_slots(limits.iwarp));
            let bulk = if takes_bulk(settings, limits) { bulk_receives(settings) } else { 0 };
            let receives = wide_receives.max(bulk + RESERVED_RECEIVES).min(most);
            let buffers = Buffers::new(&domain, settings, sends, receives)?;
            let probe = limits.iwarp.then(|| Probe::new(&domain, &settings.pool)).transpose()?;
            Ok((device, domain, sends, receives, buffers, probe))
        };
        let (device, domain, sends, receives, buffers, probe) = match prepare() {
            Ok(parts) => parts,
            Err(error) => return Err((Some(id), error)),
        };
        let limits = &device.context.limits;
        let bulk_packets = if takes_bulk(settings, limits) { BULK_PACKETS } else { 0 };
        let slots = sends + Sender::spare_slots(limits.iwarp);
        let queue = Queue::create(id, (domain, device.clone()), shared, (slots, receives))
            .map_err(|(id, error)| (Some(id), error))?;
        let own = QueueSetup {
            message_buffer_bytes: settings.message_buffer_bytes,
            credits: (receives - RESERVED_RECEIVES) as u32,
            // Some iWARP devices have them, but no attribute says which.
            immediates: !limits.iwarp,
        };
        let mut link = VerbsLink {
            queue,
            keys: Keys::default(),
            sender: Sender::new(sends, limits.iwarp),
            pool: settings.pool.clone(),
            credits: Credits::new(own.credits, 0),
            own,
            abilities: Abilities {
                work_bytes: WORK_BYTES.min(device.context.message_bytes),
                device_reads: device.shares_a_domain(),
                atomics: match limits.attributes.atomic_cap {
                    sys::IBV_ATOMIC_NONE => Atomics::None,
                    sys::IBV_ATOMIC_GLOB => Atomics::Coherent,
                    _ => Atomics::Card(CardId(device.context.raw.addr().get())),
                },
                software_device: limits.is_soft_roce() || limits.is_soft_iwarp(),
                ..Abilities::frames_only(0)
            },
            promised: false,
            failure: None,
            narrow_packets: if own.credits > FIRST_WINDOW { NARROW_PACKETS } else { 0 },
            wide_receives: wide_receives.min(receives),
            until_bulk_window: bulk_packets,
            until_long_ring: bulk_packets,
            immediates: false,
            nudge: None,
            needs_attention: false,
            buffers,
            probe,
        };
        (0..link.buffers.receives())
            .try_for_each(|index| link.post_receive(index))
            .map_err(|error| (None, error))?;
        Ok(link)
    }

    /// What this end says in its connect or accept.
    pub fn private_data(&self) -> Vec<u8> {
        let word = self.probe.as_ref().map(|probe| probe.own.encode());
        [&self.own.encode()[..], &word.unwrap_or_default()].concat()
    }

    /// Takes in the peer's private data, which starts with `peer`.
    pub fn meet(&mut self, peer: QueueSetup, private_data: &[u8]) {
        if let Some(probe) = &mut self.probe {
            probe.peer = private_data.get(peer.encode().len()..).and_then(Word::decode);
        }
        self.credits = Credits::new(self.own.credits, peer.credits);
        let payload_bytes = peer.message_buffer_bytes.min(self.own.message_buffer_bytes);
        (self.abilities.payload_bytes, self.abilities.chunk_bytes) = (payload_bytes, payload_bytes);
        self.immediates = self.own.immediates && peer.immediates;
    }

    /// A Soft-iWARP server overlooks what arrives just behind its accept, until more comes. So a
    /// client on that device keeps writing nothing until it has heard from the server.
    pub fn nudge_until_heard(&mut self) -> Result<()> {
        if self.queue.device.context.limits.is_soft_iwarp() {
            let ticker = self.nudge.insert(Ticker::stopped()?);
            ticker.include(self.queue.id.interest())?;
            ticker.tick_every(NUDGE_PERIOD);
            self.needs_attention = true;
        }
        Ok(())
    }

    #[inline]
    fn post_receive(&mut self, index: usize) -> Result<()> {
        let buffer = self.buffers.receive_element(index);
        // SAFETY: the buffer is ours, outlives the queue, and is not read until its completion.
        unsafe { self.queue.post_receive(RECEIVE | index as u64, buffer) }
    }

    #[inline]
    fn can_open(&self, payload_bytes: usize) -> bool {
        self.credits.available() > 0
            && (self.sender.has_slot() || self.promised)
            && self.buffers.fits(packet_bytes(payload_bytes))
    }

    #[inline(always)]
    fn close_packet(&mut self) {
        #[inline(never)]
        fn close(link: &mut VerbsLink) {
            let packet = link.buffers.close(link.credits.take_owed());
            // SAFETY: the buffers keep the packet until they are freed to its end.
            unsafe { link.sender.stage_packet(packet, &link.queue) };
        }
        if self.buffers.open_bytes() > 0 {
            close(self);
        }
    }

    #[inline(always)]
    fn open_packet(&mut self) {
        self.credits.spend();
        self.buffers.open();
        self.promised = false;
    }

    /// Posts what is staged, and the open packet.
    #[inline(never)]
    fn ring(&mut self) {
        self.close_packet();
        let outcome = self.sender.ring(&mut self.queue);
        self.note(outcome);
    }

    #[inline(never)]
    fn send_and_flush(&mut self, head: &Head, payload: Raw<'_>) -> bool {
        let sent = self.send(head, payload);
        self.flush();
        sent
    }

    /// Polls until there are completions, so many times at most, and delivers them.
    #[inline(never)]
    fn poll_up_to(&mut self, mut polls: usize, sink: &mut dyn Sink) -> Result<bool, CloseReason> {
        let mut count = 0;
        while count == 0 && polls > 0 {
            (count, polls) = (self.queue.poll().map_err(lost)?, polls - 1);
        }
        for index in 0..count {
            let completion = self.queue.completion(index);
            match completion.status {
                sys::IBV_WC_SUCCESS if completion.wr_id & RECEIVE != 0 => {
                    self.on_receive(index, sink)?
                }
                sys::IBV_WC_SUCCESS => self.on_send(index, sink),
                status => return Err(self.on_failure(status)),
            }
        }
        if self.needs_attention {
            self.attend(count)?;
        }
        Ok(count > 0)
    }

    #[cold]
    fn attend(&mut self, polled: usize) -> Result<(), CloseReason> {
        if let Some(ticker) = &self.nudge {
            if (0..polled).any(|index| self.queue.completion(index).wr_id & RECEIVE != 0) {
                ticker.tick_every(Duration::ZERO);
                self.needs_attention = self.failure.is_some();
            } else if ticker.take_tick() && self.sender.has_slot() {
                self.close_packet();
                self.sender.stage_empty_write();
                self.ring();
            }
        }
        self.failure.clone().filter(|_| polled == 0).map_or(Ok(()), Err)
    }

    /// The key to the local bytes of `extents`, what keeps it valid, and the flags of the last request.
    fn describe_transfer(
        &self,
        span: &Span,
        extents: &[Extent],
        reads: bool,
    ) -> Result<Result<(u32, Purpose, u32), Posted>> {
        let domain = &self.queue.domain;
        // An iWARP read arrives as a remote write, so its target gets that right for the time.
        let needs_own = reads && domain.context.limits.iwarp;
        let whole = match extents {
            [only] if !reads && only.len as usize <= self.queue.inline_bytes => {
                return Ok(Ok((0, Purpose::Inline { _span: span.clone() }, sys::IBV_SEND_INLINE)));
            }
            _ if needs_own => Whole::Unkept,
            _ => Registered::whole(domain, span, Some(&self.pool))?,
        };
        let memory = match (whole, extents) {
            (Whole::Registered(memory), _) => memory,
            (Whole::Later, _) => return Ok(Err(Posted::Later)),
            (Whole::Unkept, [only]) => {
                let part = span.slice(only.local..only.local + only.len as usize)?;
                Registered::exactly(
                    domain,
                    part,
                    u32::from(needs_own) * sys::IBV_ACCESS_REMOTE_WRITE,
                    &self.pool,
                )?
            }
            (Whole::Unkept, _) => return Ok(Err(Posted::TooMany)),
        };
        Ok(Ok((memory.mr.lkey, Purpose::Transfer { _memory: memory }, 0)))
    }

    #[inline(always)]
    fn on_receive(&mut self, polled: usize, sink: &mut dyn Sink) -> Result<(), CloseReason> {
        let completion = self.queue.completion(polled);
        let index = (completion.wr_id & !RECEIVE) as usize;
        let (took_credit, bytes) = if completion.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM {
            // SAFETY: this opcode makes `imm_data` the valid member.
            sink.immediate(u32::from_be(unsafe { completion.__bindgen_anon_1.imm_data }))?;
            (true, packet_bytes(1))
        } else {
            let packet = self.buffers.received(index, completion.byte_len as usize);
            let header: [u8; PACKET_HEADER_BYTES] =
                packet.first().ok_or_else(|| Malformed::new("a packet has no header"))?;
            self.credits.regain(returned_credits(header))?;
            sink.packet(packet.skip(PACKET_HEADER_BYTES))?;
            (packet.len() > PACKET_HEADER_BYTES, packet.len())
        };
        self.post_receive(index).map_err(lost)?;
        if took_credit {
            self.credits.owe()?;
        }
        if self.narrow_packets > 0 || bytes > self.abilities.payload_bytes / 2 {
            self.widen_if_busy(bytes)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn widen_if_busy(&mut self, bytes: usize) -> Result<(), CloseReason> {
        let bulk = self.narrow_packets == 0;
        let receives = if bulk {
            if !count_down(&mut self.until_bulk_window) {
                return Ok(());
            }
            self.own.credits as usize + RESERVED_RECEIVES
        } else {
            let is_due = bytes > packet_bytes(0) && count_down(&mut self.narrow_packets);
            if !is_due && !self.credits.peer_has_none() {
                return Ok(());
            }
            self.narrow_packets = 0;
            self.wide_receives
        };
        match self.buffers.widen(&self.queue.domain, &self.pool, receives, bulk) {
            Ok(mut new) => {
                new.try_for_each(|index| self.post_receive(index)).map_err(lost)?;
                self.credits.widen((self.buffers.receives() - RESERVED_RECEIVES) as u32);
            }
            Err(error) => {
                crate::effects::log!(warn, "a connection keeps a narrow receive window: {error}")
            }
        }
        Ok(())
    }

    /// A large frame has found no room.
    #[cold]
    fn lengthen_ring_if_busy(&mut self) {
        if count_down(&mut self.until_long_ring)
            && let Err(error) = self.buffers.lengthen_ring(&self.queue.domain, &self.pool)
        {
            crate::effects::log!(warn, "a connection keeps a short send ring: {error}");
        }
    }

    #[inline(never)]
    fn on_send(&mut self, polled: usize, sink: &mut dyn Sink) {
        self.sender.complete(self.queue.completion(polled));
        while let Some(purpose) = self.sender.retire() {
            match purpose {
                Purpose::Packets { end } => self.buffers.free_to(end),
                Purpose::Transfer { .. } | Purpose::Inline { .. } => {
                    drop(purpose);
                    sink.completed(0);
                }
                Purpose::Atomic { slot } => sink.completed(self.buffers.result(slot)),
                Purpose::Invalidate(region) => {
                    self.keys.closed(region);
                    sink.withdrawn(region);
                }
            }
        }
    }

    #[cold]
    fn on_failure(&mut self, status: sys::ibv_wc_status) -> CloseReason {
        self.read_events();
        // SAFETY: `ibv_wc_status_str` returns a static string for any number.
        let name = unsafe { text(api().ibv_wc_status_str(status)) };
        let reason = match status {
            _ if self.failure == Some(CloseReason::DeviceRemoved) => CloseReason::DeviceRemoved,
            sys::IBV_WC_REM_ACCESS_ERR | sys::IBV_WC_REM_INV_REQ_ERR => {
                CloseReason::AccessRefused(name)
            }
            sys::IBV_WC_WR_FLUSH_ERR => {
                self.failure.take().or_else(|| self.queue.device_reason()).unwrap_or_else(|| {
                    CloseReason::Lost(
                        "the queue pair failed, as when it refuses an access or its port goes down"
                            .into(),
                    )
                })
            }
            _ => CloseReason::Lost(name),
        };
        self.needs_attention = true;
        self.failure.insert(reason).clone()
    }

    fn read_events(&mut self) {
        while let Some(event) = self.queue.id.next_event() {
            let reason = match event.kind {
                sys::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    self.needs_attention = true;
                    return self.failure = Some(CloseReason::DeviceRemoved);
                }
                sys::RDMA_CM_EVENT_DISCONNECTED => "it disconnected, or its process ended".into(),
                sys::RDMA_CM_EVENT_REJECTED
                | sys::RDMA_CM_EVENT_CONNECT_ERROR
                | sys::RDMA_CM_EVENT_UNREACHABLE => event.describe(),
                _ => continue,
            };
            self.end(CloseReason::Lost(reason));
        }
    }

    /// Notes the first failure. What the device has reported is the cause of anything else.
    fn end(&mut self, reason: CloseReason) {
        self.failure.get_or_insert_with(|| self.queue.device_reason().unwrap_or(reason));
        self.needs_attention = true;
    }

    #[inline(always)]
    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.fail(error);
        }
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        self.read_events();
        self.end(lost(error));
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        if !self.queue.destroy(|| self.keys.free_windows()) {
            std::mem::forget(std::mem::take(&mut self.keys));
            self.sender.leak();
            self.buffers.leak();
            std::mem::forget(self.probe.take());
        }
        if self.queue.domain.scope == Scope::Connection {
            registrations::close(&self.queue.domain);
        }
    }
}

/// Soft-RoCE is too slow to gain, and queues of that size would take a third more memory.
fn takes_bulk(settings: &Settings, device: &Limits) -> bool {
    settings.receive_queue_depth.is_none() && !device.is_soft_roce()
}

/// Says whether `left` has just reached 0.
fn count_down(left: &mut u32) -> bool {
    std::mem::replace(left, left.saturating_sub(1)) == 1
}

#[cold]
fn lost(error: Error) -> CloseReason {
    CloseReason::Lost(error.to_string())
}

impl Link for VerbsLink {
    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn send(&mut self, head: &Head, payload: Raw<'_>) -> bool {
        assert!(payload.len() <= self.abilities.payload_bytes);
        let grown = self.buffers.open_bytes() + HEADER_BYTES + payload.len();
        if self.buffers.open_bytes() == 0
            || grown > packet_bytes(self.abilities.payload_bytes)
            || !self.buffers.fits(grown)
        {
            self.close_packet();
            if !self.can_open(payload.len()) {
                if payload.len() > self.abilities.payload_bytes / 2 {
                    self.lengthen_ring_if_busy();
                }
                return false;
            }
            self.open_packet();
        }
        self.buffers.append(head, payload);
        true
    }

    fn has_room(&mut self, payload_bytes: usize) -> bool {
        self.close_packet();
        self.promised = self.can_open(payload_bytes);
        self.promised
    }

    fn send_last(&mut self, head: &Head, payload: Raw<'_>) -> bool {
        let is_alone = self.buffers.open_bytes() == 0 && self.sender.is_clear();
        if !(is_alone
            && payload.len() <= self.abilities.payload_bytes
            && self.can_open(payload.len()))
        {
            return self.send_and_flush(head, payload);
        }
        self.open_packet();
        self.buffers.append(head, payload);
        let packet = self.buffers.close(self.credits.take_owed());
        // SAFETY: the sender is clear, and the buffers keep the packet until they are freed to its end.
        let outcome = unsafe { self.sender.post_packet(packet, &mut self.queue) };
        self.note(outcome);
        true
    }

    fn flush(&mut self) {
        if self.buffers.open_bytes() == 0
            && self.credits.must_travel_alone()
            && self.buffers.fits(PACKET_HEADER_BYTES)
        {
            self.buffers.open();
        }
        if self.buffers.open_bytes() > 0 || self.sender.has_staged() {
            self.ring();
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, CloseReason> {
        self.poll_up_to(1, sink)
    }

    fn poll_patiently(&mut self, sink: &mut dyn Sink) -> Result<bool, CloseReason> {
        self.poll_up_to(PATIENT_POLLS, sink)
    }

    fn arm(&mut self, _: bool) {
        let outcome = self.queue.arm();
        self.note(outcome);
    }

    fn disarm(&mut self) {
        // If both have news, the next sleep ends at once and reads the other.
        if !self.queue.take_event() {
            self.read_events();
        }
    }

    fn interests(&self) -> Interests {
        let news = self.nudge.as_ref().map_or(self.queue.id.interest(), Ticker::interest);
        self.queue.interest().into_iter().chain([news]).collect()
    }

    fn attach(&mut self, waker: &Waker) -> Option<SharedInterest> {
        self.queue.attach(waker)
    }

    fn is_covered(&self) -> bool {
        self.queue.is_covered()
    }

    fn reaches(&mut self, _: Serial, right: Access) -> bool {
        match right {
            Access::ATOMIC => self.abilities.atomics != Atomics::None,
            Access::WRITE => self.probe.as_ref().is_none_or(|probe| probe.peer.is_some()),
            _ => true,
        }
    }

    fn room_for_work(&mut self, of_list: bool) -> usize {
        self.close_packet();
        self.sender.room_for_work(of_list)
    }

    fn takes_immediate(&self) -> bool {
        self.immediates && self.credits.available() > 0
    }

    fn post(&mut self, Work { action, extents, .. }: Work<'_>) -> Result<Posted> {
        let (last, leaders) = extents.split_last().expect("work has an extent");
        let (remote_addr, rkey) = (last.addr, last.key);
        let mut request = sys::ibv_send_wr::default();
        request.wr.rdma = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr, rkey };
        let (buffer, purpose);
        (request.opcode, (buffer, purpose, request.send_flags)) = match action {
            Action::Read { into: span } | Action::Write { from: span, .. } => {
                let reads = matches!(action, Action::Read { .. });
                let (lkey, purpose, flags) = match self.describe_transfer(span, extents, reads)? {
                    Ok(described) => described,
                    Err(refusal) => return Ok(refusal),
                };
                let mut opcode = if reads { sys::IBV_WR_RDMA_READ } else { sys::IBV_WR_RDMA_WRITE };
                let start = span.start().expose_provenance() as u64;
                // SAFETY: the extents lie in the span, which the purpose holds.
                unsafe { self.sender.stage_leaders(opcode, (start, lkey), leaders) };
                if let Action::Write { immediate: Some(value), .. } = action {
                    (opcode, request.__bindgen_anon_1.imm_data) =
                        (sys::IBV_WR_RDMA_WRITE_WITH_IMM, value.to_be());
                    self.credits.spend();
                }
                (
                    opcode,
                    (
                        sys::ibv_sge { addr: start + last.local as u64, length: last.len, lkey },
                        purpose,
                        flags,
                    ),
                )
            }
            Action::Atomic(update) => {
                let (opcode, compare_add, swap) = match update {
                    Atomic::FetchAdd(addend) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, addend, 0),
                    Atomic::CompareSwap { expected, new } => {
                        (sys::IBV_WR_ATOMIC_CMP_AND_SWP, expected, new)
                    }
                };
                request.wr.atomic = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
                    remote_addr,
                    compare_add,
                    swap,
                    rkey,
                };
                let slot = self.sender.next_slot();
                (opcode, (self.buffers.result_element(slot), Purpose::Atomic { slot }, 0))
            }
        };
        let writes = matches!(action, Action::Write { .. });
        let probe = self.probe.as_ref().filter(|_| writes).and_then(Probe::read);
        // SAFETY: the purpose holds the local span, and all else lands in memory of the link's.
        unsafe { self.sender.stage_work(request, buffer, purpose, probe, !leaders.is_empty()) };
        Ok(Posted::Pending)
    }

    fn address(&self, span: &Span) -> u64 {
        span.start().expose_provenance() as u64
    }

    fn register(&mut self, span: &Span) -> bool {
        matches!(
            Registered::whole(&self.queue.domain, span, Some(&self.pool)),
            Ok(Whole::Registered(_))
        )
    }

    fn expose(
        &mut self,
        region: Serial,
        span: &Span,
        access: Access,
    ) -> Result<Option<link::Keys>> {
        let Some((keys, binds)) =
            self.keys.open(&self.queue.domain, &self.pool, region, span, access)?
        else {
            return Ok(None);
        };
        // When Soft-RoCE resends a lost packet it repeats the binds behind it, and a second bind
        // fails the queue pair.
        let alone = self.queue.device.context.limits.is_soft_roce();
        for bind in binds {
            self.close_packet();
            // SAFETY: `keys` holds the window and its memory until the invalidation has completed.
            unsafe { self.sender.stage_bind(bind, alone) };
        }
        Ok(Some(keys))
    }

    fn withdraw(&mut self, region: Serial, confirmed: bool) -> Withdrawal {
        match self.keys.close(region, confirmed) {
            Closing::Done => return Withdrawal::Done,
            Closing::After(invalidations) => {
                self.close_packet();
                // SAFETY: as in `expose`.
                unsafe { self.sender.stage_invalidations(&invalidations, region) };
            }
            // The key works on this connection alone, so ending that ends the access.
            Closing::Failed => {
                self.end(CloseReason::Lost("a key could not be revoked in any other way".into()));
                self.queue.stop();
            }
        }
        Withdrawal::Pending
    }

    fn credits(&self) -> Option<u32> {
        Some(self.credits.available())
    }
}
