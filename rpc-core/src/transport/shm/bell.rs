//! How one end of a ring sleeps without missing what the other does.
//!
//! The sleeper raises its flag and then looks at the ring again; the other end changes the ring
//! and then looks at the flag. A full fence on each side means that one of them sees the other.

use super::atomic::{AtomicU32, Ordering, fence};

/// What a sleeper wants to be woken for.
#[derive(Clone, Copy)]
pub(super) struct Wish(u32);

impl Wish {
    pub const NOTHING: Wish = Wish(0);
    pub const INPUT: Wish = Wish(1);
    pub const ROOM: Wish = Wish(2);
    pub const INPUT_OR_ROOM: Wish = Wish(3);
}

/// The flag of one end.
#[derive(Default)]
#[repr(transparent)]
pub(super) struct Bell(AtomicU32);

impl Bell {
    pub fn wish(&self, wish: Wish) {
        self.0.store(wish.0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// After a change to the ring: whether it falls to us to wake this bell's owner.
    #[inline]
    pub fn is_due(&self, change: Wish) -> bool {
        fence(Ordering::SeqCst);
        self.0.load(Ordering::Relaxed) & change.0 != 0 && self.0.swap(0, Ordering::Relaxed) != 0
    }
}
