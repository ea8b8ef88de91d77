//! One thread's loop: take mail, run the tasks that are ready, fire timers, look at descriptors,
//! and sleep when nothing is ready.
//!
//! Tasks are opaque futures that never leave the thread. A task that polls hardware asks to run
//! [`Reactor::again`] for as long as it wants to spin, so the loop needs no policy of its own.

mod fiber;
mod handle;
mod overflow;
mod park;
pub(crate) mod scope;
mod spans;
mod stack;
mod timer;
mod wait;
mod watch;

pub use fiber::stack_left;
pub(crate) use fiber::{FiberPool, Job};
pub use handle::Handle;
pub(crate) use park::Parker;
pub use scope::{shield, shield_async};
pub(crate) use timer::Timer;
pub use timer::sleep_until;
pub(crate) use wait::{Blocker, blocker, is_plain_thread};
pub use wait::{interruptible, wait};
pub use watch::Watch;

use crate::error::{Error, Result};
use crate::settings::PollMode;
use crate::time::Time;
use handle::Mail;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

/// How often a busy thread looks at the descriptors of tasks that sleep.
const WATCH_INTERVAL: Duration = Duration::from_micros(50);
/// Reading the clock takes longer than a fruitless poll, so a spinning loop seldom does.
const SPINS_PER_CLOCK_READ: u32 = 8;
/// A thread wakes this long before a precise timer, and spins for the rest.
const TIMER_LEAD: Duration = Duration::from_micros(100);
/// Longer than the patient polls between two readings of the clock.
const LEISURE: Duration = Duration::from_micros(5);
/// A task that keeps the thread for this long is logged.
const HOG_TIME: Duration = Duration::from_millis(100);

pub(crate) type Task = Pin<Box<dyn Future<Output = ()>>>;

/// A place for a task. Places are reused with their wakers, so starting a task allocates nothing.
struct Place {
    key: usize,
    waker: Waker,
    task: Option<Task>,
}

#[derive(Default)]
struct Tasks {
    /// Those whose task waits or is ready, by key.
    parked: Vec<Option<Box<Place>>>,
    queued: Vec<bool>,
    ready: VecDeque<usize>,
    #[allow(clippy::vec_box)]
    vacant: Vec<Box<Place>>,
}

impl Tasks {
    #[inline]
    fn wake(&mut self, key: usize) {
        if !std::mem::replace(&mut self.queued[key], true) {
            self.ready.push_back(key);
        }
    }
}

/// The state of one thread's loop.
pub struct Reactor {
    handle: Handle,
    mode: PollMode,
    tasks: RefCell<Tasks>,
    watches: RefCell<watch::Watches>,
    /// Empty. It takes turns with the inbox's vector, so that mail allocates nothing.
    letters: Cell<Vec<Mail>>,
    now: Cell<Time>,
    /// The running task has asked for another turn.
    again: Cell<bool>,
    /// Something other than a fruitless poll has run since the clock was read.
    worked: Cell<bool>,
    /// A task that spins is waiting for work that other threads must do.
    core_offered: Cell<bool>,
    stopping: Cell<bool>,
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<Reactor>>> = const { RefCell::new(None) };
    static IS_HERE: Cell<bool> = const { Cell::new(false) };
}

impl Reactor {
    /// Runs `main` and whatever it starts on this thread, until [`Handle::stop`] has been called
    /// and every task has ended.
    pub fn run(handle: Handle, mode: PollMode, main: impl FnOnce(&Rc<Reactor>)) {
        let reactor = Rc::new(Reactor {
            handle,
            mode,
            tasks: RefCell::default(),
            watches: RefCell::default(),
            letters: Cell::default(),
            now: Cell::new(Time::now()),
            again: Cell::new(false),
            worked: Cell::new(false),
            core_offered: Cell::new(false),
            stopping: Cell::new(false),
        });
        CURRENT.set(Some(reactor.clone()));
        IS_HERE.set(true);
        main(&reactor);
        reactor.turn_until_stopped();
        reactor.handle.close();
        IS_HERE.set(false);
        CURRENT.set(None);
    }

    /// The reactor of this thread, if it has one.
    #[inline(never)]
    pub fn current() -> Option<Rc<Reactor>> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    /// Whether this thread has a reactor.
    #[inline(never)]
    pub(crate) fn is_here() -> bool {
        IS_HERE.get()
    }

    /// The way to this reactor from other threads.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    fn turn_until_stopped(self: &Rc<Self>) {
        let (mut spins, mut next_look) = (0, Time::default());
        loop {
            if self.handle.has_mail() {
                self.read_mail();
            }
            let any_ready = self.run_ready();
            spins += 1;
            if any_ready && !self.worked.get() {
                if self.core_offered.take() {
                    std::thread::yield_now();
                } else if spins < SPINS_PER_CLOCK_READ {
                    continue;
                }
            }
            spins = 0;
            let now = self.read_clock();
            self.handle.fire_timers(now);
            if self.tasks.borrow().ready.is_empty() {
                if self.stopping.get() && self.task_count() == 0 {
                    return;
                }
                if self.rest(now) {
                    next_look = self.read_clock().after(WATCH_INTERVAL);
                    continue;
                }
            }
            if now >= next_look && self.watches.borrow().any_waiting() {
                self.look(false);
                next_look = now.after(WATCH_INTERVAL);
            }
        }
    }

    /// With no task ready: sleeps or looks at the descriptors, unless a timer is too near for that.
    fn rest(&self, now: Time) -> bool {
        let (at, precise) = self.handle.next_timer();
        let lead =
            if precise && self.mode != PollMode::Sleep { TIMER_LEAD } else { Duration::ZERO };
        if at.since(now) <= lead {
            return false;
        }
        let sleeps = self.mode != PollMode::Spin && self.handle.prepare_sleep(at, lead);
        self.look(sleeps);
        if sleeps {
            self.handle.finish_sleep();
        }
        true
    }

    fn read_mail(self: &Rc<Self>) {
        self.worked.set(true);
        let mut letters = self.letters.take();
        self.handle.take_mail(&mut letters);
        for mail in letters.drain(..) {
            match mail {
                Mail::Wake(key) => self.wake(key),
                Mail::Run(job) => job(self),
                Mail::Nudge => {}
                Mail::Stop => {
                    self.stopping.set(true);
                    let mut tasks = self.tasks.borrow_mut();
                    (0..tasks.parked.len()).for_each(|key| tasks.wake(key));
                }
            }
        }
        self.letters.set(letters);
    }

    /// Gives each ready task one turn, and says whether any is ready afterwards.
    #[inline]
    fn run_ready(&self) -> bool {
        let mut tasks = self.tasks.borrow_mut();
        for _ in 0..tasks.ready.len() {
            let Some(key) = tasks.ready.pop_front() else { break };
            tasks.queued[key] = false;
            let Some(mut place) = tasks.parked[key].take() else { continue };
            drop(tasks);
            let Place { waker, task, .. } = &mut *place;
            // The panic hook has reported a task that panics, and the others go on.
            let pending = catch_unwind(AssertUnwindSafe(|| {
                let poll =
                    task.as_mut().map(|task| task.as_mut().poll(&mut Context::from_waker(waker)));
                poll.is_some_and(|poll| poll.is_pending())
            }));
            if !pending.unwrap_or(false) {
                let _ = catch_unwind(AssertUnwindSafe(|| *task = None));
            }
            tasks = self.tasks.borrow_mut();
            match self.again.take() {
                true => tasks.wake(key),
                false => self.worked.set(true),
            }
            Self::put_back(&mut tasks, place);
        }
        !tasks.ready.is_empty()
    }

    #[inline(always)]
    fn put_back(tasks: &mut Tasks, place: Box<Place>) {
        match (place.key, place.task.is_some()) {
            (key, true) => tasks.parked[key] = Some(place),
            (_, false) => tasks.vacant.push(place),
        }
    }

    /// Runs the first turn of a new task now. `begin` returns the task unless it has finished.
    #[inline(always)]
    pub(crate) fn start(&self, begin: impl FnOnce(&Waker) -> Option<Task>) {
        let vacant = self.tasks.borrow_mut().vacant.pop();
        let mut place = vacant.unwrap_or_else(|| self.new_place());
        // Even after a panic the place must come back, or the reactor could never stop.
        place.task = catch_unwind(AssertUnwindSafe(|| begin(&place.waker))).unwrap_or(None);
        Self::put_back(&mut self.tasks.borrow_mut(), place);
    }

    #[cold]
    fn new_place(&self) -> Box<Place> {
        let mut tasks = self.tasks.borrow_mut();
        let key = tasks.parked.len();
        tasks.parked.push(None);
        tasks.queued.push(false);
        Box::new(Place { key, waker: self.handle.waker(key), task: None })
    }

    /// Adds a task. It must end soon after [`Reactor::is_stopping`] turns true.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.start(|waker| {
            waker.wake_by_ref();
            Some(Box::pin(task))
        });
    }

    fn task_count(&self) -> usize {
        let tasks = self.tasks.borrow();
        tasks.parked.len() - tasks.vacant.len()
    }

    #[inline]
    fn wake(&self, key: usize) {
        self.tasks.borrow_mut().wake(key);
    }

    /// Gives the running task another turn. `worked` says whether this one achieved anything.
    #[inline]
    pub(crate) fn again(&self, worked: bool) {
        self.again.set(true);
        self.worked.set(self.worked.get() | worked);
    }

    /// Lets other threads have the core after the next round that achieves nothing.
    #[inline]
    pub(crate) fn offer_core(&self) {
        self.core_offered.set(true);
    }

    /// Whether the running task would delay nothing by keeping the thread for a moment.
    #[inline]
    pub(crate) fn has_leisure(&self) -> bool {
        self.ready_count() == 0 && self.handle.no_timer_until(self.now().after(LEISURE))
    }

    #[inline]
    pub(crate) fn ready_count(&self) -> usize {
        self.tasks.borrow().ready.len()
    }

    /// The time at the end of the last turn that achieved anything, or within a few spins.
    #[inline]
    pub(crate) fn now(&self) -> Time {
        self.now.get()
    }

    fn read_clock(&self) -> Time {
        let now = Time::now();
        let before = self.now.replace(now);
        if self.worked.take() {
            self.handle.add_busy_time(now.since(before));
        }
        now
    }

    /// After the application's code has run: whether that took long enough to show on the coarse
    /// clock. If it took very long, it is logged as `what`.
    #[inline(always)]
    pub(crate) fn overran(&self, what: impl std::fmt::Display) -> bool {
        let coarse = Time::coarse();
        let overran = coarse > self.now.get();
        if overran {
            self.note_overrun(coarse, what);
        }
        overran
    }

    #[cold]
    #[inline(never)]
    fn note_overrun(&self, coarse: Time, what: impl std::fmt::Display) {
        let took = coarse.since(self.now.get());
        self.worked.set(true);
        self.read_clock();
        if took >= HOG_TIME {
            tracing::warn!(
                "{what} held its receiver thread for {took:?}; yield, or give it an executor"
            );
        }
    }

    /// Whether the thread is about to end, so that every wait fails.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.stopping.get()
    }
}

/// Runs `task` beside the handlers of this receiver thread. It need not be `Send`.
///
/// It has no caller, so no deadline or cancellation reaches it. It is dropped if it is unfinished
/// when the server has shut down. On any other thread this is an error.
pub fn spawn_local(task: impl Future<Output = ()> + 'static) -> Result<()> {
    let reactor =
        Reactor::current().ok_or_else(|| Error::invalid("spawn_local needs a receiver thread"))?;
    reactor.spawn(async { drop(interruptible(task).await) });
    Ok(())
}
