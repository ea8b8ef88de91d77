//! Counted allowances of bytes.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

/// The memory that large messages may take at one server or client.
///
/// Replies have an allowance apart. Requests hold theirs until their handlers finish, and a
/// handler may be waiting for a reply.
#[derive(Clone)]
pub struct Budget {
    pub(crate) requests: Allowance,
    pub(crate) replies: Allowance,
}

impl Budget {
    /// An unused budget of `limit_bytes` for requests, and as much for replies.
    pub fn new(limit_bytes: usize) -> Budget {
        Budget { requests: Allowance::new(limit_bytes), replies: Allowance::new(limit_bytes) }
    }

    /// What is drawn at present.
    #[cfg(test)]
    pub(crate) fn held_bytes(&self) -> usize {
        self.requests.held_bytes.load(Relaxed) + self.replies.held_bytes.load(Relaxed)
    }
}

/// An allowance that many connections draw on.
#[derive(Clone)]
pub(crate) struct Allowance {
    limit_bytes: usize,
    held_bytes: Arc<AtomicUsize>,
}

/// Part of an allowance, given back when dropped.
pub(crate) struct Hold {
    allowance: Allowance,
    bytes: usize,
}

impl Allowance {
    pub fn new(limit_bytes: usize) -> Allowance {
        Allowance { limit_bytes, held_bytes: Arc::default() }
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
        Some(Hold { allowance: self.clone(), bytes })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.allowance.held_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// The bytes that this process may register with devices, or `None` if there is no limit.
pub fn locked_memory_limit() -> Option<usize> {
    static LIMIT: LazyLock<Option<usize>> = LazyLock::new(|| {
        // The kernel heeds the capability only in the first user namespace, whose inode is fixed.
        let nested =
            rustix::fs::stat("/proc/self/ns/user").is_ok_and(|it| it.st_ino != 0xefff_fffd);
        let exempt = !nested
            && capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
        getrlimit(Resource::Memlock).current.filter(|_| !exempt).map(|bytes| bytes as usize)
    });
    *LIMIT
}

/// Leave to register a message for the time of its transfer. All of these together take at most
/// a quarter of the locked-memory limit, so that they cannot make a connect fail.
pub(crate) fn hold_locked_memory(bytes: usize) -> Option<Hold> {
    static PASSING: LazyLock<Allowance> =
        LazyLock::new(|| Allowance::new(locked_memory_limit().map_or(usize::MAX, |all| all / 4)));
    (bytes <= PASSING.limit_bytes).then(|| PASSING.try_hold(bytes)).flatten()
}
