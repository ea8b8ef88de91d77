//! How the owner of mapped memory learns that the peer has left it for good.
//!
//! A mapping cannot be taken back. So each has a shared word, which the peer enters for each access
//! and which the owner closes. Closing needs no help from a peer that is outside, even a frozen one.

use crate::wire::Serial;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// The gates of one end, and so the regions that its peer can map.
pub(super) const GATES: usize = 256;

const OPEN: u64 = 1;
const INSIDE: u64 = 2;

/// The two flags, and above them the region's serial.
#[repr(transparent)]
pub(super) struct Gate(AtomicU64);

impl Gate {
    pub fn open(&self, region: Serial) {
        self.0.store(region.0 << 2 | OPEN, SeqCst);
    }

    /// Says whether the peer is outside.
    pub fn close(&self) -> bool {
        self.0.fetch_and(!OPEN, SeqCst) & INSIDE == 0
    }

    /// Runs the peer's `access`, unless the gate has closed. Accesses are seen in their order.
    pub fn pass<R>(&self, region: Serial, access: impl FnOnce() -> R) -> Option<R> {
        let open = region.0 << 2 | OPEN;
        self.0.compare_exchange(open, open | INSIDE, SeqCst, SeqCst).ok()?;
        let result = access();
        self.0.fetch_and(!INSIDE, SeqCst);
        Some(result)
    }
}
