//! A link over one reliable queue pair. Frames that are queued together share a SEND.
#![allow(unsafe_code)]

use super::buffers::{Buffers, packet_bytes};
use super::cm::Id;
use super::credits::{Credits, FIRST_WINDOW, RESERVED_RECEIVES};
use super::domain::Scope;
use super::keys::{Closing, Keys};
use super::library::{api, text};
use super::probe::{Probe, Word};
use super::queue::Queue;
use super::registrations::{self, Registered};
use super::registry::OpenDevice;
use super::sender::{Purpose, Sender};
use super::sys;
use super::ticker::Ticker;
use crate::error::{CloseReason, Error, ErrorKind, Result};
use crate::link::{
    self, Abilities, Atomics, Interests, Link, Local, Posted, Sink, Withdrawal, Work,
};
use crate::memory::{CardId, Pool, Raw, Span};
use crate::settings::Settings;
use crate::wire::{
    Access, Atomic, HEADER_BYTES, Head, Malformed, PACKET_HEADER_BYTES, QueueSetup, Serial, Target,
    returned_credits,
};
use std::time::Duration;

/// Marks the `wr_id` of a receive. After a failure, nothing else tells it from a send.
const RECEIVE: u64 = 1 << 63;
const WORK_BYTES: usize = 1 << 20;
const PATIENT_POLLS: usize = 16;
/// The window is widened when the peer has used it up, or has sent this many packets with a payload.
const NARROW_PACKETS: u32 = 64;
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
    /// See [`VerbsLink::nudge_until_heard`].
    nudge: Option<Ticker>,
    /// There is a failure to report, or a peer to nudge.
    needs_attention: bool,
}

impl VerbsLink {
    /// Builds the queues and posts the receives. On failure the id comes back if it still exists.
    pub fn new(id: Id, settings: &Settings) -> Result<VerbsLink, (Option<Id>, Error)> {
        let prepare = || {
            let device = OpenDevice::of(&id)?;
            let (domain, limits) = (device.domain_for_connection()?, &device.context.limits);
            let most = limits.attributes.max_qp_wr.min(limits.attributes.max_cqe / 2) as usize;
            let sends = settings.send_queue_depth.min(most - Sender::spare_slots(limits.iwarp));
            let receives = (settings.receive_queue_depth + RESERVED_RECEIVES).min(most);
            let buffers = Buffers::new(&domain, settings, sends, receives)?;
            let probe = limits.iwarp.then(|| Probe::new(&domain, &settings.pool)).transpose()?;
            Ok((device, domain, sends, receives, buffers, probe))
        };
        let (device, domain, sends, receives, buffers, probe) = match prepare() {
            Ok(parts) => parts,
            Err(error) => return Err((Some(id), error)),
        };
        let (limits, has_windows) = (&device.context.limits, domain.scope == Scope::Device);
        let slots = sends + Sender::spare_slots(limits.iwarp);
        let queue = Queue::create(id, domain, device.clone(), slots, receives)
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
                // On iWARP each read needs a registration of its own, which costs more than a copy.
                device_reads: !limits.iwarp,
                atomics: match limits.attributes.atomic_cap {
                    sys::IBV_ATOMIC_NONE => Atomics::None,
                    sys::IBV_ATOMIC_GLOB => Atomics::Coherent,
                    _ => Atomics::Card(CardId(device.context.raw.addr().get())),
                },
                has_windows,
                software_device: limits.is_soft_roce() || limits.is_soft_iwarp(),
                ..Abilities::frames_only(0)
            },
            promised: false,
            failure: None,
            narrow_packets: if own.credits > FIRST_WINDOW { NARROW_PACKETS } else { 0 },
            nudge: None,
            needs_attention: false,
            buffers,
            probe,
        };
        link.buffers
            .first_receives()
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
        self.abilities.immediates = self.own.immediates && peer.immediates;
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
    fn stage_packet(&mut self) {
        let packet = self.buffers.close(self.credits.take_owed());
        let inline = packet.element.length as usize <= self.queue.inline_bytes;
        // SAFETY: the buffers keep the packet until they are freed to its end.
        unsafe { self.sender.stage_packet(packet, u32::from(inline) * sys::IBV_SEND_INLINE) };
    }

    #[inline(always)]
    fn close_packet(&mut self) {
        #[inline(never)]
        fn close(link: &mut VerbsLink) {
            link.stage_packet();
        }
        if self.buffers.open_bytes() > 0 {
            close(self);
        }
    }

    /// Posts what is staged, and the open packet.
    #[inline(always)]
    fn ring(&mut self) {
        if self.buffers.open_bytes() > 0 {
            self.stage_packet();
        }
        let outcome = self.sender.ring(&mut self.queue);
        self.note(outcome);
    }

    /// Delivers the completions that the last poll took.
    #[inline(never)]
    fn deliver(&mut self, count: usize, sink: &mut dyn Sink) -> Result<bool, CloseReason> {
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

    fn describe_transfer(
        &self,
        local: Local<'_>,
        reads: bool,
    ) -> Result<(sys::ibv_sge, Purpose, u32)> {
        let (domain, Local { span, offset, len }) = (&self.queue.domain, local);
        let exactly = |rights| {
            Registered::exactly(domain, span.slice(offset..offset + len)?, rights, &self.pool)
        };
        // An iWARP read arrives as a remote write, so its target gets that right for the time.
        let memory = match reads && domain.context.limits.iwarp {
            true => exactly(sys::IBV_ACCESS_REMOTE_WRITE)?,
            false if !reads && len <= self.queue.inline_bytes => {
                let purpose = Purpose::Inline { _span: span.clone() };
                return Ok((element(local, 0), purpose, sys::IBV_SEND_INLINE));
            }
            false => Registered::whole(domain, span, &self.pool)?.map_or_else(|| exactly(0), Ok)?,
        };
        Ok((element(local, memory.mr.lkey), Purpose::Transfer { _memory: memory, bytes: len }, 0))
    }

    #[inline(always)]
    fn on_receive(&mut self, polled: usize, sink: &mut dyn Sink) -> Result<(), CloseReason> {
        let completion = self.queue.completion(polled);
        let index = (completion.wr_id & !RECEIVE) as usize;
        let (took_credit, has_payload) = if completion.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM {
            // SAFETY: this opcode makes `imm_data` the valid member.
            sink.immediate(u32::from_be(unsafe { completion.__bindgen_anon_1.imm_data }))?;
            (true, true)
        } else {
            let packet = self.buffers.received(index, completion.byte_len as usize);
            let header: [u8; PACKET_HEADER_BYTES] =
                packet.first().ok_or_else(|| Malformed::new("a packet has no header"))?;
            self.credits.regain(returned_credits(header))?;
            sink.packet(packet.skip(PACKET_HEADER_BYTES))?;
            (packet.len() > PACKET_HEADER_BYTES, packet.len() > packet_bytes(0))
        };
        self.post_receive(index).map_err(lost)?;
        if took_credit {
            self.credits.owe()?;
        }
        if self.narrow_packets > 0 {
            self.widen_if_busy(has_payload)?;
        }
        Ok(())
    }

    #[cold]
    fn widen_if_busy(&mut self, has_payload: bool) -> Result<(), CloseReason> {
        self.narrow_packets -= u32::from(has_payload);
        if self.narrow_packets > 0 && !self.credits.peer_has_none() {
            return Ok(());
        }
        self.narrow_packets = 0;
        match self.buffers.widen(&self.queue.domain, &self.pool) {
            Ok(mut receives) => {
                receives.try_for_each(|index| self.post_receive(index)).map_err(lost)?;
                self.credits.widen(self.own.credits);
            }
            Err(error) => tracing::warn!("a connection keeps a narrow receive window: {error}"),
        }
        Ok(())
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

fn element(local: Local<'_>, lkey: u32) -> sys::ibv_sge {
    let addr = local.raw().as_ptr().expose_provenance() as u64;
    sys::ibv_sge { addr, length: local.len as u32, lkey }
}

#[cold]
fn lost(error: Error) -> CloseReason {
    CloseReason::Lost(error.to_string())
}

impl Link for VerbsLink {
    fn abilities(&self) -> Abilities {
        self.abilities
    }

    #[inline(always)]
    fn send(&mut self, head: &Head, payload: Raw<'_>) -> bool {
        assert!(payload.len() <= self.abilities.payload_bytes);
        let grown = self.buffers.open_bytes() + HEADER_BYTES + payload.len();
        if self.buffers.open_bytes() == 0
            || grown > packet_bytes(self.abilities.payload_bytes)
            || !self.buffers.fits(grown)
        {
            self.close_packet();
            if !self.can_open(payload.len()) {
                return false;
            }
            self.credits.spend();
            self.buffers.open();
            self.promised = false;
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
        let sent = self.send(head, payload);
        match sent {
            true => self.ring(),
            false => self.flush(),
        }
        sent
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

    #[inline(always)]
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, CloseReason> {
        match self.queue.poll().map_err(lost)? {
            0 if !self.needs_attention => Ok(false),
            count => self.deliver(count, sink),
        }
    }

    fn poll_patiently(&mut self, sink: &mut dyn Sink) -> Result<bool, CloseReason> {
        for _ in 1..PATIENT_POLLS {
            if self.poll(sink)? {
                return Ok(true);
            }
        }
        self.poll(sink)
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
        [self.queue.interest(), news].into()
    }

    fn reaches(&mut self, _: Serial, right: Access) -> bool {
        match right {
            Access::ATOMIC => self.abilities.atomics != Atomics::None,
            Access::WRITE => self.probe.as_ref().is_none_or(|probe| probe.peer.is_some()),
            _ => true,
        }
    }

    fn post(&mut self, work: Work<'_>, target: &Target) -> Result<Posted> {
        self.close_packet();
        let signals = matches!(work, Work::Write { immediate: Some(_), .. });
        if !self.sender.takes_work() || (signals && self.credits.available() == 0) {
            return Ok(Posted::Full);
        }
        let (remote_addr, rkey) = (target.addr, target.key);
        let mut request = sys::ibv_send_wr::default();
        request.wr.rdma = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr, rkey };
        let (buffer, purpose);
        (request.opcode, (buffer, purpose, request.send_flags)) = match work {
            Work::Read { into } => (sys::IBV_WR_RDMA_READ, self.describe_transfer(into, true)?),
            Work::Write { from, immediate: None } => {
                (sys::IBV_WR_RDMA_WRITE, self.describe_transfer(from, false)?)
            }
            Work::Write { from, immediate: Some(value) } => {
                let described = self.describe_transfer(from, false)?;
                request.__bindgen_anon_1.imm_data = value.to_be();
                self.credits.spend();
                (sys::IBV_WR_RDMA_WRITE_WITH_IMM, described)
            }
            Work::Atomic(update) => {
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
        let writes = matches!(work, Work::Write { .. });
        let probe = self.probe.as_ref().filter(|_| writes).and_then(Probe::read);
        // SAFETY: the purpose holds the local span, and all else lands in memory of the link's.
        unsafe { self.sender.stage_work(request, buffer, purpose, probe) };
        Ok(Posted::Pending)
    }

    fn address(&self, span: &Span) -> u64 {
        span.start().expose_provenance() as u64
    }

    fn register(&mut self, span: &Span) -> Result<()> {
        match Registered::whole(&self.queue.domain, span, &self.pool)? {
            Some(_) => Ok(()),
            None => Err(Error::new(ErrorKind::OutOfMemory, "no more registrations can be kept")),
        }
    }

    fn expose(&mut self, region: Serial, span: &Span, access: Access) -> Result<link::Keys> {
        let (keys, binds) = self.keys.open(&self.queue.domain, &self.pool, region, span, access)?;
        // When Soft-RoCE resends a lost packet it repeats the binds behind it, and a second bind
        // fails the queue pair.
        let alone = self.queue.device.context.limits.is_soft_roce();
        for bind in binds {
            self.close_packet();
            // SAFETY: `keys` holds the window and its memory until the invalidation has completed.
            unsafe { self.sender.stage_bind(bind, alone) };
        }
        Ok(keys)
    }

    fn withdraw(&mut self, region: Serial) -> Withdrawal {
        match self.keys.close(region) {
            Closing::Done => return Withdrawal::Done,
            Closing::After(invalidations) => {
                self.close_packet();
                // SAFETY: as in `expose`.
                unsafe { self.sender.stage_invalidations(&invalidations, region) };
            }
            // The key works on this connection alone, so ending that ends the access.
            Closing::Failed => {
                self.end(CloseReason::Lost("the RDMA device would not revoke a key".into()));
                self.queue.stop();
            }
        }
        Withdrawal::Pending
    }

    fn credits(&self) -> Option<u32> {
        Some(self.credits.available())
    }
}
