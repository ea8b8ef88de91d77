//! A periodic timer and other descriptors behind a single one, for a link or a listener to sleep on.
#![allow(unsafe_code)]

use crate::error::{Error, Result};
use crate::fork::Fd;
use crate::link::Interest;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

pub(super) struct Ticker {
    epoll: Fd,
    timer: Fd,
}

impl Ticker {
    pub fn stopped() -> Result<Ticker> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = Fd::open(|| rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags))
            .map_err(|cause| Error::os("timerfd_create", cause))?;
        let epoll = Fd::open(|| epoll::create(CreateFlags::CLOEXEC))
            .map_err(|cause| Error::os("epoll_create", cause))?;
        let ticker = Ticker { epoll, timer };
        ticker.include(Interest::readable(ticker.timer.as_raw_fd())).map(|()| ticker)
    }

    /// Makes [`Ticker::interest`] ready whenever `other` is, until that is closed.
    pub fn include(&self, other: Interest) -> Result<()> {
        // SAFETY: an interest's descriptor is open while whatever gave it lives.
        let other = unsafe { BorrowedFd::borrow_raw(other.fd) };
        epoll::add(&self.epoll, other, EventData::new_u64(0), EventFlags::IN)
            .map_err(|cause| Error::os("epoll_ctl", cause))
    }

    pub fn interest(&self) -> Interest {
        Interest::readable(self.epoll.as_raw_fd())
    }

    /// A period of zero stops it.
    pub fn tick_every(&self, period: Duration) {
        let period = period.try_into().expect("the periods are short");
        let schedule = Itimerspec { it_interval: period, it_value: period };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &schedule)
            .expect("the descriptor is a timer");
    }

    /// Whether it has ticked since this was last asked.
    pub fn take_tick(&self) -> bool {
        rustix::io::read(&self.timer, &mut [0; 8]).is_ok()
    }
}
