//! A session with its link, under one lock.

use super::context::Contexts;
use super::duty::{Duty, Needs};
use super::lock::{Guard, Lock};
use super::patience::Patience;
use crate::error::Result;
use crate::link::{Doorbell, Gone, Link};
use crate::memory::{Budget, Message, Raw};
use crate::meters::Meters;
use crate::reactor::Handle;
use crate::session::{OpId, Output, Released, Session, Side, Terms, Ticket};
use crate::settings::Settings;
use crate::time::{Clock, Time};
use crate::transport::{Established, Route, Stopwatch};
use crate::wire::Rpc;
use parking_lot::Mutex;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// Packets read in one go, so that a busy peer leaves time for the others.
const PACKETS_PER_TURN: usize = 32;

/// The most submissions in quick succession that share a doorbell. More would make each cheaper,
/// and fewer let the peer start sooner.
const BURST: usize = 32;

/// How often a link that never sleeps is asked whether its peer has died.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Engine {
    pub session: Session,
    pub link: Box<dyn Link>,
    pub(super) duty: Duty,
    /// That of the threads that wait for a result.
    pub(super) patience: Patience,
    /// Counts the times that something has happened, for those who spin only while things do.
    activity: u64,
    /// Submissions that wait for a doorbell.
    held: usize,
    cheap_doorbell: bool,
    /// A result has just been taken and more are ready, so its taker will be back at once.
    harvesting: bool,
    next_check: Time,
}

impl Engine {
    /// Reads from the link, and says whether there was anything. Unless `greedy`, it stops as soon
    /// as it expects no more: a fruitless poll would delay what it has found.
    pub fn receive(&mut self, greedy: bool) -> bool {
        for packets in 0..PACKETS_PER_TURN {
            match self.link.poll(&mut self.session) {
                Ok(true) if greedy || self.expects_more() => {}
                Ok(found) => return found || packets > 0,
                Err(reason) => {
                    self.session.on_link_error(reason);
                    break;
                }
            }
        }
        true
    }

    #[inline(always)]
    fn expects_more(&self) -> bool {
        self.session.expects_replies() && !self.link.is_drained()
    }

    /// Like [`Engine::receive`], for one who has nothing else to do for a moment.
    #[inline(always)]
    pub fn receive_patiently(&mut self) -> bool {
        match self.link.poll_patiently(&mut self.session) {
            Ok(false) => return false,
            Ok(true) if self.expects_more() => drop(self.receive(false)),
            Ok(true) => {}
            Err(reason) => self.session.on_link_error(reason),
        }
        true
    }

    #[inline]
    pub fn transmit(&mut self) {
        self.session.pump(&mut *self.link);
        self.link.flush();
        self.held = 0;
    }

    /// The doorbell for a submission waits if more is about to follow.
    #[inline(always)]
    fn doorbell(&mut self) -> Doorbell {
        let harvesting =
            std::mem::take(&mut self.harvesting) && !(self.cheap_doorbell && self.holds_half());
        let more_follows = harvesting || self.session.has_arrivals();
        if more_follows && self.held + 1 < BURST && self.duty.is_watched() {
            self.held += 1;
            return Doorbell::Later;
        }
        self.held = 0;
        Doorbell::Now
    }

    /// Whether the next submission would make over half of those in flight. With more held back,
    /// the two ends would take turns.
    #[inline(always)]
    fn holds_half(&self) -> bool {
        2 * (self.held + 1) > self.session.in_flight()
    }

    /// Transmits what was just submitted, unless more is about to follow.
    #[inline(always)]
    pub fn submitted(&mut self) {
        self.session.pump(&mut *self.link);
        if self.doorbell() == Doorbell::Now {
            self.link.flush();
        }
    }

    #[inline(always)]
    pub fn call_at_once(&mut self, rpc: Rpc, bytes: Raw<'_>, terms: Terms) -> Option<OpId> {
        let doorbell = self.doorbell();
        let op = self.session.call_at_once(&mut *self.link, (rpc, bytes), terms, doorbell);
        if op.is_none() {
            self.transmit();
        }
        op
    }

    #[inline(always)]
    pub fn reply_at_once(&mut self, ticket: Ticket, bytes: Raw<'_>) -> bool {
        let doorbell = self.doorbell();
        let sent = self.session.reply_at_once(&mut *self.link, ticket, bytes, doorbell);
        if !sent || self.session.has_backlog() {
            self.transmit();
        }
        sent
    }

    /// The result, if there is one. If not, its taker is about to wait, so nothing is held back.
    #[inline(always)]
    pub fn collect(&mut self, op: OpId) -> Option<Result<Output>> {
        let result = self.session.collect(op);
        self.harvesting = result.is_some() && self.session.has_results();
        if result.is_none() {
            self.release_held();
        }
        result
    }

    #[inline(always)]
    pub fn collect_reply(&mut self, op: OpId) -> Option<Message> {
        let reply = self.session.collect_reply(op);
        self.harvesting = reply.is_some() && self.session.has_results();
        reply
    }

    #[inline(always)]
    pub fn release_held(&mut self) {
        if self.held > 0 {
            self.transmit();
        }
    }

    /// Does what is due at `now`.
    #[inline]
    pub fn keep_time(&mut self, now: Time) {
        if now >= self.next_check.min(self.session.next_timer()) {
            self.keep_time_slowly(now);
        }
    }

    #[cold]
    fn keep_time_slowly(&mut self, now: Time) {
        if now >= self.next_check && !self.duty.has_sleeper() {
            self.wake_link(now);
        }
        if now >= self.session.next_timer() {
            self.receive(true);
            self.session.tick();
        }
    }

    /// Ends the link's wake-ups, which also takes in news of the peer's end.
    pub fn wake_link(&mut self, now: Time) {
        self.link.disarm();
        self.next_check = now.after(CHECK_INTERVAL);
    }

    /// Arms the link and looks once more. Returns whether it is safe to sleep on its interests.
    pub fn prepare_sleep(&mut self) -> bool {
        let (before, wants_room) = (self.activity(), self.session.has_backlog());
        self.link.arm(wants_room);
        let found = self.receive(true);
        self.transmit();
        !found && self.activity() == before && wants_room >= self.session.has_backlog()
    }

    /// A number that changes whenever something other than a heartbeat happens. Whoever is on
    /// duty reads it; what happens later is then news to [`Duty::hand_over`].
    #[inline]
    pub fn activity(&mut self) -> u64 {
        self.settle();
        self.activity
    }

    #[inline(always)]
    fn needs_home(&self) -> bool {
        self.session.has_arrivals() || self.session.is_closed()
    }

    #[inline(always)]
    fn settle(&mut self) {
        let pressing = || self.needs_home() || self.session.is_awaited();
        if self.session.is_orphaned() || !self.duty.is_settled(pressing) {
            return self.hand_over();
        }
        self.activity += u64::from(self.session.take_activity());
    }

    #[inline(never)]
    fn hand_over(&mut self) {
        self.session.close_if_unused();
        let stirred = self.session.take_activity();
        self.activity += u64::from(stirred);
        let needs = Needs { stirred, home: self.needs_home(), awaited: self.session.is_awaited() };
        self.duty.hand_over(needs, self.session.wakers());
    }

    pub fn drop_link(&mut self) {
        std::mem::replace(&mut self.link, Box::new(Gone)).discard();
        self.session.link_dropped();
    }
}

/// What all handles of one connection share.
pub(crate) struct Core {
    engine: Lock<Engine>,
    pub id: u64,
    pub route: Route,
    pub stopwatch: Mutex<Stopwatch>,
    pub settings: Arc<Settings>,
    pub contexts: Contexts,
    pub home: Handle,
    /// Those of the home thread.
    pub meters: Arc<Meters>,
    pub(super) software_device: bool,
    /// Home is the background reactor, so a thread that waits does better to poll for itself.
    pub callers_drive: bool,
}

impl Core {
    pub fn new(
        side: Side,
        established: Established,
        settings: Arc<Settings>,
        budget: Budget,
        (home, meters): (Handle, Arc<Meters>),
    ) -> Core {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let Established { link, route, stopwatch } = established;
        let abilities = link.abilities();
        let engine = Engine {
            session: Session::new(side, settings.clone(), budget, abilities, Clock::System),
            link,
            duty: Duty::default(),
            patience: Patience::new(abilities.software_device),
            activity: 0,
            held: 0,
            cheap_doorbell: abilities.cheap_doorbell,
            harvesting: false,
            next_check: Time::now().after(CHECK_INTERVAL),
        };
        Core {
            engine: Lock::new(engine),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            route,
            stopwatch: Mutex::new(stopwatch),
            settings,
            contexts: Contexts::default(),
            meters,
            software_device: abilities.software_device,
            callers_drive: home.is_background(),
            home,
        }
    }

    /// Runs `body` under the lock, then wakes whoever that concerns. No handler, hook or waker
    /// runs under the lock.
    #[inline(always)]
    pub fn with<R>(&self, body: impl FnOnce(&mut Engine) -> R) -> R {
        let mut engine = self.engine.lock();
        let result = body(&mut engine);
        engine.settle();
        if !engine.session.wakers().is_empty() {
            wake_all(engine);
        }
        result
    }

    /// Like [`Core::with`], for a change that may have queued something.
    #[inline(always)]
    pub fn submit<R>(&self, body: impl FnOnce(&mut Session, &mut dyn Link) -> R) -> R {
        self.with(|engine| {
            let result = body(&mut engine.session, &mut *engine.link);
            engine.submitted();
            result
        })
    }
}

#[inline(never)]
fn wake_all(mut engine: Guard<'_, Engine>) {
    thread_local!(static SPARE: Cell<Vec<Released>> = const { Cell::new(Vec::new()) });
    #[inline(never)]
    fn exchange_spare(list: Vec<Released>) -> Vec<Released> {
        SPARE.try_with(|spare| spare.replace(list)).unwrap_or_default()
    }
    let mut released = engine.session.wakers().exchange(exchange_spare(Vec::new()));
    drop(engine);
    released.drain(..).filter(|it| it.1).for_each(|it| it.0.wake());
    exchange_spare(released);
}
