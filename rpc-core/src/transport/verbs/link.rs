//! A link over one reliable queue pair. Frames that are queued together share a SEND.
#![allow(unsafe_code)]

use super::buffers::{Buffers, Packet, packet_bytes};
use super::cm::Id;
use super::credits::{Credits, RESERVED_RECEIVES};
use super::device::{Domain, query_port};
use super::keys::{Keys, device_rights};
use super::library::{api, text};
use super::queue::Queue;
use super::sender::{Purpose, Sender};
use super::sys;
use crate::error::{CloseReason, Error, Result};
use crate::link::{
    self, Abilities, Atomics, Interests, Link, Local, Posted, Sink, Withdrawal, Work,
};
use crate::memory::{CardId, Pool, Raw, Span};
use crate::settings::Settings;
use crate::wire::{
    Access, Atomic, HEADER_BYTES, Head, Key, Malformed, PACKET_HEADER_BYTES, QueueSetup, Serial,
    Target, returned_credits,
};

/// Marks the `wr_id` of a receive. After a failure, nothing else tells it from a send.
const RECEIVE: u64 = 1 << 63;
const WORK_BYTES: usize = 1 << 20;
const PATIENT_POLLS: usize = 16;

pub(super) struct VerbsLink {
    // The queue drops first, which ends the device's access to all the rest.
    pub queue: Queue,
    keys: Keys,
    sender: Sender,
    buffers: Buffers,
    pool: Pool,
    credits: Credits,
    pub own: QueueSetup,
    abilities: Abilities,
    /// [`Link::has_room`] has promised to take the next frame.
    promised: bool,
    /// Reported once the completion queue is empty.
    failure: Option<CloseReason>,
}

impl VerbsLink {
    /// Builds the queues and posts the receives. On failure the id comes back if it still exists.
    pub fn new(id: Id, settings: &Settings) -> Result<VerbsLink, (Option<Id>, Error)> {
        let prepare = || {
            let domain = Domain::of(&id)?;
            let device = &domain.limits.attributes;
            let most = device.max_qp_wr.min(device.max_cqe / 2) as usize;
            let sends = settings.send_queue_depth.min(most);
            let receives = (settings.receive_queue_depth + RESERVED_RECEIVES).min(most);
            // SAFETY: a domain's context stays open.
            let port = unsafe { query_port(domain.context, id.port()) }?;
            Ok((domain, sends, receives, port, Buffers::new(domain, settings, sends, receives)?))
        };
        let (domain, sends, receives, port, buffers) = match prepare() {
            Ok(parts) => parts,
            Err(error) => return Err((Some(id), error)),
        };
        let queue =
            Queue::create(id, domain, sends, receives).map_err(|(id, error)| (Some(id), error))?;
        let limits = &domain.limits;
        let own = QueueSetup {
            message_buffer_bytes: settings.message_buffer_bytes,
            credits: (receives - RESERVED_RECEIVES) as u32,
            // Some iWARP devices have them, but no attribute says which.
            immediates: !limits.iwarp,
        };
        let mut link = VerbsLink {
            queue,
            keys: Keys::default(),
            sender: Sender::new(sends),
            pool: settings.pool.clone(),
            credits: Credits::new(own.credits, 0),
            own,
            abilities: Abilities {
                work_bytes: WORK_BYTES.min(port.max_msg_sz as usize),
                // On iWARP each read needs a registration of its own, which costs more than a copy.
                device_reads: !limits.iwarp,
                atomics: match limits.attributes.atomic_cap {
                    sys::IBV_ATOMIC_NONE => Atomics::None,
                    sys::IBV_ATOMIC_GLOB => Atomics::Coherent,
                    _ => Atomics::Card(CardId(domain.context.addr().get())),
                },
                has_windows: limits.windows,
                software_device: limits.is_software(),
                ..Abilities::frames_only(0)
            },
            promised: false,
            failure: None,
            buffers,
        };
        (0..receives)
            .try_for_each(|index| link.post_receive(index))
            .map_err(|error| (None, error))?;
        Ok(link)
    }

    /// Takes in what the peer said about its queues.
    pub fn meet(&mut self, peer: QueueSetup) {
        self.credits = Credits::new(self.own.credits, peer.credits);
        let payload_bytes = peer.message_buffer_bytes.min(self.own.message_buffer_bytes);
        (self.abilities.payload_bytes, self.abilities.chunk_bytes) = (payload_bytes, payload_bytes);
        self.abilities.immediates = self.own.immediates && peer.immediates;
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

    /// Finishes the open packet, and returns it with the flags of its SEND.
    #[inline(always)]
    fn finish_packet(&mut self) -> (Packet, u32) {
        let packet = self.buffers.close(self.credits.take_owed());
        let inline = packet.element.length as usize <= self.queue.inline_bytes;
        (packet, u32::from(inline) * sys::IBV_SEND_INLINE)
    }

    #[inline(always)]
    fn close_packet(&mut self) {
        if self.buffers.open_bytes() > 0 {
            self.stage_packet();
        }
    }

    #[inline(never)]
    fn stage_packet(&mut self) {
        let (Packet { element, end, heavy }, send_flags) = self.finish_packet();
        let request =
            sys::ibv_send_wr { opcode: sys::IBV_WR_SEND, send_flags, ..Default::default() };
        // SAFETY: the buffers keep the packet until they are freed to its end.
        unsafe { self.sender.stage(request, element, Purpose::Packet { end }, heavy) };
    }

    /// Posts the open packet, and whatever is staged before it.
    #[inline(always)]
    fn post_packet(&mut self) {
        if !self.sender.is_clear() {
            self.stage_packet();
            return self.post_staged();
        }
        let (packet, send_flags) = self.finish_packet();
        // SAFETY: the buffers keep the packet until they are freed to its end.
        let outcome = unsafe { self.sender.post_packet(&mut self.queue, packet, send_flags) };
        self.note(outcome);
    }

    #[inline(never)]
    fn post_staged(&mut self) {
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
                sys::IBV_WC_SUCCESS => self.on_send(completion.wr_id, sink),
                status => return Err(self.on_failure(status)),
            }
        }
        match &self.failure {
            Some(reason) if count == 0 => Err(reason.clone()),
            _ => Ok(count > 0),
        }
    }

    fn stage_key_request(&mut self, request: sys::ibv_send_wr, purpose: Purpose) {
        self.close_packet();
        // SAFETY: `keys` holds the window and its memory until the invalidation has completed.
        unsafe { self.sender.stage(request, sys::ibv_sge::default(), purpose, false) };
    }

    fn describe_transfer(
        &self,
        local: Local<'_>,
        reads: bool,
    ) -> Result<(sys::ibv_sge, Purpose, u32)> {
        let (domain, start) = (self.queue.domain, local.raw().as_ptr().cast_mut());
        let inline = !reads && local.len <= self.queue.inline_bytes;
        let writable = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_WRITE;
        // An iWARP read arrives as a remote write, so its target gets that right for the time.
        // SAFETY: the purpose holds the span for longer than the registration.
        let target = (reads && domain.limits.iwarp)
            .then(|| unsafe { domain.register(start, local.len, writable) });
        let target = target.transpose()?;
        let lkey = match &target {
            Some(mr) => mr.local().lkey,
            None if inline => 0,
            None => domain.local_key(local.span.block(), &self.pool)?.lkey,
        };
        let buffer =
            sys::ibv_sge { addr: start.expose_provenance() as u64, length: local.len as u32, lkey };
        let purpose =
            Purpose::Transfer { _target: target, _span: local.span.clone(), bytes: local.len };
        Ok((buffer, purpose, u32::from(inline) * sys::IBV_SEND_INLINE))
    }

    #[inline(always)]
    fn on_receive(&mut self, polled: usize, sink: &mut dyn Sink) -> Result<(), CloseReason> {
        let completion = self.queue.completion(polled);
        let index = (completion.wr_id & !RECEIVE) as usize;
        let took_credit = if completion.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM {
            // SAFETY: this opcode makes `imm_data` the valid member.
            sink.immediate(u32::from_be(unsafe { completion.__bindgen_anon_1.imm_data }))?;
            true
        } else {
            let packet = self.buffers.received(index, completion.byte_len as usize);
            let header: [u8; PACKET_HEADER_BYTES] =
                packet.first().ok_or_else(|| Malformed::new("a packet has no header"))?;
            self.credits.regain(returned_credits(header))?;
            sink.packet(packet.skip(PACKET_HEADER_BYTES))?;
            packet.len() > PACKET_HEADER_BYTES
        };
        self.post_receive(index).map_err(lost)?;
        if took_credit {
            self.credits.owe()?;
        }
        Ok(())
    }

    #[inline(never)]
    fn on_send(&mut self, wr_id: u64, sink: &mut dyn Sink) {
        while let Some(purpose) = self.sender.retire(wr_id) {
            match purpose {
                Purpose::Packet { end } => self.buffers.free_to(end),
                Purpose::Transfer { .. } => {
                    drop(purpose);
                    sink.completed(0);
                }
                Purpose::Atomic { slot } => sink.completed(self.buffers.result(slot)),
                Purpose::Bind | Purpose::Barrier => {}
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
            sys::IBV_WC_WR_FLUSH_ERR => self.failure.take().unwrap_or_else(|| {
                CloseReason::Lost(
                    "the queue pair failed, as it does when it refuses an access".into(),
                )
            }),
            _ => CloseReason::Lost(name),
        };
        self.failure.insert(reason).clone()
    }

    fn read_events(&mut self) {
        while let Some(event) = self.queue.id.next_event() {
            let reason = match event.kind {
                sys::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    return self.failure = Some(CloseReason::DeviceRemoved);
                }
                sys::RDMA_CM_EVENT_DISCONNECTED => "it disconnected, or its process ended".into(),
                sys::RDMA_CM_EVENT_REJECTED
                | sys::RDMA_CM_EVENT_CONNECT_ERROR
                | sys::RDMA_CM_EVENT_UNREACHABLE => event.describe(),
                _ => continue,
            };
            self.failure.get_or_insert(CloseReason::Lost(reason));
        }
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
        self.failure.get_or_insert(lost(error));
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        let id = self.queue.id.raw();
        let mut stopped = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        // SAFETY: the id and its queue pair are live. This fails only if the device is gone.
        unsafe { api().ibv_modify_qp((*id).qp, &mut stopped, sys::IBV_QP_STATE as _) };
        self.keys.free_windows();
    }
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
            true => self.post_packet(),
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
        if self.buffers.open_bytes() > 0 {
            self.post_packet();
        } else if self.sender.has_staged() {
            self.post_staged();
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, CloseReason> {
        match self.queue.poll().map_err(lost)? {
            0 if self.failure.is_none() => Ok(false),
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
        [self.queue.interest(), self.queue.id.interest()].into()
    }

    fn reaches(&mut self, _: Serial, right: Access) -> bool {
        right != Access::ATOMIC || self.abilities.atomics != Atomics::None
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
        // SAFETY: the purpose holds the local span, and an atomic's result lands in our own block.
        unsafe {
            self.sender.stage(request, buffer, purpose, buffer.length as usize >= WORK_BYTES / 4)
        };
        Ok(Posted::Pending)
    }

    fn address(&self, span: &Span) -> u64 {
        span.start().expose_provenance() as u64
    }

    fn register(&mut self, span: &Span) -> Result<()> {
        self.queue.domain.local_key(span.block(), &self.pool).map(drop)
    }

    fn expose(&mut self, region: Serial, span: &Span, access: Access) -> Result<link::Keys> {
        let rights = device_rights(access);
        if rights == 0 || span.len() == 0 {
            return Ok(link::Keys::new());
        }
        let (key, bind) = self.keys.open(self.queue.domain, &self.pool, region, span, rights)?;
        if let Some(bind) = bind {
            self.close_packet();
            // When Soft-RoCE resends a lost packet it repeats the binds behind it, and a second bind
            // fails the queue pair. It checks no key on an empty write, which serves as the barrier.
            if self.queue.domain.limits.is_soft_roce() && !self.sender.ends_in_bind() {
                let empty =
                    sys::ibv_send_wr { opcode: sys::IBV_WR_RDMA_WRITE, ..Default::default() };
                self.stage_key_request(empty, Purpose::Barrier);
            }
            self.stage_key_request(bind, Purpose::Bind);
        }
        Ok([Key { from: self.address(span), key }].into())
    }

    fn withdraw(&mut self, region: Serial) -> Withdrawal {
        let Some(invalidate) = self.keys.close(region) else { return Withdrawal::Done };
        self.stage_key_request(invalidate, Purpose::Invalidate(region));
        Withdrawal::Pending
    }

    fn credits(&self) -> Option<u32> {
        Some(self.credits.available())
    }
}
