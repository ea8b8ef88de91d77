//! Byte streams, for every transport alike, on top of built-in calls.
//!
//! `state` is the protocol, `serve` feeds it the peer's calls, and `pump` makes this side's. The
//! rest is what the application sees.

mod end;
mod inbound;
mod io;
mod outbound;
mod posted;
mod pump;
mod serve;
mod state;

pub(crate) use serve::{StreamHandler, on_chunk, on_open, on_update};

use crate::connection::{Connection, Op, within};
use crate::error::{Error, ErrorKind, Result, Status};
use crate::memory::Message;
use crate::wire::stream::{Abort, OPEN, Open, Opened};
use end::{End, violation};
use event_listener::EventListener;
use pump::Pump;
use state::State;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// One end of a two-way stream of bytes, from [`Connection::open_stream`] or given to a handler.
///
/// It implements [`Read`](std::io::Read) and [`Write`](std::io::Write), which wait as
/// [`Op::wait`] does, and the `AsyncRead` and `AsyncWrite` of `futures-io` and, with the feature
/// `tokio`, of tokio. Clones share the end, so one can read while another writes.
///
/// The peer reads a clean end only after [`Stream::finish`] or [`Stream::close`]. Dropping the
/// last handle before either aborts the stream; after `finish`, it closes it.
pub struct Stream {
    owner: Arc<Owner>,
    conn: Connection,
    /// For the `async` traits.
    reading: Option<EventListener>,
    writing: Option<EventListener>,
}

/// Held by each handle and each of their operations.
struct Owner(Arc<End>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.with(State::orphan);
    }
}

impl Connection {
    /// Opens a stream to the handler that the peer has registered for streams under `id`.
    ///
    /// It fails with [`ErrorKind::UnknownRpc`] if there is none, and with [`ErrorKind::Overloaded`]
    /// if this side has 1,024 streams open on the connection or the peer has no room.
    pub fn open_stream(&self, id: u32) -> Op<Stream> {
        let registered = End::register(self, None);
        let end = match registered.inspect(|end| Pump::spawn(end.clone(), self)) {
            Ok(end) => end,
            Err(error) => return Op::ready(Err(error)),
        };
        let request = Open { key: end.key.other_end(), id, intake: end.intake }.encode();
        let stream = Stream::new(end, self.clone());
        self.call_as(OPEN, false, (&request).into()).then(|reply| async move {
            let opened = reply.await.and_then(|reply| stream.start(&reply));
            opened.map(|()| stream).map_err(|it| it.context(format_args!("opening stream {id}")))
        })
    }

    /// Whether an end on this side may still send or take bytes.
    #[doc(hidden)]
    pub fn has_streams(&self) -> bool {
        End::all(self).iter().any(|end| !end.with(|state| state.is_spent()))
    }
}

impl Stream {
    fn new(end: Arc<End>, conn: Connection) -> Stream {
        Stream { owner: Arc::new(Owner(end)), conn, reading: None, writing: None }
    }

    fn end(&self) -> &End {
        &self.owner.0
    }

    fn start(&self, reply: &Message) -> Result<()> {
        let refusal = match Opened::decode(reply).map_err(|it| violation(&self.conn, it))? {
            Opened::Accepted(intake) => {
                self.end().start(intake);
                return Ok(());
            }
            Opened::UnknownId => {
                Error::new(ErrorKind::UnknownRpc, "the peer has no handler for it")
            }
            Opened::TooMany => {
                Error::new(ErrorKind::Overloaded, "the peer is at its limit of streams or handlers")
            }
        };
        self.end().with(|state| state.fail(&refusal));
        Err(refusal)
    }

    /// An operation that ends when `outcome` gives one, or at this handle's deadline.
    fn until<T: Send + 'static>(
        &self,
        mut outcome: impl FnMut(&mut State) -> Option<Result<T>> + Send + 'static,
    ) -> Op<T> {
        if let Some(result) = self.end().with(&mut outcome) {
            return Op::ready(result);
        }
        let (owner, deadline) = (self.owner.clone(), self.conn.deadline());
        Op::from_future(async move {
            within(deadline, owner.0.until(outcome)).await.map_err(|it| it.having_run(true))?
        })
    }

    /// The connection that carries the stream.
    pub fn conn(&self) -> &Connection {
        &self.conn
    }

    /// A handle to the same end whose operations and blocking reads and writes have this deadline,
    /// or none. A stream starts with its connection's. The `async` traits have no deadline.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Stream {
        Stream { conn: self.conn.with_timeout(timeout), ..self.clone() }
    }

    /// Closes the stream for writing, after what has been written or posted. Reading goes on.
    ///
    /// The operation ends when the peer's end has every byte, and finishing goes on if it is dropped.
    pub fn finish(&self) -> Op<()> {
        self.end().change(State::finish);
        self.until(|state| state.finished())
    }

    /// Like [`Stream::finish`], and also closes the stream for reading: unread bytes are
    /// discarded, and the peer's further writes fail.
    pub fn close(&self) -> Op<()> {
        self.end().change(State::close);
        self.until(|state| state.finished().filter(|_| state.retired))
    }

    /// Ends both directions at once, and discards what has not left. The peer can read what had
    /// reached it, and then gets `status` as an error.
    pub fn abort(&self, status: Status) {
        self.end().change(|state| state.abort(Abort::Status(status)));
    }
}

impl Clone for Stream {
    fn clone(&self) -> Stream {
        Stream { owner: self.owner.clone(), conn: self.conn.clone(), reading: None, writing: None }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} with {})", self.end().key.0, self.conn.peer_addr())
    }
}
