//! What one thread keeps for running one service's handlers.

use super::attendant::Keeper;
use super::call::{self, panic_text};
use super::service::{Handler, Service, Starter};
use crate::error::{CloseReason, Error, ErrorKind, Result};
use crate::meters::Meters;
use crate::reactor::{FiberPool, Job, Reactor};
use crate::session::Incoming;
use crate::settings::Settings;
use crate::wire::{Rpc, Verdict, split_lent};
use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;

/// One thread's part of a server or client.
pub struct Worker {
    pub(super) reactor: Rc<Reactor>,
    pub(super) service: Arc<Service>,
    /// By position in the service's table, for its `async` handlers.
    starters: Vec<Option<Starter>>,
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

    #[inline]
    fn run(self) {
        match self {
            Errand::Call(ref visit, index, ref accepted) => {
                if let Handler::Coroutine(function) =
                    &visit.worker.service.handlers[index as usize].1
                {
                    call::run(&**function, &visit.keeper.conn, Some(&visit.worker), accepted);
                }
            }
            Errand::Immediate(visit, value) => {
                if let Some(hook) = &visit.worker.service.on_write_imm {
                    let _ = guarded("the write-with-immediate hook", || {
                        hook(&visit.keeper.conn, value)
                    });
                }
                visit.finish_immediate();
            }
            Errand::Other(body) => body(),
        }
    }
}

/// Runs the application's code, and turns its panic into an error.
pub(super) fn guarded<R>(what: &str, body: impl FnOnce() -> R) -> Result<R> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|panic| {
        Error::new(ErrorKind::Handler, format!("{what} panicked: {}", panic_text(&*panic)))
    })
}

impl Worker {
    /// The part of `service` for this thread, which is one of `threads`.
    pub fn new(
        reactor: &Rc<Reactor>,
        service: Arc<Service>,
        settings: &Settings,
        threads: usize,
    ) -> Rc<Worker> {
        let starter = |(_, handler): &(Rpc, Handler)| match handler {
            Handler::Async(make_starter) => Some(make_starter()),
            _ => None,
        };
        let meters = Arc::new(Meters::new(service.handlers.iter().map(|(rpc, _)| *rpc)));
        Rc::new(Worker {
            reactor: reactor.clone(),
            starters: service.handlers.iter().map(starter).collect(),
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
        self.start_or_run(Errand::Other(Box::new(move || then(guarded(what, body)))));
    }

    fn start_or_run(&self, errand: Errand) {
        match self.fibers.take() {
            Ok(fiber) => self.fibers.start(&self.reactor, fiber, errand),
            Err(_) => errand.run(),
        }
    }
}

impl Peer {
    fn finish_immediate(&self) {
        self.keeper.conn.core.submit(|session, _| session.finish_immediate());
    }

    pub fn dispatch_immediate(self: &Rc<Self>, value: u32) {
        match self.worker.service.on_write_imm {
            Some(_) => self.worker.start_or_run(Errand::Immediate(Visit::new(self), value)),
            None => self.finish_immediate(),
        }
    }

    #[inline]
    pub fn dispatch(self: &Rc<Self>, mut accepted: Incoming) {
        let (worker, conn, claim) = (&*self.worker, &self.keeper.conn, accepted.claim);
        if accepted.lends {
            match split_lent(&accepted.message) {
                Ok((len, lent)) => {
                    accepted.message.truncate(len);
                    accepted.lent = lent;
                }
                Err(fault) => {
                    return conn.core.submit(|session, _| session.end(CloseReason::from(fault)));
                }
            }
        }
        let Some(&index) = worker.service.index.get(&claim.rpc) else {
            return claim.reject(
                conn,
                Verdict::UnknownRpc,
                0,
                &format!("the peer has no handler for {}", claim.rpc),
            );
        };
        if let Some(sample) = worker.meters.count_call(index) {
            accepted.escort = Some(sample);
        }
        match (&worker.service.handlers[index].1, &worker.starters[index]) {
            (_, Some(starter)) => {
                worker.start_async(starter(Visit::new(self), accepted), claim.rpc)
            }
            (Handler::Elsewhere(executor, function), _) => {
                let (function, keeper) = (function.clone(), self.keeper.clone());
                let job = move || match claim.is_cancelled(&keeper.conn) {
                    true => claim.reject(
                        &keeper.conn,
                        Verdict::Dropped,
                        0,
                        "the deadline passed in the queue",
                    ),
                    false => call::run(&*function, &keeper.conn, None, &accepted),
                };
                if let Err(error) = executor.spawn(Box::new(job), conn.core.settings.stack_bytes) {
                    claim.reject(conn, Verdict::Overloaded, 0, &error.to_string());
                }
            }
            _ => match worker.fibers.take() {
                Ok(fiber) => worker.fibers.start(
                    &worker.reactor,
                    fiber,
                    Errand::Call(Visit::new(self), index as u32, accepted),
                ),
                Err(error) => claim.reject(conn, Verdict::Overloaded, 0, &error.to_string()),
            },
        }
    }
}

impl Worker {
    #[inline]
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
