//! How a plain thread waits on a connection: it polls the link itself, so that a call crosses no
//! thread.

use super::caller::{CallerThread, QUICK_POLLS};
use super::engine::{ConnectionInner, Engine};
use crate::error::Result;
use crate::event_loop::{Idle, Parker};
use crate::link::Interests;

use crate::session::{OpId, Output};
use crate::time::Time;
use std::pin::Pin;
use std::task::{Context, Poll};

impl ConnectionInner {
    /// Polls for a moment, with no waker and no clock. Most operations end here.
    #[inline(always)]
    pub(super) fn wait_briefly(&self, op: OpId) -> Option<Result<Output>> {
        self.note_attended();
        for _ in 0..QUICK_POLLS {
            let mut spins = true;
            let result = self.with(|engine| {
                if !engine.session.has_result(op) {
                    spins = CallerThread::spins(self.settings.poll_mode);
                    spins.then(|| engine.spin_for_result());
                }
                engine.collect(op)
            });
            if result.is_some() || !spins {
                return result;
            }
        }
        None
    }

    /// Polls the link until `future` ends. From `until` on, that is polled without being woken.
    pub(super) fn drive<T>(
        &self,
        mut future: Pin<&mut dyn Future<Output = T>>,
        until: Time,
        after_spin: impl Fn(),
    ) -> T {
        Parker::with(|parker| {
            let mut caller = Caller::enter(self, parker);
            loop {
                if let Poll::Ready(output) =
                    future.as_mut().poll(&mut Context::from_waker(&parker.waker))
                {
                    return output;
                }
                while !parker.take_wake() && (until == Time::NEVER || Time::now() < until) {
                    caller.step(until, &after_spin);
                }
            }
        })
    }
}

impl Engine {
    /// Sends what waits for a doorbell, and polls for a moment.
    #[inline(always)]
    pub(super) fn spin_for_result(&mut self) {
        self.release_held();
        self.spin();
    }
}

enum Next {
    Spin,
    /// Spin on, after other threads have had the core.
    Yield,
    Sleep(Interests, Time),
    Park,
}

/// A thread that is bound to poll for as long as this lives, except while it is parked.
struct Caller<'a> {
    inner: &'a ConnectionInner,
    parker: &'a Parker,
    activity: u64,
    idle: Idle,
    thread: CallerThread,
}

impl<'a> Caller<'a> {
    fn enter(inner: &'a ConnectionInner, parker: &'a Parker) -> Caller<'a> {
        inner.note_attended();
        let activity = inner.with(|engine| {
            engine.owner.enter();
            engine.release_held();
            engine.activity()
        });
        let idle = Idle::since(Time::now(), inner.polling.software_device);
        Caller { inner, parker, activity, idle, thread: CallerThread::get() }
    }

    fn step(&mut self, latest: Time, after_spin: impl Fn()) {
        let inner = self.inner;
        match inner.with(|engine| self.plan(engine)) {
            Next::Spin => after_spin(),
            Next::Yield => std::thread::yield_now(),
            Next::Sleep(interests, until) => {
                self.parker.poll(&interests, until.min(latest));
                inner.with(|engine| {
                    engine.owner.set_sleeper(None);
                    let now = Time::now();
                    engine.link.disarm();
                    engine.receive(false);
                    engine.transmit();
                    self.note_activity(engine, now);
                });
            }
            Next::Park => {
                self.parker.park(latest);
                inner.with(|engine| engine.owner.enter());
            }
        }
    }

    fn note_activity(&mut self, engine: &mut Engine, now: Time) {
        if std::mem::replace(&mut self.activity, engine.activity()) != self.activity {
            self.thread.policy.found(&mut self.idle, now);
        }
    }

    fn plan(&mut self, engine: &mut Engine) -> Next {
        let (now, mode) = (Time::now(), self.inner.settings.poll_mode);
        engine.keep_time(now);
        if self.thread.policy.allows(mode) {
            engine.spin();
            // The link may hold bytes that the kernel had no room for.
            engine.link.flush();
        }
        self.note_activity(engine, now);
        let alive = !engine.session.is_closed();
        if alive && self.thread.policy.spins_on(&mut self.idle, now, mode) {
            return if self.idle.software_device { Next::Yield } else { Next::Spin };
        }
        if !alive || engine.owner.has_sleeper() || self.parker.open_doorbell().is_err() {
            engine.owner.leave();
            return Next::Park;
        }
        if !engine.prepare_sleep() {
            return Next::Spin;
        }
        engine.owner.set_sleeper(Some(&self.parker.waker));
        Next::Sleep(engine.link.interests(), engine.session.next_timer())
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.thread.put_back();
        self.inner.note_attended();
        self.inner.with(|engine| engine.owner.leave());
    }
}
