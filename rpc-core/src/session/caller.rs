//! This side's calls.
//!
//! A call holds a slot from before its request leaves until the callee's last word on it, even if
//! the operation has long ended. So a late reply always finds the call that it belongs to.

use super::Session;
use super::ops::{OpId, Output, State, SubmitOptions};
use super::output::Step;
use crate::error::{Error, ErrorKind, Result};
use crate::link::{Doorbell, Link};
use crate::memory::{Message, Payload, Raw};
use crate::time::{Time, Timeout};
use crate::wire::{Failure, Frame, Malformed, Part, RequestKind, Rpc, Size, Slot, Verdict};
use std::collections::VecDeque;

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Free,
    /// Its request is in the ordered lane.
    Reserved,
    Awaited {
        op: OpId,
        one_way: bool,
    },
    /// A one-way request is sure to run.
    Accepted,
    Cancelled,
}

#[derive(Default)]
pub(super) struct Caller {
    slots: Vec<Use>,
    free: Vec<Slot>,
    /// Requests without a slot, each with its fence.
    pub waiting: VecDeque<(OpId, bool)>,
    /// The peer has turned a call away because it is shutting down.
    peer_drains: bool,
    /// It wraps.
    pub replies_received: u32,
}

impl Caller {
    #[inline]
    pub fn busy_slots(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Whether the callee has yet to take a one-way request, even one that nobody waits for.
    pub fn awaits_acceptance(&self) -> bool {
        self.slots.iter().any(|it| matches!(it, Use::Awaited { one_way: true, .. }))
    }

    /// A slot, whose use the taker must set.
    #[inline(always)]
    fn take_slot(&mut self, limit: usize) -> Option<Slot> {
        self.free.pop().or_else(|| self.new_slot(limit))
    }

    #[cold]
    fn new_slot(&mut self, limit: usize) -> Option<Slot> {
        (self.slots.len() < limit).then(|| {
            self.slots.push(Use::Free);
            Slot(self.slots.len() as u16 - 1)
        })
    }
}

pub(crate) fn too_large(what: &str, bytes: usize, limit: usize) -> Error {
    let fault = format!("a {what} of {bytes} bytes is over the limit of {limit} bytes");
    Error::new(ErrorKind::TooLarge, fault)
}

impl Session {
    /// Puts a small request straight on the link, if nothing is in its way.
    #[inline(always)]
    fn request_at_once(
        &mut self,
        link: &mut dyn Link,
        kind: RequestKind,
        bytes: Raw<'_>,
        options: SubmitOptions,
        doorbell: Doorbell,
    ) -> Option<Slot> {
        let clear = self.is_small(bytes) && self.way_is_clear() && self.output.is_empty();
        if !clear || options.batch.is_some() || options.left() == Timeout::ZERO {
            return None;
        }
        let slot = self.caller.take_slot(self.peer.call_slots)?;
        let time_left = if kind.one_way { Timeout::NONE } else { options.left() };
        let frame = Frame::Request { slot, kind, size: Size::Whole, time_left };
        if !self.output.emit_ringing(link, frame, bytes, doorbell) {
            self.release(slot);
            return None;
        }
        self.active = true;
        Some(slot)
    }

    #[inline(always)]
    fn await_reply(&mut self, slot: Slot, one_way: bool, options: SubmitOptions) -> OpId {
        let op = self.ops.insert_with(self.clock.deadline(options.timeout), || State::Sent(slot));
        self.caller.slots[slot.index()] = Use::Awaited { op, one_way };
        if one_way || options.inherited != Timeout::NONE {
            self.apply_options(op, options, one_way);
        }
        op
    }

    /// The common case of [`Session::call`], for a caller that falls back to that. The bookkeeping
    /// comes last, so that it overlaps the request's flight.
    #[inline(always)]
    pub fn call_at_once(
        &mut self,
        link: &mut dyn Link,
        (rpc, bytes): (Rpc, Raw<'_>),
        options: SubmitOptions,
        doorbell: Doorbell,
    ) -> Option<OpId> {
        let kind = RequestKind { rpc, one_way: false, lends: false };
        let slot = self.request_at_once(link, kind, bytes, options, doorbell)?;
        Some(self.await_reply(slot, false, options))
    }

    /// Submits a request.
    pub fn call(
        &mut self,
        link: &mut dyn Link,
        kind: RequestKind,
        payload: Payload<'_>,
        options: SubmitOptions,
    ) -> Result<OpId> {
        let deadline = self.admit_op(options)?;
        if payload.len() > self.peer.max_message_bytes {
            return Err(too_large("request", payload.len(), self.peer.max_message_bytes));
        }
        if let Some(bytes) = payload.contiguous()
            && let Some(slot) = self.request_at_once(link, kind, bytes, options, Doorbell::Later)
        {
            return Ok(self.await_reply(slot, kind.one_way, options));
        }
        let body = Box::new(payload.into_body(&self.settings.pool)?);
        Ok(self.submit(State::Request { kind, body }, deadline, options, kind.one_way))
    }

    /// The error that a new call is sure to get, if the connection has ended or the peer drains.
    pub fn refusal(&self) -> Option<Error> {
        let draining = || Error::new(ErrorKind::ShuttingDown, "the peer is shutting down");
        self.close_reason().map(Error::closed).or(self.caller.peer_drains.then(draining))
    }

    /// Whether replies are outstanding, so that reading on is likely to find more.
    #[inline]
    pub fn expects_replies(&self) -> bool {
        self.caller.busy_slots() > 0
    }

    pub(super) fn enqueue_request(&mut self, op: OpId, fenced: bool) {
        match self.caller.take_slot(self.peer.call_slots) {
            Some(slot) => self.reserve(slot, op, fenced),
            None => {
                self.output.stalls += 1;
                self.caller.waiting.push_back((op, fenced));
            }
        }
    }

    fn reserve(&mut self, slot: Slot, op: OpId, fenced: bool) {
        self.caller.slots[slot.index()] = Use::Reserved;
        self.output.push_request(op, slot, fenced);
    }

    /// Hands the slot to the next waiting request, so none waits while a slot is free.
    #[inline(always)]
    fn release(&mut self, slot: Slot) {
        if self.caller.waiting.is_empty() || !self.pass_on(slot) {
            self.caller.slots[slot.index()] = Use::Free;
            self.caller.free.push(slot);
        }
    }

    #[inline(never)]
    fn pass_on(&mut self, slot: Slot) -> bool {
        while let Some((op, fenced)) = self.caller.waiting.pop_front() {
            if self.ops.live(op).is_some() {
                self.reserve(slot, op, fenced);
                return true;
            }
        }
        false
    }

    pub(super) fn release_if_unsent(&mut self, slot: Slot) {
        if self.caller.slots[slot.index()] == Use::Reserved {
            self.release(slot);
        }
    }

    /// Sends a queued request. It is `Idle` once nothing of it is left in the ordered lane.
    pub(super) fn send_request(&mut self, link: &mut dyn Link, op: OpId, slot: Slot) -> Step {
        let Some(entry) = self.ops.live(op) else { return Step::Idle };
        let deadline = entry.deadline;
        let State::Request { kind, body } = std::mem::replace(&mut entry.state, State::Sent(slot))
        else {
            unreachable!("only requests are given slots")
        };
        let time_left =
            if kind.one_way { Timeout::NONE } else { Timeout::until(deadline, &self.clock) };
        let frame = |size| Frame::Request { slot, kind, size, time_left };
        match self.send_message(link, Part::Request(slot), *body, frame) {
            Ok(_) => {
                self.caller.slots[slot.index()] = Use::Awaited { op, one_way: kind.one_way };
                Step::Idle
            }
            Err(body) => {
                if let Some(entry) = self.ops.live(op) {
                    entry.state = State::Request { kind, body: Box::new(body) };
                }
                Step::Blocked
            }
        }
    }

    pub(super) fn on_accepted(&mut self, slot: Slot) -> Result<(), Malformed> {
        match self.caller.slots.get(slot.index()) {
            Some(&Use::Awaited { op, one_way: true }) => {
                self.caller.slots[slot.index()] = Use::Accepted;
                self.ops.finish(op, Ok(Output::Nothing));
            }
            Some(Use::Cancelled) => {}
            _ => return Err(Malformed(format!("slot {} holds no one-way call to accept", slot.0))),
        }
        Ok(())
    }

    /// Tells the callee that a call which has left has a new deadline.
    pub(super) fn move_deadline(&mut self, slot: Slot, deadline: Time) {
        if let Use::Awaited { one_way: false, .. } = self.caller.slots[slot.index()] {
            self.send_control(Frame::Deadline(slot, Timeout::until(deadline, &self.clock)));
        }
    }

    pub(super) fn cancel_call(&mut self, slot: Slot) {
        // A one-way request that has left whole runs, and a close waits for that.
        let one_way = matches!(self.caller.slots[slot.index()], Use::Awaited { one_way: true, .. });
        if one_way && !self.large.is_outgoing(Part::Request(slot)) {
            return;
        }
        self.caller.slots[slot.index()] = Use::Cancelled;
        self.stop_streaming(Part::Request(slot));
        // A reply that we are reading must be left alone by the peer until our reads have ended.
        if !self.give_up_arrival(Part::Reply(slot)) {
            self.send_control(Frame::Cancel(slot));
        }
    }

    #[inline(always)]
    pub(super) fn on_reply(
        &mut self,
        slot: Slot,
        verdict: Verdict,
        size: Size,
        code: u32,
        payload: Raw<'_>,
    ) -> Result<(), Malformed> {
        let using = self.caller.slots.get(slot.index()).copied().unwrap_or(Use::Free);
        if matches!(using, Use::Free | Use::Reserved) {
            return Err(stray_reply(slot));
        }
        if self.large.count() > 0 {
            self.drop_outgoing(Part::Request(slot));
            self.drop_discarded(Part::Reply(slot))?;
        }
        match (size, verdict) {
            (Size::Whole, Verdict::Ok) => self.end_call(slot, Ok(Message::copy_of(payload))),
            (Size::Whole, _) => {
                self.caller.peer_drains |= verdict == Verdict::ShuttingDown;
                self.end_call(slot, Err(Failure::received(verdict, code, &payload.to_vec()).into()))
            }
            (Size::Announced(bytes), Verdict::Ok) => {
                let wanted = matches!(using, Use::Awaited { one_way: false, .. });
                if !wanted && using != Use::Cancelled {
                    return Err(Malformed::new("a one-way call got a large reply"));
                }
                self.on_announcement(Part::Reply(slot), bytes, payload, wanted)?;
            }
            (Size::Announced(_), _) => {
                return Err(Malformed::new("a failure was announced as large"));
            }
        }
        Ok(())
    }

    /// The callee has finished with the slot.
    #[inline(always)]
    pub(super) fn end_call(&mut self, slot: Slot, reply: Result<Message>) {
        if let Use::Awaited { op, .. } = self.caller.slots[slot.index()] {
            match reply {
                Ok(reply) => self.ops.finish_call(op, reply),
                Err(error) => self.ops.finish(op, Err(error)),
            }
        }
        self.caller.replies_received = self.caller.replies_received.wrapping_add(1);
        self.release(slot);
    }

    pub(super) fn fail_call(&mut self, slot: Slot, error: Error) {
        if let Use::Awaited { op, .. } = self.caller.slots[slot.index()] {
            self.fail(op, error);
        }
    }

    /// Whether the operation is a call that waits for its reply, or will.
    pub(super) fn awaits_reply(&self, state: &State) -> bool {
        match state {
            State::Request { kind, .. } => !kind.one_way,
            State::Sent(slot) => {
                matches!(self.caller.slots[slot.index()], Use::Awaited { one_way: false, .. })
            }
            _ => false,
        }
    }
}

#[cold]
fn stray_reply(slot: Slot) -> Malformed {
    Malformed(format!("a reply came for slot {}, which is idle", slot.0))
}
