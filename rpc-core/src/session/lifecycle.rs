//! The phases of a connection, and why it ends.
//!
//! An orderly close drains the queues and makes sure that the peer has everything, for as long as
//! that makes progress. Then it says goodbye, and waits a moment for the peer to drop its link.

use super::context::Context;
use super::ops::Milestone;
use crate::error::{CloseReason, Error, Result, escape};
use crate::time::Time;
use crate::wire::{Farewell, Frame, clip};
use std::time::Duration;

/// How long a goodbye waits for the peer to hang up.
pub(crate) const LINGER: Duration = Duration::from_secs(1);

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

/// When an open connection closes without being asked again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Closes {
    Never,
    /// No handle is left, so with its last operation and stream.
    WhenUnused,
    /// Its server shuts down, so when the peer's work is over.
    WhenDrained(PeerTransfers),
}

/// What a server that shuts down knows of the peer's one-sided operations.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PeerTransfers {
    Unknown,
    Asked,
    Ended,
}

pub(crate) struct Lifecycle {
    phase: Phase,
    /// The next heartbeat while open or draining, else the end of the phase.
    timer: Time,
    /// When draining ends, or the wait for the peer's work, whatever its progress.
    drain_deadline: Time,
    reason: Option<CloseReason>,
    pub(super) closes: Closes,
}

impl Lifecycle {
    pub fn new(cx: &Context) -> Lifecycle {
        Lifecycle {
            phase: Phase::Handshake,
            timer: cx.clock.now().after(cx.settings.handshake_timeout),
            drain_deadline: Time::NEVER,
            reason: None,
            closes: Closes::Never,
        }
    }

    #[inline]
    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    /// Whether frames go both ways.
    #[inline]
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining)
    }

    /// Whether the link is of no more use. It must be dropped, and `Session::link_dropped` called.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.phase >= Phase::Closed
    }

    /// Whether it is closing, or may start to at any moment.
    #[inline]
    pub fn is_ending(&self) -> bool {
        self.phase > Phase::Open || self.closes != Closes::Never
    }

    /// Why the connection ends, from the moment that it takes no new work.
    #[inline]
    pub fn reason(&self) -> Option<&CloseReason> {
        self.reason.as_ref()
    }

    /// The first reason stands.
    pub fn give_reason(&mut self, reason: CloseReason) -> Error {
        Error::closed(self.reason.get_or_insert(reason))
    }

    /// Whether input still matters. After a goodbye for no fault, the peer's may be crossing ours.
    pub fn listens(&self) -> bool {
        let in_order = matches!(self.reason, Some(CloseReason::Local | CloseReason::Shutdown));
        self.phase < Phase::Parting || (self.phase == Phase::Parting && in_order)
    }

    pub fn result_of(&self, milestone: Milestone) -> Option<Result<()>> {
        match (milestone, &self.reason) {
            (Milestone::Open, Some(reason)) => Some(Err(Error::closed(reason))),
            (Milestone::Open, None) => (self.phase == Phase::Open).then_some(Ok(())),
            (Milestone::StreamChange, _) => None,
            (Milestone::Gone, _) => (self.phase == Phase::Gone).then_some(Ok(())),
        }
    }

    /// Starts a phase, whose timer fires after `wait`.
    pub(super) fn enter(&mut self, cx: &mut Context, phase: Phase, wait: Option<Duration>) {
        self.phase = phase;
        self.timer = wait.map_or(Time::NEVER, |it| cx.clock.now().after(it));
        let most_bytes = cx.peer.message_buffer_bytes.min(cx.peer.max_message_bytes);
        cx.outbox.allow_direct((phase == Phase::Open).then_some(most_bytes));
        cx.outbox.note_backlog();
        cx.active = true;
    }

    #[inline]
    pub fn timer(&self) -> Time {
        self.timer
    }

    pub fn set_timer(&mut self, at: Time) {
        self.timer = at.min(self.drain_deadline);
    }

    pub fn drain_until(&mut self, deadline: Time) {
        self.drain_deadline = self.drain_deadline.min(deadline);
        self.set_timer(self.timer);
    }

    /// Takes back the time at which draining ends.
    pub fn take_deadline(&mut self) -> Time {
        std::mem::replace(&mut self.drain_deadline, Time::NEVER)
    }

    pub fn is_overdue(&self, now: Time) -> bool {
        now >= self.drain_deadline
    }

    pub fn say_goodbye(&mut self, cx: &mut Context, answered_all: bool) {
        let (farewell, text) = match &self.reason {
            Some(CloseReason::Shutdown) if answered_all => (Farewell::Drained, ""),
            Some(CloseReason::Shutdown) => (Farewell::Shutdown, ""),
            Some(CloseReason::Protocol(text)) => (Farewell::Protocol, &text[..]),
            Some(CloseReason::AccessRefused(text)) => (Farewell::AccessRefused, &text[..]),
            Some(CloseReason::Refused(text)) => (Farewell::Refused, &text[..]),
            Some(CloseReason::Overloaded) => (Farewell::Overloaded, ""),
            _ => (Farewell::Closed, ""),
        };
        cx.outbox.send_setup(Frame::Goodbye(farewell), clip(text).to_vec());
        self.enter(cx, Phase::Parting, Some(LINGER));
    }
}

/// What the peer's goodbye means at this end.
pub(super) fn reason_of(farewell: Farewell, text: &[u8]) -> CloseReason {
    match farewell {
        Farewell::Closed => CloseReason::Peer,
        Farewell::Shutdown | Farewell::Drained => CloseReason::Shutdown,
        Farewell::Protocol => CloseReason::Protocol(format!("the peer says: {}", escape(text))),
        Farewell::AccessRefused => CloseReason::AccessRefused(escape(text)),
        Farewell::Refused => CloseReason::Refused(escape(text)),
        Farewell::Overloaded => CloseReason::Overloaded,
    }
}
