//! Counted allowances of bytes.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

/// An allowance that many connections draw on.
#[derive(Clone)]
pub struct Budget {
    limit_bytes: usize,
    held_bytes: Arc<AtomicUsize>,
}

/// Part of a budget, given back when dropped.
pub(crate) struct Hold {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    /// An unused allowance.
    pub fn new(limit_bytes: usize) -> Budget {
        Budget { limit_bytes, held_bytes: Arc::default() }
    }

    /// What is drawn at present.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes.load(Relaxed)
    }

    pub(crate) fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// Draws `bytes` if they fit, or if nothing else is drawn.
    pub(crate) fn try_hold(&self, bytes: usize) -> Option<Hold> {
        let draw = |held: usize| {
            held.checked_add(bytes).filter(|&total| held == 0 || total <= self.limit_bytes)
        };
        self.held_bytes.fetch_update(Relaxed, Relaxed, draw).ok()?;
        Some(Hold { budget: self.clone(), bytes })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.budget.held_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// The bytes that this process may register with devices, or `None` if there is no limit.
pub fn locked_memory_limit() -> Option<usize> {
    static LIMIT: LazyLock<Option<usize>> = LazyLock::new(|| {
        let exempt =
            capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
        getrlimit(Resource::Memlock).current.filter(|_| !exempt).map(|bytes| bytes as usize)
    });
    *LIMIT
}

/// Leave to register a message for the time of its transfer. All of these together take at most
/// a quarter of the locked-memory limit, so that they cannot make a connect fail.
pub(crate) fn hold_locked_memory(bytes: usize) -> Option<Hold> {
    static PASSING: LazyLock<Budget> =
        LazyLock::new(|| Budget::new(locked_memory_limit().map_or(usize::MAX, |all| all / 4)));
    (bytes <= PASSING.limit_bytes).then(|| PASSING.try_hold(bytes)).flatten()
}
