//! What one thread keeps for running one service's handlers.

use super::attendant::Keeper;
use super::call;
use super::executor::Executor;
use super::routes::{Routes, Start};
use super::service::{Function, Service};
use crate::error::{CloseReason, Error, Result, contain};
use crate::meters::Meters;
use crate::reactor::{FiberPool, Job, Reactor};
use crate::session::{Claim, Incoming, Request};
use crate::settings::Settings;
use crate::wire::{Failure, Rpc, StreamKey, Verdict, split_lent};
use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;

/// One thread's part of a server or client.
pub struct Worker {
    pub(super) reactor: Rc<Reactor>,
    pub(super) service: Arc<Service>,
    routes: Routes,
    fibers: Rc<FiberPool<Errand>>,
    meters: Arc<Meters>,
    max_running: usize,
    states: RefCell<Vec<Rc<dyn Any>>>,
}

/// One connection as its home thread holds it.
pub(super) struct Peer {
    pub worker: Rc<Worker>,
    pub keeper: Arc<Keeper>,
}

/// A running handler's hold on its connection. It counts against the thread's limit.
pub(super) struct Visit(Rc<Peer>);

impl Visit {
    #[inline]
    fn new(peer: &Rc<Peer>) -> Visit {
        peer.worker.meters.running.store(peer.worker.running() + 1, Relaxed);
        Visit(peer.clone())
    }
}

impl std::ops::Deref for Visit {
    type Target = Peer;

    #[inline]
    fn deref(&self) -> &Peer {
        &self.0
    }
}

impl Drop for Visit {
    #[inline]
    fn drop(&mut self) {
        self.worker.meters.running.store(self.worker.running() - 1, Relaxed);
    }
}

enum Errand {
    Call(Visit, u32, Incoming),
    Immediate(Visit, u32),
    Other(Box<dyn FnOnce()>),
}

/// What the log calls a handler or a hook.
#[derive(Clone, Copy)]
pub(super) struct Label(pub Option<Rpc>);

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(rpc) => rpc.fmt(f),
            None => f.write_str("a hook"),
        }
    }
}

impl Job for Errand {
    type Label = Label;

    #[inline]
    fn label(&self) -> Label {
        Label(if let Errand::Call(_, _, accepted) = self { Some(accepted.claim.rpc) } else { None })
    }

    #[inline(always)]
    fn run(self) {
        match self {
            Errand::Call(visit, index, accepted) => {
                if let Start::Coroutine(function) = &visit.worker.routes.at(index).start {
                    call::run(&**function, &visit.keeper.conn, Some(&visit.worker), &accepted);
                }
            }
            Errand::Immediate(visit, value) => visit.run_immediate_hook(value),
            Errand::Other(body) => body(),
        }
    }
}

impl Worker {
    /// The part of `service` for this thread, which is one of `threads`.
    pub fn new(
        reactor: &Rc<Reactor>,
        service: Arc<Service>,
        settings: &Settings,
        threads: usize,
    ) -> Rc<Worker> {
        let rpcs = service.handlers.iter().map(|&(rpc, _)| (rpc, service.method_of(rpc)));
        let meters = Arc::new(Meters::new(rpcs));
        Rc::new(Worker {
            reactor: reactor.clone(),
            routes: Routes::new(&service, &meters),
            service,
            fibers: FiberPool::new(settings.stack_bytes),
            meters,
            max_running: settings.max_handlers.div_ceil(threads),
            states: RefCell::default(),
        })
    }

    /// Keeps a value for `Call::thread_state`.
    pub fn add_state(&self, state: Rc<dyn Any>) {
        self.states.borrow_mut().push(state);
    }

    pub(super) fn state<T: Any>(&self) -> Option<Rc<T>> {
        self.states.borrow().iter().rfind(|state| (***state).is::<T>())?.clone().downcast().ok()
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.running() < self.max_running
    }

    #[inline]
    fn running(&self) -> usize {
        self.meters.running.load(Relaxed)
    }

    pub(super) fn home(&self) -> (crate::reactor::Handle, Arc<Meters>) {
        (self.reactor.handle().clone(), self.meters.clone())
    }

    /// What this thread counts.
    pub fn meters(&self) -> &Arc<Meters> {
        &self.meters
    }

    /// Runs `body` as a coroutine, and gives its result or its panic to `then`. If no stack can be
    /// had, it still runs, and its waits fail.
    pub fn run_hook<R>(
        &self,
        what: &'static str,
        body: impl FnOnce() -> R + 'static,
        then: impl FnOnce(Result<R>) + 'static,
    ) {
        self.start_or_run(Errand::Other(Box::new(move || then(contain(what, body)))));
    }

    fn start_or_run(&self, errand: Errand) {
        match self.fibers.take() {
            Ok(fiber) => self.fibers.start(&self.reactor, fiber, errand),
            Err(_) => errand.run(),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        for state in self.states.take() {
            let _ = contain("a thread's state", || drop(state));
        }
    }
}

impl Peer {
    fn finish_immediate(&self) {
        self.keeper.conn.core.submit(|session, _| session.finish_immediate());
    }

    #[inline(never)]
    fn run_immediate_hook(&self, value: u32) {
        if let Some(hook) = &self.worker.service.on_write_imm {
            let _ = contain("the write-with-immediate hook", || hook(&self.keeper.conn, value));
        }
        self.finish_immediate();
    }

    #[inline(never)]
    pub fn dispatch_immediate(self: &Rc<Self>, value: u32) {
        match self.worker.service.on_write_imm {
            Some(_) => self.worker.start_or_run(Errand::Immediate(Visit::new(self), value)),
            None => self.finish_immediate(),
        }
    }

    #[inline(never)]
    pub fn dispatch_stream(self: &Rc<Self>, key: StreamKey) {
        let (worker, mut fiber) = (&*self.worker, None);
        let find = |id| {
            let unknown = || Failure::new(Verdict::UnknownRpc, "the peer has no handler for it");
            let handler = worker.service.streams.get(&id).ok_or_else(unknown)?;
            fiber = worker.has_room().then(|| worker.fibers.take().ok()).flatten();
            let full = || Failure::new(Verdict::Overloaded, "the peer is at its limit of handlers");
            fiber.as_ref().map(|_| handler.clone()).ok_or_else(full)
        };
        if let Some((run, fiber)) = crate::stream::serve(&self.keeper.conn, key, find).zip(fiber) {
            let visit = Visit::new(self);
            let errand = Errand::Other(Box::new(move || {
                run();
                drop(visit);
            }));
            worker.fibers.start(&worker.reactor, fiber, errand);
        }
    }

    #[inline(always)]
    pub fn dispatch(self: &Rc<Self>, mut accepted: Incoming) {
        let (worker, rpc) = (&*self.worker, accepted.claim.rpc);
        if accepted.lends && !self.unpack_lent(&mut accepted) {
            return;
        }
        let Some((index, route)) = worker.routes.find(rpc, &worker.service) else {
            return self.refuse_unknown(accepted);
        };
        if let Some(sample) = route.meter.count_call() {
            accepted.escort = Some(sample);
        }
        match &route.start {
            Start::Coroutine(_) => match worker.fibers.take() {
                Ok(fiber) => {
                    accepted.claim.accept(&self.keeper.conn);
                    let errand = Errand::Call(Visit::new(self), index, accepted);
                    worker.fibers.start(&worker.reactor, fiber, errand);
                }
                Err(error) => self.refuse_overloaded(accepted.claim, error),
            },
            Start::Async(starter) => {
                accepted.claim.accept(&self.keeper.conn);
                worker.start_async(starter(Visit::new(self), accepted), rpc)
            }
            Start::Elsewhere(executor, function) => self.send_away(executor, function, accepted),
        }
    }

    /// Moves the descriptors out of the message, or ends the connection if they are malformed.
    #[inline(never)]
    fn unpack_lent(&self, request: &mut Request) -> bool {
        match split_lent(&request.message) {
            Ok((len, lent)) => {
                request.message.truncate(len);
                request.lent = lent;
                true
            }
            Err(fault) => {
                self.keeper.conn.core.submit(|session, _| session.end(CloseReason::from(fault)));
                false
            }
        }
    }

    #[cold]
    fn refuse_unknown(&self, accepted: Incoming) {
        let fault = format!("the peer has no handler for {}", accepted.claim.rpc);
        accepted.claim.reject(&self.keeper.conn, Verdict::UnknownRpc, 0, &fault);
    }

    #[cold]
    fn refuse_overloaded(&self, claim: Claim, error: Error) {
        claim.reject(&self.keeper.conn, Verdict::Overloaded, 0, &error.to_string());
    }

    #[inline(never)]
    fn send_away(&self, executor: &Executor, function: &Arc<Function>, accepted: Incoming) {
        let (function, keeper, claim) = (function.clone(), self.keeper.clone(), accepted.claim);
        let job = move || match claim.is_cancelled(&keeper.conn) {
            true => {
                claim.reject(&keeper.conn, Verdict::Dropped, 0, "the deadline passed in the queue")
            }
            false => call::run(&*function, &keeper.conn, None, &accepted),
        };
        let stack_bytes = self.keeper.conn.core.settings.stack_bytes;
        match executor.spawn(Box::new(job), claim.one_way, stack_bytes) {
            Ok(()) => claim.accept(&self.keeper.conn),
            Err(error) => self.refuse_overloaded(claim, error),
        }
    }
}

impl Worker {
    #[inline(never)]
    fn start_async(&self, mut task: crate::reactor::Task, rpc: Rpc) {
        self.reactor.start(|waker| {
            if task.as_mut().poll(&mut Context::from_waker(waker)).is_ready() {
                return None;
            }
            let reactor = self.reactor.clone();
            Some(Box::pin(poll_fn(move |context| {
                let poll = task.as_mut().poll(context);
                reactor.overran(rpc);
                poll
            })))
        });
    }
}
