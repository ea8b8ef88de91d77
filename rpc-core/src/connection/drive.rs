//! How a plain thread waits on a connection: it polls the link itself, so that a call crosses no
//! thread.

use super::engine::{Core, Engine};
use crate::error::Result;
use crate::link::Interests;
use crate::reactor::Parker;
use crate::session::{OpId, Output};
use crate::settings::PollMode;
use crate::time::Time;
use std::pin::Pin;
use std::task::{Context, Poll};

/// The lock is let go this often, for the other users of the connection.
const POLLS_PER_LOCK: usize = 16;
/// About what a round trip on shared memory takes, with room to spare.
const QUICK_LOCKS: usize = 16;

impl Core {
    /// Polls for a moment, with no waker and no clock. Most calls end here.
    #[inline(never)]
    pub(super) fn drive_briefly(&self, op: OpId) -> Option<Result<Output>> {
        let locks = if self.settings.poll_mode == PollMode::Sleep { 0 } else { QUICK_LOCKS };
        (0..locks).find_map(|_| {
            self.with(|engine| {
                engine.duty.note_caller();
                if let Some(result) = engine.collect(op) {
                    return Some(result);
                }
                engine.spin();
                engine.collect(op)
            })
        })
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
    /// Polls until something comes, a few times at most.
    #[inline(always)]
    fn spin(&mut self) {
        if self.session.has_backlog() {
            self.receive(true);
            self.transmit();
        } else if (0..self.link.polls_per_spin(POLLS_PER_LOCK)).any(|_| self.receive(false)) {
            self.transmit();
        }
    }
}

enum Next {
    Spin,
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
            Next::Sleep(interests, until) => {
                self.parker.poll(&interests, until);
                core.with(|engine| {
                    engine.duty.set_sleeper(None);
                    engine.wake_link(Time::now());
                    engine.receive(true);
                    engine.transmit();
                });
            }
            Next::Park => {
                self.parker.park();
                core.with(|engine| engine.duty.enter());
            }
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
        if std::mem::replace(&mut self.activity, engine.activity()) != self.activity {
            self.idle_since = now;
        }
        let alive = !engine.session.is_closed();
        if alive && now.since(self.idle_since) < mode.spin_time() {
            return Next::Spin;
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
