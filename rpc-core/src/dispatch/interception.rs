//! A call or a stream on its way through a server's interceptors.

use crate::connection::{CallKind, CallOutcome, Connection, Intercepted, InterceptorChain};
use crate::error::{Error, Result, contain};
use crate::event_loop::is_stopping;
use crate::event_loop::scope::{self, Origin};
use crate::session::{Ticket, cancelled};
use crate::wire::Metadata;
use async_channel::Sender;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

/// What the last interceptor lets go on.
pub(super) struct Passed {
    pub metadata: Metadata,
    pub span: tracing::Span,
    /// Takes the outcome back to the interceptors.
    pub observer: Sender<Result<Metadata>>,
}

/// The interceptors of one call, at work.
pub(super) struct Interception {
    /// Until it has ended.
    chain: Option<Pin<Box<dyn Future<Output = CallOutcome>>>>,
    passed: async_channel::Receiver<Passed>,
}

impl Interception {
    pub fn new(
        chain: &InterceptorChain,
        conn: &Connection,
        (kind, method, ticket): (CallKind, Option<&'static str>, Option<Ticket>),
        metadata: Metadata,
    ) -> Interception {
        let (pass, passed) = async_channel::bounded(1);
        let (conn, rest) = (conn.clone(), chain.clone());
        let start = Box::new(move |metadata| {
            let (observer, outcome) = async_channel::bounded(1);
            let _ = pass.try_send(Passed { metadata, span: tracing::Span::current(), observer });
            Box::pin(async move {
                CallOutcome::new(outcome.recv().await.unwrap_or_else(|_| Err(cancelled())))
            }) as _
        });
        let call = Intercepted { kind, method, conn, metadata, ticket, rest, start };
        Interception { chain: Some(Box::pin(call.proceed())), passed }
    }

    /// Runs the interceptors until they let the call go on, or refuse it, or `origin` ends.
    pub async fn verdict(&mut self, origin: &dyn Origin) -> Result<Passed> {
        let mut passed = pin!(self.passed.recv());
        poll_fn(|context| {
            let chain = self.chain.as_mut().expect("a verdict is given once");
            let poll = || scope::serve(origin, || chain.as_mut().poll(context));
            let ending = match contain("an interceptor", poll) {
                Ok(Poll::Pending) => None,
                Ok(Poll::Ready(outcome)) => Some(outcome.result),
                Err(panic) => Some(Err(panic)),
            };
            if ending.is_some() {
                self.chain = None;
                let astray = || Error::invalid("it returned another call's outcome");
                let refusal = ending.and_then(Result::err).unwrap_or_else(astray);
                return Poll::Ready(Err(refusal));
            }
            // An interceptor that has dropped its call is about to refuse it.
            if !(self.passed.is_closed() && self.passed.is_empty())
                && let Poll::Ready(Ok(passed)) = passed.as_mut().poll(context)
            {
                return Poll::Ready(Ok(passed));
            }
            let ending = scope::serve(origin, || scope::interruption(Some(context.waker())));
            ending.map_or(Poll::Pending, |error| Poll::Ready(Err(error)))
        })
        .await
    }

    /// Runs what the interceptors do after the handler has started.
    pub async fn finish(self) {
        let Some(mut chain) = self.chain else { return };
        poll_fn(|context| match contain("an interceptor", || chain.as_mut().poll(context)) {
            Ok(Poll::Pending) if !is_stopping() => Poll::Pending,
            Ok(_) => Poll::Ready(()),
            Err(panic) => {
                tracing::warn!("{panic}");
                Poll::Ready(())
            }
        })
        .await
    }
}
