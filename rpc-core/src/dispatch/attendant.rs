//! The home task of a connection: it polls, starts handlers, and runs the hooks at either end of
//! the connection's life.

use super::worker::{Label, Peer, Worker};
use crate::connection::{Connection, Core, Poller, Turn};
use crate::error::{CloseReason, Error, Result};
use crate::memory::Budget;
use crate::session::{Arrival, Side};
use crate::settings::Settings;
use crate::time::Time;
use crate::transport::{Established, SetupStep};
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};

/// A connection's place at a server. It is dropped when the connection has ended and its last
/// handler and hook have finished.
pub trait Seat: Send + Sync {
    /// The client has passed the handshake. An error turns it away before the connect hook.
    fn claim(&self, conn: &Connection) -> Result<(), CloseReason>;
}

/// Held by whatever may still use a connection's context.
pub(super) struct Keeper {
    pub conn: Connection,
    seat: Option<Box<dyn Seat>>,
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.conn.core.contexts.close();
    }
}

/// Pairs admission with the disconnect hook, in whichever order the connect hook and the
/// connection end.
pub(super) struct Stay {
    peer: Rc<Peer>,
    admitted: Cell<bool>,
    ended: RefCell<Option<CloseReason>>,
}

impl Stay {
    pub fn conn(&self) -> &Connection {
        &self.peer.keeper.conn
    }

    pub fn admit(&self) {
        self.conn().core.stopwatch.lock().lap(SetupStep::Handshake);
        self.admitted.set(true);
        self.run_disconnect_hook();
    }

    #[cold]
    fn end(&self) {
        let peer = self.conn().peer_addr();
        let reason = self.conn().close_reason().unwrap_or(CloseReason::Local);
        match reason {
            CloseReason::Local | CloseReason::Peer | CloseReason::Shutdown => {
                tracing::debug!(%peer, "connection ended: {reason}");
            }
            _ => tracing::warn!(%peer, "connection ended: {reason}"),
        }
        self.ended.replace(Some(reason));
        self.run_disconnect_hook();
    }

    fn run_disconnect_hook(&self) {
        let reason = self.ended.borrow_mut().take_if(|_| self.admitted.get());
        let Some((hook, reason)) = self.peer.worker.service.on_disconnect.clone().zip(reason)
        else {
            return;
        };
        let peer = self.peer.clone();
        // The connect hook's coroutine can get here, and coroutines start only from the reactor.
        self.peer.worker.reactor.spawn(async move {
            let worker = peer.worker.clone();
            worker.run_hook("the disconnect hook", move || hook(&peer.keeper.conn, &reason), drop);
        });
    }

    #[cold]
    fn consider(self: &Rc<Self>) {
        let (worker, keeper) = (&self.peer.worker, self.peer.keeper.clone());
        if let Some(Err(reason)) = keeper.seat.as_ref().map(|seat| seat.claim(&keeper.conn)) {
            return keeper.conn.close_as(reason, Time::NEVER);
        }
        let stay = self.clone();
        let decide = move |verdict: Result<Result<()>>| match verdict.flatten() {
            Ok(()) => {
                stay.admit();
                stay.conn().core.submit(|session, _| session.welcome());
            }
            Err(error) => stay
                .conn()
                .close_as(CloseReason::Refused(refusal(&error, stay.conn())), Time::NEVER),
        };
        match worker.service.on_connect.clone() {
            Some(hook) => worker.run_hook("the connect hook", move || hook(&keeper.conn), decide),
            None => decide(Ok(Ok(()))),
        }
    }
}

fn refusal(error: &Error, conn: &Connection) -> String {
    error.status().map_or_else(
        || error.text_for_caller("the connect hook", conn.peer_addr()),
        |status| crate::error::escape(status.message().as_bytes()),
    )
}

struct Attendant {
    stay: Rc<Stay>,
    poller: Poller,
}

impl Attendant {
    #[inline]
    fn poll(&mut self, waker: &Waker) -> Poll<()> {
        let peer = &self.stay.peer;
        let (core, worker) = (&*peer.keeper.conn.core, &*peer.worker);
        loop {
            let label = match self.poller.turn(core, waker, worker.has_room()) {
                Turn::Over => return Poll::Pending,
                Turn::Run(Arrival::Call(incoming)) => {
                    let rpc = incoming.claim.rpc;
                    peer.dispatch(incoming);
                    Some(rpc)
                }
                Turn::Run(Arrival::Immediate(immediate)) => {
                    peer.dispatch_immediate(immediate.value());
                    None
                }
                Turn::Run(Arrival::Stream(key)) => {
                    peer.dispatch_stream(key);
                    None
                }
                Turn::Run(Arrival::Admission) => {
                    self.stay.consider();
                    None
                }
                Turn::Gone => {
                    self.stay.end();
                    return Poll::Ready(());
                }
            };
            if worker.reactor.overran(Label(label)) {
                self.poller.give_way(core);
                return Poll::Pending;
            }
        }
    }
}

impl Drop for Attendant {
    /// If a fault of ours ends the task, the connection's operations must still end.
    fn drop(&mut self) {
        self.stay.conn().core.with(|engine| {
            engine.session.lose(CloseReason::Lost("an internal error in coverb".into()));
            if engine.session.is_closed() {
                engine.drop_link();
            }
        });
    }
}

pub(super) fn attend(worker: Rc<Worker>, core: Core, seat: Option<Box<dyn Seat>>) -> Rc<Stay> {
    let (reactor, keeper) =
        (worker.reactor.clone(), Arc::new(Keeper { conn: Connection::new(Arc::new(core)), seat }));
    let stay = Rc::new(Stay {
        peer: Rc::new(Peer { worker, keeper }),
        admitted: Cell::new(false),
        ended: RefCell::default(),
    });
    let mut attendant =
        Attendant { stay: stay.clone(), poller: Poller::new(&reactor, &stay.conn().core) };
    reactor.spawn(poll_fn(move |context| attendant.poll(context.waker())));
    stay
}

/// Serves a client that a listener has taken, on the worker's thread.
pub fn accept(
    worker: Rc<Worker>,
    link: Established,
    settings: Arc<Settings>,
    budget: Budget,
    seat: Box<dyn Seat>,
) {
    let core = Core::new(Side::Server, link, settings, budget, worker.home());
    attend(worker, core, Some(seat));
}
