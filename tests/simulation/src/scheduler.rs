//! Runs the threads of this process one at a time, in an order that a seed fixes, on virtual time.
//!
//! A thread enters the scheduler at each call that `calls` replaces. Such a step takes a little
//! virtual time, so that spins end, and may give the turn to another thread. When no thread can run,
//! the clock jumps to the next timer. Only the thread whose turn it is touches the [`Scheduler`].
//!
//! Descriptors are the kernel's own. An event descriptor, a Unix socket or an epoll set becomes ready
//! within the system call that makes it so, so asking the kernel about them gives the same answers in
//! every run.

use fastrand::Rng;
use libc::{c_int, pollfd, pthread_t};
use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

/// Nanoseconds on the virtual clock.
pub type Time = u64;
pub const NEVER: Time = Time::MAX;

const START: Time = 1000 * SECOND;
const SECOND: Time = 1_000_000_000;
/// A timer that is further off stands for none.
const HORIZON: Time = START + 100_000_000 * SECOND;
/// A run that takes more steps has a thread that never rests, or timers that wake it in vain for ever.
const MOST_STEPS: u64 = 20_000_000;
/// After this many steps the machine is fast and seldom stalls, so that much work is not taken for a hang.
const SLOW_STEPS: u64 = 8_000;
/// The longest that a thread is kept from running, as on a busy machine. It outlasts a long lease.
const LONGEST_STALL: Time = 5_000_000;

/// What a run that has passed was like.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summary {
    pub steps: u64,
    /// On the virtual clock.
    pub time: Duration,
    /// A hash of the thread and the time of every step.
    pub digest: u64,
}

/// What a thread waits for, besides its timeout.
#[derive(Debug, PartialEq)]
pub enum Wait {
    Nothing,
    Time,
    Futex(usize),
    /// Each with the events that `poll` would be given.
    Descriptors(Vec<(c_int, i16)>),
    Exit(pthread_t),
    /// It has ended.
    Ended,
}

/// Where a thread sleeps while the turn is another's.
#[derive(Default)]
pub struct Gate(AtomicU32);

impl Gate {
    fn open(&self) {
        self.0.store(1, Release);
        self.futex(libc::FUTEX_WAKE, 1);
    }

    fn pass(&self) {
        while self.0.swap(0, Acquire) == 0 {
            self.futex(libc::FUTEX_WAIT, 0);
        }
    }

    fn futex(&self, operation: c_int, value: usize) {
        let operation = (operation | libc::FUTEX_PRIVATE_FLAG) as usize;
        // SAFETY: the word is live, and there is no timeout.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), operation, value, 0usize) };
    }
}

struct Thread {
    id: pthread_t,
    gate: &'static Gate,
    wait: Wait,
    until: Time,
    has_timed_out: bool,
    steps: u64,
}

/// A timer descriptor. The kernel's object behind it is an event descriptor.
pub struct Timer {
    pub at: Time,
    /// It is zero unless the timer repeats.
    pub period: Time,
}

pub struct Scheduler {
    pub random: Rng,
    pub timers: BTreeMap<c_int, Timer>,
    now: Time,
    threads: Vec<Thread>,
    current: usize,
    /// The longest that a step takes.
    step_time: Time,
    /// One step in this many gives the turn away.
    switch_odds: u32,
    /// One step in this many keeps its thread from running for a while.
    stall_odds: u32,
    steps: u64,
    digest: u64,
    /// Once the run has failed, each thread gets a last turn to say where it is.
    has_failed: bool,
}

thread_local! {
    /// It is null on a thread that is not simulated, and while the scheduler's own code runs.
    static SCHEDULER: Cell<*mut Scheduler> = const { Cell::new(std::ptr::null_mut()) };
}

/// Runs `body`, unless this thread is not simulated. Calls that it makes reach the C library.
#[inline(never)]
pub fn with<R>(body: impl FnOnce(&mut Turn) -> R) -> Option<R> {
    let scheduler = Some(SCHEDULER.take()).filter(|it| !it.is_null())?;
    let result = body(&mut Turn(scheduler));
    SCHEDULER.set(scheduler);
    Some(result)
}

/// Makes this thread the first of a simulation.
pub fn start(seed: u64) {
    let mut random = Rng::with_seed(seed ^ 0x5c4e_d01e);
    let mut scheduler = Scheduler {
        step_time: random.choice([2_000, 10_000, 30_000, 30_000]).unwrap(),
        switch_odds: random.choice([2, 5, 15, 50]).unwrap(),
        stall_odds: random.choice([100, 1000, u32::MAX]).unwrap(),
        random,
        timers: BTreeMap::new(),
        now: START,
        threads: Vec::new(),
        current: 0,
        steps: 0,
        digest: 0,
        has_failed: false,
    };
    // SAFETY: the call has no conditions.
    scheduler.add_thread(unsafe { libc::pthread_self() }, Box::leak(Box::default()));
    SCHEDULER.set(Box::leak(Box::new(scheduler)));
}

/// Writes past the lock of `stderr`, which a thread that waits for its turn may hold.
fn say(line: impl std::fmt::Display) {
    let line = format!("{line}\n");
    // SAFETY: the pointer and the length describe `line`.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

impl Scheduler {
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.now - START)
    }

    pub fn summary(&self) -> Summary {
        Summary { steps: self.steps, time: self.elapsed(), digest: self.digest }
    }

    pub fn steps_of_others(&self) -> u64 {
        self.steps - self.threads[self.current].steps
    }

    /// The thread must wait for its turn by [`Turn::take`].
    pub fn add_thread(&mut self, id: pthread_t, gate: &'static Gate) {
        let (wait, until) = (Wait::Nothing, NEVER);
        self.threads.push(Thread { id, gate, wait, until, has_timed_out: false, steps: 0 });
    }

    pub fn is_running(&self, id: pthread_t) -> bool {
        self.threads.iter().any(|it| it.id == id && it.wait != Wait::Ended)
    }

    /// Wakes up to `most` of the threads with this `wait`, and returns their count.
    pub fn wake(&mut self, wait: &Wait, most: usize) -> usize {
        let mut waiting = Vec::from_iter(self.threads.iter_mut().filter(|it| it.wait == *wait));
        self.random.shuffle(&mut waiting);
        waiting.truncate(most);
        waiting.iter_mut().for_each(|thread| thread.wait = Wait::Nothing);
        waiting.len()
    }

    fn fire_timers(&mut self) {
        for (&fd, timer) in self.timers.iter_mut().filter(|it| it.1.at <= self.now) {
            timer.at = if timer.period == 0 { NEVER } else { self.now + timer.period };
            // SAFETY: the call takes no pointers, and a timer leaves the table when it is closed.
            unsafe { libc::eventfd_write(fd, 1) };
        }
    }

    fn look_at_descriptors(&mut self) {
        let (mut watched, mut owners) = (Vec::new(), Vec::new());
        for (index, thread) in self.threads.iter().enumerate() {
            if let Wait::Descriptors(all) = &thread.wait {
                watched.extend(all.iter().map(|&(fd, events)| pollfd { fd, events, revents: 0 }));
                owners.resize(watched.len(), index);
            }
        }
        // SAFETY: the pointer and the length describe `watched`.
        unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, 0) };
        for (_, owner) in watched.iter().zip(owners).filter(|it| it.0.revents != 0) {
            self.threads[owner].wait = Wait::Nothing;
        }
    }

    fn end_timeouts(&mut self) {
        for thread in &mut self.threads {
            if thread.wait != Wait::Nothing && thread.until <= self.now {
                (thread.wait, thread.has_timed_out) = (Wait::Nothing, true);
            }
        }
    }

    /// A thread that can run, once time has passed if need be.
    fn choose(&mut self) -> Option<usize> {
        loop {
            self.fire_timers();
            self.end_timeouts();
            // Asking the kernel is dear, and a real thread also takes a while to wake.
            if self.random.u8(..3) == 0 || self.threads.iter().all(|it| it.wait != Wait::Nothing) {
                self.look_at_descriptors();
            }
            let can_run = |&index: &usize| self.threads[index].wait == Wait::Nothing;
            let ready = Vec::from_iter((0..self.threads.len()).filter(can_run));
            if let Some(next) = self.random.choice(ready) {
                return Some(next);
            }
            let timeouts = self.threads.iter().map(|it| it.until);
            let next = timeouts.chain(self.timers.values().map(|it| it.at)).min();
            self.now = next.filter(|&it| it < HORIZON)?;
        }
    }

    /// Says where the current thread is, and returns the next that has yet to.
    fn describe_thread(&mut self) -> Option<usize> {
        let (thread, mut name) = (&mut self.threads[self.current], [0u8; 16]);
        let wait = std::mem::replace(&mut thread.wait, Wait::Ended);
        // SAFETY: the thread is this one, and the name is writable.
        unsafe { libc::pthread_getname_np(thread.id, name.as_mut_ptr().cast(), name.len()) };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        say(format_args!("thread {name} has taken {} steps and waits for {wait:x?}", thread.steps));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            say(backtrace);
        }
        self.threads.iter().position(|it| it.wait != Wait::Ended)
    }
}

/// The right to use the scheduler, which one thread has at a time.
pub struct Turn(*mut Scheduler);

impl std::ops::Deref for Turn {
    type Target = Scheduler;

    fn deref(&self) -> &Scheduler {
        // SAFETY: the scheduler is never freed. A thread gives the turn away only through `&mut Turn`,
        // so none of its references outlives that.
        unsafe { &*self.0 }
    }
}

impl std::ops::DerefMut for Turn {
    fn deref_mut(&mut self) -> &mut Scheduler {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.0 }
    }
}

impl Turn {
    /// A turn for a new thread, which may use it only to call [`Turn::take`].
    pub fn for_new_thread(&self) -> Turn {
        Turn(self.0)
    }

    /// Waits for the first turn of a new thread, which is simulated from then on.
    pub fn take(mut self, gate: &Gate) {
        gate.pass();
        self.report_any_failure();
        SCHEDULER.set(self.0);
    }

    fn count_step(&mut self) {
        let this = &mut **self;
        this.now += this.random.u64(1..=this.step_time);
        this.steps += 1;
        this.threads[this.current].steps += 1;
        this.digest =
            (this.digest.rotate_left(5) ^ this.now ^ this.current as u64).wrapping_mul(0x9e37_79b9);
        if this.steps == SLOW_STEPS {
            (this.step_time, this.stall_odds) = (2_000, this.stall_odds.max(10_000));
        } else if this.steps == MOST_STEPS {
            self.fail("the run does not end");
        }
        self.fire_timers();
    }

    /// Lets a little time pass, in which other threads may run.
    pub fn step(&mut self) {
        let this = &mut **self;
        if this.random.u32(..this.stall_odds) == 0 {
            let until = this.now + this.random.u64(..LONGEST_STALL);
            self.wait(Wait::Time, until);
        } else if this.random.u32(..this.switch_odds) == 0 {
            self.wait(Wait::Nothing, NEVER);
        } else {
            self.count_step();
        }
    }

    /// Lets other threads run until `wait` is over. It returns `false` if `until` came first.
    pub fn wait(&mut self, wait: Wait, until: Time) -> bool {
        let own = self.current;
        let thread = &mut self.threads[own];
        (thread.wait, thread.until, thread.has_timed_out) = (wait, until, false);
        self.count_step();
        match self.choose() {
            Some(next) => self.switch_to(next),
            None => self.fail("deadlock: every thread waits, and no timer is set"),
        }
        self.report_any_failure();
        self.threads[own].until = NEVER;
        !self.threads[own].has_timed_out
    }

    /// Ends this thread. It stays asleep, since a real exit would run beside the next turn.
    pub fn end_thread(&mut self) {
        let id = self.threads[self.current].id;
        self.wake(&Wait::Exit(id), usize::MAX);
        self.wait(Wait::Ended, NEVER);
    }

    fn switch_to(&mut self, next: usize) {
        let own = std::mem::replace(&mut self.current, next);
        let [own_gate, next_gate] = [own, next].map(|index| self.threads[index].gate);
        if own != next {
            next_gate.open();
            own_gate.pass();
        }
    }

    /// Ends the process, after each thread has said where it is.
    pub fn fail(&mut self, failure: &str) {
        say(failure);
        self.has_failed = true;
        self.report_any_failure();
    }

    fn report_any_failure(&mut self) {
        if self.has_failed {
            // SAFETY: the call has no conditions.
            let next = self.describe_thread().unwrap_or_else(|| unsafe { libc::_exit(1) });
            self.switch_to(next);
        }
    }
}
