//! Interceptors: the application's code around every call, at either end.

use super::{Connection, ConnectionInner, Op, within};
use crate::error::{Error, Result};
use crate::event_loop::scope;
use crate::session::Ticket;
use crate::time::Time;
use crate::wire::{FENCE, FENCE_TOKEN, Metadata, OPEN_REGION, Rpc};
use futures_lite::future::{Boxed, or};
use std::any::Any;
use std::fmt;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;

type Interceptor = dyn Fn(Intercepted) -> Boxed<Result<CallOutcome>> + Send + Sync;

/// Interceptors, outermost first.
#[derive(Clone, Default)]
pub struct Chain(Vec<Arc<Interceptor>>);

impl Chain {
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
    pub(crate) rest: Chain,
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
        (self.inner.with(|engine| engine.session.extras(ticket).map(set)))
            .unwrap_or_else(|| Err(Error::invalid("the call has been answered already")))
    }

    /// Runs `start` with the metadata of a new call, once the interceptors let it.
    pub(crate) fn intercepted<T: Send + Sync + 'static>(
        &self,
        (kind, method): (CallKind, Option<&'static str>),
        metadata: Metadata,
        start: impl FnOnce(&Connection, Metadata) -> Op<T> + Send + Sync + 'static,
    ) -> Op<T> {
        let (conn, deadline, started) =
            (self.clone(), self.deadline(), Arc::<AtomicBool>::default());
        let op = Op::in_steps(|cancellation| {
            let (inner, own, has_started) = (conn.clone(), cancellation.clone(), started.clone());
            let start: Start = Box::new(move |metadata| {
                has_started.store(true, Relaxed);
                let call = own.forward(start(&inner.with_timeout(deadline.left()), metadata));
                Box::pin(async { outcome_of(call.await) })
            });
            let rest = conn.interceptors.as_deref().cloned().unwrap_or_default();
            let reports = !conn.makes_attempts;
            let mut hold = Hold { inner: conn.inner.clone(), is_taken: false };
            let call = Intercepted { kind, method, conn, metadata, ticket: None, rest, start };
            async move {
                let outcome = or(async { Ok(call.proceed().await) }, async {
                    unless_started(&started, cancellation.interrupt(expiry(deadline))).await
                });
                let outcome = hold.while_detached(outcome).await;
                match outcome.unwrap_or_else(|error| CallOutcome::new(Err(error))) {
                    CallOutcome { result: Err(error), .. } => {
                        if hold.is_taken && reports && !cancellation.is_raised() {
                            let one_way = matches!(kind, CallKind::Notification(_));
                            hold.inner.with(|it| it.session.note_detached_failure(one_way, &error));
                        }
                        // An interceptor's own error knows nothing of whether the call has left.
                        let has_run = started.load(Relaxed)
                            && (error.may_have_run() || !error.is_of_the_call());
                        Err(error.having_run(has_run).held_back(!started.load(Relaxed)))
                    }
                    CallOutcome { value, .. } => {
                        value.and_then(|it| it.downcast().ok().map(|it| *it)).ok_or_else(|| {
                            Error::invalid("an interceptor returned another call's outcome")
                        })
                    }
                }
            }
        });
        op.counted_on(&self.inner)
    }
}

/// Keeps the connection from closing while a detached call is in its interceptors.
struct Hold {
    inner: Arc<ConnectionInner>,
    is_taken: bool,
}

impl Hold {
    /// A call that a detached operation makes is left to that.
    async fn while_detached<T>(&mut self, steps: impl Future<Output = Result<T>>) -> Result<T> {
        let (mut steps, is_nested) = (pin!(steps), scope::is_detached());
        poll_fn(|context| {
            let poll = steps.as_mut().poll(context);
            if poll.is_pending() && !(self.is_taken || is_nested) && scope::is_detached() {
                self.inner.with(|engine| engine.session.hold())?;
                self.is_taken = true;
            }
            poll
        })
        .await
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.is_taken {
            self.inner.submit(|session, _| {
                if std::thread::panicking() {
                    session.note_loss("an interceptor panicked on a detached call");
                }
                session.let_go();
            });
        }
    }
}

fn outcome_of<T: Send + Sync + 'static>(result: Result<T>) -> CallOutcome {
    match result {
        Ok(value) => {
            let value: Box<dyn Any + Send + Sync> = Box::new(value);
            let metadata = value.downcast_ref::<crate::Message>().map(|it| it.metadata().clone());
            CallOutcome { result: Ok(metadata.unwrap_or_default()), value: Some(value) }
        }
        Err(error) => CallOutcome::new(Err(error.of_the_call())),
    }
}

async fn expiry(deadline: Time) -> Result<CallOutcome> {
    within(deadline, pending()).await.map_err(|error| error.context("in an interceptor"))
}

/// A call that has started ends by itself.
async fn unless_started<T>(started: &AtomicBool, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    poll_fn(|context| match started.load(Relaxed) {
        true => Poll::Pending,
        false => future.as_mut().poll(context),
    })
    .await
}
