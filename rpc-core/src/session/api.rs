//! What a connection asks of its session. Each method goes to the part that owns the answer.

use super::arrival::{Arrival, Ticket};
use super::callee::Extras;
use super::content::{Content, too_large};
use super::heartbeat;
use super::lifecycle::Phase;
use super::ops::{
    BatchId, Lifted, Milestone, OpId, Output, State, SubmitOptions, cancelled, timed_out,
    too_many_detached,
};
use super::router::Session;
use super::stats::ConnectionStats;
use super::streams::{Departure, StreamState};
use super::transfer::{Transfer, Verb};
use super::wakers::Wakers;
use crate::error::{CloseReason, Error, ErrorKind, Result};
use crate::link::{Doorbell, Link};
use crate::memory::{Outgoing, Payload, Span, TransferList};
use crate::time::{Time, Timeout};
use crate::wire::{
    Access, Extension, Failure, Metadata, RegionPart, RemoteRegion, RequestKind, Serial, StreamKey,
};
use std::task::Waker;
use std::time::Duration;

/// How long after its last handle a stream that is not over starts to be timed.
const ORPHAN_CHECK: Duration = Duration::from_millis(100);

/// Methods of one expression, in which `$it` is the session.
macro_rules! forward {
    ($it:ident: $($(#[$doc:meta])* fn $name:ident($this:ty $(, $arg:ident: $type:ty)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(self: $this $(, $arg: $type)*) $(-> $result)? {
            let $it = self;
            $body
        }
    )*};
}

impl Session {
    forward! { it:
        /// Whether anything but heartbeats has happened since this was last asked.
        fn take_activity(&mut Self) -> bool = std::mem::take(&mut it.cx.active);
        /// Whether something waits for room or for the peer.
        fn has_backlog(&Self) -> bool = it.cx.outbox.has_backlog();
        /// The time between heartbeats.
        fn beat(&Self) -> Duration = heartbeat::interval(&it.cx);
        /// What the client sent for the connect hook.
        fn credential(&Self) -> &[u8] = it.handshake.credential();
        /// Why the connection ends, from the moment that it takes no new work.
        fn close_reason(&Self) -> Option<&CloseReason> = it.life.reason();
        /// Whether the link should now be dropped, and [`Session::link_dropped`] called.
        fn is_closed(&Self) -> bool = it.life.phase() == Phase::Closed;
        fn is_orphaned(&Self) -> bool = it.life.is_orphaned();
        /// Puts a close off until [`Session::let_go`], for a detached call that has interceptors.
        fn hold(&mut Self) -> Result<()> = it.life.hold();
        /// Whether replies are outstanding, so that reading on is likely to find more.
        fn expects_replies(&Self) -> bool = it.caller.busy_slots() > 0;
        /// Whether a stream may still send or take bytes.
        fn has_live_streams(&Self) -> bool = !it.streams.are_spent();
        /// Starts to end the peer's access.
        fn revoke(&mut Self, region: Serial) = it.regions.revoke(&mut it.cx, region);

        fn has_arrivals(&Self) -> bool = it.callee.has_arrivals();
        /// Whether [`Session::next_arrival`] has something, given room.
        fn has_startable(&Self) -> bool = it.has_arrivals() && !it.holds_handlers_back();
        /// Turns new requests and streams away from now on.
        fn refuse(&mut Self) = it.callee.refuse();
        /// Those of a call that is unanswered.
        fn extras(&mut Self, ticket: Ticket) -> Option<&mut Extras> = it.callee.extras(ticket);
        /// The calls of this side that have not ended.
        fn calls_pending(&Self) -> usize = it.caller.busy_slots();
        fn has_answered_all(&Self) -> bool = it.callee.busy_slots() == 0;
        /// Tells the sender of a one-way call that it is sure to run.
        fn accept(&mut Self, ticket: Ticket) = it.callee.accept(&mut it.cx, ticket);
        /// The deadline of a call that is unanswered. Its caller may have moved it. That of a
        /// cancelled call has passed, so that what its handler starts is held back until it is detached.
        fn call_deadline(&mut Self, ticket: Ticket) -> Option<Time> =
            it.callee.deadline(&it.cx, ticket);
        /// Why the handler need not go on, if so. Otherwise `waker` is woken when that changes.
        fn watch_call(&mut Self, ticket: Ticket, waker: Option<&Waker>) -> Option<Error> =
            it.callee.watch(&mut it.cx, ticket, waker);
        /// The hook for one immediate has finished.
        fn finish_immediate(&mut Self) = it.callee.finish_immediate(&mut it.cx);

        // These are described in `Ops`.
        fn wakers(&mut Self) -> &mut Wakers = it.cx.ops.wakers();
        fn loss(&Self) -> Option<&str> = it.cx.ops.loss();
        fn note_loss(&mut Self, what: &str) = it.cx.ops.note_loss(what);
        fn note_detached_failure(&mut Self, one_way: bool, error: &Error) =
            it.cx.ops.note_detached_failure(one_way, error);
        fn open_batch(&mut Self) -> BatchId = it.cx.ops.open_batch();
        fn has_result(&Self, id: OpId) -> bool = it.cx.ops.has_result(id);
        fn has_results(&Self) -> bool = it.cx.ops.has_results();
        fn collect(&mut Self, id: OpId) -> Option<Result<Output>> = it.cx.ops.collect(id);
        fn unwatch(&mut Self, id: OpId) = it.cx.ops.unwatch(id);
        fn leave_unattended(&mut Self, id: OpId) = it.cx.ops.leave_unattended(id);
        fn is_unfinished(&Self, id: OpId) -> bool = it.cx.ops.is_unfinished(id);
        fn needs_polling(&Self, id: OpId) -> bool = it.cx.ops.needs_polling(id);
        fn is_awaited(&Self) -> bool = it.cx.ops.is_awaited();
        fn others_are_awaited(&Self, id: OpId, waker: &Waker) -> bool =
            it.cx.ops.others_are_awaited(id, waker);
        fn wake_a_task(&mut Self) -> Option<OpId> = it.cx.ops.wake_a_task();
    }

    /// Submits a request. If it does not leave with `doorbell`, there is a backlog afterwards.
    #[inline(always)]
    pub fn call<'a>(
        &mut self,
        link: &mut dyn Link,
        kind: RequestKind,
        payload: impl Outgoing<'a>,
        (extension, options): (Option<&Extension>, SubmitOptions),
        doorbell: Doorbell,
    ) -> Result<OpId> {
        if let (Some(bytes), None) = (payload.contiguous(), extension)
            && let Some(op) =
                self.caller.send_directly(&mut self.cx, link, (kind, bytes), options, doorbell)
        {
            return Ok(op);
        }
        self.cx.ops.counts.calls += 1;
        (self.queue_call(kind, payload.into(), extension, options))
            .inspect_err(|_| self.cx.ops.counts.call_errors += 1)
    }

    #[inline(never)]
    fn queue_call(
        &mut self,
        kind: RequestKind,
        payload: Payload<'_>,
        extension: Option<&Extension>,
        options: SubmitOptions,
    ) -> Result<OpId> {
        self.cx.outbox.note_backlog();
        self.check_start(options)?;
        if payload.len() > self.cx.peer.max_message_bytes {
            return Err(too_large("request", payload.len(), self.cx.peer.max_message_bytes));
        }
        let content = Content::new(payload.into_parts(&self.cx.settings.pool)?, extension);
        Ok(self.submit(State::Request((kind, content).into()), options, kind.is_one_way()))
    }

    /// The error that a new call is sure to get, if the connection has ended or the peer drains.
    pub fn refusal(&self) -> Option<Error> {
        let draining = || Error::new(ErrorKind::ShuttingDown, "the peer is shutting down");
        self.close_reason().map(Error::closed).or(self.caller.peer_drains().then(draining))
    }

    pub fn transfer(&mut self, mut transfer: Transfer, options: SubmitOptions) -> Result<OpId> {
        let checked =
            self.check_start(options).and_then(|()| self.one_sided.check(&self.cx, &transfer));
        let counts = &mut self.cx.ops.counts;
        counts.one_sided_errors += u64::from(checked.is_err());
        match transfer.verb {
            Verb::Read => counts.reads += 1,
            Verb::Write => counts.writes += 1,
            Verb::Atomic(_) => counts.atomics += 1,
        }
        checked.map_err(|error| transfer.explain(error))?;
        let one_way = !transfer.fetches();
        Ok(self.submit(State::Transfer(Box::new(transfer)), options, one_way))
    }

    pub fn watch_list(&mut self, region: Serial, list: TransferList) -> Result<OpId> {
        self.check_start(SubmitOptions::default())?;
        self.one_sided.check_not_taken(region, &list)?;
        Ok(self.cx.ops.insert(Time::NEVER, State::Watch((region, list).into())))
    }

    /// The bytes that a transfer is known to have done. From now on, progress wakes its task.
    pub fn progress(&mut self, op: OpId) -> Option<u64> {
        let transfer = self.cx.ops.transfer(op)?;
        transfer.reports_progress = true;
        Some(transfer.done_bytes)
    }

    fn check_start(&mut self, options: SubmitOptions) -> Result<()> {
        self.close_reason().map_or(Ok(()), |reason| Err(Error::closed(reason)))?;
        self.cx.active = true;
        if options.timeout == Timeout::ZERO { Err(timed_out()) } else { Ok(()) }
    }

    fn submit(&mut self, state: State, options: SubmitOptions, one_way: bool) -> OpId {
        let id = self.cx.ops.submit(&self.cx.clock, options, one_way, || state);
        self.cx.ops.join_batch(id, options.batch);
        self.enqueue(id, false);
        id
    }

    /// Queues an operation for the link, unless its batch or its deadline holds it back.
    fn enqueue(&mut self, id: OpId, fenced: bool) {
        match self.cx.ops.state(id).filter(|_| self.cx.ops.needs_polling(id)) {
            Some(State::Request(_)) => self.caller.enqueue(&mut self.cx, id, fenced),
            Some(State::Transfer(it)) if it.is_list => self.cx.outbox.push_list(id),
            Some(State::Transfer(it)) => self.cx.outbox.push(id, None, fenced, it.writes()),
            _ => {}
        }
    }

    pub fn submit_batch(&mut self, batch: BatchId) {
        let mut fetched = false;
        for id in self.cx.ops.close_batch(batch) {
            // A handler or a hook could touch any bytes, so it waits for every read before it.
            let (signals, fetches) =
                self.cx.ops.transfer(id).map_or((true, false), |it| (it.signals(), it.fetches()));
            self.enqueue(id, fetched && signals);
            fetched |= fetches;
        }
        self.cx.active = true;
    }

    /// Frees an operation from the deadline that it inherited.
    pub fn lift_deadline(&mut self, id: OpId) {
        let Some(Lifted { deadline, was_overdue }) = self.cx.ops.lift_deadline(id) else { return };
        match self.cx.ops.state(id) {
            Some(&State::Sent(slot)) => self.caller.move_deadline(&mut self.cx, slot, deadline),
            _ if was_overdue => self.enqueue(id, true),
            _ => {}
        }
        self.cx.active = true;
    }

    pub fn until(&mut self, milestone: Milestone) -> OpId {
        let id = self.cx.ops.insert(Time::NEVER, State::Until(milestone));
        if let Some(result) = self.life.result_of(milestone) {
            self.cx.ops.finish(id, result.map(|()| Output::Nothing));
        }
        id
    }

    /// Wakes `waker` when the operation ends or makes progress. One that could not end while it is
    /// waited for fails instead.
    #[inline]
    pub fn watch(&mut self, id: OpId, waker: &Waker) {
        let mut error = self.cx.ops.watch(id, waker).err();
        if self.handshake.is_deciding_here() && self.cx.ops.needs_peer(id) {
            let fault = "a connect hook cannot wait for its client, which hears nothing until the \
                         hook returns; detach the operation instead";
            error = Some(Error::new(ErrorKind::WouldDeadlock, fault));
        }
        if let Some(error) = error {
            self.fail(id, error);
        }
    }

    /// Cancels the operation if it has not ended, and voids the id.
    pub fn abandon(&mut self, id: OpId) -> Option<Result<Output>> {
        if self.cx.ops.is_live(id) {
            self.unwatch(id);
            self.end_at_once(id, cancelled());
        }
        self.collect(id)
    }

    fn end_at_once(&mut self, id: OpId, error: Error) {
        self.cx.ops.transfer(id).into_iter().for_each(|it| it.waits_to_stop = false);
        self.fail(id, error);
    }

    /// Cancels an operation. A transfer then ends only once none of its work can land.
    pub fn abort(&mut self, id: OpId) {
        self.cx.ops.transfer(id).into_iter().for_each(|it| it.waits_to_stop = true);
        self.fail(id, cancelled());
    }

    /// Lets the operation run on with nobody waiting, and voids the id, unless that is refused.
    pub fn detach(&mut self, id: OpId) -> Result<()> {
        if self.cx.ops.detach(id) {
            self.lift_deadline(id);
            return Ok(());
        }
        if self.cx.ops.is_live(id) {
            self.end_at_once(id, too_many_detached());
        }
        self.collect(id).transpose().map(drop)
    }

    /// Whether so many replies wait to leave that no handler should make more.
    #[inline(always)]
    fn holds_handlers_back(&self) -> bool {
        self.callee.replies().is_crowded() && !self.replies_wait_for_hooks()
    }

    /// The next thing to run. Without `room` for another handler, calls are turned away, while
    /// what cannot be told so waits.
    #[inline(always)]
    pub fn next_arrival(&mut self, room: bool) -> Option<Arrival> {
        if !self.has_startable() {
            return None;
        }
        let arrival = self.callee.next_arrival(&mut self.cx, room)?;
        if let Arrival::Admission = arrival {
            self.handshake.decide_here();
        }
        Some(arrival)
    }

    /// Whether a handler that has waited may go on to make its reply. If not, `waker` is woken in
    /// its turn, or when the call ends.
    pub fn may_resume(&mut self, ticket: Ticket, waker: &Waker) -> bool {
        self.callee.resume_next(&mut self.cx);
        !(self.holds_handlers_back() && self.callee.pause(&mut self.cx, ticket, waker))
    }

    /// Answers a call. A reply that is refused still ends the call, with the same error. If it does
    /// not leave with `doorbell`, there is a backlog afterwards.
    #[inline(always)]
    pub fn reply<'a>(
        &mut self,
        link: &mut dyn Link,
        ticket: Ticket,
        payload: impl Outgoing<'a>,
        doorbell: Doorbell,
    ) -> Result<()> {
        self.callee.reply(&mut self.cx, link, ticket, payload, doorbell)
    }

    /// Ends a call without a reply.
    pub fn reject(&mut self, ticket: Ticket, failure: Failure) {
        let parts_soon = self.parts_soon();
        self.callee.reject(&mut self.cx, ticket, failure, parts_soon);
    }

    pub fn expose(
        &mut self,
        link: &mut dyn Link,
        span: &Span,
        access: Access,
        waits: bool,
    ) -> Result<RemoteRegion> {
        self.check_start(SubmitOptions::default())?;
        self.regions.expose(&mut self.cx, link, span, access, waits)
    }

    /// An operation that ends when the link has opened a region, unless it has.
    pub fn until_opened(&mut self, region: Serial) -> Option<OpId> {
        self.regions.opening(region)?;
        let op = self.until(Milestone::Gone);
        self.regions.opening(region)?.push(op);
        Some(op)
    }

    /// An operation that ends when the peer's access to `part` has.
    pub fn take_back(&mut self, part: RegionPart) -> Result<OpId> {
        if self.life.phase() > Phase::Draining {
            return Ok(self.until(Milestone::Gone));
        }
        self.regions.take_back(&mut self.cx, part)
    }

    pub fn give_back(&mut self, part: RegionPart) -> Result<()> {
        match self.life.phase() <= Phase::Draining {
            true => self.regions.give_back(&mut self.cx, part),
            false => Ok(()),
        }
    }

    /// An operation that ends when the peer's access to a revoked region has.
    pub fn until_revoked(&mut self, region: Serial) -> OpId {
        let op = self.until(Milestone::Gone);
        self.regions.await_revoked(&mut self.cx, region, op);
        op
    }

    pub fn open_stream(&mut self, id: u32, metadata: &Metadata) -> Result<StreamKey> {
        self.check_start(SubmitOptions::default())?;
        self.cx.ops.counts.streams += 1;
        self.streams.open(id, metadata, &mut self.cx.ops, &mut self.cx.outbox)
    }

    /// The last handle of a stream has gone.
    pub fn orphan_stream(&mut self, key: StreamKey) {
        self.stream(key, StreamState::orphan);
        self.cx.ops.expire_by(self.cx.clock.now().after(ORPHAN_CHECK));
        self.cx.active = true;
    }

    /// An operation that ends when the stream next changes.
    pub fn stream_change(&mut self, key: StreamKey, deadline: Time) -> OpId {
        // A new deadline is news to whoever sleeps on the link.
        self.cx.active |= deadline < self.next_timer();
        self.streams.next_change(key, &mut self.cx.ops, deadline)
    }

    /// How the peer has left a stream, if it has. Otherwise `waker` is woken when it does.
    pub fn stream_departure(&mut self, key: StreamKey, waker: Option<&Waker>) -> Option<Departure> {
        self.streams.departure(key, waker, &mut self.cx.ops)
    }

    /// Lets the client in, unless the connection has ended meanwhile.
    pub fn welcome(&mut self) {
        if self.handshake.awaits_admission() && self.close_reason().is_none() {
            self.handshake.welcome(&mut self.cx);
            self.open();
        }
    }

    pub fn let_go(&mut self) {
        if self.life.let_go() {
            self.close(CloseReason::Local, Time::NEVER);
        }
    }

    /// No handle is left, so the connection closes with its last operation.
    pub fn orphan(&mut self) {
        self.life.orphan();
        self.close_if_unused();
    }

    pub fn close_if_unused(&mut self) {
        let is_unused = self.streams.is_empty() && self.cx.ops.only_await_the_end();
        if self.is_orphaned() && self.life.phase() <= Phase::Open && is_unused {
            self.close(CloseReason::Local, Time::NEVER);
        }
    }

    pub fn shared_id(&self) -> u64 {
        let (own, peer) = (self.cx.own.tag.0, self.cx.peer.tag.0);
        u64::from(own.min(peer)) << 32 | u64::from(own.max(peer))
    }

    pub fn stats(&self, link: &dyn Link) -> ConnectionStats {
        ConnectionStats {
            bytes_sent: self.cx.outbox.bytes_sent(),
            bytes_received: self.cx.bytes_received,
            stalls: self.cx.outbox.stalls(),
            calls_out: self.caller.busy_slots(),
            calls_in: self.callee.busy_slots(),
            operations: self.cx.ops.pending(),
            large_messages: self.caller.large_count() + self.callee.large_count(),
            regions: self.regions.count(),
            credits: link.credits(),
            ..self.cx.ops.counts
        }
    }
}
