//! Waiting for descriptors on a reactor.
#![allow(unsafe_code)]

use super::Reactor;
use super::handle::ALARM;
use crate::error::{Error, Result};
use crate::link::{Interest, Interests};
use crate::time::timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;
use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

struct Entry {
    waker: Waker,
    /// By position in the watch: the descriptors that have fired, and so need arming again.
    fired: [bool; 2],
}

#[derive(Default)]
pub(super) struct Watches {
    entries: Slab<Entry>,
    waiting: usize,
}

impl Watches {
    #[inline]
    pub fn any_waiting(&self) -> bool {
        self.waiting > 0
    }
}

impl Reactor {
    /// Wakes the tasks whose descriptors are ready, after sleeping for one if `sleep`.
    pub(super) fn look(&self, sleep: bool) {
        let mut space = [MaybeUninit::uninit(); 128];
        let timeout = (!sleep).then(|| timespec(Duration::ZERO));
        // The only failure is a signal, which ends a sleep like anything else.
        let Ok((events, _)) = epoll::wait(&self.handle.0.epoll, &mut space, timeout.as_ref())
        else {
            return;
        };
        let mut watches = self.watches.borrow_mut();
        for data in events.iter().map(|event| event.data.u64()).filter(|&data| data != ALARM) {
            if let Some(entry) = watches.entries.get_mut(data as usize / 2) {
                entry.fired[data as usize % 2] = true;
                entry.waker.wake_by_ref();
            }
        }
    }
}

/// One task's interest in up to two descriptors. Drop it before they are closed, or in the same
/// turn.
pub struct Watch {
    reactor: Rc<Reactor>,
    key: usize,
    armed: Interests,
    waiting: bool,
}

pub(super) fn borrow(interest: &Interest) -> BorrowedFd<'_> {
    // SAFETY: an interest's descriptor stays open while it is watched or slept on.
    unsafe { BorrowedFd::borrow_raw(interest.fd) }
}

impl Watch {
    /// A watch of nothing yet.
    pub fn new(reactor: &Rc<Reactor>) -> Watch {
        let entry = Entry { waker: Waker::noop().clone(), fired: [false; 2] };
        let key = reactor.watches.borrow_mut().entries.insert(entry);
        Watch { reactor: reactor.clone(), key, armed: Interests::new(), waiting: false }
    }

    /// Wakes `waker` when one of `interests` is ready. The descriptors are the same every time.
    pub(crate) fn arm(&mut self, interests: &[Interest], waker: &Waker) -> Result<()> {
        self.set_waiting(true);
        let mut watches = self.reactor.watches.borrow_mut();
        let (entry, epoll) = (&mut watches.entries[self.key], &self.reactor.handle.0.epoll);
        entry.waker.clone_from(waker);
        for (index, interest) in interests.iter().enumerate() {
            let data = EventData::new_u64((2 * self.key + index) as u64);
            let mut flags = EventFlags::IN | EventFlags::ONESHOT;
            flags.set(EventFlags::OUT, interest.writable);
            let fired = std::mem::take(&mut entry.fired[index]);
            match self.armed.get_mut(index) {
                Some(armed) if armed == interest && !fired => Ok(()),
                Some(armed) => {
                    epoll::modify(epoll, borrow(interest), data, flags).map(|()| *armed = *interest)
                }
                None => epoll::add(epoll, borrow(interest), data, flags)
                    .map(|()| self.armed.push(*interest)),
            }
            .map_err(|cause| Error::os("epoll_ctl", cause))?;
        }
        Ok(())
    }

    /// Says whether the task relies on its descriptors. While no task does, a busy reactor makes
    /// no system call.
    #[inline]
    pub(crate) fn set_waiting(&mut self, waiting: bool) {
        if std::mem::replace(&mut self.waiting, waiting) != waiting {
            let count = &mut self.reactor.watches.borrow_mut().waiting;
            *count = if waiting { *count + 1 } else { *count - 1 };
        }
    }

    /// Waits until `interest` may be ready.
    pub async fn ready(&mut self, interest: Interest) -> Result<()> {
        let mut armed = false;
        poll_fn(|context| match std::mem::replace(&mut armed, true) {
            true => Poll::Ready(Ok(())),
            false => self
                .arm(&[interest], context.waker())
                .map_or_else(|it| Poll::Ready(Err(it)), |()| Poll::Pending),
        })
        .await
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.set_waiting(false);
        for interest in &self.armed {
            // SAFETY: this touches no memory. The descriptor may have just been closed, but only
            // this thread adds to this epoll, so its number cannot stand for another's entry.
            unsafe {
                let epoll = std::os::fd::AsRawFd::as_raw_fd(&self.reactor.handle.0.epoll);
                libc::epoll_ctl(epoll, libc::EPOLL_CTL_DEL, interest.fd, std::ptr::null_mut());
            }
        }
        self.reactor.watches.borrow_mut().entries.remove(self.key);
    }
}
