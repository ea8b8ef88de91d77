//! Interceptors: the application's code around every call, at either end.

use super::{Connection, Op, within};
use crate::error::{Error, Result};
use crate::session::Ticket;
use crate::wire::{FENCE, FENCE_TOKEN, Metadata, OPEN_REGION, Rpc};
use futures_lite::future::{Boxed, or};
use std::any::Any;
use std::fmt;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::Poll;

type Interceptor = dyn Fn(Intercepted) -> Boxed<Result<CallOutcome>> + Send + Sync;

/// Interceptors, outermost first.
#[derive(Clone, Default)]
pub struct InterceptorChain(Vec<Arc<Interceptor>>);

impl InterceptorChain {
    /// Adds one inside the others.
    pub fn push<F>(&mut self, interceptor: impl Fn(Intercepted) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<CallOutcome>> + Send + 'static,
    {
        self.0.push(Arc::new(move |call| Box::pin(interceptor(call))));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// What an intercepted call asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CallKind {
    /// A call of the function with this id.
    Call(u32),
    /// A one-way call of the function with this id.
    Notification(u32),
    /// A stream to the handler with this id, as a typed method that streams its replies is too.
    Stream(u32),
    /// [`Connection::open_region`] or [`Connection::wait_for_region`].
    OpenRegion,
    /// [`Connection::server_stats`].
    ServerStats,
    /// [`Connection::fence_token`] or [`Connection::fence`], which rails use.
    Fence,
}

impl CallKind {
    pub(crate) fn of(rpc: Rpc, one_way: bool) -> CallKind {
        match rpc {
            Rpc::App(id) if one_way => CallKind::Notification(id),
            Rpc::App(id) => CallKind::Call(id),
            OPEN_REGION => CallKind::OpenRegion,
            FENCE | FENCE_TOKEN => CallKind::Fence,
            Rpc::System(_) => CallKind::ServerStats,
        }
    }
}

type Start = Box<dyn FnOnce(Metadata) -> Boxed<CallOutcome> + Send + Sync>;

/// A call that an interceptor holds: on a client before it is sent, and on a server before its
/// handler starts. The interceptor returns the outcome of [`Intercepted::proceed`], or an error that
/// refuses the call.
pub struct Intercepted {
    pub(crate) kind: CallKind,
    pub(crate) method: Option<&'static str>,
    pub(crate) conn: Connection,
    pub(crate) metadata: Metadata,
    /// On a server, unless it is a stream.
    pub(crate) ticket: Option<Ticket>,
    /// The interceptors that are still to see it.
    pub(crate) rest: InterceptorChain,
    pub(crate) start: Start,
}

impl Intercepted {
    /// What is asked for, with its id.
    pub fn kind(&self) -> CallKind {
        self.kind
    }

    /// `Service.method`, if it is a typed method.
    pub fn method(&self) -> Option<&'static str> {
        self.method
    }

    /// The connection, which knows the peer.
    pub fn conn(&self) -> &Connection {
        &self.conn
    }

    /// The request's metadata.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The metadata that goes on to the server, or to the handler and its nested calls.
    pub fn metadata_mut(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    /// Like [`Call::set_reply_metadata`](crate::Call::set_reply_metadata), for a refusal too. It
    /// fails on a client and for a stream.
    pub fn set_reply_metadata(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        let no_reply = || Error::invalid("only a call that this side serves has a reply to mark");
        self.conn.set_reply_metadata(self.ticket.ok_or_else(no_reply)?, key, value.as_ref())
    }

    /// Lets the call go on, and waits for its outcome. On a server that has left by then, and the
    /// handler runs in the `tracing` span in which this is first polled. A stream's outcome is that of
    /// its handler on a server, and that of opening it on a client.
    ///
    /// # Cancel safety
    /// Dropping the future cancels the call on a client. On a server the handler goes on.
    pub async fn proceed(mut self) -> CallOutcome {
        if self.rest.is_empty() {
            return (self.start)(self.metadata).await;
        }
        let next = self.rest.0.remove(0);
        next(self).await.unwrap_or_else(|error| CallOutcome::new(Err(error)))
    }
}

impl fmt::Debug for Intercepted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Intercepted({:?} with {})", self.kind, self.conn.peer_addr())
    }
}

/// How an intercepted call ended.
#[must_use = "an interceptor returns the outcome"]
pub struct CallOutcome {
    pub(crate) result: Result<Metadata>,
    /// On a client, what the caller gets.
    value: Option<Box<dyn Any + Send + Sync>>,
}

impl CallOutcome {
    pub(crate) fn new(result: Result<Metadata>) -> CallOutcome {
        CallOutcome { result, value: None }
    }

    /// Why the call failed, if it did. A typed method's own error type is part of a reply.
    pub fn error(&self) -> Option<&Error> {
        self.result.as_ref().err()
    }

    /// The metadata of the reply or the failure.
    pub fn metadata(&self) -> &Metadata {
        self.result.as_ref().unwrap_or_else(|error| error.metadata())
    }
}

impl fmt::Debug for CallOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CallOutcome").field(&self.result).finish()
    }
}

impl Connection {
    pub(crate) fn set_reply_metadata(&self, ticket: Ticket, key: &str, value: &[u8]) -> Result<()> {
        let set = |extras: &mut crate::session::Extras| extras.reply_metadata.insert(key, value);
        (self.inner.with(|engine| engine.session.callee.extras(ticket).map(set)))
            .unwrap_or_else(|| Err(Error::invalid("the call has been answered already")))
    }

    /// Runs `start` with the metadata of a new call, once the interceptors let it.
    pub(crate) fn intercepted<T: Send + Sync + 'static>(
        &self,
        (kind, method): (CallKind, Option<&'static str>),
        metadata: Metadata,
        start: impl FnOnce(&Connection, Metadata) -> Op<T> + Send + Sync + 'static,
    ) -> Op<T> {
        let (conn, deadline, progress) =
            (self.clone(), self.deadline(), Arc::<Progress>::default());
        let own = progress.clone();
        let start: Start = Box::new(move |metadata| {
            own.set(Stage::MayHaveRun);
            let call = start(&conn.with_timeout(deadline.left()), metadata);
            Box::pin(async move {
                let result = call.await;
                result
                    .as_ref()
                    .err()
                    .filter(|it| !it.may_have_run())
                    .inspect(|_| own.set(Stage::HasNotRun));
                outcome_of(result)
            })
        });
        let (conn, rest) =
            (self.clone(), self.interceptors.as_deref().cloned().unwrap_or_default());
        let call = Intercepted { kind, method, conn, metadata, ticket: None, rest, start };
        let watched = self.clone();
        let steps = async move {
            let mut expiry = pin!(watched.unless_ended(within(deadline, pending::<()>())));
            // A call that has started ends by itself.
            let expiry = poll_fn(|context| match progress.is(Stage::Held) {
                true => expiry.as_mut().poll(context).map(|it| it.map(|()| Metadata::new())),
                false => Poll::Pending,
            });
            let expiry = async {
                CallOutcome::new(expiry.await.map_err(|it| it.context("in an interceptor")))
            };
            let CallOutcome { result, value } = or(call.proceed(), expiry).await;
            let astray = || Error::invalid("an interceptor returned another call's outcome");
            let value = result
                .and_then(|_| Ok(*value.and_then(|it| it.downcast().ok()).ok_or_else(astray)?));
            // An interceptor's error may be that of any other call.
            value.map_err(|error| {
                let error = error.having_run(progress.is(Stage::MayHaveRun)).stopped(false);
                error.held_back(progress.is(Stage::Held))
            })
        };
        self.steps(steps).started()
    }
}

/// How far a call with interceptors has got.
#[derive(Clone, Copy)]
enum Stage {
    Held = 0,
    MayHaveRun,
    HasNotRun,
}

#[derive(Default)]
struct Progress(AtomicU8);

impl Progress {
    fn set(&self, stage: Stage) {
        self.0.store(stage as u8, Relaxed);
    }

    fn is(&self, stage: Stage) -> bool {
        self.0.load(Relaxed) == stage as u8
    }
}

fn outcome_of<T: Send + Sync + 'static>(result: Result<T>) -> CallOutcome {
    match result {
        Ok(value) => {
            let value: Box<dyn Any + Send + Sync> = Box::new(value);
            let metadata = value.downcast_ref::<crate::Message>().map(|it| it.metadata().clone());
            CallOutcome { result: Ok(metadata.unwrap_or_default()), value: Some(value) }
        }
        Err(error) => CallOutcome::new(Err(error)),
    }
}
