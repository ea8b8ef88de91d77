//! How one end of a ring sleeps without missing what the other does.
//!
//! The sleeper raises its flag and then looks at the ring again; the other end changes the ring
//! and then looks at the flag. A full fence on each side means that one of them sees the other.

use super::atomic::{AtomicU32, Ordering, fence};

/// What a sleeper wants to be woken for.
#[derive(Clone, Copy)]
pub(super) struct WakeOn(u32);

impl WakeOn {
    pub const NOTHING: WakeOn = WakeOn(0);
    pub const INPUT: WakeOn = WakeOn(1);
    pub const ROOM: WakeOn = WakeOn(2);
    pub const INPUT_OR_ROOM: WakeOn = WakeOn(3);
}

/// The flag of one end.
#[derive(Default)]
#[repr(transparent)]
pub(super) struct Bell(AtomicU32);

impl Bell {
    pub fn request(&self, wanted: WakeOn) {
        self.0.store(wanted.0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// After a change to the ring: whether it falls to us to wake this bell's owner.
    #[inline]
    pub fn is_due(&self, change: WakeOn) -> bool {
        fence(Ordering::SeqCst);
        self.0.load(Ordering::Relaxed) & change.0 != 0 && self.0.swap(0, Ordering::Relaxed) != 0
    }
}
