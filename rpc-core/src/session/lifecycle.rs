//! The phases of a connection, its heartbeats and its end.
//!
//! An orderly close drains the queues and makes sure that the peer has everything, for as long as
//! that makes progress. Then it says goodbye, and waits a moment for the peer to drop its link.

use super::Session;
use super::ops::{Milestone, Ops, State};
use crate::error::{CloseReason, Error, Result, escape};
use crate::link::Link;
use crate::memory::{Busy, Raw};
use crate::time::Time;
use crate::wire::{Farewell, Frame, HEADER_BYTES, Ping, Probe, clip};
use std::time::Duration;

/// How long a goodbye waits for the peer to hang up.
pub(crate) const LINGER: Duration = Duration::from_secs(1);
const BEATS_PER_LIMIT: u32 = 5;
const GRID_PER_BEAT: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Phase {
    Handshake,
    Open,
    /// Closed to new work; what is queued still leaves.
    Draining,
    /// The goodbye is queued or sent, and all input but the peer's goodbye is ignored.
    Parting,
    /// The link is of no more use.
    Closed,
    Gone,
}

#[derive(Default)]
pub(super) struct Life {
    /// The next heartbeat while open or draining, else the end of the phase.
    pub next_timer: Time,
    pub heard: bool,
    silent_beats: u32,
    /// Since the last heartbeat, the peer has received something or work has completed.
    pub progressed: bool,
    stalled_beats: u32,
    ping_bytes: u64,
    /// What the peer's last ping said that it has received.
    peer_bytes: u64,
    peer_replies: u32,
    /// The last step of this side's probe that has been taken.
    probe: Option<Probe>,
    pub answer_queued: bool,
    /// When draining ends, whatever its progress.
    give_up_at: Option<Time>,
    /// What the peer's card can read until the link is gone.
    busy: Vec<Busy>,
    reason: Option<CloseReason>,
    /// No handle is left, so the connection closes with its last operation.
    orphaned: bool,
}

impl Life {
    pub fn new(handshake_deadline: Time) -> Life {
        Life { next_timer: handshake_deadline, heard: true, ..Life::default() }
    }
}

impl Session {
    /// Why the connection ends, from the moment that it takes no new work.
    #[inline]
    pub fn close_reason(&self) -> Option<&CloseReason> {
        self.life.reason.as_ref()
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.phase >= Phase::Parting
    }

    /// Whether we have said goodbye for no fault, so that the peer's own goodbye may be crossing ours.
    pub(super) fn parts_in_peace(&self) -> bool {
        self.phase == Phase::Parting
            && matches!(self.life.reason, Some(CloseReason::Local | CloseReason::Shutdown))
    }

    /// Whether the link should now be dropped, and [`Session::link_dropped`] called.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub(super) fn milestone_result(&self, milestone: Milestone) -> Option<Result<()>> {
        match (milestone, self.close_reason()) {
            (Milestone::Open, Some(reason)) => Some(Err(Error::closed(reason))),
            (Milestone::Open, None) => (self.phase == Phase::Open).then_some(Ok(())),
            (Milestone::StreamChange, _) => None,
            (Milestone::Gone, _) => (self.phase == Phase::Gone).then_some(Ok(())),
        }
    }

    /// The time between heartbeats.
    pub fn beat(&self) -> Duration {
        self.own.silence_limit.min(self.peer.silence_limit) / BEATS_PER_LIMIT
    }

    fn enter(&mut self, phase: Phase, for_at_most: Option<Duration>) {
        self.phase = phase;
        self.life.next_timer = for_at_most.map_or(Time::NEVER, |it| self.clock.now().after(it));
        self.output.note_backlog();
        self.active = true;
    }

    pub(super) fn open(&mut self) {
        self.enter(Phase::Open, Some(self.beat()));
        self.ops.reach(Milestone::Open);
    }

    pub(super) fn tick_life(&mut self, now: Time) {
        match self.phase {
            Phase::Handshake => {
                let limit = self.settings.handshake_timeout;
                self.lose(CloseReason::Lost(format!("the handshake took longer than {limit:?}")));
            }
            Phase::Draining if self.life.give_up_at.is_some_and(|at| at <= now) => {
                self.give_up("in the time allowed")
            }
            Phase::Open | Phase::Draining => self.heartbeat(now),
            Phase::Parting => self.enter(Phase::Closed, None),
            Phase::Closed | Phase::Gone => {}
        }
    }

    /// Silence is counted in our own beats, not in time, so a stall of ours is not held against
    /// the peer.
    fn heartbeat(&mut self, now: Time) {
        let (limit, beat) = (self.own.silence_limit, self.beat());
        let beats = (limit.as_nanos() / beat.as_nanos()) as u32;
        // On a grid, so that one wake-up serves many idle connections.
        self.life.next_timer = now
            .after(beat)
            .rounded_down(beat / GRID_PER_BEAT)
            .min(self.life.give_up_at.unwrap_or(Time::NEVER));
        let stalled = self.phase == Phase::Draining && !std::mem::take(&mut self.life.progressed);
        self.life.stalled_beats = if stalled { self.life.stalled_beats + 1 } else { 0 };
        self.life.silent_beats = if self.life.heard { 0 } else { self.life.silent_beats + 1 };
        self.life.heard = false;
        if self.life.silent_beats + 1 >= beats {
            self.lose(CloseReason::Silent(limit));
        } else if self.life.stalled_beats >= beats {
            self.give_up(&format!("and took nothing for {limit:?}"));
        } else if self.has_stalled_arrival(2 * beats) {
            self.end(CloseReason::Protocol("a large message was announced and not sent".into()));
        } else if self.control.is_empty() {
            self.send_control(self.ping(Probe::None));
        }
    }

    pub(super) fn ping(&self, probe: Probe) -> Frame {
        let bytes = self.output.bytes_received.saturating_sub(self.life.ping_bytes);
        Frame::Ping(Ping { probe, replies: self.caller.replies_received, bytes })
    }

    pub(super) fn on_ping(&mut self, ping: Ping) {
        self.life.ping_bytes += HEADER_BYTES as u64;
        self.life.progressed |= ping.bytes > self.life.peer_bytes;
        (self.life.peer_bytes, self.life.peer_replies) = (ping.bytes, ping.replies);
        match ping.probe {
            Probe::Question if !std::mem::replace(&mut self.life.answer_queued, true) => {
                self.send_control(self.ping(Probe::Answer))
            }
            Probe::Answer if self.life.probe.is_some() => self.life.probe = Some(Probe::Answer),
            _ => {}
        }
    }

    pub fn orphan(&mut self) {
        self.life.orphaned = true;
        self.close_if_unused();
    }

    #[inline]
    pub fn is_orphaned(&self) -> bool {
        self.life.orphaned
    }

    pub fn close_if_unused(&mut self) {
        if self.life.orphaned
            && self.phase <= Phase::Open
            && self.streams.is_empty()
            && self.ops.only_await_the_end()
        {
            self.close(CloseReason::Local, Time::NEVER);
        }
    }

    /// Closes in good order: calls in flight fail, and what else is queued is delivered, unless that
    /// stalls or `deadline` comes.
    pub fn close(&mut self, reason: CloseReason, deadline: Time) {
        if self.phase == Phase::Handshake {
            return self.end(reason);
        }
        if self.phase == Phase::Open {
            let doomed =
                self.ops.select(|it| self.awaits_reply(&it.state) && !Ops::is_detached(it));
            doomed.into_iter().for_each(|op| self.fail(op, Error::closed(&reason)));
            self.life.reason = Some(reason);
            self.refuse();
            self.cancel_incoming();
            self.enter(Phase::Draining, Some(self.beat()));
        }
        if self.phase == Phase::Draining && deadline < self.life.give_up_at.unwrap_or(Time::NEVER) {
            self.life.give_up_at = Some(deadline);
            self.life.next_timer = self.life.next_timer.min(deadline);
            self.active = true;
        }
    }

    fn has_sent_all(&self) -> bool {
        self.output.is_empty()
            && self.caller.waiting.is_empty()
            && self.transfers.is_idle()
            && !(self.callee.has_replies() || self.regions.has_answers() || self.large.is_sending())
            && !self.caller.awaits_acceptance()
            && self.streams.are_delivered()
    }

    /// Whether something has left that nothing shows to have arrived.
    fn needs_probe(&self) -> bool {
        self.life.probe != Some(Probe::Answer)
            && (self.life.peer_replies != self.callee.replies_sent || self.ops.has_detached())
    }

    /// Says goodbye if the peer has everything, and returns whether it did.
    pub(super) fn finish_draining(&mut self, link: &mut dyn Link) -> bool {
        if !self.has_sent_all() {
            return false;
        }
        if self.needs_probe() {
            if self.life.probe.is_none()
                && self.output.emit(link, self.ping(Probe::Question), Raw::EMPTY)
            {
                self.life.probe = Some(Probe::Question);
            }
            return false;
        }
        self.say_goodbye();
        true
    }

    /// Draining ends early. What the peer may lack is noted for the close to report.
    fn note_undelivered(&mut self, why: impl std::fmt::Display) {
        if self.phase == Phase::Draining && (!self.has_sent_all() || self.needs_probe()) {
            self.ops
                .loss
                .get_or_insert_with(|| format!("the peer did not confirm all that was sent {why}"));
        }
    }

    fn give_up(&mut self, why: &str) {
        self.note_undelivered(why);
        self.say_goodbye();
    }

    /// What this side sent that may not have arrived, if nobody else has been told.
    pub fn loss(&self) -> Option<&str> {
        self.ops.loss.as_deref()
    }

    /// Ends at once, and tells the peer why.
    pub fn end(&mut self, reason: CloseReason) {
        if !self.has_ended() {
            self.note_undelivered(format_args!("({reason})"));
            self.life.reason.get_or_insert(reason);
            self.say_goodbye();
        }
    }

    fn say_goodbye(&mut self) {
        let (farewell, text) = match &self.life.reason {
            Some(CloseReason::Shutdown) if self.has_answered_all() => (Farewell::Drained, ""),
            Some(CloseReason::Shutdown) => (Farewell::Shutdown, ""),
            Some(CloseReason::Protocol(text)) => (Farewell::Protocol, &text[..]),
            Some(CloseReason::AccessRefused(text)) => (Farewell::AccessRefused, &text[..]),
            Some(CloseReason::Refused(text)) => (Farewell::Refused, &text[..]),
            Some(CloseReason::Overloaded) => (Farewell::Overloaded, ""),
            _ => (Farewell::Closed, ""),
        };
        self.handshake.outbox.push_back((Frame::Goodbye(farewell), clip(text).to_vec()));
        self.enter(Phase::Parting, Some(LINGER));
        self.fail_everything();
    }

    pub(super) fn on_goodbye(&mut self, farewell: Farewell, text: &[u8]) {
        let reason = match farewell {
            Farewell::Closed => CloseReason::Peer,
            Farewell::Shutdown | Farewell::Drained => CloseReason::Shutdown,
            Farewell::Protocol => CloseReason::Protocol(format!("the peer says: {}", escape(text))),
            Farewell::AccessRefused => CloseReason::AccessRefused(escape(text)),
            Farewell::Refused => CloseReason::Refused(escape(text)),
            Farewell::Overloaded => CloseReason::Overloaded,
        };
        if farewell == Farewell::Drained {
            // A reply that is still arriving was answered, so its call is not among these.
            for op in self
                .ops
                .select(|it| matches!(it.state, State::Sent(slot) if !self.is_answered(slot)))
            {
                self.ops.finish(op, Err(Error::closed(&reason)));
            }
        }
        self.lose(reason);
    }

    /// Takes a failure that a poll of the link reported.
    pub fn on_link_error(&mut self, reason: CloseReason) {
        use CloseReason::{AccessRefused, Protocol, Refused};
        match reason {
            // The link may still carry the reason to the peer. If not, the next poll says so.
            Protocol(_) | AccessRefused(_) | Refused(_) if !self.has_ended() => self.end(reason),
            _ => self.lose(reason),
        }
    }

    /// Ends at once, without a word.
    pub fn lose(&mut self, reason: CloseReason) {
        if self.phase < Phase::Closed {
            // A peer that leaves in good order waits for no reply.
            let in_order = matches!(reason, CloseReason::Peer | CloseReason::Shutdown);
            if !in_order
                || self.caller.awaits_acceptance()
                || !self.output.is_empty()
                || !self.streams.are_delivered()
            {
                self.note_undelivered(format_args!("({reason})"));
            }
            self.life.reason.get_or_insert(reason);
            self.handshake.outbox.clear();
            self.enter(Phase::Closed, None);
            self.fail_everything();
        }
    }

    fn fail_everything(&mut self) {
        let Some(reason) = self.life.reason.clone() else { return };
        self.life.busy.append(&mut self.large.clear());
        self.streams.lose_all(&Error::closed(&reason), &mut self.ops, &mut self.output);
        for op in self.ops.select(|it| !matches!(it.state, State::Until(Milestone::Gone))) {
            self.fail(op, Error::closed(&reason));
        }
        self.cancel_incoming();
        self.drop_replies();
        self.drop_answers();
        self.output.clear();
        self.control.clear();
        self.caller = Default::default();
    }

    /// The driver has dropped the link, which ends all access by the device and the peer.
    pub fn link_dropped(&mut self) {
        self.enter(Phase::Gone, None);
        self.drop_regions();
        (self.transfers, self.life.busy) = Default::default();
        self.ops.reach(Milestone::Gone);
    }
}
