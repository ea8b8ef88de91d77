//! Waiting for descriptors on a loop.
#![allow(unsafe_code)]

use super::handle::OWN;
use crate::error::{Error, Result};
use crate::fork::Fd;
use crate::link::{Interest, Interests};
use crate::time::timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

/// Each watch has a value of epoll data for each of its descriptors.
const STRIDE: usize = 2;

struct Entry {
    waker: Waker,
    /// By position in the watch: the descriptors that have been ready since it was armed.
    fired: [bool; STRIDE],
}

pub(super) struct Watches {
    epoll: Fd,
    entries: RefCell<Slab<Entry>>,
    waiting: Cell<usize>,
}

impl Watches {
    pub fn new(epoll: Fd) -> Watches {
        Watches { epoll, entries: RefCell::default(), waiting: Cell::new(0) }
    }

    #[inline]
    pub fn any_waiting(&self) -> bool {
        self.waiting.get() > 0
    }

    /// Wakes those whose descriptors are ready, after sleeping for one if `sleep`.
    pub fn look(&self, sleep: bool) {
        let mut space = [MaybeUninit::uninit(); 128];
        let timeout = (!sleep).then(|| timespec(Duration::ZERO));
        // The only failure is a signal, which ends a sleep like anything else.
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, timeout.as_ref()) else {
            return;
        };
        let mut entries = self.entries.borrow_mut();
        for data in events.iter().map(|event| event.data.u64()).filter(|&data| data != OWN) {
            if let Some(entry) = entries.get_mut(data as usize / STRIDE) {
                entry.fired[data as usize % STRIDE] = true;
                entry.waker.wake_by_ref();
            }
        }
    }
}

/// One task's interest in up to two descriptors. Drop it before they are closed, or in the same
/// turn.
pub struct Watch {
    watches: Rc<Watches>,
    key: usize,
    armed: Interests,
    waiting: bool,
    /// It stays armed after it has fired.
    lasting: bool,
}

pub(super) fn borrow(interest: &Interest) -> BorrowedFd<'_> {
    // SAFETY: an interest's descriptor stays open while it is watched or slept on.
    unsafe { BorrowedFd::borrow_raw(interest.fd) }
}

impl Watch {
    pub(super) fn new(watches: &Rc<Watches>) -> Watch {
        let entry = Entry { waker: Waker::noop().clone(), fired: [false; STRIDE] };
        let key = watches.entries.borrow_mut().insert(entry);
        Watch {
            watches: watches.clone(),
            key,
            armed: Interests::new(),
            waiting: false,
            lasting: false,
        }
    }

    /// Binds the watch to a connection's driver. One that is `lasting` needs no system call to be
    /// armed again, but wakes the loop for input that other threads would take.
    pub(crate) fn bind(&mut self, waker: &Waker, lasting: bool) {
        self.watches.entries.borrow_mut()[self.key].waker.clone_from(waker);
        self.lasting = lasting;
    }

    /// Whether a descriptor of a lasting watch has been ready since this was last asked.
    pub(crate) fn take_fired(&mut self) -> bool {
        self.lasting
            && std::mem::take(&mut self.watches.entries.borrow_mut()[self.key].fired)
                .contains(&true)
    }

    /// Wakes `waker` when one of `interests` is ready. The descriptors are the same every time.
    pub(crate) fn arm(&mut self, interests: &[Interest], waker: &Waker) -> Result<()> {
        self.set_waiting(true);
        let mut entries = self.watches.entries.borrow_mut();
        let (entry, epoll) = (&mut entries[self.key], &self.watches.epoll);
        entry.waker.clone_from(waker);
        for (index, interest) in interests.iter().enumerate() {
            let data = EventData::new_u64((STRIDE * self.key + index) as u64);
            let mut flags = EventFlags::IN;
            flags.set(EventFlags::ONESHOT, !self.lasting);
            flags.set(EventFlags::OUT, interest.writable);
            let fired = std::mem::take(&mut entry.fired[index]) && !self.lasting;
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

    /// Says whether the task relies on its descriptors. While no task does, a busy loop makes
    /// no system call.
    #[inline]
    pub(crate) fn set_waiting(&mut self, waiting: bool) {
        if std::mem::replace(&mut self.waiting, waiting) != waiting {
            let count = &self.watches.waiting;
            count.set(if waiting { count.get() + 1 } else { count.get() - 1 });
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
                let epoll = std::os::fd::AsRawFd::as_raw_fd(&self.watches.epoll);
                libc::epoll_ctl(epoll, libc::EPOLL_CTL_DEL, interest.fd, std::ptr::null_mut());
            }
        }
        self.watches.entries.borrow_mut().remove(self.key);
    }
}
