//! The descriptors that a forked child gives up. The table changes only between forks, together with
//! the opening or closing of the descriptor, so a child finds it unlocked and true.

use rustix::fs::{Mode, OFlags};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// What a child does with a descriptor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum InChild {
    Keep,
    Close,
    /// A file on which every operation fails takes its number, which a library still knows.
    Blank,
}

/// By the descriptor's number.
static TABLE: Mutex<Vec<InChild>> = Mutex::new(Vec::new());

fn lock() -> MutexGuard<'static, Vec<InChild>> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn set(number: RawFd, action: InChild) {
    let (mut table, index) = (lock(), number as usize);
    if table.len() <= index {
        table.resize(index + 1, InChild::Keep);
    }
    table[index] = action;
}

/// In a new child: gives up every descriptor, and empties the table.
pub(super) fn release_all() {
    let mut table = lock();
    let numbers = |wanted| (0..).zip(&*table).filter(move |it| *it.1 == wanted).map(|it| it.0);
    // SAFETY: the owners of these see that they were inherited, and never use the numbers again.
    numbers(InChild::Close).for_each(|number| unsafe { rustix::io::close(number) });
    if let Ok(blank) = rustix::fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
        for number in numbers(InChild::Blank) {
            // SAFETY: the number stays open, so whoever owns it can still close it.
            unsafe { libc::dup3(blank.as_raw_fd(), number, libc::O_CLOEXEC) };
        }
    }
    table.clear();
}
