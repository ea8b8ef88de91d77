//! Values that a forked child makes anew.

use super::{forks, forks_so_far};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// A value that is made on first use, like a `LazyLock`. A forked child gets a new one, since a
/// thread that it lacks may have been making its parent's, or holding a lock in it. The child never
/// drops its parent's.
pub struct PerProcess<T> {
    /// The value, with the count of forks when it was made.
    current: AtomicPtr<(u32, T)>,
    make: fn() -> T,
}

impl<T: Send + Sync> PerProcess<T> {
    /// One that starts as the default value.
    pub const fn new() -> PerProcess<T>
    where
        T: Default,
    {
        PerProcess::with(T::default)
    }

    /// One that starts as what `make` returns. Threads that race may each call that.
    pub const fn with(make: fn() -> T) -> PerProcess<T> {
        PerProcess { current: AtomicPtr::new(std::ptr::null_mut()), make }
    }

    /// This process's value.
    #[inline]
    pub fn get(&self) -> &T {
        let known = self.current.load(Acquire);
        // SAFETY: the pointer is null or comes from a box, which only `take` frees.
        match unsafe { known.as_ref() }.filter(|it| it.0 == forks()) {
            Some((_, own)) => own,
            None => self.replace(known),
        }
    }

    #[cold]
    fn replace(&self, known: *mut (u32, T)) -> &T {
        let new = Box::into_raw(Box::new((forks_so_far(), (self.make)())));
        if self.current.compare_exchange(known, new, AcqRel, Acquire).is_err() {
            // SAFETY: another thread was first, so nobody has seen this box.
            drop(unsafe { Box::from_raw(new) });
        }
        self.get()
    }
}

impl<T> PerProcess<T> {
    /// Takes this process's value out, if it has made one.
    pub(crate) fn take(&mut self) -> Option<T> {
        let known = std::mem::take(self.current.get_mut());
        // SAFETY: the pointer is null or comes from a box, and nothing borrows from `self`.
        unsafe { known.as_ref().is_some_and(|it| it.0 == forks()).then(|| Box::from_raw(known).1) }
    }
}

impl<T: Send + Sync + Default> Default for PerProcess<T> {
    fn default() -> PerProcess<T> {
        PerProcess::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        self.take();
    }
}
