//! The protocol of one end of a stream, without I/O or clock.
//!
//! An end's length is sent only when the peer has taken every byte, and a reader sees a clean end
//! only when it has been sent that length. Every other ending is a failure.

use super::inbound::Inbound;
use super::outbound::Outbound;
use crate::error::{CloseReason, Error, ErrorKind, Result, Status, escape};
use crate::wire::Malformed;
use crate::wire::stream::{Abort, CHUNK_HEADER_BYTES, Chunk, Intake, Key, Receipt, Update};
use std::io::{IoSlice, IoSliceMut};

/// The error that ended a stream, in a form that every later operation can be given.
enum Failure {
    Connection(CloseReason),
    Status(Status),
    Other(ErrorKind, String),
}

impl Failure {
    fn of(error: &Error) -> Failure {
        match (error.close_reason(), error.status()) {
            (Some(reason), _) => Failure::Connection(reason.clone()),
            (_, Some(status)) => Failure::Status(status.clone()),
            _ => Failure::Other(error.kind(), error.to_string()),
        }
    }

    fn of_abort(abort: &Abort, by: &str) -> Failure {
        let (kind, text) = match abort {
            Abort::Status(status) => return Failure::Status(status.clone()),
            Abort::Cancelled(text) => (ErrorKind::Cancelled, text),
            Abort::HandlerFailed(text) => (ErrorKind::Handler, text),
        };
        Failure::Other(kind, format!("{by} aborted the stream: {}", escape(text.as_bytes())))
    }

    fn error(&self) -> Error {
        let error = match self {
            Failure::Connection(reason) => Error::closed(reason),
            Failure::Status(status) => status.clone().into(),
            Failure::Other(kind, text) => Error::new(*kind, text),
        };
        error.having_run(true)
    }
}

/// How far a piece of news for the peer has got.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum News {
    None,
    Due,
    Sent,
    Known,
}

impl News {
    fn raise(&mut self) {
        self.advance(News::None, News::Due);
    }

    fn advance(&mut self, from: News, to: News) {
        if *self == from {
            *self = to;
        }
    }
}

pub(super) struct State {
    peer: Key,
    pub inbound: Inbound,
    pub outbound: Outbound,
    /// That this end writes no more.
    finish: News,
    /// That this end reads no more.
    stop: News,
    /// Why this end gave up, until the peer is sent it.
    abort: Option<Abort>,
    peer_stopped: bool,
    failure: Option<Failure>,
    /// No handle is left.
    pub orphaned: bool,
    /// Nothing more will be sent.
    pub retired: bool,
}

impl State {
    pub fn new(key: Key, intake: Intake) -> State {
        State {
            peer: key.other_end(),
            inbound: Inbound::new(intake),
            outbound: Outbound::default(),
            finish: News::None,
            stop: News::None,
            abort: None,
            peer_stopped: false,
            failure: None,
            orphaned: false,
            retired: false,
        }
    }

    fn is_receiving(&self) -> bool {
        self.stop == News::None && self.failure.is_none()
    }

    /// What becomes of a chunk that comes now.
    pub fn receipt(&self) -> Receipt {
        if self.is_receiving() { Receipt::Taken } else { Receipt::Discarded }
    }

    pub fn on_chunk(&mut self, chunk: &Chunk<'_>) -> Result<(), Malformed> {
        match self.is_receiving() {
            true => self.inbound.on_chunk(chunk.offset, chunk.data),
            false => Ok(()),
        }
    }

    pub fn on_update(&mut self, update: &Update) -> Result<(), Malformed> {
        if self.failure.is_some() {
            return Ok(());
        }
        if let Some(length) = update.length.filter(|_| self.is_receiving()) {
            self.inbound.on_end(length)?;
        }
        // This can overtake the reply to the update that carried our length.
        if update.saw_end {
            self.finish.advance(News::Sent, News::Known);
        }
        match update.stopped || update.abort.is_some() {
            true => self.outbound.on_stop(update.limit)?,
            false => self.outbound.on_limit(update.limit)?,
        }
        match &update.abort {
            Some(abort) => self.set_failure(Failure::of_abort(abort, "the peer")),
            None => self.peer_stopped |= update.stopped,
        }
        Ok(())
    }

    /// The next chunk, and the offset at which it ends.
    pub fn next_chunk(&mut self) -> Option<(Vec<u8>, u64)> {
        let len = Some(self.outbound.sendable()).filter(|&len| len > 0)?;
        let mut message = Vec::with_capacity(CHUNK_HEADER_BYTES + len);
        message.extend(Chunk::header(self.peer, self.outbound.sent));
        self.outbound.take_chunk(&mut message);
        Some((message, self.outbound.sent))
    }

    fn is_flushed(&self) -> bool {
        self.outbound.taken == self.outbound.written
    }

    fn has_update(&self) -> bool {
        if self.failure.is_some() {
            return self.abort.is_some();
        }
        (self.finish == News::Due && self.is_flushed())
            || self.stop == News::Due
            || (self.is_receiving() && self.inbound.next_limit().is_some())
    }

    /// The next update. The one before it must have been answered.
    pub fn next_update(&mut self) -> Option<Update> {
        if !self.has_update() {
            return None;
        }
        if self.failure.is_none() && self.is_flushed() {
            self.finish.advance(News::Due, News::Sent);
        }
        self.stop.advance(News::Due, News::Sent);
        let stopped = !self.is_receiving();
        self.inbound.limit = self.inbound.next_limit().unwrap_or(self.inbound.limit);
        Some(Update {
            key: self.peer,
            limit: if stopped { self.inbound.received } else { self.inbound.limit },
            length: (self.finish >= News::Sent).then_some(self.outbound.written),
            saw_end: self.inbound.ended,
            stopped,
            abort: self.abort.take(),
        })
    }

    pub fn on_update_answered(&mut self) {
        self.stop.advance(News::Sent, News::Known);
        if self.failure.is_none() {
            self.finish.advance(News::Sent, News::Known);
        }
    }

    /// Whether the peer needs to be told nothing more.
    pub fn is_over(&self) -> bool {
        match self.failure {
            Some(_) => self.abort.is_none(),
            None => self.stop == News::Known && self.finished().is_some(),
        }
    }

    /// Whether no byte can move any more, though a handle may still read what has come.
    pub fn is_spent(&self) -> bool {
        self.retired || (self.inbound.ended && self.finished().is_some())
    }

    /// Whether the pump has something to do that no reply would prompt.
    pub fn needs_pump(&self) -> bool {
        self.outbound.sendable() > 0 || self.has_update() || self.is_over() || self.orphaned
    }

    fn set_failure(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
        self.outbound.discard();
    }

    /// Ends the stream for a reason that the peer need not or cannot be told.
    pub fn fail(&mut self, error: &Error) {
        self.set_failure(Failure::of(error));
    }

    /// Ends the stream with `error` at this end, and tells the peer.
    pub fn abort_for(&mut self, error: &Error) {
        if self.failure.is_none() {
            self.abort = Some(Abort::Cancelled(error.to_string()));
            self.fail(error);
        }
    }

    pub fn abort(&mut self, abort: Abort) {
        if self.failure.is_none() && !self.is_over() {
            self.set_failure(Failure::of_abort(&abort, "this side"));
            self.abort = Some(abort);
        }
    }

    pub fn finish(&mut self) {
        self.finish.raise();
    }

    pub fn close(&mut self) {
        self.finish.raise();
        self.stop.raise();
        self.inbound.discard();
    }

    /// The last handle has gone. Only a writer that said it was done leaves a clean end.
    pub fn orphan(&mut self) {
        self.orphaned = true;
        match self.finish {
            News::None => self.abort(Abort::Cancelled("it was dropped without a close".into())),
            _ => self.close(),
        }
    }

    /// Why the peer will take no more bytes, if so.
    fn write_failure(&self) -> Option<Error> {
        let stopped = || Error::new(ErrorKind::Closed, "the peer has closed the stream");
        match self.peer_stopped {
            true => Some(stopped().having_run(true)),
            false => self.failure.as_ref().map(Failure::error),
        }
    }

    pub fn check_writable(&self) -> Result<()> {
        match self.write_failure() {
            Some(error) => Err(error),
            None if self.finish == News::None => Ok(()),
            None => Err(Error::invalid("the stream has been closed for writing")),
        }
    }

    /// `Ok` if `holds`, an error if it never will, and `None` until one or the other.
    pub fn written_when(&self, holds: bool) -> Option<Result<()>> {
        if holds { Some(Ok(())) } else { self.write_failure().map(Err) }
    }

    /// The outcome of [`State::finish`], once there is one.
    pub fn finished(&self) -> Option<Result<()>> {
        self.written_when(self.finish == News::Known || (self.peer_stopped && self.is_flushed()))
    }

    /// Once no more bytes will come: whether the end is clean.
    pub fn read_ending(&self) -> Option<Result<()>> {
        if self.stop != News::None {
            Some(Err(Error::new(ErrorKind::Closed, "the stream has been closed by this side")))
        } else if self.inbound.ended {
            Some(Ok(()))
        } else {
            self.failure.as_ref().map(|failure| Err(failure.error()))
        }
    }

    /// Reads as `Read::read_vectored` does, or returns `None` to wait.
    pub fn read(&mut self, buffers: &mut [IoSliceMut<'_>]) -> Option<Result<usize>> {
        match self.inbound.read(buffers) {
            0 if buffers.iter().any(|buffer| !buffer.is_empty()) => {
                // A posted read that stays short hands its bytes back, so this is not the end yet.
                let ending = self.read_ending()?;
                (ending.is_err() || !self.inbound.has_unfilled_reads()).then(|| ending.map(|()| 0))
            }
            count => Some(Ok(count)),
        }
    }

    /// Writes as `Write::write_vectored` does, or returns `None` to wait.
    pub fn write(&mut self, slices: &[IoSlice<'_>]) -> Option<Result<usize>> {
        if let Err(error) = self.check_writable() {
            return Some(Err(error));
        }
        let count = self.outbound.copy(slices);
        (count > 0 || slices.iter().all(|slice| slice.is_empty())).then_some(Ok(count))
    }
}
