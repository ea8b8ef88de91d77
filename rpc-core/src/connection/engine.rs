//! A session with its link, under one lock.

use super::context::Contexts;
use super::doorbell::DoorbellPolicy;
use super::poll_owner::{DriverState, Needs, PollOwner};
use crate::error::{CloseReason, Result};
use crate::event_loop::{Handle, Idle, Latch, Polling};
use crate::fork::{forks, forks_so_far};
use crate::link::{Doorbell, Gone, Link};
use crate::lock::{Guard, Lock};
use crate::memory::{Budget, Outgoing};
use crate::meters::Meters;
use crate::session::{OpId, Output, Released, Session, Side, SubmitOptions, Ticket};
use crate::settings::{PollMode, Settings};
use crate::time::{Clock, Time};
use crate::transport::{Established, Route, Stopwatch};
use crate::wire::{Extension, RequestKind};
use parking_lot::Mutex;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

/// Packets read in one go, so that a busy peer leaves time for the others.
const PACKETS_PER_TURN: usize = 32;

/// How often a quiet link that never sleeps is asked whether its peer has died.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Engine {
    pub session: Session,
    pub link: Box<dyn Link>,
    pub(super) owner: PollOwner,
    pub(super) doorbell: DoorbellPolicy,
    pub(super) task: PollingTask,
    /// Counts the times that something has happened, for those who spin only while things do.
    activity: u64,
    pub(super) polling: Polling,
    caller_driven: bool,
    next_check: Time,
    /// The activity at the last check.
    checked: u64,
}

/// The state of the tasks that poll the link while they await its operations.
#[derive(Default)]
pub(super) struct PollingTask {
    /// The operation whose task has been woken to poll. It means nothing once that has ended.
    pub op: Option<OpId>,
    pub idle: Idle,
    /// The activity that `idle` counts from, unless a wait has yet to start.
    pub activity: Option<u64>,
    /// Results that tasks have got by spinning, since one last let its executor run others.
    pub streak: u32,
    /// A task has put off polling, and none has polled since.
    pub is_owed: bool,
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
        self.doorbell.held = 0;
    }

    /// Polls until something comes, for a moment at most, and sends what that has freed.
    #[inline(always)]
    pub(super) fn spin(&mut self) {
        if self.session.has_backlog() {
            self.receive(true);
            self.transmit();
        } else if self.receive_patiently() {
            self.transmit();
        }
    }

    /// Replies to calls that came together share a doorbell. A call never waits for a handler.
    #[inline(always)]
    fn doorbell(&mut self, is_call: bool) -> Doorbell {
        let replies_follow =
            !is_call && self.session.has_arrivals() && self.owner.driver == DriverState::Active;
        self.doorbell.next(
            replies_follow,
            || self.session.calls_pending(),
            || !self.owner.has_sleeper(),
        )
    }

    /// Transmits what was just submitted, unless more is about to follow.
    #[inline(always)]
    pub fn submitted(&mut self) {
        self.session.pump(&mut *self.link);
        if self.doorbell(false) == Doorbell::Now {
            self.link.flush();
        }
    }

    #[inline(always)]
    pub fn call<'a>(
        &mut self,
        kind: RequestKind,
        payload: impl Outgoing<'a>,
        extension: Option<&Extension>,
        options: SubmitOptions,
    ) -> Result<OpId> {
        let doorbell = self.doorbell(!kind.is_one_way());
        let op = self.session.call(&mut *self.link, kind, payload, (extension, options), doorbell);
        self.transmit_backlog();
        op
    }

    #[inline(always)]
    pub fn reply<'a>(&mut self, ticket: Ticket, payload: impl Outgoing<'a>) -> Result<()> {
        let doorbell = self.doorbell(false);
        let sent = self.session.reply(&mut *self.link, ticket, payload, doorbell);
        self.transmit_backlog();
        sent
    }

    #[inline(always)]
    fn transmit_backlog(&mut self) {
        if self.session.has_backlog() {
            self.transmit();
        }
    }

    /// The result, if there is one.
    #[inline(always)]
    pub fn collect(&mut self, op: OpId) -> Option<Result<Output>> {
        let result = self.session.collect(op);
        self.doorbell.harvesting = result.is_some() && self.session.has_results();
        result
    }

    #[inline(always)]
    pub fn release_held(&mut self) {
        if self.doorbell.held > 0 {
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
        if now >= self.next_check {
            let quiet = std::mem::replace(&mut self.checked, self.activity) == self.activity;
            self.next_check = now.after(CHECK_INTERVAL);
            if quiet && !self.owner.has_sleeper() && self.owner.driver != DriverState::Armed {
                self.link.disarm();
            }
        }
        if now >= self.session.next_timer() {
            self.receive(true);
            self.session.tick();
        }
    }

    /// Arms the link and looks once more. Returns whether it is safe to sleep on its interests.
    pub fn prepare_sleep(&mut self) -> bool {
        let (before, wants_room) = (self.activity(), self.session.has_backlog());
        self.link.arm(wants_room);
        let found = !self.polling.by_syscall && self.receive(true);
        self.transmit();
        !found && self.activity() == before && wants_room >= self.session.has_backlog()
    }

    /// A number that changes whenever something other than a heartbeat happens. Whoever
    /// polls reads it; what happens later is then news to [`PollOwner::hand_over`].
    #[inline]
    pub fn activity(&mut self) -> u64 {
        self.settle();
        self.activity
    }

    #[inline(always)]
    pub(super) fn has_polling_task(&self) -> bool {
        self.task.op.is_some_and(|op| self.session.is_unfinished(op))
    }

    #[inline(always)]
    pub(super) fn has_unattended_task(&self) -> bool {
        self.session.is_awaited() && !self.has_polling_task()
    }

    #[inline(always)]
    fn needs_driver(&self) -> bool {
        self.session.has_arrivals()
            || self.session.is_closed()
            || self.session.next_timer() < self.owner.alarm
    }

    #[inline(always)]
    fn settle(&mut self) {
        let pressing = || self.needs_driver() || self.has_unattended_task();
        if self.session.is_orphaned() || !self.owner.is_settled(pressing) {
            return self.hand_over();
        }
        self.activity += u64::from(self.session.take_activity());
    }

    #[inline(never)]
    fn hand_over(&mut self) {
        self.session.close_if_unused();
        let stirred = self.session.take_activity();
        self.activity += u64::from(stirred);
        // A loop that owns the connection spins after any use of it, for the answer.
        let output = !self.caller_driven
            || self.doorbell.held > 0
            || self.session.has_backlog()
            || !self.link.is_flushed();
        let needs = Needs {
            stirred,
            driver: (stirred && self.needs_driver())
                || self.session.next_timer() < self.owner.alarm,
            output: stirred && output,
            unattended_task: self.has_unattended_task(),
        };
        if self.owner.hand_over(needs, self.session.wakers()) {
            self.task.op = self.session.wake_a_task();
        }
    }

    /// In a forked child: ends the connection without a word, since it is still the parent's.
    #[cold]
    fn disown(&mut self) {
        self.session
            .lose(CloseReason::Lost("it belongs to the parent of this forked process".into()));
        std::mem::forget(std::mem::replace(&mut self.link, Box::new(Gone)));
        if self.session.is_closed() {
            self.drop_link();
        }
    }

    pub fn drop_link(&mut self) {
        std::mem::replace(&mut self.link, Box::new(Gone)).discard();
        self.doorbell.close();
        self.session.link_dropped();
    }
}

/// What all handles of one connection share.
pub(crate) struct ConnectionInner {
    engine: Lock<Engine>,
    pub id: u64,
    pub(super) side: Side,
    pub route: Route,
    pub stopwatch: Mutex<Stopwatch>,
    pub settings: Arc<Settings>,
    pub contexts: Contexts,
    pub shutdown: Latch,
    pub home: Handle,
    /// Those of the home thread.
    pub meters: Arc<Meters>,
    pub polling: Polling,
    /// Its loop is a background one, so whoever waits does better to poll for itself.
    pub caller_driven: bool,
    /// A caller has polled the link since the loop last asked.
    attended: AtomicBool,
    /// Detached operations of several steps that are unfinished.
    pub(super) detached: AtomicUsize,
    /// The count of forks when it was made.
    forks: u32,
}

impl ConnectionInner {
    pub fn new(
        side: Side,
        established: Established,
        settings: Arc<Settings>,
        budget: Budget,
        (home, meters): (Handle, Arc<Meters>),
    ) -> ConnectionInner {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let Established { link, route, stopwatch } = established;
        let abilities = link.abilities();
        let polling = Polling {
            by_syscall: abilities.polls_by_syscall,
            software_device: abilities.software_device,
            never_spins: settings.poll_mode == PollMode::Sleep,
        };
        let caller_driven = home.is_background();
        let engine = Engine {
            session: Session::new(side, settings.clone(), budget, abilities, Clock::System),
            link,
            owner: PollOwner::default(),
            doorbell: DoorbellPolicy::new(&abilities),
            task: PollingTask::default(),
            activity: 0,
            polling,
            caller_driven,
            next_check: Time::now().after(CHECK_INTERVAL),
            checked: 0,
        };
        ConnectionInner {
            engine: Lock::new(engine),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            side,
            route,
            stopwatch: Mutex::new(stopwatch),
            settings,
            contexts: Contexts::default(),
            shutdown: Latch::default(),
            meters,
            polling,
            caller_driven,
            attended: false.into(),
            detached: 0.into(),
            forks: forks_so_far(),
            home,
        }
    }

    #[inline(always)]
    pub(super) fn note_attended(&self) {
        self.attended.store(true, Ordering::Relaxed);
    }

    /// Whether a caller has polled the link since this was last asked.
    #[inline]
    pub fn take_attended(&self) -> bool {
        self.attended.load(Ordering::Relaxed) && self.attended.swap(false, Ordering::Relaxed)
    }

    /// Runs `body` under the lock, then wakes whoever that concerns. No handler, hook or waker
    /// runs under the lock.
    #[inline(always)]
    pub fn with<R>(&self, body: impl FnOnce(&mut Engine) -> R) -> R {
        let mut engine = self.engine.lock();
        if self.forks != forks() {
            engine.disown();
        }
        let result = body(&mut engine);
        engine.settle();
        if !engine.session.wakers().is_empty() {
            wake_all(engine);
        }
        result
    }

    /// Like [`ConnectionInner::with`], for a change that may have queued something.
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
