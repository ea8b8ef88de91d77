//! How a plain thread sleeps until it is woken, with or without descriptors to watch.

use super::watch::borrow;
use crate::error::{Error, Result};
use crate::fork::{Fd, forks_so_far};
use crate::link::Interest;
use crate::time::{Time, timespec};
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use smallvec::SmallVec;
use std::cell::Cell;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::thread::Thread;

const RUNNING: u8 = 0;
const WOKEN: u8 = 1;
const PARKED: u8 = 2;
const POLLING: u8 = 3;

struct Signal {
    state: AtomicU8,
    thread: Thread,
    doorbell: OnceLock<Fd>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        match (self.state.swap(WOKEN, AcqRel), self.doorbell.get()) {
            (PARKED, _) => self.thread.unpark(),
            (POLLING, Some(doorbell)) => drop(rustix::io::write(doorbell, &1u64.to_ne_bytes())),
            _ => {}
        }
    }
}

pub(crate) struct Parker {
    signal: Arc<Signal>,
    pub waker: Waker,
    /// The count of forks when it was made. A child that kept it would share its parent's doorbell.
    forks: u32,
}

thread_local! {
    static SPARE: Cell<Option<Parker>> = const { Cell::new(None) };
}

impl Parker {
    /// Lends this thread's parker. A wait inside a wait gets another, so neither eats the other's
    /// wake-up.
    #[inline(never)]
    pub fn with<R>(body: impl FnOnce(&Parker) -> R) -> R {
        let (spare, forks) = (SPARE.try_with(Cell::take).ok().flatten(), forks_so_far());
        let parker = spare.filter(|it| it.forks == forks).unwrap_or_else(|| {
            let (state, thread) = (AtomicU8::new(RUNNING), std::thread::current());
            let signal = Arc::new(Signal { state, thread, doorbell: OnceLock::new() });
            Parker { waker: signal.clone().into(), signal, forks }
        });
        let result = body(&parker);
        let _ = SPARE.try_with(|spare| spare.set(Some(parker)));
        result
    }

    /// Whether the waker has been woken since this last said so.
    #[inline]
    pub fn take_wake(&self) -> bool {
        self.signal.state.load(Acquire) == WOKEN && self.signal.state.swap(RUNNING, AcqRel) == WOKEN
    }

    fn enter(&self, from: u8, to: u8) -> bool {
        self.signal.state.compare_exchange(from, to, AcqRel, Acquire).is_ok()
    }

    /// Sleeps until the waker is woken, or `until`.
    pub fn park(&self, until: Time) {
        self.enter(RUNNING, PARKED);
        while self.signal.state.load(Acquire) == PARKED {
            match until.left() {
                None => std::thread::park(),
                Some(left) if left.is_zero() => drop(self.enter(PARKED, RUNNING)),
                Some(left) => std::thread::park_timeout(left),
            }
        }
    }

    /// Makes [`Parker::poll`] possible.
    pub fn open_doorbell(&self) -> Result<()> {
        if self.signal.doorbell.get().is_none() {
            let doorbell = Fd::open(|| {
                rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            });
            let _ =
                self.signal.doorbell.set(doorbell.map_err(|cause| Error::os("eventfd", cause))?);
        }
        Ok(())
    }

    /// Sleeps until the waker is woken, one of `interests` is ready, or `until`.
    pub fn poll(&self, interests: &[Interest], until: Time) {
        let Some(doorbell) = self.signal.doorbell.get().filter(|_| self.enter(RUNNING, POLLING))
        else {
            return;
        };
        let mut watched = SmallVec::<[PollFd<'_>; 3]>::new();
        watched.push(PollFd::new(doorbell, PollFlags::IN));
        for interest in interests {
            let mut flags = PollFlags::IN;
            flags.set(PollFlags::OUT, interest.writable);
            watched.push(PollFd::from_borrowed_fd(borrow(interest), flags));
        }
        // The only failure is a signal, which ends a sleep like anything else.
        let _ = rustix::event::poll(&mut watched, until.left().map(timespec).as_ref());
        self.enter(POLLING, RUNNING);
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(doorbell, &mut [0; 8]);
        }
    }
}
