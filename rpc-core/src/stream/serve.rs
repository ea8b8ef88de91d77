//! Runs the handler of a stream that the peer opens, for as long as the peer is there.

use super::Stream;
use crate::connection::Connection;
use crate::error::{Error, ErrorKind, Result, contain};
use crate::event_loop::Timer;
use crate::event_loop::scope::{self, Scope};
use crate::session::Departure;
use crate::time::Time;
use crate::wire::{Failure, StreamKey};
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

/// Accepts or refuses the stream `key`, as `find` decides by its id. The result runs the handler.
pub(crate) fn serve(
    conn: &Connection,
    key: StreamKey,
    find: impl FnOnce(u32) -> Result<StreamHandler, Failure>,
) -> Option<Box<dyn FnOnce()>> {
    // This handle outlives the handler's, so that the peer hears of its outcome and not of a drop.
    let stream = Stream::new(key, conn.clone());
    let id = stream.end.with(|state| state.offered())?;
    let handler = find(id).map_err(|refusal| stream.end.with(|state| state.abort(refusal))).ok()?;
    Some(Box::new(move || {
        stream.end.with(|state| state.accept());
        let serving = Serving {
            stream: &stream,
            only_replies: handler.only_replies,
            grace: RefCell::default(),
        };
        let run = || scope::enter(&serving, || (handler.function)(stream.clone()));
        match contain("its handler", run).flatten() {
            Ok(()) if Arc::strong_count(&stream.end) == 1 && !stream.end.strayed.load(Relaxed) => {
                stream.end.with(|state| state.close())
            }
            Ok(()) => {}
            Err(error) => {
                let failure = Failure::of_handler(
                    &error,
                    format_args!("stream {id}"),
                    stream.conn.peer_addr(),
                );
                stream.end.with(|state| state.abort(failure));
            }
        }
    }))
}
