//! A call or a stream on its way through the interceptors of the side that serves it.

use super::worker::Peer;
use crate::connection::{CallKind, ChainFuture, Connection, InterceptorChain, Passage};
use crate::error::{Error, Result, contain};
use crate::event_loop::scope::{self, Origin};
use crate::event_loop::{current_span, is_stopping};
use crate::lock::Lock;
use crate::session::{Ticket, cancelled};
use crate::wire::Metadata;
use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

/// The most passages that a connection keeps for later calls.
const SPARE_PASSAGES: usize = 64;

/// What the last interceptor lets go on.
pub(super) struct Passed {
    pub metadata: Metadata,
    pub span: Option<Box<tracing::Span>>,
}

/// Where the last interceptor, on whatever thread, meets the task that starts the handler.
struct Incoming {
    conn: Connection,
    chain: InterceptorChain,
    /// The address behind that task's waker. The task needs no waking for what happens in its own poll.
    task: usize,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    passed: Option<Passed>,
    /// The call has been turned away, so nobody takes what is passed.
    is_refused: bool,
    task: Option<Waker>,
    interceptor: Option<Waker>,
    /// That of a stream. The session has a call's.
    outcome: Option<Result<Metadata>>,
}

impl Passage for Incoming {
    fn conn(&self) -> &Connection {
        &self.conn
    }

    fn chain(&self) -> &InterceptorChain {
        &self.chain
    }

    fn poll(
        &self,
        ticket: Option<Ticket>,
        metadata: Option<Metadata>,
        context: &mut Context<'_>,
    ) -> Poll<Result<Metadata>> {
        let waker = context.waker();
        if let Some(metadata) = metadata {
            let (passed, mut state) =
                (Passed { metadata, span: current_span() }, self.state.lock());
            if !state.is_refused {
                state.passed = Some(passed);
                state.interceptor = (waker.data().addr() != self.task).then(|| waker.clone());
                let task = state.task.take();
                drop(state);
                task.into_iter().for_each(Waker::wake);
                return Poll::Pending;
            }
        }
        let Some(ticket) = ticket else {
            let mut state = self.state.lock();
            state.interceptor = Some(waker.clone());
            return state.outcome.take().map_or(Poll::Pending, Poll::Ready);
        };
        self.conn.inner.with(|engine| engine.session.callee.poll_outcome(ticket, waker))
    }

    fn abandon(&self, ticket: Option<Ticket>) {
        ticket.map(|it| self.conn.inner.with(|engine| engine.session.callee.take_outcome(it)));
    }
}

/// Those that a connection's calls have finished with.
#[derive(Default)]
pub(super) struct Passages(RefCell<Vec<Arc<Incoming>>>);

/// Takes the outcome of a stream to its interceptors. Without one, the stream was cancelled.
pub(super) struct StreamOutcome(Arc<Incoming>, pub Option<Result<Metadata>>);

impl Drop for StreamOutcome {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.outcome = Some(self.1.take().unwrap_or_else(|| Err(cancelled())));
        let interceptor = state.interceptor.take();
        drop(state);
        interceptor.into_iter().for_each(Waker::wake);
    }
}

/// The interceptors of one call, at work.
pub(super) struct Interception<'a> {
    peer: &'a Peer,
    what: (CallKind, Option<&'static str>, Option<Ticket>),
    /// From its first poll on.
    passage: Option<Arc<Incoming>>,
    chain: Option<ChainFuture>,
    /// That of the last interceptor, if this task does not poll that itself.
    interceptor: Option<Waker>,
    /// The interceptors have made the call wait.
    pub has_waited: bool,
}

impl<'a> Interception<'a> {
    #[inline]
    pub fn new(peer: &'a Peer, what: (CallKind, Option<&'static str>, Option<Ticket>)) -> Self {
        Interception {
            peer,
            what,
            passage: None,
            chain: None,
            interceptor: None,
            has_waited: false,
        }
    }

    #[inline]
    fn take_passage(peer: &Peer, task: usize) -> Arc<Incoming> {
        let spare = peer.passages.0.borrow_mut().pop();
        if let Some(mut passage) = spare
            && let Some(unused) = Arc::get_mut(&mut passage)
        {
            unused.task = task;
            return passage;
        }
        let (conn, chain) = (peer.context.conn.clone(), peer.worker.service.interceptors.clone());
        Arc::new(Incoming { conn, chain, task, state: Lock::default() })
    }

    /// Runs the interceptors until they let the call go on, or refuse it, or `origin` ends. The first poll
    /// takes the `metadata`.
    #[inline]
    pub fn poll_verdict(
        &mut self,
        origin: &dyn Origin,
        metadata: &mut Metadata,
        context: &mut Context<'_>,
    ) -> Poll<Result<Passed>> {
        let Interception { peer, what, passage, chain, .. } = self;
        let passage =
            passage.get_or_insert_with(|| Self::take_passage(peer, context.waker().data().addr()));
        let poll = || {
            let start = || passage.chain.start(*what, std::mem::take(metadata), passage.clone());
            chain.get_or_insert_with(start).as_mut().poll(context)
        };
        let refusal = match contain("an interceptor", || scope::serve(origin, poll)) {
            Ok(Poll::Pending) => {
                let mut state = passage.state.lock();
                if let Some(passed) = state.passed.take() {
                    self.interceptor = state.interceptor.take();
                    return Poll::Ready(Ok(passed));
                }
                (state.task, self.has_waited) = (Some(context.waker().clone()), true);
                drop(state);
                match scope::serve(origin, || scope::interruption(Some(context.waker()))) {
                    Some(ending) => ending,
                    None => return Poll::Pending,
                }
            }
            Ok(Poll::Ready(outcome)) => (outcome.and_then(|it| it.result).err())
                .unwrap_or_else(|| Error::invalid("it returned another call's outcome")),
            Err(panic) => panic,
        };
        passage.state.lock().is_refused = true;
        drop((self.stream_outcome(), self.passage.take()));
        let _ = contain("an interceptor", || self.chain = None);
        Poll::Ready(Err(refusal))
    }

    pub fn stream_outcome(&self) -> Option<StreamOutcome> {
        self.passage.clone().map(|passage| StreamOutcome(passage, None))
    }

    /// Runs what the interceptors do after the handler has started.
    #[inline]
    pub fn finish(&mut self) -> impl Future<Output = ()> {
        self.interceptor.take().into_iter().for_each(Waker::wake);
        poll_fn(|context| {
            let Some(chain) = &mut self.chain else { return Poll::Ready(()) };
            match contain("an interceptor", || chain.as_mut().poll(context)) {
                Ok(Poll::Pending) if !is_stopping() => return Poll::Pending,
                Ok(_) => {}
                Err(panic) => tracing::warn!("{panic}"),
            }
            self.chain = None;
            // What a stream or a wait has left in it must not meet the next call.
            let is_clean = self.what.2.is_some() && !self.has_waited;
            let mut spare = self.peer.passages.0.borrow_mut();
            if is_clean && spare.len() < SPARE_PASSAGES {
                spare.extend(self.passage.take());
            }
            Poll::Ready(())
        })
    }
}
