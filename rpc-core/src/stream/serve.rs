//! Runs the handler of a stream that the peer opens, for as long as the peer is there.

use super::Stream;
use crate::connection::Connection;
use crate::error::{Error, ErrorKind, Result, contain};
use crate::event_loop::Timer;
use crate::event_loop::scope::{self, Scope};
use crate::session::Departure;
use crate::time::Time;
use crate::wire::{Failure, Metadata, StreamKey};
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

/// How long a handler may work on what was delivered to it, where operations have no timeout.
const DEFAULT_GRACE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct StreamHandler {
    pub function: Arc<dyn Fn(Stream) -> Result<()> + Send + Sync>,
    /// It works only to reply, as a typed method does, so it is of no use once the peer has left.
    pub only_replies: bool,
}

struct Serving<'a> {
    stream: &'a Stream,
    only_replies: bool,
    /// Once the peer has delivered its bytes and left: how many were unread when that last changed,
    /// when the handler is cancelled unless it reads more, and the timer for that.
    grace: RefCell<Option<(usize, Time, Timer)>>,
}

impl Scope for Serving<'_> {
    fn forwarded(&self) -> Metadata {
        self.stream.metadata().only(&self.stream.end.inner.settings.forwarded_keys)
    }

    fn deadline(&self) -> Time {
        Time::NEVER
    }

    fn ending(&self, waker: Option<&Waker>) -> Option<Error> {
        let (inner, key) = (&self.stream.end.inner, self.stream.end.key);
        let departure = inner.with(|engine| engine.session.stream_departure(key, waker))?;
        if let (Departure::Delivered { unread }, false) = (departure, self.only_replies) {
            let (now, mut grace) = (Time::now(), self.grace.borrow_mut());
            grace.take_if(|it| it.0 != unread);
            let until = now.after(inner.settings.timeout.unwrap_or(DEFAULT_GRACE));
            let (_, until, timer) =
                grace.get_or_insert_with(|| (unread, until, Timer::new(inner.home.clone(), false)));
            if now < *until {
                waker.inspect(|waker| timer.set(*until, waker));
                return None;
            }
        }
        Some(Error::new(ErrorKind::Cancelled, "the stream's peer has gone"))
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
    pub fn scope(&self, only_replies: bool) -> impl Scope {
        Serving { stream: &self.stream, only_replies, grace: RefCell::default() }
    }

    /// Accepts the stream and runs its handler. The error is what the peer was told.
    pub fn serve(&self, handler: &StreamHandler) -> Result<(), Failure> {
        let (Offered { id, stream }, scope) = (self, self.scope(handler.only_replies));
        stream.end.with(|state| state.accept());
        let run = || scope::enter(&scope, || (handler.function)(stream.clone()));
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
