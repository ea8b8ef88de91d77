//! The peer's calls and immediates.
//!
//! Every request gets exactly one last word: a whole reply, or the end of a large one.

use super::Session;
use super::arrival::{Arrival, Claim, Immediate, Incoming, Request, Ticket};
use super::caller::too_large;
use super::ops::{cancelled, timed_out};
use super::output::Step;
use crate::error::{CloseReason, Error, Result};
use crate::link::{Doorbell, Link};
use crate::memory::{Body, Message, Payload, Raw};
use crate::time::{Time, Timeout};
use crate::wire::{Frame, Malformed, Part, RequestKind, Rpc, Size, Slot, Verdict, clip};
use std::collections::VecDeque;
use std::task::Waker;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Idle,
    Arriving(RequestKind),
    /// Queued for its handler, or in it.
    Unanswered,
    Replying,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Cancelled,
    Expired,
}

#[derive(Default)]
struct Call {
    stage: Stage,
    turn: u32,
    one_way: bool,
    ending: Option<Ending>,
    deadline: Time,
    /// One for the handler, or one for each of the futures that it waits for at once.
    waiters: Vec<Waker>,
}

impl Call {
    #[inline(always)]
    fn claim(&self, slot: Slot, rpc: Rpc) -> Claim {
        let ticket = Ticket { slot, turn: self.turn };
        Claim { ticket, rpc, one_way: self.one_way, deadline: self.deadline }
    }
}

struct Reply {
    slot: Slot,
    verdict: Verdict,
    code: u32,
    body: Body,
    /// The position in the ordered lane that must have left first.
    after: u64,
}

#[derive(Default)]
pub(super) struct Callee {
    calls: Vec<Call>,
    pub busy_slots: usize,
    pub arrivals: VecDeque<Arrival>,
    replies: VecDeque<Reply>,
    /// Replies in `replies` and among the large messages.
    pub unsent_bytes: usize,
    /// It wraps.
    pub replies_sent: u32,
    /// New requests and streams are turned away.
    pub refuses: bool,
    /// Immediates that the peer has not been told are finished.
    pub open_immediates: usize,
    finished_immediates: usize,
}

impl Callee {
    #[inline(always)]
    fn queue(&mut self, claim: Claim, lends: bool, fill: impl FnOnce(&mut Request)) {
        self.calls[claim.ticket.slot.index()].stage = Stage::Unanswered;
        let mut incoming = Incoming::default();
        let request = &mut *incoming;
        (request.claim, request.lends) = (claim, lends);
        fill(request);
        self.arrivals.push_back(Arrival::Call(incoming));
    }

    pub fn has_replies(&self) -> bool {
        !self.replies.is_empty()
    }
}

impl Session {
    #[inline(always)]
    pub(super) fn on_request(
        &mut self,
        slot: Slot,
        kind: RequestKind,
        size: Size,
        deadline: Time,
        payload: Raw<'_>,
    ) -> Result<(), Malformed> {
        let call = match self.callee.calls.get_mut(slot.index()) {
            Some(call) if matches!(call.stage, Stage::Idle) => call,
            _ => self.new_slot(slot)?,
        };
        call.stage = Stage::Arriving(kind);
        (call.turn, call.one_way) = (call.turn.wrapping_add(1), kind.one_way);
        (call.ending, call.deadline) = (None, deadline);
        let claim = call.claim(slot, kind.rpc);
        self.callee.busy_slots += 1;
        self.ops.expire_by(deadline);
        match size {
            _ if self.callee.refuses => self.refuse_for_shutdown(slot),
            Size::Whole => self.callee.queue(claim, kind.lends, |it| it.message.append(payload)),
            Size::Announced(bytes) => {
                self.on_announcement(Part::Request(slot), bytes, payload, true)?
            }
        }
        Ok(())
    }

    /// Makes room for a slot that is used for the first time.
    #[cold]
    fn new_slot(&mut self, slot: Slot) -> Result<&mut Call, Malformed> {
        if slot.index() < self.callee.calls.len() {
            return Err(Malformed(format!("a request came for slot {}, which is busy", slot.0)));
        }
        if slot.index() >= self.own.call_slots {
            let most = self.own.call_slots;
            return Err(Malformed(format!("slot {} is not among the {most} granted", slot.0)));
        }
        self.callee.calls.resize_with(slot.index() + 1, Call::default);
        Ok(&mut self.callee.calls[slot.index()])
    }

    /// The last byte of a large request has come.
    pub(super) fn request_arrived(&mut self, slot: Slot, fill: impl FnOnce(&mut Request)) {
        let call = &self.callee.calls[slot.index()];
        if let Stage::Arriving(kind) = call.stage {
            self.callee.queue(call.claim(slot, kind.rpc), kind.lends, fill);
        }
    }

    /// Without a value, its data was denied, and no hook runs.
    pub(super) fn on_immediate(&mut self, value: Option<u32>) -> Result<(), Malformed> {
        if self.callee.open_immediates == self.own.call_slots {
            return Err(Malformed::new("more immediates came than slots were granted"));
        }
        self.callee.open_immediates += 1;
        match value {
            Some(value) => {
                self.callee.arrivals.push_back(Arrival::Immediate(Immediate(value as usize)))
            }
            None => self.finish_immediate(),
        }
        Ok(())
    }

    /// The hook for one immediate has finished.
    pub fn finish_immediate(&mut self) {
        self.callee.finished_immediates += 1;
        if self.callee.finished_immediates >= self.own.call_slots.div_ceil(2) {
            let finished = std::mem::take(&mut self.callee.finished_immediates);
            self.send_control(Frame::ImmediatesDone(finished as u32));
            self.active = true;
        }
    }

    #[inline]
    pub fn has_arrivals(&self) -> bool {
        !self.callee.arrivals.is_empty()
    }

    /// Whether a peer that does not read its replies has made us hold too many. It gets no more
    /// handlers until that has eased. Replies behind a write that waits for the peer's hooks do not
    /// count: those hooks may be waiting for ours in the same way.
    #[inline]
    fn is_clogged(&self) -> bool {
        self.callee.unsent_bytes > self.settings.message_budget_bytes / 16
            && (self.transfers.open_immediates < self.peer.call_slots
                || self.output.has_passed(self.output.last_write))
    }

    /// Whether [`Session::next_arrival`] has something, given room.
    pub fn has_startable(&self) -> bool {
        self.has_arrivals() && !self.is_clogged()
    }

    /// The next thing to run. Without `room` for another handler, calls are turned away, while
    /// what cannot be told so waits.
    #[inline(always)]
    pub fn next_arrival(&mut self, room: bool) -> Option<Arrival> {
        match self.callee.arrivals.front()? {
            Arrival::Call(incoming)
                if room
                    && self.callee.unsent_bytes == 0
                    && self.callee.calls[incoming.claim.ticket.slot.index()].ending.is_none() =>
            {
                self.callee.arrivals.pop_front()
            }
            _ => self.sift_arrivals(room),
        }
    }

    #[inline(never)]
    fn sift_arrivals(&mut self, room: bool) -> Option<Arrival> {
        while !self.is_clogged() {
            let Arrival::Call(incoming) = self.callee.arrivals.front()? else {
                return self
                    .callee
                    .arrivals
                    .pop_front_if(|it| room || !matches!(it, Arrival::Immediate(_)));
            };
            let (slot, one_way) = (incoming.claim.ticket.slot, incoming.claim.one_way);
            if self.callee.calls[slot.index()].ending.is_some() {
                self.drop_request(slot);
            } else if room || one_way {
                return self.callee.arrivals.pop_front_if(|_| room);
            } else {
                self.queue_text(
                    slot,
                    Verdict::Overloaded,
                    0,
                    "the peer is at its limit of handlers",
                );
            }
            self.callee.arrivals.pop_front();
        }
        None
    }

    pub(super) fn drop_request(&mut self, slot: Slot) {
        if self.callee.refuses {
            return self.refuse_for_shutdown(slot);
        }
        self.queue_text(
            slot,
            Verdict::Dropped,
            0,
            "the deadline passed before the handler started",
        );
    }

    #[cold]
    fn refuse_for_shutdown(&mut self, slot: Slot) {
        self.queue_text(slot, Verdict::ShuttingDown, 0, "the peer is shutting down");
    }

    /// Turns new requests and streams away from now on.
    pub fn refuse(&mut self) {
        self.callee.refuses = true;
    }

    /// Whether every call of the peer has had its last word.
    pub fn has_answered_all(&self) -> bool {
        self.callee.busy_slots == 0
    }

    #[inline]
    fn unanswered(&mut self, ticket: Ticket) -> Option<&mut Call> {
        let call = self.callee.calls.get_mut(ticket.slot.index())?;
        (call.turn == ticket.turn && matches!(call.stage, Stage::Unanswered)).then_some(call)
    }

    /// Tells the sender of a one-way call that it is sure to run.
    pub fn accept(&mut self, ticket: Ticket) {
        if self.unanswered(ticket).is_some() && !self.has_ended() {
            self.send_control(Frame::Accepted(ticket.slot));
        }
    }

    /// The deadline of a call that is unanswered. Its caller may have moved it. That of a cancelled
    /// call has passed, so that what its handler starts is held back until it is detached.
    pub fn call_deadline(&mut self, ticket: Ticket) -> Option<Time> {
        let (deadline, ended) =
            self.unanswered(ticket).map(|it| (it.deadline, it.ending.is_some()))?;
        Some(if ended { deadline.min(self.clock.now()) } else { deadline })
    }

    pub(super) fn on_deadline(&mut self, slot: Slot, time_left: Timeout) {
        let deadline = self.clock.deadline(time_left);
        if let Some(call) = self.callee.calls.get_mut(slot.index()).filter(|it| !it.one_way) {
            call.deadline = deadline;
            call.ending.take_if(|ending| *ending == Ending::Expired);
            self.ops.expire_by(deadline);
        }
    }

    /// Why the handler need not go on, if so. Otherwise `waker` is woken when that changes.
    pub fn watch_call(&mut self, ticket: Ticket, waker: Option<&Waker>) -> Option<Error> {
        self.unanswered(ticket).filter(|call| !call.one_way)?;
        let call = &mut self.callee.calls[ticket.slot.index()];
        match (call.ending, waker) {
            (Some(Ending::Expired), _) => return Some(timed_out().context("the caller's call")),
            (Some(Ending::Cancelled), _) => return Some(cancelled().context("the caller's call")),
            (None, Some(waker)) => self.ops.wakers.enlist(&mut call.waiters, waker),
            (None, _) => {}
        }
        None
    }

    /// Puts a small reply straight on the link, if nothing is in its way.
    #[inline(always)]
    pub fn reply_at_once(
        &mut self,
        link: &mut dyn Link,
        ticket: Ticket,
        bytes: Raw<'_>,
        doorbell: Doorbell,
    ) -> bool {
        let frame =
            Frame::Reply { slot: ticket.slot, verdict: Verdict::Ok, size: Size::Whole, code: 0 };
        let sent = self.unanswered(ticket).is_some_and(|call| !call.one_way || bytes.len() == 0)
            && self.is_small(bytes)
            && self.way_is_clear()
            && self.output.has_passed(self.output.last_write)
            && self.output.emit_ringing(link, frame, bytes, doorbell);
        if sent {
            self.active = true;
            self.reply_left(ticket.slot);
        }
        sent
    }

    /// Answers a call. A reply that is refused still ends the call, with the same error.
    pub fn reply(
        &mut self,
        link: &mut dyn Link,
        ticket: Ticket,
        payload: Payload<'_>,
    ) -> Result<()> {
        let Some(call) = self.unanswered(ticket) else { return Ok(()) };
        let payload = if call.one_way { Payload::from(&[]) } else { payload };
        let (slot, limit) = (ticket.slot, self.peer.max_message_bytes);
        self.active = true;
        if payload.len() > limit {
            let error = too_large("reply", payload.len(), limit);
            self.queue_text(slot, Verdict::ReplyTooLarge, 0, &error.to_string());
            return Err(error);
        }
        if payload
            .contiguous()
            .is_some_and(|bytes| self.reply_at_once(link, ticket, bytes, Doorbell::Later))
        {
            return Ok(());
        }
        match payload.into_body(&self.settings.pool) {
            Ok(body) => self.queue_reply(slot, Verdict::Ok, 0, body),
            Err(error) => {
                self.queue_text(slot, Verdict::Failed, 0, &error.to_string());
                return Err(error);
            }
        }
        Ok(())
    }

    /// Ends a call without a reply.
    pub fn reject(&mut self, ticket: Ticket, verdict: Verdict, code: u32, text: &str) {
        let closing = self.close_reason() == Some(&CloseReason::Local);
        let Some(call) = self.unanswered(ticket) else { return };
        let verdict = match (verdict, call.ending) {
            // The caller learns more from the goodbye.
            (Verdict::Failed, Some(Ending::Cancelled)) if closing => {
                self.callee.replies_sent = self.callee.replies_sent.wrapping_sub(1);
                return self.reply_left(ticket.slot);
            }
            (Verdict::Failed, Some(Ending::Expired)) => Verdict::Expired,
            (Verdict::Failed, Some(Ending::Cancelled)) => Verdict::Cancelled,
            _ => verdict,
        };
        self.queue_text(ticket.slot, verdict, code, text);
    }

    pub(super) fn queue_text(&mut self, slot: Slot, verdict: Verdict, code: u32, text: &str) {
        self.queue_reply(slot, verdict, code, Body::Message(Message::copy_of(clip(text).into())));
    }

    fn queue_reply(&mut self, slot: Slot, verdict: Verdict, code: u32, body: Body) {
        if self.has_ended() {
            return self.reply_left(slot);
        }
        let call = &mut self.callee.calls[slot.index()];
        call.stage = Stage::Replying;
        self.callee.unsent_bytes += body.raw().len();
        let after = self.output.last_write;
        self.callee.replies.push_back(Reply { slot, verdict, code, body, after });
        self.output.note_backlog();
        self.active = true;
    }

    #[inline(always)]
    pub(super) fn reply_left(&mut self, slot: Slot) {
        let call = &mut self.callee.calls[slot.index()];
        call.stage = Stage::Idle;
        if !call.waiters.is_empty() {
            std::hint::cold_path();
            call.waiters.drain(..).for_each(|it| self.ops.wakers.discard(it));
        }
        self.callee.busy_slots -= 1;
        self.callee.replies_sent = self.callee.replies_sent.wrapping_add(1);
    }

    pub(super) fn step_replies(&mut self, link: &mut dyn Link) -> Step {
        let mut outcome = Step::Idle;
        while let Some(reply) =
            self.callee.replies.pop_front_if(|it| self.output.has_passed(it.after))
        {
            let Reply { slot, verdict, code, body, .. } = reply;
            let bytes = body.raw().len();
            let unwanted = self.callee.calls[slot.index()].ending == Some(Ending::Cancelled);
            if unwanted && bytes > self.peer.message_buffer_bytes {
                // Its `Cancel` has come and gone, so nothing would end this transfer.
                self.callee.unsent_bytes -= bytes;
                self.queue_text(slot, Verdict::Cancelled, 0, "");
                continue;
            }
            let frame = |size| Frame::Reply { slot, verdict, size, code };
            match self.send_message(link, Part::Reply(slot), body, frame) {
                Ok(Size::Whole) => {
                    self.callee.unsent_bytes -= bytes;
                    self.reply_left(slot);
                }
                Ok(Size::Announced(_)) => {}
                Err(body) => {
                    self.callee.replies.push_front(Reply { body, ..reply });
                    break;
                }
            }
            outcome = Step::Moved;
        }
        if outcome == Step::Idle && self.callee.has_replies() { Step::Blocked } else { outcome }
    }

    pub(super) fn on_cancel(&mut self, slot: Slot) {
        self.end_incoming(slot, Ending::Cancelled);
    }

    fn end_incoming(&mut self, slot: Slot, ending: Ending) {
        let Some(call) = self.callee.calls.get_mut(slot.index()) else { return };
        // A one-way request that has arrived whole runs, whatever becomes of its sender.
        if call.stage == Stage::Idle || (call.one_way && call.stage == Stage::Unanswered) {
            return;
        }
        call.ending = Some(ending);
        call.waiters.drain(..).for_each(|it| self.ops.wakers.wake(it));
        let stage = call.stage;
        match stage {
            Stage::Arriving(_) => drop(self.give_up_arrival(Part::Request(slot))),
            Stage::Replying if self.drop_outgoing(Part::Reply(slot)) => {
                self.queue_text(slot, Verdict::Cancelled, 0, "");
            }
            _ => {}
        }
    }

    /// Ends the calls that are overdue, and returns how many slots were looked at.
    pub(super) fn expire_incoming(&mut self, now: Time) -> usize {
        for index in 0..self.callee.calls.len() {
            let call = &self.callee.calls[index];
            if matches!(call.stage, Stage::Idle | Stage::Replying) || call.ending.is_some() {
                continue;
            }
            match call.deadline {
                deadline if deadline > now => self.ops.expire_by(deadline),
                _ => self.end_incoming(Slot(index as u16), Ending::Expired),
            }
        }
        self.callee.calls.len()
    }

    /// Tells the running handlers that nobody waits for them any more.
    pub(super) fn cancel_incoming(&mut self) {
        for index in 0..self.callee.calls.len() {
            let call = &self.callee.calls[index];
            if call.stage == Stage::Unanswered && call.ending.is_none() {
                self.end_incoming(Slot(index as u16), Ending::Cancelled);
            }
        }
    }

    /// Forgets what can no longer leave. Queued one-way calls and immediates still run.
    pub(super) fn drop_replies(&mut self) {
        self.callee.replies.clear();
        self.callee.unsent_bytes = 0;
        for index in 0..self.callee.calls.len() {
            if matches!(self.callee.calls[index].stage, Stage::Arriving(_) | Stage::Replying) {
                self.reply_left(Slot(index as u16));
            }
        }
    }
}
