//! How a task waits on a connection: it polls the link from `Future::poll`, so that a call crosses
//! no thread.
//!
//! One task polls for all. It spins in place while nothing else seems to want the thread, and then
//! by waking itself. When the spin is over, it leaves the connection to the driver.

use super::caller::{CallerThread, QUICK_POLLS};
use super::engine::{ConnectionInner, Engine};
use crate::error::Result;
use crate::event_loop::{Idle, on_a_loop};
use crate::session::{OpId, Output};
use crate::time::Time;
use std::ops::ControlFlow::{self, Break, Continue};
use std::task::Waker;
use std::time::Duration;

/// The polls after which a task lets its executor run others, even though each of its operations
/// ends at once: about 100 µs. A poll that is a system call counts more.
const STREAK_POLLS: u32 = 512;
const SYSCALL_WEIGHT: u32 = 2;
/// A loop whose round has lasted this long is being kept from polling.
const KEPT: Duration = Duration::from_micros(100);

type Outcome = Option<Result<Output>>;

impl Engine {
    /// The result, or else the promise that `waker` is woken for it.
    #[inline]
    fn collect_or_watch(&mut self, op: OpId, waker: &Waker) -> Outcome {
        self.collect(op).or_else(|| {
            self.session.watch(op, waker);
            None
        })
    }

    /// Makes this the task that polls, once its executor has run the others.
    fn poll_again(&mut self, op: OpId, waker: &Waker) {
        self.task.op = Some(op);
        self.session.wakers().wake(waker.clone());
    }

    /// Ends the poll unless it falls to this task to look at the link now.
    #[inline]
    fn join(&mut self, op: OpId, waker: &Waker) -> ControlFlow<Outcome> {
        if let Some(result) = self.collect(op) {
            return Break(Some(result));
        }
        if self.owner.has_threads() || !self.session.needs_polling(op) {
            self.release_held();
            return Break(self.collect_or_watch(op, waker));
        }
        if self.task.op == Some(op) {
            self.task.is_owed = false;
            return Continue(());
        }
        self.task.activity = None;
        // Tasks that have just been woken are about to submit, and all can share a doorbell.
        let crowded = self.session.has_results() || self.session.others_are_awaited(op, waker);
        if !crowded && self.task.streak < STREAK_POLLS {
            return Continue(());
        }
        self.session.watch(op, waker);
        if !self.has_polling_task() {
            // The task that was to poll has dropped its operation, and may do that every time.
            if std::mem::take(&mut self.task.is_owed) {
                return Continue(());
            }
            (self.task.streak, self.task.is_owed) = (0, true);
            self.poll_again(op, waker);
        }
        Break(None)
    }
}

impl ConnectionInner {
    /// The operation's result, or else the promise that `waker` is woken when it is worth asking again.
    #[inline]
    pub(super) fn poll_op(&self, op: OpId, waker: &Waker) -> Outcome {
        if self.home.is_here() {
            // The loop polls and flushes in its next round.
            return self.with(|engine| engine.collect_or_watch(op, waker));
        }
        if !self.caller_driven {
            return self.with(|engine| {
                engine.release_held();
                engine.collect_or_watch(op, waker)
            });
        }
        self.note_attended();
        if let Break(outcome) = self.with(|engine| engine.join(op, waker)) {
            return outcome;
        }
        let mut thread = CallerThread::get();
        if thread.policy.allows(self.settings.poll_mode) {
            // A thread that waits on several connections, or runs a loop, has other things to do.
            let polls =
                if thread.last_awaited == self.id && !on_a_loop() { QUICK_POLLS } else { 1 };
            if let Some(Some(result)) = (0..polls).find_map(|_| self.spin_as_task(op).break_value())
            {
                return Some(result);
            }
        }
        thread.last_awaited = self.id;
        let (outcome, offers_core) =
            self.with(|engine| self.rest_as_task(engine, &mut thread, op, waker));
        thread.put_back();
        if offers_core {
            std::thread::yield_now();
        }
        outcome
    }

    /// Breaks with the result, or without one if other tasks should run.
    #[inline]
    fn spin_as_task(&self, op: OpId) -> ControlFlow<Outcome> {
        self.with(|engine| {
            engine.task.streak += if engine.polling.by_syscall { SYSCALL_WEIGHT } else { 1 };
            if !engine.session.has_result(op) {
                // Nobody else needs waking to poll, and this task needs no waking for its result.
                engine.session.unwatch(op);
                engine.task.op = Some(op);
                engine.spin_for_result();
            }
            // With a backlog, each poll may copy megabytes, and other tasks must get their turns.
            let is_brief = !engine.session.has_backlog();
            match engine.collect(op) {
                None if is_brief && !engine.session.wakers().any_to_wake() => Continue(()),
                outcome => Break(outcome),
            }
        })
    }

    /// After a spin: has the task polled again, or leaves the connection to the driver.
    fn rest_as_task(
        &self,
        engine: &mut Engine,
        thread: &mut CallerThread,
        op: OpId,
        waker: &Waker,
    ) -> (Outcome, bool) {
        let now = Time::now();
        engine.keep_time(now);
        engine.transmit();
        if let Some(result) = engine.collect_or_watch(op, waker) {
            return (Some(result), false);
        }
        (engine.task.op, engine.task.streak) = (Some(op), 0);
        let activity = engine.activity();
        match engine.task.activity.replace(activity) {
            None => engine.task.idle = Idle::since(now, self.polling.software_device),
            Some(before) if before != activity => thread.policy.found(&mut engine.task.idle, now),
            Some(_) => {}
        }
        if thread.policy.spins_on(&mut engine.task.idle, now, self.settings.poll_mode) {
            engine.poll_again(op, waker);
            return (None, engine.task.idle.software_device);
        }
        (engine.task.op, engine.task.activity) = (None, None);
        engine.owner.task_gives_up(engine.session.wakers());
        (None, false)
    }

    /// The result, if one look at the link finds it.
    pub(super) fn look_for(&self, op: OpId) -> Outcome {
        // The connection's own loop polls, and shares doorbells, unless code keeps looking on its thread.
        let now = Time::now();
        let polls = self.caller_driven || (self.home.is_here() && self.home.is_late(now, KEPT));
        self.with(|engine| {
            if polls && !engine.session.has_result(op) {
                engine.receive(true);
                engine.keep_time(now);
                engine.transmit();
            }
            engine.collect(op)
        })
    }
}
