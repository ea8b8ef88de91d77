//! The protocol of one end of a stream.
//!
//! A reader sees a clean end only when the writer has said so after its last byte. Every other
//! ending is a failure.

use super::inbound::Inbound;
use super::outbound::{CHUNK_BYTES, Outbound};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Raw;
use crate::wire::{
    Failure, Frame, MAX_TEXT_BYTES, Malformed, Metadata, Report, StreamKey, Verdict,
};
use std::io::{IoSlice, IoSliceMut};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Opening {
    /// This end has yet to ask for the handler with this id.
    Due(u32),
    Asked,
    /// The peer has asked for the handler with this id.
    Offered(u32),
    Done,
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
    fn advance(&mut self, from: News, to: News) {
        if *self == from {
            *self = to;
        }
    }
}

/// How the peer has left a stream.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Departure {
    /// It sent some bytes and their end, and was told that they have arrived.
    Delivered,
    Abandoned,
}

pub(crate) struct StreamState {
    peer: StreamKey,
    pub(super) opening: Opening,
    /// What the opener sent.
    pub metadata: Metadata,
    /// What is left of that, encoded, to send before the opening.
    pub(super) unsent_metadata: Vec<u8>,
    /// The peer has taken the stream that this end opened.
    accepted: bool,
    pub inbound: Inbound,
    pub outbound: Outbound,
    /// That this end writes no more.
    finish: News,
    /// That this end reads no more.
    stop: News,
    report_due: bool,
    /// Why this end gives up. The peer is told once `outbound` is empty.
    abort: Option<Failure>,
    peer_finished: bool,
    peer_stopped: bool,
    failure: Option<Error>,
    /// No handle is left.
    pub(super) orphaned: bool,
    /// Something has happened that a reader or a writer may be waiting for.
    pub changed: bool,
}

impl StreamState {
    pub(super) fn new(key: StreamKey, opening: Opening) -> StreamState {
        StreamState {
            peer: key.other_end(),
            opening,
            metadata: Metadata::new(),
            unsent_metadata: Vec::new(),
            accepted: false,
            inbound: Inbound::default(),
            outbound: Outbound::default(),
            finish: News::None,
            stop: News::None,
            report_due: false,
            abort: None,
            peer_finished: false,
            peer_stopped: false,
            failure: None,
            orphaned: false,
            changed: false,
        }
    }

    /// The handler that the peer asks for, unless it has given up.
    pub fn offered(&self) -> Option<u32> {
        if let (Opening::Offered(id), None) = (self.opening, &self.failure) {
            Some(id)
        } else {
            None
        }
    }

    pub fn accept(&mut self) {
        (self.opening, self.report_due) = (Opening::Done, true);
    }

    fn is_receiving(&self) -> bool {
        self.stop == News::None && self.failure.is_none() && !self.orphaned
    }

    pub(in crate::session) fn on_data(&mut self, data: Raw<'_>) -> Result<(), Malformed> {
        if self.is_receiving() {
            self.inbound.on_data(data)?;
            (self.report_due, self.changed) = (true, true);
        }
        Ok(())
    }

    pub(in crate::session) fn on_report(&mut self, report: Report) -> Result<(), Malformed> {
        if self.failure.is_some() {
            return Ok(());
        }
        self.outbound.on_report(report.received, report.room)?;
        if self.opening == Opening::Asked {
            (self.opening, self.accepted) = (Opening::Done, true);
        }
        if report.finished && self.is_receiving() && !self.peer_finished {
            (self.peer_finished, self.inbound.closed, self.report_due) = (true, true, true);
        }
        if report.saw_end {
            self.finish.advance(News::Sent, News::Known);
        }
        if report.stopped {
            self.peer_stopped = true;
            self.outbound.discard();
        }
        self.changed = true;
        Ok(())
    }

    pub(in crate::session) fn on_abort(&mut self, failure: Failure) {
        let error = failure.into_error();
        let plain =
            error.status().is_some() || error.kind() == ErrorKind::Codec || !error.may_have_run();
        self.lose(if plain { error } else { error.context("the peer aborted the stream") });
    }

    fn finish_is_due(&self) -> bool {
        self.finish == News::Due
            && self.outbound.sent == self.outbound.written
            && self.failure.is_none()
    }

    fn has_report(&self) -> bool {
        let news = self.finish_is_due() || self.stop == News::Due || self.inbound.grant_is_due();
        self.opening == Opening::Done && (self.report_due || (news && self.failure.is_none()))
    }

    fn abort_is_due(&self) -> bool {
        self.abort.is_some() && self.outbound.is_empty()
    }

    pub(super) fn has_output(&self) -> bool {
        matches!(self.opening, Opening::Due(_))
            || self.outbound.chunk(CHUNK_BYTES).is_some()
            || self.has_report()
            || self.abort_is_due()
    }

    /// Offers the next frame to `emit`, and says whether that took it. There must be one.
    pub(super) fn send(
        &mut self,
        most_bytes: usize,
        emit: impl FnOnce(Frame, Raw<'_>) -> bool,
    ) -> bool {
        if let Opening::Due(id) = self.opening {
            if let part @ [_, ..] =
                &self.unsent_metadata[..self.unsent_metadata.len().min(MAX_TEXT_BYTES)]
            {
                let (len, sent) = (part.len(), emit(Frame::StreamMetadata(self.peer), part.into()));
                return sent.then(|| self.unsent_metadata.drain(..len)).is_some();
            }
            let sent = emit(Frame::StreamOpen(self.peer, id), Raw::EMPTY);
            return sent.then(|| self.opening = Opening::Asked).is_some();
        }
        if self.has_report() {
            self.inbound.grant();
            let report = Report {
                received: self.inbound.received,
                room: self.inbound.room() as u32,
                finished: self.finish_is_due() || self.finish >= News::Sent,
                saw_end: self.peer_finished,
                stopped: self.stop != News::None,
            };
            self.report_due = !emit(Frame::StreamReport(self.peer, report), Raw::EMPTY);
            if !self.report_due {
                self.finish
                    .advance(News::Due, if report.finished { News::Sent } else { News::Due });
                self.changed |= self.stop == News::Due;
                self.stop.advance(News::Due, News::Sent);
            }
            return !self.report_due;
        }
        if let Some(chunk) = self.outbound.chunk(most_bytes.min(CHUNK_BYTES)) {
            let sent = emit(Frame::StreamData(self.peer), chunk).then_some(chunk.len());
            self.changed |= sent.is_some();
            return sent.map(|bytes| self.outbound.advance(bytes)).is_some();
        }
        let Some(Failure { verdict, code, text }) = &self.abort else { return true };
        let sent = emit(Frame::StreamAbort(self.peer, *verdict, *code), text.as_bytes().into());
        sent.then(|| self.lose(Error::new(ErrorKind::Cancelled, "the stream was aborted")))
            .is_some()
    }

    /// Whether the peer needs to be told nothing more.
    pub fn is_over(&self) -> bool {
        match self.failure {
            Some(_) => self.abort.is_none(),
            None => self.stop == News::Sent && self.finished().is_some(),
        }
    }

    /// Whether the peer has everything that was written, or never will.
    pub(super) fn is_delivered(&self) -> bool {
        let pending = !self.is_flushed() || matches!(self.finish, News::Due | News::Sent);
        !self.has_output() && (!pending || self.write_failure().is_some())
    }

    /// Whether no byte can move any more, though a handle may still read what has come.
    pub(super) fn is_spent(&self) -> bool {
        self.is_over() || (self.peer_finished && self.finished().is_some())
    }

    pub(super) fn departure(&self) -> Option<Departure> {
        let delivered = self.peer_finished && self.inbound.received > 0;
        // A peer that closes says at once that it reads no more, ahead of its last bytes.
        let expects_bytes = self.is_receiving() && !self.peer_finished;
        let has_left = (self.peer_stopped && !expects_bytes) || self.failure.is_some();
        has_left.then_some(if delivered { Departure::Delivered } else { Departure::Abandoned })
    }

    /// Whether bytes have left that the peer will not report.
    pub(super) fn is_cut_short(&self) -> bool {
        (self.failure.is_some() || self.peer_stopped) && self.outbound.taken < self.outbound.sent
    }

    /// What stands in for a stream that a forked child has inherited.
    pub fn lost(key: StreamKey, error: Error) -> StreamState {
        let mut state = StreamState::new(key, Opening::Done);
        state.lose(error);
        state
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.outbound.discard();
        (self.inbound.closed, self.changed) = (true, true);
    }

    /// Ends the stream for a reason that the peer need not or cannot be told.
    pub(super) fn lose(&mut self, error: Error) {
        self.fail(error);
        (self.opening, self.abort, self.report_due) = (Opening::Done, None, false);
    }

    /// Ends both directions at once, and tells the peer.
    pub fn abort(&mut self, failure: Failure) {
        if self.failure.is_some() || self.is_over() {
            return;
        }
        let error = failure.clone().into_error();
        match self.opening {
            Opening::Due(_) => self.lose(error),
            _ => {
                self.fail(error);
                self.abort = Some(failure);
            }
        }
    }

    /// Aborts the stream, and gives no more bytes to its readers, which would skip some.
    pub fn abort_reading(&mut self, why: &str) {
        self.abort(Failure::new(Verdict::Cancelled, why));
        self.inbound.discard(false);
        (self.failure, self.peer_finished) = (Some(Error::new(ErrorKind::Cancelled, why)), false);
    }

    pub fn finish(&mut self) {
        self.changed |= self.finish == News::None;
        self.finish.advance(News::None, News::Due);
    }

    pub fn close(&mut self) {
        self.finish();
        self.stop.advance(News::None, News::Due);
        self.inbound.discard(true);
        self.changed = true;
    }

    /// The last handle has gone. Only a writer that said it was done leaves a clean end.
    pub fn orphan(&mut self) {
        self.orphaned = true;
        let dropped = Failure::new(Verdict::Cancelled, "it was dropped without a close");
        match (self.finish, self.opening) {
            (News::None, Opening::Done) if self.failure.is_none() => {
                // The peer may read the last bytes only once its own writes have ended.
                self.stop.advance(News::None, News::Due);
                self.abort = Some(dropped);
            }
            (News::None, _) => self.abort(dropped),
            _ => self.close(),
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.outbound.taken == self.outbound.written
    }

    /// Why the peer will take no more bytes, if so.
    fn write_failure(&self) -> Option<Error> {
        let stopped = || Error::new(ErrorKind::Closed, "the peer has closed the stream");
        match self.peer_stopped {
            true => Some(stopped().having_run(true)),
            false => self.failure(),
        }
    }

    fn failure(&self) -> Option<Error> {
        let failure = self.failure.as_ref()?.duplicate();
        let may_have_run = failure.kind() != ErrorKind::Codec || failure.may_have_run();
        Some(failure.having_run(may_have_run))
    }

    /// Whether the peer has accepted the stream, once it has answered.
    pub fn opened(&self) -> Option<Result<()>> {
        match &self.failure {
            Some(error) if !self.accepted => Some(Err(error.duplicate())),
            _ => self.accepted.then_some(Ok(())),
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

    /// The outcome of [`StreamState::finish`], once there is one.
    pub fn finished(&self) -> Option<Result<()>> {
        self.written_when(self.finish == News::Known || (self.peer_stopped && self.is_flushed()))
    }

    /// The outcome of [`StreamState::close`], once there is one.
    pub fn closed(&self) -> Option<Result<()>> {
        self.finished().filter(|_| self.peer_finished || self.is_over())
    }

    /// Once no more bytes will come: whether the end is clean.
    pub fn read_ending(&self) -> Option<Result<()>> {
        if self.stop != News::None {
            Some(Err(Error::new(ErrorKind::Closed, "the stream has been closed by this side")))
        } else if self.peer_finished {
            Some(Ok(()))
        } else {
            self.failure().map(Err)
        }
    }

    /// Reads as `Read::read_vectored` does, or returns `None` to wait.
    pub fn read(&mut self, buffers: &mut [IoSliceMut<'_>]) -> Option<Result<usize>> {
        match self.inbound.read(buffers) {
            0 if buffers.iter().any(|buffer| !buffer.is_empty()) => {
                Some(self.read_ending()?.map(|()| 0))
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
