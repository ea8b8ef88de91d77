//! The channel as the application holds it.

use super::call::{Attempt, Call, CallOptions, Owner};
use super::endpoint::{ChannelState, EndpointStatus};
use super::endpoints::{PickRequest, Purpose};
use super::options;
use coverb_core::{
    Access, Connection, Lent, Message, Metadata, Method, Op, Payload, Result, Source, Stream, Time,
};
use parking_lot::Mutex;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// A connection copies a request up to this size without a buffer from its pool.
const SMALL_BYTES: usize = 64 << 10;

/// Makes calls to any of several equivalent servers, and reconnects to those that it loses.
///
/// It starts to connect at its first use. Calls are balanced over the connected servers, and wait
/// while there is none. Clones share the connections, which close once the last clone is dropped
/// and its last call has ended.
///
/// Calls through a channel are not ordered among themselves.
#[derive(Clone)]
pub struct Channel {
    pub(super) owner: Arc<Owner>,
    pub(super) timeout: Option<Duration>,
    /// The hash of the key.
    pub(super) key: Option<u64>,
    pub(super) metadata: Option<Arc<Metadata>>,
}

impl Channel {
    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    fn deadline(&self) -> Time {
        self.timeout.map_or(Time::NEVER, |timeout| Time::now().after(timeout))
    }

    fn call_options(&self, idempotent: bool, hedges: bool) -> Result<CallOptions> {
        let mut metadata = Metadata::forwarded();
        self.metadata.iter().try_for_each(|own| metadata.merge(own))?;
        Ok(CallOptions { timeout: self.timeout, idempotent, hedges, key: self.key, metadata })
    }

    /// An operation that is not hedged. `start` makes one attempt.
    fn begin<T: Send + 'static>(
        &self,
        idempotent: bool,
        start: impl Fn(&Connection) -> Op<T> + Send + Sync + 'static,
    ) -> Op<T> {
        let begin = |call_options| {
            let first = Attempt::first(&self.owner, &call_options, &start)?;
            Ok(Call::begin(self.owner.clone(), call_options, first, start))
        };
        self.call_options(idempotent, false)
            .and_then(begin)
            .unwrap_or_else(|error| Op::ready(Err(error)))
    }

    #[doc(hidden)]
    pub fn call_method(
        &self,
        method: Method,
        idempotent: bool,
        request: Payload<'_>,
    ) -> Op<Message> {
        // A small request is kept for further attempts while the first is on its way.
        let request = if request.len() > SMALL_BYTES { request.into_owned() } else { request };
        let begin = |call_options| {
            let first = Attempt::first(&self.owner, &call_options, |conn| {
                conn.call_method(method, request.clone())
            })?;
            let request = request.into_owned();
            let start = move |conn: &Connection| conn.call_method(method, request.clone());
            Ok(Call::begin(self.owner.clone(), call_options, first, start))
        };
        self.call_options(idempotent, idempotent)
            .and_then(begin)
            .unwrap_or_else(|error| Op::ready(Err(error)))
    }

    /// Calls function `id` on one of the servers. The call is tried again only if it certainly did
    /// not run, so it runs at most once.
    ///
    /// If a connection is up, the call is submitted before this returns. Otherwise that happens
    /// while it is waited for or detached, and so do further attempts. One deadline covers them all.
    pub fn call<'a>(&self, id: u32, request: impl Into<Payload<'a>>) -> Op<Message> {
        self.call_method(Method(id, None), false, request.into())
    }

    /// Like [`Channel::call`], for a call that does no harm if it runs more than once, even on two
    /// servers at the same time. It is also tried again if its connection ends or its attempt
    /// times out, and it is hedged.
    pub fn call_idempotent<'a>(&self, id: u32, request: impl Into<Payload<'a>>) -> Op<Message> {
        self.call_method(Method(id, None), true, request.into())
    }

    /// Like [`Connection::call_lending`], and tried again as [`Channel::call`] is. The buffers are
    /// lent to one server at a time.
    pub fn call_lending<'a, S: Source>(
        &self,
        id: u32,
        request: impl Into<Payload<'a>>,
        buffers: impl IntoIterator<Item = (S, Access)>,
    ) -> Op<Lent<S>> {
        self.lend(Method(id, None), false, request.into(), buffers)
    }

    #[doc(hidden)]
    pub fn lend<S: Source>(
        &self,
        method: Method,
        idempotent: bool,
        request: Payload<'_>,
        buffers: impl IntoIterator<Item = (S, Access)>,
    ) -> Op<Lent<S>> {
        let (buffers, rights): (Vec<_>, Vec<_>) = buffers.into_iter().unzip();
        // The buffers are here between attempts.
        let (shelf, request) = (Arc::new(Mutex::new(buffers)), request.into_owned());
        let own = shelf.clone();
        let start = move |conn: &Connection| {
            let (shelf, buffers) = (own.clone(), std::mem::take(&mut *own.lock()));
            if buffers.len() < rights.len() {
                let fault = "the lent buffers did not come back";
                return Op::ready(Err(coverb_core::Error::new(coverb_core::ErrorKind::Io, fault)));
            }
            let buffers = buffers.into_iter().zip(rights.iter().copied());
            conn.lend(method, request.clone(), buffers, move |reply, buffers| {
                *shelf.lock() = buffers;
                reply
            })
        };
        let call = self.begin(idempotent, start);
        Op::new(async move {
            let reply = call.await;
            Lent::of(reply, std::mem::take(&mut *shelf.lock()))
        })
    }

    /// Opens a stream to one of the servers. Opening is tried again as [`Channel::call`] is. The
    /// stream then lives and dies with its connection.
    pub fn open_stream(&self, id: u32) -> Op<Stream> {
        self.open_stream_of(Method(id, None), false)
    }

    #[doc(hidden)]
    pub fn open_stream_of(&self, method: Method, idempotent: bool) -> Op<Stream> {
        let (timeout, start) = (self.timeout, move |conn: &Connection| conn.open_stream_of(method));
        let open = self.begin(idempotent, start);
        Op::new(async move { Ok(open.await?.with_timeout(timeout)) })
    }

    /// The connection whose turn it is, once there is one: for one-sided operations, notifications
    /// and calls that must stay in order. It has the channel's timeout and metadata, and nothing that is done on
    /// it is tried again. It closes with the channel, and once it is idle after its server was removed.
    pub fn connection(&self) -> Op<Connection> {
        let (channel, deadline) = (self.clone(), self.deadline());
        if let Err(error) = self.owner.closing.check_process() {
            return Op::ready(Err(error));
        }
        self.owner.endpoints();
        Op::new(async move {
            channel.owner.closing.check()?;
            let request =
                PickRequest { key: channel.key, purpose: Purpose::Connection, tried: &[] };
            let choice = channel.owner.all.wait_for(request, deadline, || false).await?;
            let conn =
                choice.expect("the wait does not give up").conn().with_timeout(channel.timeout);
            Ok(conn.with_metadata(channel.metadata.as_deref().cloned().unwrap_or_default()))
        })
    }

    /// A handle to the same channel whose calls have this deadline, or none. The default is the
    /// client's timeout.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Channel {
        Channel { timeout: timeout.into(), ..self.clone() }
    }

    /// A handle to the same channel whose calls go to the server that `key` hashes to, or while that
    /// takes none, to the key's next. Every client with the same addresses agrees on that order, and
    /// a server's coming or going moves only its own keys.
    #[must_use]
    pub fn with_key(&self, key: impl AsRef<[u8]>) -> Channel {
        Channel { key: Some(xxhash_rust::xxh3::xxh3_64(key.as_ref())), ..self.clone() }
    }

    /// Like [`Connection::with_metadata`].
    #[must_use]
    pub fn with_metadata(&self, metadata: Metadata) -> Channel {
        Channel { metadata: (!metadata.is_empty()).then(|| metadata.into()), ..self.clone() }
    }

    /// Replaces the 1 to 1,024 addresses. One that stays keeps its connection. One that goes gets no
    /// more calls, and its connection closes after its last operation or stream, even if handles
    /// to it are left. An error changes nothing.
    pub fn set_addresses(
        &self,
        addresses: impl IntoIterator<Item = impl fmt::Display>,
    ) -> Result<()> {
        self.owner.closing.check_process()?;
        let addresses = options::parse(&options::texts(addresses))?;
        addresses.iter().try_for_each(|it| self.owner.settings.check_scheme(it))?;
        self.owner.all.rearrange(|table| table.addresses = addresses);
        Ok(())
    }

    /// The state of the address that is nearest to taking calls.
    pub fn state(&self) -> ChannelState {
        self.owner.closing.check_process().map_or(ChannelState::Closed, |()| self.owner.all.state())
    }

    /// How each server stands, in the order of the addresses. A name has one for each of its IP addresses.
    pub fn endpoints(&self) -> Vec<EndpointStatus> {
        self.owner.closing.check_process().map(|()| self.owner.all.statuses()).unwrap_or_default()
    }

    /// Closes the channel for all its handles. No further attempt starts, and the connections close
    /// as by [`Connection::close`], also those of removed servers. The operation waits for detached calls, and fails if one never
    /// ran or was cut off. Closing goes on if it is dropped.
    pub fn close(&self) -> Op<()> {
        let owner = self.owner.clone();
        let closed = self.owner.closing.close(move || {
            let mut closed = owner.closed.lock();
            if closed.is_empty() {
                *closed = owner.all.close();
            }
            let conns = closed.clone();
            drop((closed, owner.client.lock().take()));
            conns.iter().map(Connection::close).collect()
        });
        // Calls that wait for a server that is down give up.
        if self.owner.closing.check_process().is_ok() {
            self.owner.all.update(|_| ());
        }
        closed
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.endpoints()).finish()
    }
}
