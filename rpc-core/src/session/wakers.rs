//! Wakers that the session is finished with. Waking or dropping one runs foreign code, which may
//! come back to the connection, so the driver does both after it has let go of the lock.

use std::sync::Arc;
use std::task::{Wake, Waker};

/// Wakers that wait for one thing. Past this many, the older half has most likely finished.
const MOST_ENLISTED: usize = 4096;

/// A waker, and whether to wake it.
pub(crate) type Released = (Waker, bool);

#[derive(Default)]
pub(crate) struct Wakers(Vec<Released>);

impl Wakers {
    #[inline]
    pub fn wake(&mut self, waker: Waker) {
        self.0.push((waker, true));
    }

    #[inline]
    pub fn discard(&mut self, waker: Waker) {
        self.0.push((waker, false));
    }

    /// Dropping such a value wakes somebody or takes a lock, so it leaves ours as a waker does.
    pub fn release<T: Send + Sync + 'static>(&mut self, values: impl IntoIterator<Item = T>) {
        struct Carrier<T>(T);
        impl<T> Wake for Carrier<T> {
            fn wake(self: Arc<Self>) {}
        }
        values.into_iter().for_each(|value| self.discard(Arc::new(Carrier(value)).into()));
    }

    /// Adds `waker` to `list`, unless it was one of the last few.
    pub fn enlist(&mut self, list: &mut Vec<Waker>, waker: &Waker) {
        if !list.iter().rev().take(8).any(|it| it.will_wake(waker)) {
            if list.len() == MOST_ENLISTED {
                list.drain(..MOST_ENLISTED / 2).for_each(|it| self.discard(it));
            }
            list.push(waker.clone());
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn any_to_wake(&self) -> bool {
        self.0.iter().any(|it| it.1)
    }

    /// Takes them all, and leaves the room of `empty` for the next.
    #[inline]
    pub fn exchange(&mut self, empty: Vec<Released>) -> Vec<Released> {
        std::mem::replace(&mut self.0, empty)
    }
}
