//! What a thread that polls connections for itself remembers from one wait to the next.

use crate::event_loop::SpinPolicy;
use crate::settings::PollMode;
use std::cell::Cell;

/// The lock is let go between patient polls, for the other users of the connection. This many take
/// some tens of microseconds, and so outlast a round trip to a peer that is near and awake.
pub(super) const QUICK_POLLS: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct CallerThread {
    pub policy: SpinPolicy,
    /// The id of the connection on which a task of this thread last had to wait.
    pub last_awaited: u64,
}

thread_local! {
    static THIS: Cell<CallerThread> = const { Cell::new(CallerThread { policy: SpinPolicy::NEW, last_awaited: 0 }) };
}

// None is inlined, since a `may` coroutine can change threads.
impl CallerThread {
    #[inline(never)]
    pub fn get() -> CallerThread {
        THIS.get()
    }

    #[inline(never)]
    pub fn spins(mode: PollMode) -> bool {
        THIS.get().policy.allows(mode)
    }

    #[inline(never)]
    pub fn put_back(self) {
        THIS.set(self);
    }
}
