//! How a plain thread waits on a connection: it polls the link itself, so that a call crosses no
//! thread.

use super::engine::{Core, Engine};
use crate::error::Result;
use crate::link::Interests;
use crate::memory::Message;
use crate::reactor::Parker;
use crate::session::{OpId, Output};
use crate::settings::PollMode;
use crate::time::Time;
use std::pin::Pin;
use std::task::{Context, Poll};

/// The lock is let go between patient polls, for the other users of the connection. This many
/// take some tens of microseconds, and so outlast a round trip to a peer that is near and awake.
const QUICK_LOCKS: usize = 128;

impl Core {
    /// Polls for a moment, with no waker and no clock. Most operations end here.
    #[inline(always)]
    fn briefly<R>(&self, op: OpId, collect: impl Fn(&mut Engine, OpId) -> Option<R>) -> Option<R> {
        if self.settings.poll_mode == PollMode::Sleep {
            return None;
        }
        for _ in 0..QUICK_LOCKS {
            let mut ended = true;
            let result = self.with(|engine| {
                engine.duty.note_caller();
                if !engine.session.has_result(op) {
                    ended = engine.spin_for(op);
                }
                collect(engine, op)
            });
            if ended {
                return result;
            }
        }
        None
    }

    #[inline(never)]
    pub(super) fn result_briefly(&self, op: OpId) -> Option<Result<Output>> {
        self.briefly(op, Engine::collect)
    }

    /// A failure is left for the longer way.
    #[inline(never)]
    pub(super) fn reply_briefly(&self, op: OpId) -> Option<Message> {
        self.briefly(op, Engine::collect_reply)
    }

    pub(super) fn drive<T>(&self, mut future: Pin<&mut dyn Future<Output = T>>) -> T {
        Parker::with(|parker| {
            let mut caller = Caller::enter(self, parker);
            loop {
                if let Poll::Ready(output) =
                    future.as_mut().poll(&mut Context::from_waker(&parker.waker))
                {
                    return output;
                }
                while !parker.take_wake() {
                    caller.step();
                }
            }
        })
    }
}

impl Engine {
    /// Says whether `op` has ended after a spin.
    #[inline(never)]
    fn spin_for(&mut self, op: OpId) -> bool {
        self.release_held();
        self.spin();
        self.session.has_result(op)
    }

    /// Polls until something comes, for a moment at most.
    #[inline(always)]
    fn spin(&mut self) {
        if self.session.has_backlog() {
            self.receive(true);
            self.transmit();
        } else if self.receive_patiently() {
            self.transmit();
        }
    }
}

enum Next {
    Spin,
    /// Spin on, after other threads have had the core.
    Yield,
    Sleep(Interests, Time),
    Park,
}

/// A thread that is on duty for as long as this lives, except while it is parked.
struct Caller<'a> {
    core: &'a Core,
    parker: &'a Parker,
    activity: u64,
    idle_since: Time,
}

impl<'a> Caller<'a> {
    fn enter(core: &'a Core, parker: &'a Parker) -> Caller<'a> {
        let activity = core.with(|engine| {
            engine.duty.enter();
            engine.activity()
        });
        Caller { core, parker, activity, idle_since: Time::now() }
    }

    fn step(&mut self) {
        let core = self.core;
        match core.with(|engine| self.plan(engine)) {
            Next::Spin => {}
            Next::Yield => std::thread::yield_now(),
            Next::Sleep(interests, until) => {
                self.parker.poll(&interests, until);
                core.with(|engine| {
                    engine.duty.set_sleeper(None);
                    let now = Time::now();
                    engine.wake_link(now);
                    engine.receive(true);
                    engine.transmit();
                    self.note_activity(engine, now);
                });
            }
            Next::Park => {
                self.parker.park();
                core.with(|engine| engine.duty.enter());
            }
        }
    }

    fn note_activity(&mut self, engine: &mut Engine, now: Time) {
        if std::mem::replace(&mut self.activity, engine.activity()) != self.activity {
            engine.patience.learn(now.since(self.idle_since));
            self.idle_since = now;
        }
    }

    fn plan(&mut self, engine: &mut Engine) -> Next {
        let (now, mode) = (Time::now(), self.core.settings.poll_mode);
        engine.keep_time(now);
        if mode != PollMode::Sleep {
            engine.spin();
            // The link may hold bytes that the kernel had no room for.
            engine.link.flush();
        }
        self.note_activity(engine, now);
        let alive = !engine.session.is_closed();
        if alive && engine.patience.outlasts(now.since(self.idle_since), mode) {
            let fruitless = self.idle_since != now;
            return if self.core.software_device && fruitless { Next::Yield } else { Next::Spin };
        }
        if !alive || engine.duty.has_sleeper() || self.parker.open_doorbell().is_err() {
            engine.duty.leave();
            return Next::Park;
        }
        if !engine.prepare_sleep() {
            return Next::Spin;
        }
        engine.duty.set_sleeper(Some(&self.parker.waker));
        Next::Sleep(engine.link.interests(), engine.session.next_timer())
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.core.with(|engine| {
            engine.duty.note_caller();
            engine.duty.leave();
        });
    }
}
