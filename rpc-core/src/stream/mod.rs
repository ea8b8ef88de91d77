//! Byte streams as the application sees them. Their protocol is the session's.

mod io;
mod posted;
mod serve;

pub(crate) use serve::{Offered, StreamHandler};

use crate::connection::{CallKind, Connection, ConnectionInner, Method, Op};
use crate::error::{Error, Result, Status};
use crate::session::{OpId, ReadId, StreamState};
use crate::time::{Time, Timeout};
use crate::wire::{Metadata, StreamKey};
use parking_lot::Mutex;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// One end of a two-way stream of bytes, from [`Connection::open_stream`] or given to a handler.
///
/// It implements [`Read`](std::io::Read) and [`Write`](std::io::Write), which wait as
/// [`Op::wait`] does, and the `AsyncRead` and `AsyncWrite` of `futures-io` and, with the feature
/// `tokio`, of tokio. Clones share the end, so one can read while another writes.
///
/// The peer reads a clean end only after [`Stream::finish`] or [`Stream::close`]. Dropping the
/// last handle before either sends what was written and then aborts the stream; after `finish`, or
/// when the stream's handler returns `Ok`, it closes it.
pub struct Stream {
    end: Arc<End>,
    conn: Connection,
    /// The changes that the `async` traits wait for. The locks only keep the handle `Sync`.
    reading: Mutex<Option<Op<()>>>,
    writing: Mutex<Option<Op<()>>>,
}

/// Held by each handle and each of their operations.
struct End {
    inner: Arc<ConnectionInner>,
    key: StreamKey,
    /// A handle was dropped away from the stream's handler, which then cannot vouch for the stream.
    strayed: AtomicBool,
}

impl End {
    fn with<R>(&self, body: impl FnOnce(&mut StreamState) -> R) -> R {
        self.inner.submit(|session, _| session.stream_of_handle(self.key, body))
    }

    /// The result of `attempt`, or else an operation that ends when it is worth another, for the posted
    /// `read` if it is that of one.
    fn attempt<T>(
        &self,
        (deadline, read): (Time, Option<ReadId>),
        attempt: impl FnOnce(&mut StreamState) -> Option<T>,
    ) -> Result<T, Op<()>> {
        let outcome: Result<T, OpId> = self.inner.submit(|session, _| {
            let result = session.stream_of_handle(self.key, attempt);
            result.ok_or_else(|| session.stream_change(self.key, read, deadline))
        });
        outcome.map_err(|id| Op::signal(&self.inner, id))
    }

    /// Tries `attempt` after each change, until it gives a result.
    async fn until<T>(
        &self,
        wait: (Time, Option<ReadId>),
        mut attempt: impl FnMut(&mut StreamState) -> Option<Result<T>>,
    ) -> Result<T> {
        loop {
            match self.attempt(wait, &mut attempt) {
                Ok(result) => return result,
                Err(change) => change.await.map_err(|error| error.having_run(true))?,
            }
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.inner.submit(|session, _| session.orphan_stream(self.key));
    }
}

impl Connection {
    /// Opens a stream to the handler that the peer has registered for streams under `id`.
    ///
    /// It fails with [`UnknownRpc`](crate::ErrorKind::UnknownRpc) if there is none, and with
    /// [`Overloaded`](crate::ErrorKind::Overloaded) if this side has 1,024 streams open on the
    /// connection or the peer has no room.
    pub fn open_stream(&self, id: u32) -> Op<Stream> {
        self.open_stream_of(Method(id, None))
    }

    #[doc(hidden)]
    pub fn open_stream_of(&self, Method(id, name): Method) -> Op<Stream> {
        // The stream keeps this handle's timeout, whatever is left of it for opening.
        let open = move |conn: &Connection, timeout: Timeout, metadata: &Metadata| {
            conn.start_stream(id, metadata, timeout.counted_from(Time::now()))
        };
        if self.interceptors.is_some() {
            return self.intercepted((CallKind::Stream(id), name), open);
        }
        match self.metadata() {
            Ok(metadata) => open(self, self.timeout().into(), &metadata),
            Err(error) => Op::ready(Err(error)),
        }
    }

    fn start_stream(&self, id: u32, metadata: &Metadata, deadline: Time) -> Op<Stream> {
        let options = self.options();
        let stream =
            match self.inner.submit(|session, _| session.open_stream(id, metadata, options)) {
                Ok(key) => Stream::new(key, self.clone()),
                Err(error) => return Op::ready(Err(error)),
            };
        self.steps(async move {
            let opened = stream.end.until((deadline, None), |state| state.opened()).await;
            opened
                .map(|()| stream)
                .map_err(|it: Error| it.context(format_args!("opening stream {id}")))
        })
    }
}

impl Stream {
    fn new(key: StreamKey, conn: Connection) -> Stream {
        let end = Arc::new(End { inner: conn.inner.clone(), key, strayed: false.into() });
        Stream { end, conn, reading: Mutex::default(), writing: Mutex::default() }
    }

    /// An operation that ends when `outcome` gives one, or at this handle's deadline.
    fn until<T: Send + 'static>(
        &self,
        mut outcome: impl FnMut(&mut StreamState) -> Option<Result<T>> + Send + 'static,
    ) -> Op<T> {
        if let Some(result) = self.end.with(&mut outcome) {
            return Op::ready(result);
        }
        let (end, deadline) = (self.end.clone(), self.conn.deadline());
        self.conn.steps(async move { end.until((deadline, None), outcome).await })
    }

    /// For its handler: the metadata with which the stream was opened.
    pub fn metadata(&self) -> Metadata {
        self.end.with(|state| state.metadata.clone())
    }

    /// The connection that carries the stream.
    pub fn conn(&self) -> &Connection {
        &self.conn
    }

    /// A handle to the same end whose operations and blocking reads and writes have this deadline,
    /// or none. A stream starts with its connection's. The `async` traits have no deadline.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Stream {
        Stream {
            end: self.end.clone(),
            conn: self.conn.with_timeout(timeout),
            reading: Mutex::default(),
            writing: Mutex::default(),
        }
    }

    /// Closes the stream for writing, after what has been written or posted. Reading goes on.
    ///
    /// The operation ends when the peer's end has every byte, and finishing goes on if it is dropped.
    pub fn finish(&self) -> Op<()> {
        self.end.with(StreamState::finish);
        self.until(|state| state.finished())
    }

    /// Like [`Stream::finish`], and also closes the stream for reading: unread bytes are
    /// discarded, and the peer's further writes fail.
    pub fn close(&self) -> Op<()> {
        self.end.with(StreamState::close);
        self.until(|state| state.closed())
    }

    /// Ends both directions at once, and discards what has not left. The peer can read what had
    /// reached it, and then gets `status` as an error.
    pub fn abort(&self, status: Status) {
        self.end.with(|state| state.abort(status.into()));
    }
}

impl Clone for Stream {
    fn clone(&self) -> Stream {
        Stream {
            end: self.end.clone(),
            conn: self.conn.clone(),
            reading: Mutex::default(),
            writing: Mutex::default(),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if std::thread::panicking() || !self.end.inner.home.is_here() {
            self.end.strayed.store(true, Relaxed);
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} with {})", self.end.key.0, self.conn.peer_addr())
    }
}
