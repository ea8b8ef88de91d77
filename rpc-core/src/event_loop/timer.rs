//! The timers of one loop. Any thread may set one, because futures move between threads.

use crate::time::Time;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

pub(super) type TimerKey = (Time, u64);

#[derive(Default)]
pub(super) struct Timers {
    /// Each with whether it is worth spinning for.
    set: Mutex<BTreeMap<TimerKey, (Waker, bool)>>,
    /// No timer is earlier than this. It changes under the lock.
    earliest: AtomicU64,
    next_serial: AtomicU64,
}

impl Timers {
    #[inline]
    pub fn fire(&self, now: Time) {
        while !self.none_until(now) {
            let mut set = self.set.lock();
            let due =
                set.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove());
            self.earliest.store(set.first_key_value().map_or(Time::NEVER, |it| it.0.0).0, Relaxed);
            drop(set);
            due.into_iter().for_each(|(waker, _)| waker.wake());
        }
    }

    #[inline]
    pub fn none_until(&self, at: Time) -> bool {
        self.earliest.load(Relaxed) > at.0
    }

    /// When the first timer is due, and whether it is precise.
    pub fn next(&self) -> (Time, bool) {
        self.set.lock().first_key_value().map_or((Time::NEVER, false), |(key, it)| (key.0, it.1))
    }

    /// Sets the timer `key`, or a new one, and says whether it is now the first.
    pub fn set(&self, key: &mut Option<TimerKey>, at: Time, waker: &Waker, precise: bool) -> bool {
        let new = (at, key.map_or_else(|| self.next_serial.fetch_add(1, Relaxed), |key| key.1));
        let mut set = self.set.lock();
        let old = key.replace(new).and_then(|old| set.remove(&old));
        set.insert(new, (waker.clone(), precise));
        self.earliest.fetch_min(at.0, Relaxed);
        let is_first = set.first_key_value().is_some_and(|first| *first.0 == new);
        drop((set, old));
        is_first
    }

    pub fn clear(&self, key: TimerKey) {
        let old = self.set.lock().remove(&key);
        drop(old);
    }
}
