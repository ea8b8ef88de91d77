//! Process-wide values that a forked child makes anew.

use super::forks_so_far;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// A static that is made on first use, like a `LazyLock`. A forked child gets a new one, since a
/// thread that it lacks may have been making its parent's, or holding a lock in it. None is ever dropped.
pub struct PerProcess<T> {
    /// The value, with the count of forks when it was made.
    current: AtomicPtr<(u32, T)>,
    make: fn() -> T,
}

impl<T: Send + Sync> PerProcess<T> {
    /// One that starts as the default value.
    #[expect(clippy::new_without_default, reason = "it is of use only in a static")]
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
    pub fn get(&'static self) -> &'static T {
        let (known, forks) = (self.current.load(Acquire), forks_so_far());
        // SAFETY: the pointer is null or comes from a leaked box.
        if let Some((_, own)) = unsafe { known.as_ref() }.filter(|it| it.0 == forks) {
            return own;
        }
        // If another thread was first, all use its value.
        let new = Box::into_raw(Box::new((forks, (self.make)())));
        let _ = self.current.compare_exchange(known, new, AcqRel, Acquire);
        self.get()
    }
}
