//! The part of a reactor that other threads reach: its mail, its timers and its descriptors.

use super::Reactor;
use super::timer::Timers;
use crate::error::{Error, Result};
use crate::settings::PollMode;
use crate::time::{Time, nanos, timespec};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, epoll};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Wake, Waker};
use std::time::Duration;

/// The epoll data of the reactor's own descriptors, which only end a sleep.
pub(super) const ALARM: u64 = u64::MAX;

static BACKGROUND: Mutex<Option<Handle>> = Mutex::new(None);

type Errand = Box<dyn FnOnce(&Rc<Reactor>) + Send>;

pub(super) enum Mail {
    Wake(usize),
    Run(Errand),
    /// The earliest timer has changed.
    Nudge,
    Stop,
}

#[derive(Default)]
struct Inbox {
    mail: Vec<Mail>,
    asleep: bool,
    closed: bool,
}

pub(super) struct Shared {
    inbox: Mutex<Inbox>,
    /// A hint that spares the loop the lock. The lock decides before a sleep.
    has_mail: AtomicBool,
    pub timers: Timers,
    pub epoll: OwnedFd,
    doorbell: OwnedFd,
    alarm: OwnedFd,
    alarm_at: AtomicU64,
    started: Time,
    /// Only the reactor's thread writes it.
    busy_ns: AtomicU64,
}

/// The way to a reactor from any thread.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Shared>);

struct TaskWaker {
    reactor: Handle,
    key: usize,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        match self.reactor.here() {
            Some(reactor) => reactor.wake(self.key),
            None => self.reactor.send(Mail::Wake(self.key)),
        }
    }
}

impl Handle {
    /// The handle of a reactor that [`Reactor::run`] has yet to run.
    pub fn new() -> Result<Handle> {
        let create = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let doorbell =
                rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let alarm =
                rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
            // Edge-triggered, so neither needs reading.
            let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
            for fd in [&doorbell, &alarm] {
                epoll::add(&epoll, fd, epoll::EventData::new_u64(ALARM), flags)?;
            }
            let (inbox, has_mail, timers, alarm_at, busy_ns) = Default::default();
            Ok(Shared {
                inbox,
                has_mail,
                timers,
                epoll,
                doorbell,
                alarm,
                alarm_at,
                started: Time::now(),
                busy_ns,
            })
        };
        create()
            .map(Arc::new)
            .map(Handle)
            .map_err(|cause: rustix::io::Errno| Error::os("cannot start a reactor", cause))
    }

    /// The reactor that serves what no other thread does. It starts on first use.
    pub fn background() -> Result<Handle> {
        let mut background = BACKGROUND.lock();
        if let Some(handle) = &*background {
            return Ok(handle.clone());
        }
        let handle = Handle::new()?;
        let own = handle.clone();
        std::thread::Builder::new().name("coverb-background".into()).spawn(move || {
            // The thread that happened to come first may be pinned.
            let process = rustix::thread::sched_getaffinity(Some(rustix::process::getpid()));
            let _ = process.and_then(|cores| rustix::thread::sched_setaffinity(None, &cores));
            Reactor::run(own, PollMode::Adaptive, |_| {});
        })?;
        Ok(background.insert(handle).clone())
    }

    /// This thread's reactor, or else the background one.
    pub(crate) fn nearest() -> Result<Handle> {
        Reactor::current().map_or_else(Handle::background, |reactor| Ok(reactor.handle.clone()))
    }

    pub(crate) fn is_background(&self) -> bool {
        BACKGROUND.lock().as_ref().is_some_and(|background| Arc::ptr_eq(&background.0, &self.0))
    }

    /// The reactor, if this is its thread.
    #[inline]
    pub(super) fn here(&self) -> Option<Rc<Reactor>> {
        Reactor::current().filter(|reactor| Arc::ptr_eq(&reactor.handle.0, &self.0))
    }

    pub(crate) fn is_here(&self) -> bool {
        self.here().is_some()
    }

    /// Runs `errand` on the reactor's thread, or drops it if that has ended.
    pub fn run(&self, errand: impl FnOnce(&Rc<Reactor>) + Send + 'static) {
        self.send(Mail::Run(Box::new(errand)));
    }

    /// Fails every wait on the reactor, and ends its thread once its tasks have ended.
    pub fn stop(&self) {
        self.send(Mail::Stop);
    }

    /// The nanoseconds since the reactor was made, and those in which it did work.
    pub fn times_ns(&self) -> (u64, u64) {
        (nanos(Time::now().since(self.0.started)), self.0.busy_ns.load(Relaxed))
    }

    #[inline]
    pub(super) fn add_busy_time(&self, time: Duration) {
        self.0.busy_ns.store(self.0.busy_ns.load(Relaxed) + nanos(time), Relaxed);
    }

    pub(super) fn waker(&self, key: usize) -> Waker {
        Arc::new(TaskWaker { reactor: self.clone(), key }).into()
    }

    pub(super) fn send(&self, mail: Mail) {
        let mut inbox = self.0.inbox.lock();
        if inbox.closed {
            return drop(inbox);
        }
        inbox.mail.push(mail);
        self.0.has_mail.store(true, Relaxed);
        let asleep = std::mem::take(&mut inbox.asleep);
        drop(inbox);
        if asleep {
            let _ = rustix::io::write(&self.0.doorbell, &1u64.to_ne_bytes());
        }
    }

    #[inline]
    pub(super) fn has_mail(&self) -> bool {
        self.0.has_mail.load(Relaxed)
    }

    pub(super) fn take_mail(&self, empty: &mut Vec<Mail>) {
        let mut inbox = self.0.inbox.lock();
        self.0.has_mail.store(false, Relaxed);
        std::mem::swap(&mut inbox.mail, empty);
    }

    pub(super) fn close(&self) {
        self.0.inbox.lock().closed = true;
        self.take_mail(&mut Vec::new());
    }

    /// Arranges to be woken `lead` before `at`, or by mail. Returns `false` if there is mail already.
    pub(super) fn prepare_sleep(&self, at: Time, lead: Duration) -> bool {
        let at = at.since(Time::default().after(lead));
        if self.0.alarm_at.swap(nanos(at), Relaxed) != nanos(at) {
            let when = Itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(at) };
            rustix::time::timerfd_settime(&self.0.alarm, TimerfdTimerFlags::ABSTIME, &when)
                .expect("a valid time can be set");
        }
        let mut inbox = self.0.inbox.lock();
        inbox.asleep = inbox.mail.is_empty();
        inbox.asleep
    }

    pub(super) fn finish_sleep(&self) {
        self.0.inbox.lock().asleep = false;
    }
}
