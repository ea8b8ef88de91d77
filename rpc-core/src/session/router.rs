//! A session's parts, and what passes between them: frames, turns on the link, timers and the end.

use super::arrival::Arrival;
use super::callee::Callee;
use super::caller::Caller;
use super::context::Context;
use super::handshake::{Handshake, Side};
use super::heartbeat::{self, Heartbeat, Stall};
use super::in_flight::Posting;
use super::lifecycle::{Lifecycle, Phase, reason_of};
use super::one_sided::{self, OneSided};
use super::ops::{Entry, Milestone, OpId, State, timed_out};
use super::outbox::{Ordered, Step};
use super::regions::Regions;
use super::streams::{StreamState, Streams};
use crate::error::{CloseReason, Error};
use crate::link::{Abilities, Link, Sink};
use crate::memory::{Budget, Busy, Raw};
use crate::settings::Settings;
use crate::time::{Clock, Time};
use crate::wire::{
    Failure, Farewell, Frame, HEADER_BYTES, Head, Header, MESSAGE_BUFFER_BYTES, Malformed, Part,
    Ping, Probe, Serial, StreamKey, TLS_RECORD, Verdict,
};
use std::sync::Arc;
use std::time::Duration;

/// One pump moves about this much, so that a busy connection leaves time for the others.
const PUMP_BYTES: u64 = 4 << 20;
/// Less than this in twice the silence limit is a trickle, which must not hold the budget for ever.
const TRICKLE_BYTES: u64 = 1024;

type Lane = fn(&mut Session, &mut dyn Link) -> Step;

/// After the control frames, these take turns, a frame's worth of bulk data at a time.
const LANES: [Lane; 9] = [
    |it, link| it.callee.step_replies(&mut it.cx, link),
    Session::step_ordered,
    |it, link| it.one_sided.step_lists(&mut it.cx, link),
    |it, link| it.regions.step(&mut it.cx, link),
    |it, link| it.callee.step_large_requests(&mut it.cx, link),
    |it, link| it.caller.step_large_replies(&mut it.cx, link),
    |it, link| it.callee.step_large_replies(&mut it.cx, link),
    |it, link| it.caller.step_large_requests(&mut it.cx, link),
    |Session { streams, cx, .. }, link| {
        streams.step(link, cx.abilities.chunk_bytes, &mut cx.ops, &mut cx.outbox)
    },
];

pub(crate) struct Session {
    pub(super) cx: Context,
    pub(super) life: Lifecycle,
    pub(super) handshake: Handshake,
    pub(super) caller: Caller,
    pub(super) callee: Callee,
    pub(super) one_sided: OneSided,
    pub(super) regions: Regions,
    pub(super) streams: Streams,
    heartbeat: Heartbeat,
    drain_stall: Stall,
    arrival_stall: Stall,
    next_lane: usize,
    /// What the peer's card can read until the link is gone.
    busy: Vec<Busy>,
}

impl Session {
    pub fn new(
        side: Side,
        settings: Arc<Settings>,
        budget: Budget,
        abilities: Abilities,
        clock: Clock,
    ) -> Session {
        let cx = Context::new(settings, abilities, clock);
        let mut session = Session {
            life: Lifecycle::new(&cx),
            cx,
            handshake: Handshake::new(side),
            caller: Caller::new(&budget),
            callee: Callee::new(&budget),
            one_sided: OneSided::default(),
            regions: Regions::default(),
            streams: Streams::default(),
            heartbeat: Heartbeat::default(),
            drain_stall: Stall::default(),
            arrival_stall: Stall::default(),
            next_lane: 0,
            busy: Vec::new(),
        };
        if let Err(reason) = session.handshake.start(&mut session.cx) {
            session.lose(reason);
        }
        session
    }

    pub(super) fn open(&mut self) {
        let beat = heartbeat::interval(&self.cx);
        self.life.enter(&mut self.cx, Phase::Open, Some(beat));
        self.heartbeat.hear(0);
        self.regions.open();
        self.cx.ops.reach(Milestone::Open);
    }

    /// Takes the first frame of `bytes`, whose header is `head`, and returns its length if it is whole.
    #[inline(never)]
    fn take_frame(&mut self, head: &Head, bytes: Raw<'_>) -> Result<Option<usize>, CloseReason> {
        if !self.life.listens() {
            return Ok(Some(bytes.len()));
        }
        if self.handshake.awaits_hello() && head.starts_with(&TLS_RECORD) {
            let fault = "the client speaks TLS, and this listener does not";
            return Err(CloseReason::Refused(fault.into()));
        }
        let (header, payload_bytes) = Header::read(head);
        let frame = Frame::decode(header)?;
        let limit = match frame {
            _ if self.life.phase() == Phase::Handshake => *MESSAGE_BUFFER_BYTES.start(),
            Frame::Data(..) | Frame::Write { .. } | Frame::ReadData | Frame::StreamData(_) => {
                self.cx.abilities.payload_bytes
            }
            _ => self.cx.own.message_buffer_bytes,
        };
        if payload_bytes > limit {
            let fault = format!("a frame claims {payload_bytes} bytes; the limit is {limit}");
            return Err(Malformed(fault).into());
        }
        if bytes.len() - HEADER_BYTES < payload_bytes {
            return Ok(None);
        }
        self.cx.active |= !matches!(frame, Frame::Ping(Ping { probe: Probe::None, .. }));
        let payload = bytes.slice(HEADER_BYTES, payload_bytes);
        match (frame, self.life.phase()) {
            (Frame::Goodbye(farewell), _) => self.on_goodbye(farewell, &payload.to_vec()),
            (_, Phase::Handshake) => self.on_handshake(frame, &payload.to_vec())?,
            (_, Phase::Open | Phase::Draining) => self.route(frame, payload)?,
            // Its sender has been told that it arrived.
            (Frame::Immediate { value, writes: 0 }, _) if self.cx.abilities.flush_delivers => {
                self.callee.on_immediate(&mut self.cx, Some(value))?
            }
            _ => {}
        }
        Ok(Some(HEADER_BYTES + payload_bytes))
    }

    fn on_handshake(&mut self, frame: Frame, payload: &[u8]) -> Result<(), CloseReason> {
        self.handshake.on_frame(&mut self.cx, frame, payload)?;
        if self.handshake.awaits_admission() {
            self.callee.push_arrival(Arrival::Admission);
        } else if self.handshake.is_done() {
            self.open();
        }
        Ok(())
    }

    fn route(&mut self, frame: Frame, payload: Raw<'_>) -> Result<(), CloseReason> {
        let Session { cx, caller, callee, regions, .. } = self;
        match frame {
            Frame::Ping(ping) => self.heartbeat.on_ping(cx, ping),
            Frame::Cancel(slot) => callee.on_cancel(cx, slot),
            Frame::Deadline(slot, time_left) => callee.on_deadline(cx, slot, time_left),
            Frame::Data(Part::Request(slot), at) => callee.on_data(cx, slot, at, payload)?,
            Frame::Pull(Part::Reply(slot)) => callee.on_pull(cx, slot),
            Frame::Taken(Part::Reply(slot)) => callee.on_taken(cx, slot),
            Frame::Accepted(slot) => caller.on_accepted(cx, slot)?,
            Frame::Wait(slot) => caller.on_wait(slot),
            Frame::Data(Part::Reply(slot), at) => caller.on_data(cx, slot, at, payload)?,
            Frame::Pull(Part::Request(slot)) => caller.on_pull(cx, slot),
            Frame::Taken(Part::Request(slot)) => caller.on_taken(cx, slot),
            Frame::Write { region, addr } => regions.serve_write(cx, region, addr, payload)?,
            Frame::Read { region, addr, bytes } => {
                regions.serve_read(cx, region, addr, bytes as usize)?
            }
            Frame::Atomic { region, addr } => regions.serve_atomic(cx, region, addr, payload)?,
            Frame::Immediate { value, writes } => {
                let denial = regions.denial_among(writes);
                callee.on_immediate(cx, denial.is_none().then_some(value))?;
                regions.answer_immediate(cx, denial)?
            }
            Frame::Revoked(region) => regions.on_revoked(cx, region, true),
            Frame::TakenBack(count) => regions.on_taken_back(cx, count)?,
            Frame::Written { frames } => one_sided::on_written(cx, frames)?,
            Frame::ReadData => one_sided::on_read_data(cx, payload)?,
            Frame::OldValue(value) => one_sided::on_old_value(cx, value)?,
            Frame::Denied(why) => one_sided::on_denied(cx, why)?,
            Frame::ImmediatesDone(count) => self.one_sided.on_immediates_done(count)?,
            Frame::Revoke(region) => self.one_sided.on_revoke(cx, region)?,
            Frame::TakeBack(part) => self.one_sided.on_take_back(cx, part)?,
            Frame::GiveBack(part) => self.one_sided.on_give_back(part)?,
            Frame::Key(region, key) => self.one_sided.on_key(region, key)?,
            Frame::StreamMetadata(key) => self.streams.on_metadata(key, payload)?,
            Frame::StreamOpen(key, id) => self.on_stream_open(key, id)?,
            // A stream that is gone has told its peer, whose frames may still be on their way.
            Frame::StreamData(key) => {
                self.stream(key, |it| it.on_data(payload)).unwrap_or(Ok(()))?
            }
            Frame::StreamReport(key, report) => {
                self.stream(key, |it| it.on_report(report)).unwrap_or(Ok(()))?
            }
            Frame::StreamAbort(key, verdict, code) => {
                let failure = Failure::received(verdict, code, &payload.to_vec());
                self.stream(key, |it| it.on_abort(failure));
            }
            Frame::Request(request) => callee.on_request(cx, request, &mut None, payload)?,
            Frame::Reply(reply) => caller.on_reply(cx, reply, payload)?,
            Frame::Hello | Frame::Challenge | Frame::Proof | Frame::Welcome | Frame::Goodbye(_) => {
                return Err(Malformed(format!("{frame:?} came after the handshake")).into());
            }
        }
        Ok(())
    }

    fn on_stream_open(&mut self, key: StreamKey, id: u32) -> Result<(), Malformed> {
        let metadata = self.streams.take_metadata(key)?;
        let verdict = match self.callee.refuses() {
            false if self.streams.on_open(key, id, metadata)? => {
                self.callee.push_arrival(Arrival::Stream(key));
                return Ok(());
            }
            false => Verdict::Overloaded,
            true => Verdict::ShuttingDown,
        };
        self.cx.outbox.send_control(Frame::StreamAbort(key.other_end(), verdict, 0));
        self.cx.outbox.check_backlog(0, "streams are opened")
    }

    /// Runs `body` on a stream, unless that has no handle and is over.
    pub fn stream<R>(
        &mut self,
        key: StreamKey,
        body: impl FnOnce(&mut StreamState) -> R,
    ) -> Option<R> {
        let result = self.streams.with(key, &mut self.cx.ops, &mut self.cx.outbox, body);
        self.cx.active |= self.cx.outbox.has_backlog();
        result
    }

    /// Moves what it can from the queues to the link.
    #[inline]
    pub fn pump(&mut self, link: &mut dyn Link) {
        if self.cx.outbox.has_backlog() {
            self.pump_backlog(link);
        }
    }

    #[inline(never)]
    fn pump_backlog(&mut self, link: &mut dyn Link) {
        self.cx.outbox.start_pump();
        let emptied = self.pump_lanes(link);
        self.cx.outbox.end_pump(!emptied);
        match self.replies_wait_for_hooks() {
            true => self.callee.resume(&mut self.cx, usize::MAX),
            false => self.callee.resume_next(&mut self.cx),
        }
    }

    /// Whether replies are behind a write that waits for the peer's hooks. Those may be waiting for
    /// our handlers, so holding these back could deadlock.
    pub(super) fn replies_wait_for_hooks(&self) -> bool {
        self.one_sided.awaits_hooks(&self.cx)
            && !self.cx.outbox.has_passed(self.cx.outbox.last_write())
    }

    /// Returns whether every lane was emptied.
    fn pump_lanes(&mut self, link: &mut dyn Link) -> bool {
        self.regions.settle(&mut self.cx, link);
        if self.life.phase() == Phase::Closed || !self.cx.outbox.flush_setup(link) {
            return false;
        }
        if !self.life.is_running() {
            return true;
        }
        self.one_sided.confirm_revocations(&mut self.cx, link);
        let moved = |cx: &Context| cx.outbox.bytes_sent() + cx.bytes_received;
        let (start, mut quiet_lanes, mut blocked) = (moved(&self.cx), 0, false);
        while quiet_lanes < LANES.len() {
            if quiet_lanes == 0
                && (!self.flush_control(link) || moved(&self.cx) - start > PUMP_BYTES)
            {
                return false;
            }
            self.next_lane = (self.next_lane + 1) % LANES.len();
            match LANES[self.next_lane](self, link) {
                Step::Moved => (quiet_lanes, blocked, self.cx.active) = (0, false, true),
                step => {
                    (quiet_lanes, blocked) = (quiet_lanes + 1, blocked || step == Step::Blocked)
                }
            }
        }
        if self.life.phase() == Phase::Draining {
            // Completions do not note a backlog, so keep looking until all have come.
            return self.finish_draining(link) && self.cx.outbox.flush_setup(link);
        }
        !blocked
    }

    fn flush_control(&mut self, link: &mut dyn Link) -> bool {
        while let Some(mut frame) = self.cx.outbox.next_control() {
            if let Frame::Ping(Ping { probe, .. }) = frame {
                frame = self.heartbeat.ping(&self.cx, probe, self.caller.replies_received());
            }
            if !self.cx.outbox.emit(link, frame, Raw::EMPTY) {
                return false;
            }
            self.cx.outbox.pop_control();
            match frame {
                Frame::ImmediatesDone(count) => self.callee.immediates_reported(count),
                Frame::Ping(ping) => self.heartbeat.ping_left(ping.probe),
                _ => {}
            }
        }
        true
    }

    fn step_ordered(&mut self, link: &mut dyn Link) -> Step {
        let (cx, mut outcome) = (&mut self.cx, Step::Idle);
        while let Some(Ordered { op, slot, .. }) =
            cx.outbox.next_ordered(cx.in_flight.is_fetching())
        {
            let step = match slot {
                _ if cx.outbox.next_control().is_some() => Step::Moved,
                Some(slot) => self.caller.send(cx, link, op, slot),
                None => self.one_sided.step(cx, link, op),
            };
            match step {
                Step::Idle => cx.outbox.pop_ordered(),
                Step::Moved => return Step::Moved,
                Step::Blocked => break,
            }
            outcome = Step::Moved;
        }
        if outcome == Step::Idle && cx.outbox.has_ordered() { Step::Blocked } else { outcome }
    }

    /// Ends an operation early. `error` learns whether it may have run.
    pub fn fail(&mut self, id: OpId, error: Error) {
        let cx = &mut self.cx;
        match cx.ops.state(id) {
            Some(&State::Sent(slot)) => self.caller.fail(cx, slot, error),
            Some(State::Transfer(_)) => one_sided::fail(cx, id, error),
            Some(_) => cx.ops.finish(id, Err(error)),
            None => return,
        }
        cx.active = true;
        cx.outbox.sweep(&cx.ops, cx.peer.call_slots);
        self.caller.sweep(cx);
    }

    /// When [`Session::tick`] is next due.
    #[inline]
    pub fn next_timer(&self) -> Time {
        self.cx.ops.next_expiry().min(self.life.timer()).min(self.cx.retry_at)
    }

    /// Does what is due by now. Drain the link first, so that a peer is not judged silent for
    /// want of reading.
    pub fn tick(&mut self) {
        let now = self.cx.clock.now();
        if now >= self.cx.ops.next_expiry() {
            self.expire(now);
        }
        if now >= self.cx.retry_at {
            self.cx.retry_at = Time::NEVER;
            self.cx.outbox.note_backlog();
        }
        match self.life.phase() {
            _ if now < self.life.timer() => {}
            Phase::Handshake => {
                let limit = self.cx.settings.handshake_timeout;
                self.lose(CloseReason::Lost(format!("the handshake took longer than {limit:?}")));
            }
            Phase::Draining if self.life.is_overdue(now) => self.give_up("in the time allowed"),
            Phase::Open | Phase::Draining => self.on_beat(now),
            Phase::Parting => self.life.enter(&mut self.cx, Phase::Closed, None),
            Phase::Closed | Phase::Gone => {}
        }
    }

    fn expire(&mut self, now: Time) {
        let mut is_stuck = self.regions.take_back_deadline() <= now;
        for op in self.cx.ops.overdue(now) {
            is_stuck |= self.cx.ops.transfer(op).is_some_and(|it| it.failure.is_some());
            self.fail(op, timed_out());
        }
        if is_stuck {
            let limit = self.cx.own.silence_limit;
            self.lose(CloseReason::Lost(format!("it did not confirm an abort within {limit:?}")));
        }
        let cx = &mut self.cx;
        let scanned = cx.ops.occupied()
            + self.callee.expire(cx, now)
            + self.regions.expire(cx, now)
            + self.streams.expire(now, cx.settings.timeout.into(), &mut cx.ops, &mut cx.outbox);
        // Each scan visits everything, so many distinct deadlines must share scans.
        cx.ops.expire_after(now.after(Duration::from_nanos(100 * scanned as u64)));
    }

    fn on_beat(&mut self, now: Time) {
        let cx = &mut self.cx;
        self.life.set_timer(heartbeat::next_after(cx, now));
        let (limit, beats) = (cx.own.silence_limit, heartbeat::beats_per_limit(cx));
        let progress = self.heartbeat.progress(cx);
        if self.heartbeat.finds_silence(cx) {
            return self.lose(CloseReason::Silent(limit));
        }
        let is_closing = self.life.phase() == Phase::Draining || self.life.close_is_due();
        if is_closing && self.drain_stall.beat(progress, 1) >= beats {
            self.life.give_reason(CloseReason::Local);
            return self.give_up(&format!("and took nothing for {limit:?}"));
        }
        let awaits_frames = self.caller.awaits_frames() || self.callee.awaits_frames();
        let step = if awaits_frames { TRICKLE_BYTES } else { 0 };
        if self.arrival_stall.beat(progress, step) > 2 * beats {
            self.arrival_stall.beat(progress, 0);
            self.caller.fail_stalled(cx);
            self.callee.fail_stalled(cx);
        }
        if cx.outbox.next_control().is_none() {
            self.heartbeat.queue_ping(cx, Probe::None);
        }
    }

    /// Closes in good order: calls that somebody waits for fail, and all else is seen to its end,
    /// unless that stalls or `deadline` comes.
    pub fn close(&mut self, reason: CloseReason, deadline: Time) {
        if self.life.phase() == Phase::Handshake {
            // On iWARP a server must not speak first.
            return if self.handshake.awaits_hello() {
                self.lose(reason)
            } else {
                self.end(reason)
            };
        }
        if self.life.phase() == Phase::Open {
            if reason == CloseReason::Local && self.life.is_held() {
                // An interceptor may be waiting for one of the calls that fail here.
                if self.life.ask_for_close() {
                    self.start_to_close(&Error::closed(&reason));
                }
                return;
            }
            let error = self.life.give_reason(reason);
            self.start_to_close(&error);
            self.callee.refuse();
            self.callee.cancel_all(&mut self.cx);
            let beat = heartbeat::interval(&self.cx);
            self.life.enter(&mut self.cx, Phase::Draining, Some(beat));
        }
        if self.life.phase() == Phase::Draining {
            self.life.drain_until(deadline);
            self.cx.active = true;
        }
    }

    fn start_to_close(&mut self, error: &Error) {
        let is_waited_for = |it: &Entry| !it.is_detached() && self.caller.awaits_reply(it.state());
        for op in self.cx.ops.select(is_waited_for) {
            self.fail(op, error.duplicate());
        }
        self.drain_stall.beat(self.heartbeat.progress(&self.cx), 0);
    }

    /// Whether notifications, writes or stream bytes have yet to be taken, or detached calls to be
    /// answered. A goodbye would cancel those.
    fn owes_delivery(&self) -> bool {
        self.cx.outbox.has_ordered()
            || self.cx.outbox.next_list().is_some()
            || self.caller.awaits_acceptance()
            || !self.streams.are_delivered()
            || self.caller.awaits_replies()
    }

    /// Whether a goodbye is on its way that the peer's handlers cannot put off.
    pub(super) fn parts_soon(&self) -> bool {
        match self.life.reason() {
            Some(CloseReason::Shutdown) => true,
            Some(CloseReason::Local) => !(self.caller.is_sending() || self.owes_delivery()),
            _ => false,
        }
    }

    fn has_sent_all(&self) -> bool {
        self.cx.in_flight.is_idle()
            && self.callee.replies().is_empty()
            && !(self.caller.is_sending() || self.regions.has_answers() || self.owes_delivery())
    }

    fn needs_probe(&self) -> bool {
        self.heartbeat.needs_probe(&self.cx, self.callee.replies_sent())
    }

    /// Says goodbye if the peer has everything, and returns whether it did.
    fn finish_draining(&mut self, link: &mut dyn Link) -> bool {
        if self.caller.is_sending() {
            self.heartbeat.forget_answer();
        }
        match self.has_sent_all() {
            true if self.needs_probe() => {
                self.heartbeat.probe(&mut self.cx, link, self.caller.replies_received())
            }
            true => self.say_goodbye(),
            false => {}
        }
        !self.life.is_running()
    }

    /// Draining ends early. What the peer may lack is noted for the close to report.
    fn note_undelivered(&mut self, why: impl std::fmt::Display) {
        if self.life.phase() == Phase::Draining && (!self.has_sent_all() || self.needs_probe()) {
            self.cx.ops.note_loss(format_args!("the peer did not confirm all that was sent {why}"));
        }
    }

    fn give_up(&mut self, why: &str) {
        self.note_undelivered(why);
        self.say_goodbye();
    }

    /// Ends at once, and tells the peer why.
    fn end(&mut self, reason: CloseReason) {
        let why = format!("({reason})");
        self.life.give_reason(reason);
        self.give_up(&why);
    }

    fn say_goodbye(&mut self) {
        self.life.say_goodbye(&mut self.cx, self.callee.has_told_all());
        self.fail_everything();
    }

    fn on_goodbye(&mut self, farewell: Farewell, text: &[u8]) {
        let reason = reason_of(farewell, text);
        if farewell == Farewell::Drained {
            // Every call that was started has been answered, so these did not run.
            for op in self.cx.ops.select(|it| self.caller.is_unanswered(it.state())) {
                self.cx.ops.finish(op, Err(Error::closed(&reason)));
            }
        }
        self.lose(reason);
    }

    /// Takes a failure that a poll of the link reported.
    pub fn on_link_error(&mut self, reason: CloseReason) {
        use CloseReason::{AccessRefused, Protocol, Refused};
        match reason {
            // The link may still carry the reason to the peer. If not, the next poll says so.
            Protocol(_) | AccessRefused(_) | Refused(_) if self.life.phase() < Phase::Parting => {
                self.end(reason)
            }
            _ => self.lose(reason),
        }
    }

    /// Ends at once, without a word.
    pub fn lose(&mut self, reason: CloseReason) {
        if self.life.phase() < Phase::Closed {
            // A peer that leaves in good order waits for no reply of ours.
            if !matches!(reason, CloseReason::Peer | CloseReason::Shutdown) || self.owes_delivery()
            {
                self.note_undelivered(format_args!("({reason})"));
            }
            self.life.give_reason(reason);
            self.life.enter(&mut self.cx, Phase::Closed, None);
            self.fail_everything();
        }
    }

    fn fail_everything(&mut self) {
        let Some(reason) = self.life.reason().cloned() else { return };
        if self.life.is_held() {
            self.cx.ops.note_loss("a detached call was cut off in its interceptors");
        }
        self.streams.lose_all(&Error::closed(&reason), &mut self.cx.ops, &mut self.cx.outbox);
        for op in self.cx.ops.select(|it| !matches!(it.state(), State::Until(Milestone::Gone))) {
            self.fail(op, Error::closed(&reason));
        }
        self.busy.extend(self.caller.end().into_iter().chain(self.callee.end(&mut self.cx)));
        self.regions.end();
        self.cx.outbox.clear();
    }

    /// The driver has dropped the link, which ends all access by the device and the peer.
    pub fn link_dropped(&mut self) {
        self.life.enter(&mut self.cx, Phase::Gone, None);
        self.regions = Regions::default();
        self.cx.ops.wakers().release(self.cx.in_flight.clear().chain(self.busy.drain(..)));
        one_sided::end_stopping(
            &mut self.cx,
            &Error::closed(self.life.reason().unwrap_or(&CloseReason::Local)),
        );
        self.cx.ops.reach(Milestone::Gone);
    }
}

impl Sink for Session {
    #[inline(always)]
    fn frames(&mut self, bytes: Raw<'_>) -> Result<usize, CloseReason> {
        // The requests of one packet share a reading of the clock.
        let (mut rest, mut arrived) = (bytes.copied_by_bytes(), None);
        while let Some(head) = rest.first() {
            let ((header, payload_bytes), cx) = (Header::read(&head), &mut self.cx);
            let is_whole = payload_bytes <= rest.len() - HEADER_BYTES;
            let takes_calls =
                is_whole && payload_bytes <= cx.own.message_buffer_bytes && self.life.is_running();
            let payload = || rest.slice(HEADER_BYTES, payload_bytes);
            let mut frame_bytes = HEADER_BYTES + payload_bytes;
            if takes_calls && let Some(request) = header.plain_request() {
                cx.active = true;
                self.callee.on_request(cx, request, &mut arrived, payload())?;
            } else if takes_calls && let Some(reply) = header.plain_reply() {
                cx.active = true;
                self.caller.on_reply(cx, reply, payload())?;
            } else {
                let Some(taken) = self.take_frame(&{ head }, rest)? else { break };
                frame_bytes = taken;
            }
            self.cx.bytes_received += frame_bytes as u64;
            rest = rest.skip(frame_bytes);
        }
        self.heartbeat.hear(rest.len());
        Ok(bytes.len() - rest.len())
    }

    fn completed(&mut self, value: u64) {
        let cx = &mut self.cx;
        cx.active = true;
        let outcome = match cx.in_flight.complete(&cx.clock) {
            Some(Posting::Transfer(flight, busy)) => {
                self.heartbeat.count_completed(flight.bytes);
                cx.ops.wakers().release(busy);
                return one_sided::note_done(cx, flight.op, 1, flight.bytes, value);
            }
            Some(Posting::Message(Part::Request(slot), bytes)) => {
                self.callee.on_read(cx, slot, bytes)
            }
            Some(Posting::Message(Part::Reply(slot), bytes)) => {
                self.caller.on_read(cx, slot, bytes)
            }
            None => return,
        };
        outcome.unwrap_or_else(|fault| self.on_link_error(fault.into()));
    }

    fn immediate(&mut self, value: u32) -> Result<(), CloseReason> {
        self.heartbeat.hear(0);
        if self.life.phase() == Phase::Handshake {
            return Err(Malformed::new("an immediate is out of place in the handshake").into());
        }
        self.cx.active = true;
        Ok(self.callee.on_immediate(&mut self.cx, Some(value))?)
    }

    fn withdrawn(&mut self, region: Serial) {
        self.cx.active = true;
        self.regions.on_withdrawn(&mut self.cx, region);
    }
}
