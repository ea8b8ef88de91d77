//! How the owner of mapped memory learns that the peer has left it for good.
//!
//! A mapping cannot be taken back. So each has a shared word, which the peer enters for each access
//! and which the owner closes. Closing needs no help from a peer that is outside, even a frozen one,
//! nor from one that is frozen in a [restartable](super::restartable) copy.
#![allow(unsafe_code)]

use super::restartable::Restartable;
use crate::memory::Raw;
use crate::wire::Serial;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// The gates of one end, and so the regions that its peer can map.
pub(super) const GATES: usize = 256;

const OPEN: u64 = 1;
const INSIDE: u64 = 2;
const RESTARTABLE: u64 = 4;

/// The three flags, and above them the region's serial.
#[repr(transparent)]
pub(super) struct Gate(AtomicU64);

/// Where the peer is.
#[derive(PartialEq)]
pub(super) enum Peer {
    Outside,
    Inside,
    /// It either finishes one extent at once, or is not running and will copy no more.
    Leaving,
}

fn open(region: Serial) -> u64 {
    region.0 << 3 | OPEN
}

impl Gate {
    pub fn open(&self, region: Serial) {
        self.0.store(open(region), SeqCst);
    }

    pub fn close(&self) -> Peer {
        match self.0.fetch_and(!OPEN, SeqCst) & (INSIDE | RESTARTABLE) {
            0 => Peer::Outside,
            RESTARTABLE => Peer::Leaving,
            _ => Peer::Inside,
        }
    }

    fn enter<R>(&self, region: Serial, flag: u64, access: impl FnOnce() -> R) -> Option<R> {
        self.0.compare_exchange(open(region), open(region) | flag, SeqCst, SeqCst).ok()?;
        let result = access();
        self.0.fetch_and(!flag, SeqCst);
        Some(result)
    }

    /// Runs the peer's `access`, unless the gate has closed. Accesses are seen in their order.
    pub fn pass<R>(&self, region: Serial, access: impl FnOnce() -> R) -> Option<R> {
        self.enter(region, INSIDE, access)
    }

    /// Runs a `read` that the owner need not wait for. It counts only if the gate stayed open.
    pub fn look<R>(&self, region: Serial, read: impl FnOnce() -> R) -> Option<R> {
        let is_open = || self.0.load(SeqCst) == open(region);
        is_open().then(read).filter(|_| is_open())
    }

    /// Makes the copies until the gate closes, and says whether it has made them all.
    ///
    /// # Safety
    /// As for [`Restartable::copy_while`].
    pub unsafe fn copy<'a>(
        &self,
        region: Serial,
        how: Restartable,
        mut copies: impl Iterator<Item = (Raw<'a>, *mut u8)>,
    ) -> Option<bool> {
        // SAFETY: the caller owes the same.
        let copy =
            |(from, to)| unsafe { how.copy_while(&self.0, open(region) | RESTARTABLE, from, to) };
        self.enter(region, RESTARTABLE, || copies.all(copy))
    }
}
