//! When a task whose operations all end at once lets its executor do other things.
//!
//! tokio looks at its sockets and timers only every 61 polls while a task wakes itself, but at once
//! if the task yields in tokio's own way. Under another executor within tokio, that way never wakes
//! the task, so something else must be sure to wake it too.

use super::handle::{Handle, Mail};
use crate::time::Time;
use std::task::{Context, Waker};
use std::time::Duration;

const LONGEST: Duration = Duration::from_micros(100);
/// For this long, a look by tokio is put off until some operation has to wait for its result.
const LOOK_PATIENCE: Duration = Duration::from_millis(1);
/// The turns between two readings of the clock. A turn can take a system call, so they measure no time.
const CLOCK_TURNS: u32 = 24;
/// What taking a result counts as.
pub(crate) const RESULT_TURNS: u32 = 3;
/// What a sleep counts as. The task may be woken again before its executor has found itself idle.
pub(crate) const SLEEP_TURNS: u32 = 9;

/// The time for which the tasks of a thread have kept their executor from its own work.
#[derive(Clone, Copy)]
pub(crate) struct Streak {
    /// Since the clock was last read.
    turns: u32,
    began: Option<Time>,
    /// The time of the first yield after which tokio has not looked.
    look_owed_since: Option<Time>,
}

/// Who is sure to wake a task that yields.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WokenBy {
    Itself,
    ItsResult,
    BackgroundThread,
}

impl Streak {
    pub const NEW: Streak = Streak { turns: 0, began: None, look_owed_since: None };

    #[inline]
    pub fn add(&mut self, turns: u32) {
        self.turns = self.turns.saturating_add(turns);
    }

    /// Says how the task yields, if it is time for that. `watch` has the operation's result wake the
    /// task, and says whether it will.
    #[inline]
    pub fn ends(&mut self, watch: impl FnOnce() -> bool) -> Option<WokenBy> {
        let now = (self.turns >= CLOCK_TURNS).then(Time::now).inspect(|_| self.turns = 0);
        let end = now.filter(|&now| now.since(*self.began.get_or_insert(now)) >= LONGEST);
        let woken_by = if (end.is_some() || self.look_owed_since.is_some()) && watch() {
            WokenBy::ItsResult
        } else if end?.since(*self.look_owed_since.get_or_insert(end?)) >= LOOK_PATIENCE {
            WokenBy::BackgroundThread
        } else {
            self.began = None;
            return Some(WokenBy::Itself);
        };
        *self = Streak::NEW;
        Some(woken_by)
    }
}

impl WokenBy {
    pub fn yield_with(self, waker: &Waker) {
        let is_woken = match self {
            WokenBy::Itself => false,
            WokenBy::ItsResult => true,
            WokenBy::BackgroundThread => {
                tokio::runtime::Handle::try_current().is_ok()
                    && Handle::background()
                        .map(|it| it.send(Mail::WakeOther(waker.clone())))
                        .is_ok()
            }
        };
        match is_woken {
            true => {
                _ = std::pin::pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(waker))
            }
            false => waker.wake_by_ref(),
        }
    }
}
