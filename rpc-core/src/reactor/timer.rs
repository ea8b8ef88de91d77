//! A reactor's timers. Any thread may set one, because futures move between threads.

use super::handle::{Handle, Mail};
use super::interruptible;
use crate::error::Result;
use crate::time::Time;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

type Key = (Time, u64);

#[derive(Default)]
pub(super) struct Timers {
    /// Each with whether it is worth spinning for.
    set: Mutex<BTreeMap<Key, (Waker, bool)>>,
    /// No timer is earlier than this. It changes under the lock.
    earliest: AtomicU64,
    next_serial: AtomicU64,
}

impl Handle {
    #[inline]
    pub(super) fn fire_timers(&self, now: Time) {
        let timers = &self.0.timers;
        while now.0 >= timers.earliest.load(Relaxed) {
            let mut set = timers.set.lock();
            let due =
                set.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove());
            timers
                .earliest
                .store(set.first_key_value().map_or(Time::NEVER, |it| it.0.0).0, Relaxed);
            drop(set);
            due.into_iter().for_each(|(waker, _)| waker.wake());
        }
    }

    #[inline]
    pub(super) fn no_timer_until(&self, at: Time) -> bool {
        self.0.timers.earliest.load(Relaxed) > at.0
    }

    /// When the first timer is due, and whether it is precise.
    pub(super) fn next_timer(&self) -> (Time, bool) {
        self.0
            .timers
            .set
            .lock()
            .first_key_value()
            .map_or((Time::NEVER, false), |(key, it)| (key.0, it.1))
    }
}

/// One timer. Dropping it clears it.
pub(crate) struct Timer {
    reactor: Handle,
    precise: bool,
    key: Option<Key>,
}

impl Timer {
    pub fn new(reactor: Handle, precise: bool) -> Timer {
        Timer { reactor, precise, key: None }
    }

    pub fn set(&mut self, at: Time, waker: &Waker) {
        let timers = &self.reactor.0.timers;
        let key =
            (at, self.key.map_or_else(|| timers.next_serial.fetch_add(1, Relaxed), |key| key.1));
        let mut set = timers.set.lock();
        let old = self.key.replace(key).and_then(|old| set.remove(&old));
        set.insert(key, (waker.clone(), self.precise));
        timers.earliest.fetch_min(at.0, Relaxed);
        let is_first = set.first_key_value().is_some_and(|first| *first.0 == key);
        drop((set, old));
        if is_first && self.reactor.here().is_none() {
            self.reactor.send(Mail::Nudge);
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let old = self.key.and_then(|key| self.reactor.0.timers.set.lock().remove(&key));
        drop(old);
    }
}

/// Waits until `at`, to within a microsecond or so if `precise`. It fails if the handler that waits
/// is cancelled.
pub async fn sleep_until(at: Time, precise: bool) -> Result<()> {
    let mut timer: Option<Timer> = None;
    let sleep = poll_fn(move |context| {
        if Time::now() >= at {
            return Poll::Ready(Ok(()));
        }
        // The future may have moved here from a reactor that has ended.
        let nearest = Handle::nearest()?;
        timer.take_if(|timer| !std::sync::Arc::ptr_eq(&timer.reactor.0, &nearest.0));
        timer.get_or_insert_with(|| Timer::new(nearest, precise)).set(at, context.waker());
        Poll::Pending
    });
    interruptible(sleep).await?
}
