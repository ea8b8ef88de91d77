//! A call on its way to an executor.

use super::call;
use super::context::ContextGuard;
use crate::connection::Connection;
use crate::detached::DetachedOps;
use crate::error::Result;
use crate::event_loop::{Task, wait};
use crate::session::{Claim, Incoming};
use crate::wire::Failure;
use std::sync::Arc;
use std::task::{Poll, Waker};

pub(super) type Function = dyn Fn(&mut call::Call<'_>) -> Result<()> + Send + Sync;

/// A handler that runs on an executor.
#[derive(Clone)]
pub(super) enum Remote {
    Plain(Arc<Function>),
    Async(Arc<dyn Fn(Arc<ContextGuard>, Incoming) -> Task + Send + Sync>),
}

pub(super) struct Queued {
    pub claim: Claim,
    pub handler: Remote,
    context: Arc<ContextGuard>,
    /// Until its handler starts.
    request: Option<Incoming>,
    /// A notification counts here until then, since its sender is told that it will run.
    accepted: Option<DetachedOps>,
}

impl Queued {
    pub fn new(
        handler: Remote,
        context: Arc<ContextGuard>,
        request: Incoming,
        accepted: &DetachedOps,
    ) -> Queued {
        let accepted =
            request.claim.one_way.then(|| accepted.clone()).inspect(DetachedOps::admit_anyway);
        Queued { claim: request.claim, handler, context, request: Some(request), accepted }
    }

    pub fn conn(&self) -> &Connection {
        &self.context.conn
    }

    pub fn poll_start(&self, waker: &Waker) -> Poll<bool> {
        self.claim.poll_start(self.conn(), waker)
    }

    /// Waits while its connection's replies pile up, and says whether the call is still wanted.
    #[cfg(any(feature = "may", feature = "tokio"))]
    pub async fn may_start(&mut self) -> bool {
        std::future::poll_fn(move |context| self.poll_start(context.waker())).await
    }

    pub fn refuse(mut self, refusal: Failure) {
        self.request = None;
        self.claim.reject(self.conn(), refusal);
    }

    /// Runs a plain handler, or returns the task of an `async` one.
    pub fn start(mut self) -> Option<Task> {
        let request = self.request.take()?;
        self.accepted.take().inspect(|it| it.end(None));
        match &self.handler {
            Remote::Plain(function) => call::run(&**function, self.conn(), None, &request),
            Remote::Async(start) => return Some(start(self.context.clone(), request)),
        }
        None
    }

    /// Runs the handler on this thread or coroutine.
    pub fn run(self) {
        self.start().map(wait);
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.accepted.take().inspect(|it| it.end(None));
        self.request.take().inspect(|_| self.claim.count_error(self.conn()));
    }
}
