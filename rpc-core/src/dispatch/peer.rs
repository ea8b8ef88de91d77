//! What a connection's thread does with each call, stream and immediate that arrives.

use super::call::origin_of;
use super::executor::Executor;
use super::interception::{Interception, Passed};
use super::queued::{Queued, Remote};
use super::routes::{Route, Start};
use super::worker::{HandlerGuard, HandlerJob, Label, Peer};
use crate::connection::CallKind;
use crate::error::Error;
use crate::meters::{SLOW, Served};
use crate::session::{Claim, Incoming};
use crate::stream::Offered;
use crate::time::Time;
use crate::wire::{Failure, Metadata, PING, StreamKey, Verdict};
use async_channel::Sender;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

impl Peer {
    /// Starts a call, and says whether that has kept the thread for long.
    #[inline(always)]
    pub fn dispatch(self: &Rc<Self>, accepted: Incoming) -> bool {
        if self.worker.service.interceptors.is_empty() {
            return self.start(accepted);
        }
        self.intercept(accepted);
        false
    }

    #[inline(always)]
    fn start(self: &Rc<Self>, accepted: Incoming) -> bool {
        let (worker, conn, claim) = (&*self.worker, &self.context.conn, accepted.claim);
        let Some(route) = worker.routes.find(claim.rpc, &worker.service) else {
            self.refuse_unknown(claim);
            return false;
        };
        let is_timed = route.meter.count_call() && claim.time(conn, Time::now(), true);
        let running = worker.running();
        match &route.start {
            Start::Coroutine(_) => match worker.fibers.take() {
                Ok(fiber) => {
                    claim.accept(conn);
                    let job = HandlerJob::Call(HandlerGuard::new(self), route.clone(), accepted);
                    worker.fibers.start(&worker.event_loop.tasks, fiber, job);
                }
                Err(error) => self.refuse_overloaded(claim, error),
            },
            Start::Async(starter) => {
                claim.accept(conn);
                let (task, guard) =
                    (starter(self.local.clone(), accepted), HandlerGuard::new(self));
                worker.start_async(task, Label(Some(claim.rpc)), Some(guard))
            }
            Start::Elsewhere(executor, handler) => {
                self.send_away(executor, handler, accepted);
                return false;
            }
        }
        let overrun = worker.event_loop.tasks.clock.overran(Label(Some(claim.rpc)));
        if overrun.is_some() || worker.running() > running {
            self.time_late(claim, route, overrun.unwrap_or_default(), is_timed);
        }
        overrun.is_some()
    }

    /// Times a call whose handler waits, or has kept the thread for `took`.
    #[inline(never)]
    fn time_late(&self, claim: Claim, route: &Route, took: Duration, is_timed: bool) {
        let start = Time(self.worker.event_loop.tasks.clock.now().0 - took.as_nanos() as u64);
        if !claim.time(&self.context.conn, start, false) && !is_timed && took >= SLOW {
            drop(route.meter.timer(start, false));
        }
    }

    #[inline(never)]
    fn intercept(self: &Rc<Self>, mut accepted: Incoming) {
        let (peer, claim, guard) = (self.clone(), accepted.claim, HandlerGuard::new(self));
        if claim.rpc == PING {
            return self.refuse_unknown(claim);
        }
        let task = async move {
            let conn = &peer.context.conn;
            let meter = conn.inner.meters.of(Served::Call(claim.rpc));
            let what = (
                CallKind::of(claim.rpc, claim.one_way),
                meter.and_then(|it| it.method),
                Some(claim.ticket),
            );
            let metadata = accepted.message.metadata().clone();
            let mut interception =
                Interception::new(&peer.worker.service.interceptors, conn, what, metadata);
            let verdict = interception.verdict(&origin_of(conn, &accepted)).await;
            match verdict {
                Ok(Passed { metadata, span, observer }) => {
                    accepted.message.set_metadata(metadata);
                    accepted.span = Some(span.into());
                    conn.inner.with(|engine| {
                        engine
                            .session
                            .callee
                            .extras(claim.ticket)
                            .map(|it| it.observer = Some(observer))
                    });
                    let is_wanted =
                        poll_fn(|context| claim.poll_start(conn, context.waker())).await;
                    drop(guard);
                    match is_wanted {
                        true => drop(peer.start(accepted)),
                        false => {
                            meter.into_iter().for_each(|it| _ = (it.count_call(), it.count_error()))
                        }
                    }
                    interception.finish().await;
                }
                Err(error) => {
                    meter.map(|meter| meter.count_call());
                    claim.reject(conn, Failure::of_interceptor(&error, conn.peer_addr()));
                }
            }
        };
        self.worker.start_async(Box::pin(task), Label(Some(claim.rpc)), None);
    }

    #[cold]
    fn refuse_unknown(&self, claim: Claim) {
        let fault = format!("the peer has no handler for {}", claim.rpc);
        claim.reject(&self.context.conn, Failure::new(Verdict::UnknownRpc, &fault));
    }

    #[cold]
    fn refuse_overloaded(&self, claim: Claim, error: Error) {
        claim.reject(&self.context.conn, Failure::new(Verdict::Overloaded, &error.to_string()));
    }

    #[inline(never)]
    fn send_away(&self, executor: &Executor, handler: &Remote, accepted: Incoming) {
        let (conn, claim) = (&self.context.conn, accepted.claim);
        claim.time(conn, Time::now(), false);
        let call = Queued::new(
            handler.clone(),
            self.context.clone(),
            accepted,
            &self.worker.service.accepted,
        );
        match executor.spawn(call) {
            Ok(()) => claim.accept(conn),
            Err(call) => {
                call.refuse(Failure::new(Verdict::Overloaded, "the handler's executor is full"))
            }
        }
    }

    #[inline(never)]
    pub fn dispatch_immediate(self: &Rc<Self>, value: u32) {
        match self.worker.service.on_write_imm {
            Some(_) => {
                self.worker.start_or_run(HandlerJob::Immediate(HandlerGuard::new(self), value))
            }
            None => self.finish_immediate(),
        }
    }

    #[inline(never)]
    pub fn dispatch_stream(self: &Rc<Self>, key: StreamKey) {
        let Some(offered) = Offered::take(&self.context.conn, key) else { return };
        let meter = self.context.conn.inner.meters.of(Served::Stream(offered.id)).cloned();
        meter.as_ref().map(|meter| meter.count_call());
        if self.worker.service.interceptors.is_empty() || !self.worker.has_room() {
            return self.start_stream(offered, tracing::Span::none(), None);
        }
        let (peer, guard) = (self.clone(), HandlerGuard::new(self));
        let task = async move {
            let (conn, chain) = (&peer.context.conn, &peer.worker.service.interceptors);
            let what =
                (CallKind::Stream(offered.id), meter.as_ref().and_then(|it| it.method), None);
            let mut interception = Interception::new(chain, conn, what, offered.stream.metadata());
            let verdict = interception.verdict(&offered.origin(true)).await;
            drop(guard);
            match verdict {
                Ok(Passed { metadata, span, observer }) => {
                    offered.set_metadata(metadata);
                    peer.start_stream(offered, span, Some(observer));
                    interception.finish().await;
                }
                Err(error) => {
                    meter.inspect(|meter| meter.count_error());
                    offered.refuse(Failure::of_interceptor(&error, conn.peer_addr()));
                }
            }
        };
        self.worker.start_async(Box::pin(task), Label(None), None);
    }

    fn start_stream(
        self: &Rc<Self>,
        offered: Offered,
        span: tracing::Span,
        observer: Option<Sender<crate::Result<Metadata>>>,
    ) {
        let worker = &*self.worker;
        let meter = self.context.conn.inner.meters.of(Served::Stream(offered.id)).cloned();
        let timer = meter.as_ref().map(|meter| meter.timer(Time::now(), false));
        let conclude = move |outcome: Result<(), Failure>| {
            meter.filter(|_| outcome.is_err()).inspect(|meter| meter.count_error());
            drop(timer);
            observer.map(|it| {
                it.try_send(outcome.map(|()| Metadata::new()).map_err(Failure::into_error))
            });
        };
        let fiber = || worker.has_room().then(|| worker.fibers.take().ok()).flatten();
        let refusal = match worker.service.streams.get(&offered.id).cloned().map(|it| (it, fiber()))
        {
            None => Failure::new(Verdict::UnknownRpc, "the peer has no handler for it"),
            Some((_, None)) => {
                Failure::new(Verdict::Overloaded, "the peer is at its limit of handlers")
            }
            Some((handler, Some(fiber))) => {
                let guard = HandlerGuard::new(self);
                let job = HandlerJob::Other(Box::new(move || {
                    conclude(span.in_scope(|| offered.serve(&handler)));
                    drop((offered, guard));
                }));
                return worker.fibers.start(&worker.event_loop.tasks, fiber, job);
            }
        };
        offered.refuse(refusal.clone());
        conclude(Err(refusal));
    }
}
