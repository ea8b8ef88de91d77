//! A queue with a file descriptor that is readable exactly while the queue holds something.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use crate::fault::{Fault, Result};

pub(crate) struct EventQueue<T> {
    events: VecDeque<T>,
    eventfd: OwnedFd,
}

/// An event, or the descriptor on which to wait for one.
pub(crate) enum Fetched<T> {
    Event(T),
    Empty(RawFd),
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Self> {
        // SAFETY: the call takes no pointers.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
        if fd < 0 {
            return Err(Fault::Errno(io::Error::last_os_error().raw_os_error().unwrap_or(0)));
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self { events: VecDeque::new(), eventfd: unsafe { OwnedFd::from_raw_fd(fd) } })
    }

    pub fn fd(&self) -> RawFd {
        self.eventfd.as_raw_fd()
    }

    pub fn push(&mut self, event: T) {
        self.events.push_back(event);
        // Every event writes, so that an edge-triggered epoll sees each one.
        // SAFETY: the call takes no pointers.
        let status = unsafe { libc::eventfd_write(self.fd(), 1) };
        assert_eq!(status, 0, "the program closed a channel's descriptor");
    }

    pub fn pop(&mut self) -> Option<T> {
        let event = self.events.pop_front()?;
        self.clear_if_empty();
        Some(event)
    }

    /// Removes the matching events and returns them in order.
    pub fn extract(&mut self, matches: impl Fn(&T) -> bool) -> VecDeque<T> {
        let (taken, kept): (VecDeque<T>, _) = self.events.drain(..).partition(matches);
        self.events = kept;
        if !taken.is_empty() {
            self.clear_if_empty();
        }
        taken
    }

    /// Runs only after a removal, when the counter is not zero and the read cannot block.
    fn clear_if_empty(&self) {
        if self.events.is_empty() {
            // SAFETY: the pointer is to a live temporary.
            unsafe { libc::eventfd_read(self.fd(), &mut 0) };
        }
    }
}
