//! A loop's idea of the time, and its watch on code that keeps the thread.

use super::handle::Handle;
use crate::time::Time;
use std::cell::Cell;
use std::fmt::Display;
use std::time::Duration;

/// Code that keeps the thread for this long is logged.
const HOG_TIME: Duration = Duration::from_millis(100);

pub(crate) struct LoopClock {
    handle: Handle,
    now: Cell<Time>,
}

impl LoopClock {
    pub(super) fn new(handle: Handle) -> LoopClock {
        LoopClock { handle, now: Cell::new(Time::now()) }
    }

    /// The time at the end of the last round that achieved anything, or within a few idle ones.
    #[inline]
    pub fn now(&self) -> Time {
        self.now.get()
    }

    /// The time since the last reading counts as busy if the loop `worked`.
    #[inline]
    pub(super) fn read(&self, worked: bool) -> Time {
        let now = Time::now();
        let before = self.now.replace(now);
        if worked {
            self.handle.add_busy_time(now.since(before));
        }
        now
    }

    /// After the application's code has run: how long that took, if it shows on the coarse clock.
    /// If it took very long, it is logged as `what`.
    #[inline(always)]
    pub fn overran(&self, what: impl Display) -> Option<Duration> {
        let coarse = Time::coarse();
        (coarse > self.now.get()).then(|| self.note_overrun(what))
    }

    #[cold]
    #[inline(never)]
    fn note_overrun(&self, what: impl Display) -> Duration {
        let before = self.now.get();
        let took = self.read(true).since(before);
        if took >= HOG_TIME {
            tracing::warn!(
                "{what} held its receiver thread for {took:?}; yield, or give it an executor"
            );
        }
        took
    }
}
