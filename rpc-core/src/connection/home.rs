//! The polling that a connection's home task does on its reactor.

use super::duty::Home;
use super::engine::{Core, Engine};
use super::patience::{BRIEF, Patience};
use crate::error::CloseReason;
use crate::reactor::{Reactor, Timer, Watch};
use crate::session::{Arrival, LINGER};
use crate::settings::PollMode;
use crate::time::Time;
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

/// How long after its last look home waits for callers to come back. It takes over within two.
const STANDBY: Duration = Duration::from_millis(2);
/// Handlers started in one turn, so that a busy peer leaves time for the others.
const ARRIVALS_PER_TURN: u32 = 64;
/// After this long without a look, input has piled up, and may hold cancellations.
const STALE: Duration = Duration::from_micros(100);
/// How often arrivals that found no room for a handler are tried again.
const ROOM_RETRY: Duration = Duration::from_millis(1);
/// Beyond this many, idle connections spin only briefly, even on a thread that always spins.
const MOST_SPINNING: usize = 8;

pub(crate) enum Turn {
    /// Start this, then take the turn further.
    Run(Arrival),
    /// The task will be polled again when need be.
    Over,
    /// The connection has ended, and nothing is left to run.
    Gone,
}

pub(crate) struct Poller {
    reactor: Rc<Reactor>,
    /// It is dropped before the link.
    watch: Option<Watch>,
    timer: Timer,
    /// The timer is set for this.
    alarm: Time,
    armed: bool,
    started: u32,
    last_poll: Time,
    last_poll_found: bool,
    /// The last turn found nothing to do.
    spinning: bool,
    activity: u64,
    idle_since: Time,
    patience: Patience,
}

impl Poller {
    pub fn new(reactor: &Rc<Reactor>, core: &Core) -> Poller {
        Poller {
            watch: Some(Watch::new(reactor)),
            timer: Timer::new(reactor.handle().clone(), false),
            reactor: reactor.clone(),
            alarm: Time::default(),
            armed: false,
            started: 0,
            last_poll: Time::default(),
            last_poll_found: false,
            spinning: false,
            activity: 0,
            idle_since: Time::default(),
            patience: Patience::new(core.software_device),
        }
    }

    /// Ends the turn early, after a handler that took long. The other connections get theirs, and
    /// what has been cancelled meanwhile is seen before it starts.
    #[cold]
    pub fn give_way(&mut self, core: &Core) {
        core.with(Engine::transmit);
        (self.started, self.last_poll) = (0, Time::default());
        self.reactor.again(true);
    }

    /// Takes a turn, or takes it further.
    #[inline]
    pub fn turn(&mut self, core: &Core, waker: &Waker, room: bool) -> Turn {
        core.with(|engine| {
            if self.started == 0 {
                self.poll_link(engine, waker);
            }
            if self.started < ARRIVALS_PER_TURN
                && let Some(arrival) = engine.session.next_arrival(room)
            {
                if engine.session.has_backlog() {
                    engine.transmit();
                }
                self.started += 1;
                return Turn::Run(arrival);
            }
            engine.transmit();
            if std::mem::take(&mut self.started) > 0 {
                // The clock is stale, so the idle time starts with the next turn.
                self.reactor.again(true);
                return Turn::Over;
            }
            self.rest(core, engine, waker, room)
        })
    }

    #[inline]
    fn poll_link(&mut self, engine: &mut Engine, waker: &Waker) {
        let now = self.reactor.now();
        if self.armed || engine.duty.home != Home::Awake || engine.duty.home_waker.is_none() {
            self.wake_up(engine, waker, now);
        }
        let greedy = (self.last_poll_found && !engine.link.is_drained())
            || now.since(self.last_poll) > STALE;
        // With nothing else to run, polling on here finds a packet sooner than going round the loop.
        let alone = self.spinning && self.reactor.has_leisure();
        if alone && !greedy {
            engine.receive_patiently();
            self.last_poll_found = false;
        } else {
            self.last_poll_found = engine.receive(greedy);
        }
        (self.last_poll, self.spinning) = (now, false);
        engine.keep_time(now);
    }

    #[cold]
    fn wake_up(&mut self, engine: &mut Engine, waker: &Waker, now: Time) {
        engine.duty.home = Home::Awake;
        engine.duty.home_waker.get_or_insert_with(|| waker.clone());
        self.watch.iter_mut().for_each(|watch| watch.set_waiting(false));
        if std::mem::take(&mut self.armed) && !engine.duty.has_sleeper() {
            engine.wake_link(now);
        }
    }

    /// With nothing to run: spins on, leaves the connection to its callers, or sleeps.
    #[inline(never)]
    fn rest(&mut self, core: &Core, engine: &mut Engine, waker: &Waker, room: bool) -> Turn {
        if self.reactor.is_stopping() {
            engine.session.close(CloseReason::Shutdown, self.reactor.now().after(LINGER));
        }
        let (now, activity) = (self.reactor.now(), engine.activity());
        if engine.session.is_closed() || self.watch.is_none() {
            return self.finish(engine, waker);
        }
        let retry = (!room && engine.session.has_arrivals()).then(|| now.after(ROOM_RETRY));
        let retry = retry.unwrap_or(Time::NEVER);
        let worked = std::mem::replace(&mut self.activity, activity) != activity;
        if let Some(state) = engine.duty.leave_to_callers(engine.session.is_awaited()) {
            engine.duty.home = state;
            let standby = now.after(STANDBY).min(engine.session.next_timer());
            self.set_alarm(if state == Home::Standby { standby.min(retry) } else { retry }, waker);
            // What callers have done so far is no reason to spin later.
            self.idle_since = Time::default();
            return Turn::Over;
        }
        if worked {
            self.patience.learn(now.since(self.idle_since));
            self.idle_since = now;
        }
        if worked || self.spins_on(core, engine, now) {
            self.spinning = true;
            self.reactor.again(worked);
            if core.software_device {
                self.reactor.offer_core();
            }
        } else {
            self.sleep(engine, waker, retry);
        }
        Turn::Over
    }

    #[inline]
    fn spins_on(&self, core: &Core, engine: &Engine, now: Time) -> bool {
        // The background thread would take a core from the callers that it stands in for.
        let briefly = (core.callers_drive && !engine.session.is_awaited())
            || self.reactor.ready_count() >= MOST_SPINNING;
        let wait = now.since(self.idle_since);
        match core.settings.poll_mode {
            PollMode::Spin | PollMode::Adaptive if briefly => wait < BRIEF,
            mode => self.patience.outlasts(wait, mode),
        }
    }

    fn sleep(&mut self, engine: &mut Engine, waker: &Waker, retry: Time) {
        self.armed = true;
        if !engine.prepare_sleep() {
            return self.reactor.again(true);
        }
        match self.watch.as_mut().map(|watch| watch.arm(&engine.link.interests(), waker)) {
            Some(Err(error)) => {
                engine.session.lose(CloseReason::Lost(error.to_string()));
                self.reactor.again(true);
            }
            _ => {
                engine.duty.home = Home::Asleep;
                self.set_alarm(engine.session.next_timer().min(retry), waker);
            }
        }
    }

    /// An alarm that is set and comes sooner will do.
    fn set_alarm(&mut self, at: Time, waker: &Waker) {
        if at < self.alarm || self.alarm <= self.reactor.now() {
            self.alarm = at;
            self.timer.set(at, waker);
        }
    }

    #[cold]
    fn finish(&mut self, engine: &mut Engine, waker: &Waker) -> Turn {
        if engine.duty.has_sleeper() {
            // It has been woken, and its descriptors must stay open until it is up.
            self.set_alarm(self.reactor.now().after(STALE), waker);
            return Turn::Over;
        }
        if !(engine.link.stop_access() || self.reactor.is_stopping()) {
            self.set_alarm(self.reactor.now().after(10 * ROOM_RETRY), waker);
            return Turn::Over;
        }
        if self.watch.take().is_some() {
            engine.drop_link();
        }
        if engine.session.has_arrivals() {
            self.set_alarm(self.reactor.now().after(ROOM_RETRY), waker);
            return Turn::Over;
        }
        engine.duty.home_waker = None;
        Turn::Gone
    }
}
