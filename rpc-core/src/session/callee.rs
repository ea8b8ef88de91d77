//! The peer's calls and immediates.
//!
//! Every request gets exactly one answer: a whole reply, or the end of a large one.

use super::arrival::{Arrival, Claim, Immediate, Incoming, Request, Ticket};
use super::content::{Content, Received, too_large};
use super::context::Context;
use super::large::{Outcome, Receiver};
use super::ops::{cancelled, timed_out};
use super::outbox::Step;
use super::replies::{Replies, Reply};
use super::stats::CallTimer;
use crate::error::{Error, ErrorKind, Result};
use crate::link::{Doorbell, Link};
use crate::memory::{Budget, Busy, Message, Outgoing, Parts, Payload, Raw, Reuse, Reused, Spares};
use crate::time::{Time, Timeout};
use crate::wire::{
    Extension, Failure, Frame, Layout, Malformed, Metadata, Part, ReplyHead, RequestHead, Rpc,
    Slot, Verdict,
};
use std::collections::VecDeque;
use std::task::Waker;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Idle,
    Arriving(Rpc),
    /// Queued for its handler, or in it.
    Unanswered,
    Replying,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Cancelled,
    Expired,
}

/// What few calls have. It is dropped once the call is answered; with an observer, outside the
/// connection's lock.
#[derive(Default)]
pub(crate) struct Extras {
    pub reply_metadata: Metadata,
    pub timer: Option<CallTimer>,
    /// Gets the metadata that was sent, in an error if the call failed.
    pub observer: Option<async_channel::Sender<Result<Metadata>>>,
    failure: Option<Failure>,
}

thread_local! {
    static SPARE_EXTRAS: Spares<Extras> = const { Spares::new() };
}

impl Reuse for Extras {
    const SPARES: &'static std::thread::LocalKey<Spares<Self>> = &SPARE_EXTRAS;

    fn reset(&mut self) -> usize {
        *self = Extras::default();
        0
    }
}

impl Drop for Extras {
    fn drop(&mut self) {
        let Some(observer) = &self.observer else { return };
        let metadata = std::mem::take(&mut self.reply_metadata);
        let _ = observer.try_send(match self.failure.take() {
            Some(failure) => Err(Error::from(failure).attaching(metadata)),
            None => Ok(metadata),
        });
    }
}

#[derive(Default)]
struct Call {
    stage: Stage,
    turn: u32,
    one_way: bool,
    /// Its handler is in `paused`.
    paused: bool,
    ending: Option<Ending>,
    deadline: Time,
    /// One for the handler, or one for each of the futures that it waits for at once.
    waiters: Vec<Waker>,
    extras: Option<Reused<Extras>>,
}

pub(super) struct Callee {
    calls: Vec<Call>,
    busy_slots: usize,
    arrivals: VecDeque<Arrival>,
    requests: Receiver,
    replies: Replies,
    /// The calls whose handlers wait for replies to leave before they go on.
    paused: VecDeque<Slot>,
    /// It wraps.
    replies_sent: u32,
    /// New requests and streams are turned away.
    refuses: bool,
    /// A call that has run was left to the goodbye to fail.
    has_cut_short: bool,
    /// Nothing can be sent any more.
    ended: bool,
    /// Immediates that the peer has not been told are finished.
    open_immediates: usize,
    finished_immediates: usize,
}

impl Callee {
    pub fn new(budget: &Budget) -> Callee {
        Callee {
            calls: Vec::new(),
            busy_slots: 0,
            arrivals: VecDeque::new(),
            requests: Receiver::new(Part::Request, budget.requests.clone()),
            replies: Replies::new(budget.unsent.clone()),
            paused: VecDeque::new(),
            replies_sent: 0,
            refuses: false,
            has_cut_short: false,
            ended: false,
            open_immediates: 0,
            finished_immediates: 0,
        }
    }

    pub fn busy_slots(&self) -> usize {
        self.busy_slots
    }

    /// Whether every call that has come has had its answer.
    pub fn has_told_all(&self) -> bool {
        self.busy_slots == 0 && !self.has_cut_short
    }

    pub fn replies_sent(&self) -> u32 {
        self.replies_sent
    }

    #[inline]
    pub fn replies(&self) -> &Replies {
        &self.replies
    }

    pub fn large_count(&self) -> usize {
        self.requests.count() + self.replies.large_count()
    }

    pub fn refuse(&mut self) {
        self.refuses = true;
    }

    pub fn refuses(&self) -> bool {
        self.refuses
    }

    /// Requests that come together share the reading of the clock in `arrived`.
    #[inline(always)]
    pub fn on_request(
        &mut self,
        cx: &mut Context,
        RequestHead { slot, kind, layout, time_left }: RequestHead,
        arrived: &mut Option<Time>,
        payload: Raw<'_>,
    ) -> Result<(), Malformed> {
        let timeout = if kind.is_one_way() { Timeout::NONE } else { time_left };
        let deadline = cx.clock.shared_deadline(timeout, arrived);
        let call = match self.calls.get_mut(slot.index()) {
            Some(call) if matches!(call.stage, Stage::Idle) => call,
            _ => self.new_slot(cx, slot)?,
        };
        (call.turn, call.one_way) = (call.turn.wrapping_add(1), kind.is_one_way());
        (call.ending, call.deadline) = (None, deadline);
        self.busy_slots += 1;
        cx.ops.expire_by(deadline);
        if layout.extended || layout.announced.is_some() || self.refuses {
            return self.on_rare_request(cx, slot, kind.rpc(), layout, payload);
        }
        self.queue(
            slot,
            kind.rpc(),
            #[inline(always)]
            |request| request.message.fill(payload),
        );
        Ok(())
    }

    /// Makes room for a slot that is used for the first time.
    #[cold]
    fn new_slot(&mut self, cx: &Context, slot: Slot) -> Result<&mut Call, Malformed> {
        if slot.index() < self.calls.len() {
            return Err(Malformed(format!("a request came for slot {}, which is busy", slot.0)));
        }
        if slot.index() >= cx.own.call_slots {
            let most = cx.own.call_slots;
            return Err(Malformed(format!("slot {} is not among the {most} granted", slot.0)));
        }
        self.calls.resize_with(slot.index() + 1, Call::default);
        Ok(&mut self.calls[slot.index()])
    }

    /// A request that is refused, announced or extended.
    #[inline(never)]
    fn on_rare_request(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        rpc: Rpc,
        Layout { announced, extended }: Layout,
        payload: Raw<'_>,
    ) -> Result<(), Malformed> {
        self.calls[slot.index()].stage = Stage::Arriving(rpc);
        match announced {
            _ if self.refuses => self.drop_request(cx, slot),
            Some(bytes) => {
                self.requests.on_announcement(cx, slot, (bytes, extended), payload, true)?
            }
            None => {
                let received = Received::new(Message::copy_of(payload), extended, None)?;
                self.conclude(cx, slot, Some(Outcome::Arrived(received)))
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn queue(&mut self, slot: Slot, rpc: Rpc, fill: impl FnOnce(&mut Request)) {
        let Call { stage, turn, one_way, deadline, .. } = &mut self.calls[slot.index()];
        *stage = Stage::Unanswered;
        let (ticket, one_way, deadline) = (Ticket { slot, turn: *turn }, *one_way, *deadline);
        let mut incoming = Incoming::default();
        let request = &mut *incoming;
        request.claim = Claim { ticket, rpc, one_way, deadline };
        fill(request);
        self.arrivals.push_back(Arrival::Call(incoming));
    }

    fn conclude(&mut self, cx: &mut Context, slot: Slot, outcome: Option<Outcome>) {
        let Some(outcome) = outcome else { return };
        match (outcome, self.calls[slot.index()].stage) {
            (Outcome::Arrived(Received { message, lent, hold }), Stage::Arriving(rpc)) => {
                self.queue(slot, rpc, |it| (it.message, it.lent, it.hold) = (message, lent, hold))
            }
            _ => self.drop_request(cx, slot),
        }
    }

    pub fn on_data(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        offset: u32,
        data: Raw<'_>,
    ) -> Result<(), Malformed> {
        self.requests.on_data(cx, slot, offset, data).map(|it| self.conclude(cx, slot, it))
    }

    pub fn on_read(&mut self, cx: &mut Context, slot: Slot, bytes: usize) -> Result<(), Malformed> {
        self.requests.on_read(cx, slot, bytes).map(|it| self.conclude(cx, slot, it))
    }

    pub fn on_pull(&mut self, cx: &mut Context, slot: Slot) {
        self.replies.on_pull(cx, slot);
    }

    pub fn on_taken(&mut self, cx: &mut Context, slot: Slot) {
        if self.replies.on_taken(cx, slot) {
            self.reply_left(cx, slot);
            self.resume_next(cx);
        }
    }

    /// Without a value, its data was denied, and no hook runs.
    pub fn on_immediate(&mut self, cx: &mut Context, value: Option<u32>) -> Result<(), Malformed> {
        if self.open_immediates == cx.own.call_slots {
            return Err(Malformed::new("more immediates came than slots were granted"));
        }
        self.open_immediates += 1;
        cx.ops.counts.immediates += 1;
        match value {
            Some(value) => self.push_arrival(Arrival::Immediate(Immediate(value as usize))),
            None => self.finish_immediate(cx),
        }
        Ok(())
    }

    pub fn finish_immediate(&mut self, cx: &mut Context) {
        self.finished_immediates += 1;
        if self.finished_immediates >= cx.own.call_slots.div_ceil(2) {
            let finished = std::mem::take(&mut self.finished_immediates);
            cx.outbox.send_control(Frame::ImmediatesDone(finished as u32));
            cx.active = true;
        }
    }

    /// The peer has been told that `count` immediates are finished.
    pub fn immediates_reported(&mut self, count: u32) {
        self.open_immediates -= count as usize;
    }

    pub fn push_arrival(&mut self, arrival: Arrival) {
        self.arrivals.push_back(arrival);
    }

    #[inline]
    pub fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    /// The next thing to run. Without `room` for another handler, calls are turned away, while
    /// what cannot be told so waits.
    #[inline(always)]
    pub fn next_arrival(&mut self, cx: &mut Context, room: bool) -> Option<Arrival> {
        while let Arrival::Call(incoming) = self.arrivals.front()? {
            let (slot, one_way) = (incoming.claim.ticket.slot, incoming.claim.one_way);
            match self.calls[slot.index()].ending {
                None if room => return self.arrivals.pop_front(),
                None if one_way => return None,
                _ => self.refuse_first(cx, slot),
            }
        }
        self.arrivals.pop_front_if(|it| room || !matches!(it, Arrival::Immediate(_)))
    }

    #[cold]
    fn refuse_first(&mut self, cx: &mut Context, slot: Slot) {
        self.arrivals.pop_front();
        match self.calls[slot.index()].ending {
            Some(_) => self.drop_request(cx, slot),
            None => {
                self.fail(cx, slot, Verdict::Overloaded, "the peer is at its limit of handlers")
            }
        }
    }

    fn drop_request(&mut self, cx: &mut Context, slot: Slot) {
        let (verdict, text) = match self.refuses {
            true => (Verdict::ShuttingDown, "the peer is shutting down"),
            false => (Verdict::Dropped, "the deadline passed before the handler started"),
        };
        self.fail(cx, slot, verdict, text);
    }

    #[inline(always)]
    fn unanswered(&mut self, ticket: Ticket) -> Option<&mut Call> {
        let call = self.calls.get_mut(ticket.slot.index())?;
        (call.turn == ticket.turn && matches!(call.stage, Stage::Unanswered)).then_some(call)
    }

    /// Those of a call that is unanswered.
    pub fn extras(&mut self, ticket: Ticket) -> Option<&mut Extras> {
        Some(self.unanswered(ticket)?.extras.get_or_insert_default())
    }

    pub fn accept(&mut self, cx: &mut Context, ticket: Ticket) {
        if self.unanswered(ticket).is_some() && !self.ended {
            cx.outbox.send_control(Frame::Accepted(ticket.slot));
        }
    }

    pub fn deadline(&mut self, cx: &Context, ticket: Ticket) -> Option<Time> {
        let call = self.unanswered(ticket)?;
        Some(if call.ending.is_some() { call.deadline.min(cx.clock.now()) } else { call.deadline })
    }

    pub fn on_deadline(&mut self, cx: &mut Context, slot: Slot, time_left: Timeout) {
        if let Some(call) = self.calls.get_mut(slot.index()).filter(|it| !it.one_way) {
            call.deadline = cx.clock.deadline(time_left);
            call.ending.take_if(|ending| *ending == Ending::Expired);
            cx.ops.expire_by(call.deadline);
        }
    }

    pub fn watch(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        waker: Option<&Waker>,
    ) -> Option<Error> {
        let call = self.unanswered(ticket).filter(|call| !call.one_way)?;
        match (call.ending, waker) {
            (Some(Ending::Expired), _) => return Some(timed_out().context("the caller's call")),
            (Some(Ending::Cancelled), _) => return Some(cancelled().context("the caller's call")),
            (None, Some(waker)) => cx.ops.wakers().enlist(&mut call.waiters, waker),
            (None, _) => {}
        }
        None
    }

    /// Makes a handler that has yet to reply wait its turn, and says whether there is such a one.
    pub fn pause(&mut self, cx: &mut Context, ticket: Ticket, waker: &Waker) -> bool {
        let call = self.unanswered(ticket).filter(|it| !it.one_way && it.ending.is_none());
        let Some(call) = call else { return false };
        cx.ops.wakers().enlist(&mut call.waiters, waker);
        if !std::mem::replace(&mut call.paused, true) {
            self.paused.push_back(ticket.slot);
        }
        true
    }

    /// Wakes the first paused handler, if there is room. It wakes the next when it goes on.
    pub fn resume_next(&mut self, cx: &mut Context) {
        if !self.replies.is_crowded() {
            self.resume(cx, 1);
        }
    }

    /// Wakes the first `count` paused handlers.
    pub fn resume(&mut self, cx: &mut Context, mut count: usize) {
        while let Some(slot) = self.paused.pop_front_if(|_| count > 0) {
            let call = &mut self.calls[slot.index()];
            if std::mem::take(&mut call.paused) && !call.waiters.is_empty() {
                call.waiters.drain(..).for_each(|it| cx.ops.wakers().wake(it));
                count -= 1;
            }
        }
    }

    /// Answers a call. A reply that is refused still ends the call, with the same error.
    #[inline(always)]
    pub fn reply<'a>(
        &mut self,
        cx: &mut Context,
        link: &mut dyn Link,
        ticket: Ticket,
        payload: impl Outgoing<'a>,
        doorbell: Doorbell,
    ) -> Result<()> {
        let (slot, verdict, layout) = (ticket.slot, Verdict::Ok, Layout::default());
        let frame = Frame::Reply(ReplyHead { slot, verdict, layout, code: 0 });
        cx.active = true;
        if let Some(call) = self.unanswered(ticket)
            && call.extras.as_ref().is_none_or(|it| it.reply_metadata.is_empty())
            && let Some(bytes) = if call.one_way { Some(Raw::EMPTY) } else { payload.contiguous() }
            && cx.outbox.takes_directly(bytes)
            && cx.outbox.has_passed(cx.outbox.last_write())
            && cx.outbox.emit_ringing(link, frame, bytes, doorbell)
        {
            self.reply_left(cx, slot);
            return Ok(());
        }
        self.queue_payload(cx, ticket, payload.into())
    }

    #[inline(never)]
    fn queue_payload(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        payload: Payload<'_>,
    ) -> Result<()> {
        cx.outbox.note_backlog();
        let Some(call) = self.unanswered(ticket) else { return Ok(()) };
        let payload = if call.one_way { Payload::from(&[]) } else { payload };
        let (bytes, limit) = (payload.len(), cx.peer.max_message_bytes);
        let large = bytes > cx.peer.message_buffer_bytes;
        let (verdict, error) = if bytes > limit {
            (Verdict::ReplyTooLarge, too_large("reply", bytes, limit))
        } else if large && call.ending == Some(Ending::Cancelled) {
            self.fail(cx, ticket.slot, Verdict::Cancelled, "");
            return Ok(());
        } else if large && self.replies.is_full() {
            let budget = cx.settings.message_budget_bytes;
            let fault = format!("unsent replies fill the message_budget of {budget} bytes");
            (Verdict::NoRoomForReply, Error::new(ErrorKind::Overloaded, fault))
        } else {
            match payload.into_parts(&cx.settings.pool) {
                Ok(parts) => {
                    self.queue_reply(cx, ticket.slot, (Verdict::Ok, 0), parts);
                    return Ok(());
                }
                Err(error) => (Verdict::Failed, error),
            }
        };
        self.fail(cx, ticket.slot, verdict, &error.to_string());
        Err(error)
    }

    /// Ends a call without a reply. `parts_soon` says that this side is about to say goodbye.
    pub fn reject(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        mut failure: Failure,
        parts_soon: bool,
    ) {
        let Some(call) = self.unanswered(ticket) else { return };
        failure.verdict = match (call.ending, failure.verdict) {
            (Some(Ending::Expired), Verdict::Failed) => Verdict::Expired,
            (Some(Ending::Expired), Verdict::InterceptorFailed) => Verdict::Dropped,
            (Some(Ending::Cancelled), Verdict::Failed | Verdict::InterceptorFailed) => {
                Verdict::Cancelled
            }
            (_, verdict) => verdict,
        };
        if parts_soon && failure.verdict == Verdict::Cancelled {
            // The caller learns more from the goodbye.
            call.note_failure(&failure);
            self.has_cut_short = true;
            self.replies_sent = self.replies_sent.wrapping_sub(1);
            return self.reply_left(cx, ticket.slot);
        }
        self.queue_failure(cx, ticket.slot, failure);
    }

    fn fail(&mut self, cx: &mut Context, slot: Slot, verdict: Verdict, text: &str) {
        let is_refusal =
            matches!(verdict, Verdict::Overloaded | Verdict::ShuttingDown | Verdict::Dropped);
        cx.ops.counts.calls_refused += u64::from(is_refusal);
        self.queue_failure(cx, slot, Failure::new(verdict, text));
    }

    fn queue_failure(&mut self, cx: &mut Context, slot: Slot, failure: Failure) {
        self.calls[slot.index()].note_failure(&failure);
        let Reply { verdict, code, content } =
            Reply::failure(failure.verdict, failure.code, &failure.text);
        self.queue_reply(cx, slot, (verdict, code), content.parts);
    }

    fn queue_reply(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        (verdict, code): (Verdict, u32),
        parts: Parts,
    ) {
        if self.ended {
            return self.reply_left(cx, slot);
        }
        let call = &mut self.calls[slot.index()];
        call.stage = Stage::Replying;
        let metadata = call.extras.as_ref().filter(|_| !call.one_way).map(|it| &it.reply_metadata);
        let extension = metadata.map(|it| Extension { metadata: it.clone(), lent: Vec::new() });
        call.release_waiters(cx);
        let mut reply = Reply { verdict, code, content: Content::new(parts, extension.as_ref()) };
        if call.ending == Some(Ending::Cancelled)
            && reply.content.len() > cx.peer.message_buffer_bytes
        {
            // Its `Cancel` has come and gone, so nothing would end the transfer.
            reply = Reply::failure(Verdict::Cancelled, 0, "");
        }
        self.replies.push(cx, slot, reply);
        cx.active = true;
    }

    #[inline(always)]
    fn reply_left(&mut self, cx: &mut Context, slot: Slot) {
        let call = &mut self.calls[slot.index()];
        call.stage = Stage::Idle;
        if !call.waiters.is_empty() || call.extras.is_some() {
            call.release_waiters(cx);
        }
        self.busy_slots -= 1;
        self.replies_sent = self.replies_sent.wrapping_add(1);
    }

    /// The lane of replies and their announcements.
    pub fn step_replies(&mut self, cx: &mut Context, link: &mut dyn Link) -> Step {
        let mut outcome = Step::Idle;
        loop {
            match self.replies.step(cx, link) {
                (Step::Moved, left) => left.into_iter().for_each(|it| self.reply_left(cx, it)),
                (step, _) => return if outcome == Step::Moved { outcome } else { step },
            }
            outcome = Step::Moved;
        }
    }

    /// The lane of large replies' frames.
    pub fn step_large_replies(&mut self, cx: &mut Context, link: &mut dyn Link) -> Step {
        let (step, left) = self.replies.step_large(cx, link);
        left.into_iter().for_each(|slot| self.reply_left(cx, slot));
        step
    }

    /// The lane that fetches large requests.
    pub fn step_large_requests(&mut self, cx: &mut Context, link: &mut dyn Link) -> Step {
        self.requests.step(cx, link).unwrap_or_else(|(slot, error)| {
            self.requests.give_up(cx, slot);
            self.fail(cx, slot, Verdict::Overloaded, &error.to_string());
            Step::Moved
        })
    }

    pub fn awaits_frames(&self) -> bool {
        self.requests.awaiting_frames().next().is_some()
    }

    /// Fails the requests that hold budget while their frames do not come.
    pub fn fail_stalled(&mut self, cx: &mut Context) {
        for slot in self.requests.awaiting_frames().collect::<Vec<_>>() {
            self.requests.give_up(cx, slot);
            self.fail(cx, slot, Verdict::Dropped, "the request was announced and not sent");
        }
    }

    pub fn on_cancel(&mut self, cx: &mut Context, slot: Slot) {
        self.end_early(cx, slot, Ending::Cancelled);
    }

    fn end_early(&mut self, cx: &mut Context, slot: Slot, ending: Ending) {
        let Some(call) = self.calls.get_mut(slot.index()) else { return };
        // A one-way request that has arrived whole runs, whatever becomes of its sender.
        if call.stage == Stage::Idle || (call.one_way && call.stage == Stage::Unanswered) {
            return;
        }
        call.ending = Some(ending);
        call.waiters.drain(..).for_each(|it| cx.ops.wakers().wake(it));
        match call.stage {
            Stage::Arriving(_) if self.requests.give_up(cx, slot) => self.drop_request(cx, slot),
            Stage::Replying => self.replies.cancel(cx, slot),
            _ => {}
        }
    }

    fn slots(&self) -> impl Iterator<Item = Slot> + use<> {
        (0..self.calls.len()).map(|index| Slot(index as u16))
    }

    /// Ends the calls that are overdue, and returns how many slots were looked at.
    pub fn expire(&mut self, cx: &mut Context, now: Time) -> usize {
        for slot in self.slots() {
            match &self.calls[slot.index()] {
                Call { stage: Stage::Idle | Stage::Replying, .. }
                | Call { ending: Some(_), .. } => {}
                call if call.deadline > now => cx.ops.expire_by(call.deadline),
                _ => self.end_early(cx, slot, Ending::Expired),
            }
        }
        self.calls.len()
    }

    /// Tells the running handlers that nobody waits for them any more.
    pub fn cancel_all(&mut self, cx: &mut Context) {
        for slot in self.slots() {
            if let Call { stage: Stage::Unanswered, ending: None, .. } = self.calls[slot.index()] {
                self.end_early(cx, slot, Ending::Cancelled);
            }
        }
    }

    /// Forgets what can no longer arrive or leave; queued one-way calls and immediates still run.
    /// Returns the ranges that the peer's card can read until the link is gone.
    pub fn end(&mut self, cx: &mut Context) -> Vec<Busy> {
        self.ended = true;
        self.cancel_all(cx);
        self.requests.clear();
        for slot in self.slots() {
            if matches!(self.calls[slot.index()].stage, Stage::Arriving(_) | Stage::Replying) {
                self.reply_left(cx, slot);
            }
        }
        self.replies.clear()
    }
}

impl Call {
    fn note_failure(&mut self, failure: &Failure) {
        self.extras.iter_mut().for_each(|extras| extras.failure = Some(failure.clone()));
    }

    /// The call has been answered. A handler that is paused need wait no longer.
    #[cold]
    fn release_waiters(&mut self, cx: &mut Context) {
        let wakers = cx.ops.wakers();
        wakers.release(self.extras.take().filter(|it| it.observer.is_some()));
        match std::mem::take(&mut self.paused) {
            true => self.waiters.drain(..).for_each(|it| wakers.wake(it)),
            false => self.waiters.drain(..).for_each(|it| wakers.discard(it)),
        }
    }
}
