//! Counted allowances of bytes.

use crate::effects::Waiters;
use crate::fork::{PerProcess, forks};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

/// The memory that messages may take at one server or client.
///
/// Each kind has an allowance apart, because one can wait for another: a request holds its share
/// until its handler finishes, and that may be waiting for a reply, or for room to send its own.
#[derive(Clone)]
pub struct Budget {
    /// Large requests that are arriving or with their handlers.
    pub(crate) requests: Allowance,
    /// Large replies that are arriving.
    pub(crate) replies: Allowance,
    /// Replies that wait to leave.
    pub(crate) unsent: Allowance,
}

impl Budget {
    /// An unused budget of `limit_bytes` for each kind.
    pub fn new(limit_bytes: usize) -> Budget {
        let [requests, replies, unsent] = [limit_bytes; 3].map(Allowance::new);
        Budget { requests, replies, unsent }
    }
}

/// An allowance that many connections draw on, in the order in which they ask.
#[derive(Clone)]
pub(crate) struct Allowance {
    limit_bytes: usize,
    /// A forked child is not charged for its parent's connections.
    ledger: Arc<PerProcess<Mutex<Ledger>>>,
}

#[derive(Default)]
struct Ledger {
    held_bytes: usize,
    /// The bytes that each waiting [`Hold`] wants, and whom to wake for them, by its turn.
    waiting: BTreeMap<u64, (usize, Waker)>,
    last_turn: u64,
    shared: SharedBytes,
    /// They wait until no more than half is held.
    crowded: Waiters,
}

/// Counts bytes that several messages refer to as one.
#[derive(Default)]
pub(crate) struct SharedBytes(FxHashMap<Range<usize>, usize>);

impl SharedBytes {
    /// Adds a user of the bytes at `addresses`, and returns how many bytes that adds.
    pub fn add(&mut self, addresses: &Range<usize>) -> usize {
        let users = self.0.entry(addresses.clone()).or_default();
        *users += 1;
        if *users == 1 { addresses.len() } else { 0 }
    }

    /// Undoes [`SharedBytes::add`], and returns how many bytes that frees.
    pub fn remove(&mut self, addresses: &Range<usize>) -> usize {
        let Some(users) = self.0.get_mut(addresses) else { return 0 };
        *users -= 1;
        (*users == 0).then(|| self.0.remove(addresses)).map_or(0, |_| addresses.len())
    }
}

impl Ledger {
    /// A message that is larger than the whole allowance fits when it is alone.
    fn fits(&self, bytes: usize, limit_bytes: usize) -> bool {
        self.held_bytes == 0 || self.held_bytes.saturating_add(bytes) <= limit_bytes
    }
}

/// Part of an allowance, or a place in the queue for it. Dropping it gives either back.
pub(crate) struct Hold {
    allowance: Allowance,
    bytes: usize,
    /// `None` if it never waited.
    turn: Option<u64>,
    /// The addresses of further bytes, which other holds may count too.
    shared: Range<usize>,
    /// The count of forks when it was made.
    forks: u32,
}

impl Allowance {
    pub fn new(limit_bytes: usize) -> Allowance {
        Allowance { limit_bytes, ledger: Arc::default() }
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// Whether over half is held. If so, whoever changes that wakes `waker`.
    pub fn is_crowded(&self, waker: &Waker) -> bool {
        let mut ledger = self.ledger.get().lock();
        let is_crowded = ledger.held_bytes > self.limit_bytes / 2;
        is_crowded.then(|| ledger.crowded.add_once(waker));
        is_crowded
    }

    #[cfg(any(test, fuzzing))]
    pub fn held_bytes(&self) -> usize {
        self.ledger.get().lock().held_bytes
    }

    /// Draws `bytes` once they fit and all who asked earlier have had theirs. If that is not now,
    /// whoever frees them wakes `waker`.
    pub fn request(&self, bytes: usize, waker: &Waker) -> Hold {
        let (mut ledger, mut turn) = (self.ledger.get().lock(), None);
        if ledger.waiting.is_empty() && ledger.fits(bytes, self.limit_bytes) {
            ledger.held_bytes += bytes;
        } else {
            ledger.last_turn += 1;
            let turn = *turn.insert(ledger.last_turn);
            ledger.waiting.insert(turn, (bytes, waker.clone()));
        }
        Hold { allowance: self.clone(), bytes, turn, shared: 0..0, forks: forks() }
    }

    /// Draws `bytes` if that needs no waiting.
    pub fn try_hold(&self, bytes: usize) -> Option<Hold> {
        Some(self.request(bytes, Waker::noop())).filter(Hold::is_granted)
    }

    /// Counts what is held already, even past the limit: `bytes`, and those at the addresses
    /// `shared` unless another hold counts them.
    pub fn charge(&self, bytes: usize, shared: Range<usize>) -> Hold {
        let mut ledger = self.ledger.get().lock();
        ledger.held_bytes += bytes + if shared.is_empty() { 0 } else { ledger.shared.add(&shared) };
        Hold { allowance: self.clone(), bytes, turn: None, shared, forks: forks() }
    }
}

impl Hold {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn shared(&self) -> &Range<usize> {
        &self.shared
    }

    pub fn is_granted(&self) -> bool {
        self.turn.is_none_or(|turn| !self.allowance.ledger.get().lock().waiting.contains_key(&turn))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.forks != forks() {
            return;
        }
        let mut ledger = self.allowance.ledger.get().lock();
        if self.turn.and_then(|turn| ledger.waiting.remove(&turn)).is_none() {
            ledger.held_bytes -= self.bytes + ledger.shared.remove(&self.shared);
        }
        let mut granted = Vec::new();
        while let Some((_, &(bytes, _))) = ledger.waiting.first_key_value()
            && ledger.fits(bytes, self.allowance.limit_bytes)
        {
            granted.extend(ledger.waiting.pop_first().map(|it| it.1.1));
            ledger.held_bytes += bytes;
        }
        let has_room = ledger.held_bytes <= self.allowance.limit_bytes / 2;
        let mut relieved =
            if has_room { std::mem::take(&mut ledger.crowded) } else { Waiters::default() };
        drop(ledger);
        relieved.wake_all();
        granted.into_iter().for_each(crate::effects::wake);
    }
}

/// The bytes that this process may register with devices, or `None` if there is no limit.
pub fn locked_memory_limit() -> Option<usize> {
    static LIMIT: PerProcess<Option<usize>> = PerProcess::with(|| {
        // The kernel heeds the capability only in the first user namespace, whose inode is fixed.
        let nested =
            rustix::fs::stat("/proc/self/ns/user").is_ok_and(|it| it.st_ino != 0xefff_fffd);
        let exempt = !nested
            && capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
        getrlimit(Resource::Memlock).current.filter(|_| !exempt).map(|bytes| bytes as usize)
    });
    *LIMIT.get()
}

/// Leave to register the buffers of a bulk window. All of these together take at most 1 GiB and a
/// quarter of the locked-memory limit, so that they cannot make a connect fail.
pub(crate) fn hold_locked_memory(bytes: usize) -> Option<Hold> {
    static WINDOWS: PerProcess<Allowance> = PerProcess::with(|| {
        Allowance::new((locked_memory_limit().unwrap_or(usize::MAX) / 4).min(1 << 30))
    });
    let windows = WINDOWS.get();
    (bytes <= windows.limit_bytes()).then(|| windows.try_hold(bytes)).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_are_granted_in_turn() {
        let allowance = Allowance::new(10);
        let [first, large, small, last] =
            [4, 9, 1, 1].map(|bytes| allowance.request(bytes, Waker::noop()));
        assert!(first.is_granted() && !large.is_granted() && !small.is_granted());
        drop(first);
        assert!(large.is_granted() && small.is_granted() && !last.is_granted());
        drop((last, large, small));
        assert_eq!(allowance.held_bytes(), 0);
    }

    #[test]
    fn whoever_frees_half_wakes_those_that_were_crowded_out() {
        struct Flag(std::sync::atomic::AtomicBool);
        impl std::task::Wake for Flag {
            fn wake(self: Arc<Self>) {
                self.0.store(true, std::sync::atomic::Ordering::Relaxed);
            }
        }
        let (allowance, flag) = (Allowance::new(10), Arc::new(Flag(false.into())));
        let [first, second, _third] = [1, 3, 4].map(|bytes| allowance.charge(bytes, 0..0));
        assert!(allowance.is_crowded(&flag.clone().into()));
        let is_woken_by = |hold| (drop(hold), flag.0.load(std::sync::atomic::Ordering::Relaxed)).1;
        assert_eq!([first, second].map(is_woken_by), [false, true]);
    }

    #[test]
    fn shared_bytes_count_once() {
        let allowance = Allowance::new(10);
        let [first, second] = [1, 2].map(|own| allowance.charge(own, 100..150));
        assert_eq!(allowance.held_bytes(), 53);
        drop(first);
        assert_eq!(allowance.held_bytes(), 52);
        drop(second);
        assert_eq!(allowance.held_bytes(), 0);
    }
}
