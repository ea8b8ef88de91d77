//! The polling that a connection's loop does for it.

use super::engine::{ConnectionInner, Engine};
use super::poll_owner::DriverState;
use crate::error::CloseReason;
use crate::event_loop::{EventLoop, Round, Timer, Turn, Watch, is_stopping};
use crate::hints::Lines;
use crate::session::{Arrival, LINGER, Side};
use crate::time::Time;
use std::ops::ControlFlow::{self, Break, Continue};
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

/// Handlers started in one turn, so that a busy peer leaves time for the others.
const ARRIVALS_PER_TURN: u32 = 64;
/// After this long without a look, input has piled up, and may hold cancellations.
const STALE: Duration = Duration::from_micros(100);
/// How often arrivals that found no room for a handler are tried again.
const ROOM_RETRY: Duration = Duration::from_millis(1);
/// How often a peer that was stopped in the middle of an access is looked at again.
const ACCESS_RETRY: Duration = Duration::from_millis(10);

pub(crate) struct LinkPoller {
    side: Side,
    waker: Waker,
    /// It is dropped before the link.
    watch: Option<Watch>,
    /// That of the completion queue, if it shares one.
    shared_watch: Option<Rc<Watch>>,
    timer: Timer,
    /// The timer is set for this.
    timer_at: Time,
    armed: bool,
    /// It has left the active set since its last turn.
    rested: bool,
    started: u32,
    last_poll: Time,
    last_poll_found: bool,
    has_worked: bool,
    /// At the start of this turn, tasks on other threads were waiting.
    stood_in: bool,
    activity: u64,
    pub next_lines: Lines,
}

impl LinkPoller {
    pub fn new(event_loop: &EventLoop, inner: &ConnectionInner, waker: Waker) -> LinkPoller {
        let mut watch = event_loop.watch();
        let alarm_slot = watch.bind(&waker, !inner.caller_driven);
        let shared_watch = inner.with(|engine| {
            engine.owner.driver_waker = Some(waker.clone());
            engine.doorbell.alarm_slot = inner.caller_driven.then_some(alarm_slot);
            let watch = event_loop.watch_shared(engine.link.attach(&waker)?);
            watch.map_err(|error| engine.session.lose(CloseReason::Lost(error.to_string()))).ok()
        });
        LinkPoller {
            side: inner.side,
            waker,
            watch: Some(watch),
            shared_watch,
            timer: Timer::new(event_loop.handle().clone(), false),
            timer_at: Time::default(),
            armed: false,
            rested: false,
            started: 0,
            last_poll: Time::default(),
            last_poll_found: false,
            has_worked: false,
            stood_in: false,
            activity: 0,
            next_lines: Lines::default(),
        }
    }

    /// Ends the turn early, after a handler that took long. The other connections get theirs, and
    /// what has been cancelled meanwhile is seen before it starts.
    #[cold]
    pub fn give_way(&mut self, inner: &ConnectionInner) -> Turn {
        inner.with(Engine::transmit);
        (self.started, self.last_poll) = (0, Time::default());
        Turn::Unfinished
    }

    /// Takes a turn, or takes it further: it goes on with something to start, or ends.
    #[inline]
    pub fn next(
        &mut self,
        inner: &ConnectionInner,
        round: Round,
        room: bool,
    ) -> ControlFlow<Turn, Arrival> {
        inner.with(|engine| {
            if self.started == 0 {
                self.poll_link(inner, engine, round);
            }
            if self.started < ARRIVALS_PER_TURN
                && let Some(arrival) = engine.session.next_arrival(room)
            {
                if engine.session.has_backlog() {
                    engine.transmit();
                }
                self.started += 1;
                return Continue(arrival);
            }
            engine.transmit();
            if !round.alone {
                self.next_lines = engine.link.next_lines();
            }
            let activity = engine.activity();
            let stirred = std::mem::replace(&mut self.activity, activity) != activity;
            Break(match std::mem::take(&mut self.started) {
                ARRIVALS_PER_TURN => Turn::Unfinished,
                1.. => {
                    self.has_worked = true;
                    Turn::Worked
                }
                0 if inner.caller_driven || engine.session.is_closed() || self.watch.is_none() => {
                    // A background loop that spun for other threads' tasks would take their cores.
                    let turn = if stirred && !self.stood_in { Turn::Worked } else { Turn::Idle };
                    self.step_aside(inner, engine, round.now, room).unwrap_or(turn)
                }
                0 if stirred => Turn::Worked,
                0 if !round.alone && self.shared_watch.is_some() && engine.link.is_covered() => {
                    Turn::Covered
                }
                0 => Turn::Idle,
            })
        })
    }

    #[inline]
    fn poll_link(&mut self, inner: &ConnectionInner, engine: &mut Engine, round: Round) {
        if round.woken || self.rested {
            self.wake_up(engine, round.now);
        }
        self.stood_in = inner.caller_driven && engine.session.is_awaited();
        let greedy = (self.last_poll_found || round.now.since(self.last_poll) > STALE)
            && !engine.polling.by_syscall;
        // With nothing else to run, polling on here finds a packet sooner than going round the loop.
        // One that is there right after a turn's work shows that the peer keeps sending.
        let is_patient = round.alone && !greedy;
        let has_worked = std::mem::take(&mut self.has_worked) && round.now != self.last_poll;
        self.last_poll_found = (!is_patient || has_worked) && engine.receive(greedy);
        if is_patient && !self.last_poll_found {
            engine.receive_patiently();
        }
        self.last_poll = round.now;
        engine.keep_time(round.now);
    }

    #[inline(never)]
    fn wake_up(&mut self, engine: &mut Engine, now: Time) {
        engine.owner.driver = DriverState::Active;
        if is_stopping() {
            // A server has given its clients their time. What this side has sent to others is delivered.
            match self.side {
                Side::Server => engine.session.close(CloseReason::Shutdown, now.after(LINGER)),
                Side::Client => engine.session.close(CloseReason::Local, Time::NEVER),
            }
        }
        let fired = self.watch.as_mut().is_some_and(|watch| {
            watch.set_waiting(false);
            watch.take_fired()
        });
        let armed = std::mem::take(&mut self.armed);
        if (fired || (armed && self.shared_watch.is_none())) && !engine.owner.has_sleeper() {
            engine.link.disarm();
        }
        if std::mem::take(&mut self.rested) && !armed {
            // What callers have done so far is no reason to spin.
            self.activity = engine.activity();
        }
    }

    /// Leaves the active set, if the connection has ended or its callers poll it.
    #[inline(never)]
    fn step_aside(
        &mut self,
        inner: &ConnectionInner,
        engine: &mut Engine,
        now: Time,
        room: bool,
    ) -> Option<Turn> {
        if engine.session.is_closed() || self.watch.is_none() {
            return Some(self.finish(engine, now));
        }
        let attended = inner.take_attended();
        if !attended {
            // A task that was woken to poll may never be run again.
            engine.task.op = None;
        }
        let state = engine.owner.leave_to_callers(attended, engine.has_unattended_task())?;
        self.rest(engine, state, now, room);
        if state == DriverState::Relieved {
            return Some(Turn::Parked);
        }
        // A flush alarm comes through the watch.
        self.watch.iter_mut().for_each(|watch| watch.set_waiting(true));
        Some(Turn::Standby)
    }

    /// Arms the link and leaves the active set, unless there is something to do.
    pub fn park(&mut self, inner: &ConnectionInner, now: Time, room: bool) -> Turn {
        inner.with(|engine| {
            if room && engine.session.has_startable() {
                return Turn::Unfinished;
            }
            if let Some(turn) = self.step_aside(inner, engine, now, room) {
                return turn;
            }
            (self.armed, self.rested) = (true, true);
            if !engine.prepare_sleep() {
                return Turn::Unfinished;
            }
            if let Some(Err(error)) =
                self.watch.as_mut().map(|it| it.arm(&engine.link.interests(), &self.waker))
            {
                engine.session.lose(CloseReason::Lost(error.to_string()));
                return Turn::Unfinished;
            }
            self.rest(engine, DriverState::Armed, now, room);
            Turn::Parked
        })
    }

    fn rest(&mut self, engine: &mut Engine, state: DriverState, now: Time, room: bool) {
        let retry = if !room && engine.session.has_arrivals() {
            now.after(ROOM_RETRY)
        } else {
            Time::NEVER
        };
        let at = engine.session.next_timer().min(retry);
        // A timer that is set and comes sooner will do.
        if at < self.timer_at || self.timer_at <= now {
            self.timer_at = at;
            self.timer.set(at, &self.waker);
        }
        (engine.owner.driver, engine.owner.alarm, self.rested) = (state, self.timer_at, true);
    }

    #[cold]
    fn finish(&mut self, engine: &mut Engine, now: Time) -> Turn {
        let retry = if engine.owner.has_sleeper() {
            // It has been woken, and its descriptors must stay open until it is up.
            STALE
        } else if !(engine.link.stop_access() || is_stopping()) {
            ACCESS_RETRY
        } else {
            if self.watch.take().is_some() {
                self.shared_watch = None;
                engine.drop_link();
            }
            if !engine.session.has_arrivals() {
                engine.owner.driver_waker = None;
                return Turn::Finished;
            }
            ROOM_RETRY
        };
        self.timer.set(now.after(retry), &self.waker);
        Turn::Parked
    }
}
