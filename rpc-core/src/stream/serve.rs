//! Runs the handler of a stream that the peer opens, and cancels it if the peer abandons the stream.

use super::Stream;
use crate::connection::Connection;
use crate::error::{Error, ErrorKind, Result, contain};
use crate::event_loop::scope::{self, Origin};
use crate::session::Departure;
use crate::wire::{Failure, Metadata, StreamKey};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

#[derive(Clone)]
pub(crate) struct StreamHandler {
    pub function: Arc<dyn Fn(Stream) -> Result<()> + Send + Sync>,
    /// It works only to reply, as a typed method does, so it is of no use once the peer has left.
    pub only_replies: bool,
}

struct Serving<'a> {
    stream: &'a Stream,
    only_replies: bool,
}

impl Origin for Serving<'_> {
    fn forwarded(&self) -> Metadata {
        self.stream.metadata().only(&self.stream.end.inner.settings.forwarded_keys)
    }

    fn ending(&self, waker: Option<&Waker>) -> Option<Error> {
        let (inner, key) = (&self.stream.end.inner, self.stream.end.key);
        let departure = inner.with(|engine| engine.session.streams.departure(key, waker))?;
        // A peer that was told that its bytes have arrived relies on what the handler does with them.
        (departure == Departure::Abandoned || self.only_replies)
            .then(|| Error::new(ErrorKind::Cancelled, "the stream's peer has gone"))
    }
}

/// A stream that the peer has opened, and that is yet to be accepted or refused.
pub(crate) struct Offered {
    pub id: u32,
    /// This handle outlives the handler's, so that the peer hears of its outcome and not of a drop.
    pub stream: Stream,
}

impl Offered {
    /// The stream `key`, unless the peer has given it up.
    pub fn take(conn: &Connection, key: StreamKey) -> Option<Offered> {
        let stream = Stream::new(key, conn.clone());
        Some(Offered { id: stream.end.with(|state| state.offered())?, stream })
    }

    pub fn set_metadata(&self, metadata: Metadata) {
        self.stream.end.with(|state| state.metadata = metadata);
    }

    pub fn refuse(&self, refusal: Failure) {
        self.stream.end.with(|state| state.abort(refusal));
    }

    /// What cancels the code that works for the stream.
    pub fn origin(&self, only_replies: bool) -> impl Origin {
        Serving { stream: &self.stream, only_replies }
    }

    /// Accepts the stream and runs its handler. The error is what the peer was told.
    pub fn serve(&self, handler: &StreamHandler) -> Result<(), Failure> {
        let (Offered { id, stream }, origin) = (self, self.origin(handler.only_replies));
        stream.end.with(|state| state.accept());
        let run = || scope::serve(&origin, || (handler.function)(stream.clone()));
        contain("its handler", run).flatten().map_err(|error| {
            let failure =
                Failure::of_handler(&error, format_args!("stream {id}"), stream.conn.peer_addr());
            self.refuse(failure.clone());
            failure
        })?;
        if Arc::strong_count(&stream.end) == 1 && !stream.end.strayed.load(Relaxed) {
            stream.end.with(|state| state.close());
        }
        Ok(())
    }
}
