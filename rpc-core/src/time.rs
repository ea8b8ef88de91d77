//! Monotonic time as one word, so that deadlines are cheap to store and compare.

use rustix::time::{ClockId, Timespec, clock_gettime};
use std::time::Duration;

/// Timeouts from this length up start from the coarse clock, which is five times cheaper to read.
const COARSE_FROM: Duration = Duration::from_secs(2);
/// The longest kernel tick, added to coarse readings so that no deadline comes early.
const COARSE_LAG: Duration = Duration::from_millis(10);

/// Nanoseconds on the monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub(crate) u64);

impl Time {
    /// A deadline that does not come.
    pub const NEVER: Time = Time(u64::MAX);

    /// The present.
    #[inline]
    pub fn now() -> Time {
        Self::read(ClockId::Monotonic)
    }

    /// The time of the kernel's last tick.
    #[inline]
    pub fn coarse() -> Time {
        Self::read(ClockId::MonotonicCoarse)
    }

    #[inline]
    fn read(clock: ClockId) -> Time {
        let time = clock_gettime(clock);
        Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    /// This time plus `span`, or [`Time::NEVER`] if that is out of range.
    #[inline]
    pub fn after(self, span: Duration) -> Time {
        Time(self.0.saturating_add(nanos(span)))
    }

    /// The span from `earlier` to this time, or zero.
    #[inline]
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The span from now to this time, unless it never comes.
    pub fn left(self) -> Option<Duration> {
        (self != Time::NEVER).then(|| self.since(Time::now()))
    }
}

#[inline]
pub(crate) fn nanos(span: Duration) -> u64 {
    span.as_secs().saturating_mul(1_000_000_000).saturating_add(span.subsec_nanos().into())
}

pub(crate) fn timespec(span: Duration) -> Timespec {
    Timespec { tv_sec: span.as_secs().min(i32::MAX as u64) as _, tv_nsec: span.subsec_nanos() as _ }
}

/// Where a session gets the time. It asks only when it needs to, which keeps precise readings off
/// the path of a call.
#[derive(Clone)]
pub(crate) enum Clock {
    System,
    #[cfg(any(test, fuzzing))]
    Virtual(std::sync::Arc<std::sync::atomic::AtomicU64>),
}

impl Clock {
    #[inline]
    pub fn now(&self) -> Time {
        match self {
            Clock::System => Time::now(),
            #[cfg(any(test, fuzzing))]
            Clock::Virtual(now) => Time(now.load(std::sync::atomic::Ordering::Relaxed)),
        }
    }

    /// The end of `timeout`, counted from now: never early, and late by at most half a percent.
    #[inline(always)]
    pub fn deadline(&self, timeout: Option<Duration>) -> Time {
        match (self, timeout) {
            (_, None) => Time::NEVER,
            (Clock::System, Some(long)) if long >= COARSE_FROM => {
                Time::coarse().after(COARSE_LAG).after(long)
            }
            (_, Some(timeout)) => self.now().after(timeout),
        }
    }
}
