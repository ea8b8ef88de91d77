//! What a session hands to the dispatcher, and the ticket with which an answer comes back.

use crate::memory::{Hold, Message};
use crate::reuse::{Reuse, Reused, Spares};
use crate::time::Time;
use crate::wire::{RemoteRegion, Rpc, Slot, StreamKey};
use std::thread::LocalKey;

/// The right to answer one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ticket {
    pub(super) slot: Slot,
    pub(super) turn: u32,
}

/// What identifies a call for as long as it is unanswered.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub ticket: Ticket,
    pub rpc: Rpc,
    pub one_way: bool,
    pub deadline: Time,
}

/// A request that is ready for its handler.
pub(crate) type Incoming = Reused<Request>;

pub(crate) struct Request {
    pub claim: Claim,
    pub message: Message,
    pub lent: Vec<RemoteRegion>,
    /// The part of the message budget that `message` takes.
    pub hold: Option<Hold>,
    /// The span in which an interceptor let it go on.
    pub span: Option<Box<tracing::Span>>,
    /// When its handler started, by its loop's clock.
    pub started: Time,
    /// It has a timer that runs until its answer.
    pub is_timed: bool,
}

impl Default for Request {
    fn default() -> Request {
        let ticket = Ticket { slot: Slot(0), turn: 0 };
        let claim = Claim { ticket, rpc: Rpc::App(0), one_way: false, deadline: Time::NEVER };
        let (message, lent, hold, span, started, is_timed) = Default::default();
        Request { claim, message, lent, hold, span, started, is_timed }
    }
}

thread_local! {
    static SPARE_REQUESTS: Spares<Request> = const { Spares::new() };
}

impl Reuse for Request {
    const SPARES: &'static LocalKey<Spares<Self>> = &SPARE_REQUESTS;

    #[inline]
    fn reset(&mut self) -> usize {
        let bytes = self.message.reset();
        if !self.lent.is_empty() || self.hold.is_some() || self.span.is_some() {
            self.drop_extras();
        }
        bytes
    }
}

impl Request {
    #[cold]
    fn drop_extras(&mut self) {
        (self.lent, self.hold, self.span) = (Vec::new(), None, None);
    }
}

/// An immediate's value. As wide as a pointer, it lets an [`Arrival`] travel in two registers.
#[derive(Clone, Copy)]
pub(crate) struct Immediate(pub(super) usize);

impl Immediate {
    pub fn value(self) -> u32 {
        self.0 as u32
    }
}

/// Something for a handler or a hook.
pub(crate) enum Arrival {
    Call(Incoming),
    Immediate(Immediate),
    /// Whoever takes it has the stream's first handle.
    Stream(StreamKey),
    /// The peer has passed the handshake and waits for the connect hook's word.
    Admission,
}
