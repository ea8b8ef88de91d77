//! Runs a [`Device`]: its lock, its thread, and what happens when a rule is broken.

use std::cell::RefCell;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::config::{Config, Pace};
use crate::device::Device;
use crate::fault::{Fault, Result, Rule};
use crate::schedule::Ticks;

/// While there is traffic the device thread naps on a timer, so that a post need not wake it.
const NAP: Duration = Duration::from_micros(30);
const TICKS_PER_NAP: Ticks = 64;
const IDLE_NAPS_BEFORE_SLEEP: u32 = 8;

static PROCESS: LazyLock<Arc<Host>> = LazyLock::new(|| {
    let config = Config::from_env().unwrap_or_else(|why| abort(&why));
    let Config { profile, pace, seed } = config;
    say(&format!("profile {}, pace {pace:?}, COVERB_MODEL_SEED={seed}", profile.name));
    Host::start(&config, OnViolation::Abort).0
});

thread_local! {
    static SANDBOX: RefCell<Option<Arc<Host>>> = const { RefCell::new(None) };
}

/// Runs `call` on this thread's device. An error is the errno to give the program.
pub(crate) fn with_device<T>(
    call: impl FnOnce(&mut Device) -> Result<T>,
) -> std::result::Result<T, c_int> {
    let sandbox = SANDBOX.try_with(|host| host.borrow().clone()).ok().flatten();
    sandbox.as_ref().unwrap_or_else(|| &PROCESS).call(call)
}

enum OnViolation {
    Abort,
    Record(Vec<Rule>),
}

#[derive(PartialEq)]
enum ThreadState {
    Awake,
    Asleep,
    Stopping,
}

struct State {
    device: Device,
    on_violation: OnViolation,
    thread: ThreadState,
}

impl State {
    fn report(&mut self, fault: Fault) -> c_int {
        match (fault, &mut self.on_violation) {
            (Fault::Errno(errno), _) => errno,
            (Fault::Violation { rule, detail }, OnViolation::Abort) => {
                abort(&format!("violation of rule: {rule}: {detail}"))
            }
            (Fault::Violation { rule, .. }, OnViolation::Record(rules)) => {
                rules.push(rule);
                libc::EINVAL
            }
        }
    }

    fn step(&mut self, horizon: Ticks) -> bool {
        self.device.step(horizon).unwrap_or_else(|fault| {
            self.report(fault);
            true
        })
    }
}

struct Host {
    state: Mutex<State>,
    wakeup: Condvar,
}

impl Host {
    fn start(config: &Config, on_violation: OnViolation) -> (Arc<Self>, Option<JoinHandle<()>>) {
        let state = State { device: Device::new(config), on_violation, thread: ThreadState::Awake };
        let host = Arc::new(Self { state: Mutex::new(state), wakeup: Condvar::new() });
        let thread = (config.pace == Pace::Delayed).then(|| {
            let host = Arc::clone(&host);
            thread::Builder::new()
                .name("device-model".into())
                .spawn(move || host.run_device_thread())
                .unwrap_or_else(|why| abort(&format!("cannot start the device thread: {why}")))
        });
        (host, thread)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|_| abort("the model panicked"))
    }

    fn call<T>(
        &self,
        call: impl FnOnce(&mut Device) -> Result<T>,
    ) -> std::result::Result<T, c_int> {
        let mut state = self.lock();
        let result = call(&mut state.device).map_err(|fault| state.report(fault));
        if state.device.pace == Pace::Instant {
            while state.step(Ticks::MAX) {}
        } else if state.thread == ThreadState::Asleep && !state.device.schedule.is_empty() {
            state.thread = ThreadState::Awake;
            drop(state);
            self.wakeup.notify_one();
        }
        result
    }

    fn run_device_thread(&self) {
        configure_device_thread();
        let mut idle_naps = 0;
        loop {
            let mut state = self.lock();
            idle_naps = if state.device.schedule.is_empty() { idle_naps + 1 } else { 0 };
            if state.thread == ThreadState::Stopping {
                return;
            }
            if idle_naps > IDLE_NAPS_BEFORE_SLEEP {
                state.thread = ThreadState::Asleep;
                drop(self.wakeup.wait_while(state, |state| state.thread == ThreadState::Asleep));
                idle_naps = 0;
                continue;
            }
            let horizon = state.device.schedule.now() + TICKS_PER_NAP;
            drop(state);
            // The lock is released between tasks, so that programs see work half done.
            while self.lock().step(horizon) {}
            thread::sleep(NAP);
        }
    }
}

/// Leaves signals to the program's own threads, and keeps the kernel from stretching naps.
fn configure_device_thread() {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set before it is read, and `prctl` takes no pointers.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
        libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong);
    }
}

/// Writes straight to the descriptor: a test harness would lose captured output in an abort.
fn say(text: &str) {
    let line = format!("device model: {text}\n");
    // SAFETY: the pointer and length describe `line`.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

fn abort(text: &str) -> ! {
    say(text);
    std::process::abort()
}

/// A private device for tests of the model. While it lives, this thread's calls into
/// [`ffi`](crate::ffi) reach it, and a violation is recorded and gives `EINVAL`.
pub struct Sandbox {
    host: Arc<Host>,
    thread: Option<JoinHandle<()>>,
    stays_on_this_thread: PhantomData<*const ()>,
}

impl Sandbox {
    /// Creates the device.
    ///
    /// # Panics
    /// If this thread already has a sandbox.
    pub fn new(config: Config) -> Self {
        assert!(SANDBOX.with_borrow(Option::is_none), "a thread has one sandbox at a time");
        let (host, thread) = Host::start(&config, OnViolation::Record(Vec::new()));
        SANDBOX.set(Some(Arc::clone(&host)));
        Self { host, thread, stays_on_this_thread: PhantomData }
    }

    /// Runs the device's next piece of work, and says whether there was one.
    pub fn step(&self) -> bool {
        self.host.lock().step(Ticks::MAX)
    }

    /// Runs the device until it has nothing left to do.
    pub fn settle(&self) {
        while self.step() {}
    }

    /// Takes the rules broken since the last call.
    pub fn take_violations(&self) -> Vec<Rule> {
        match &mut self.host.lock().on_violation {
            OnViolation::Record(rules) => std::mem::take(rules),
            OnViolation::Abort => unreachable!("a sandbox records its violations"),
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        SANDBOX.set(None);
        self.host.lock().thread = ThreadState::Stopping;
        self.host.wakeup.notify_one();
        if let Some(thread) = self.thread.take() {
            thread.join().expect("the device thread does not panic");
        }
    }
}
