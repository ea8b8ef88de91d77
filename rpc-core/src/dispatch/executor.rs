//! Places other than a receiver thread for handlers to run.

use crate::error::{Error, ErrorKind, Result, check_range, contain};
use crate::event_loop::{MakeTask, on_a_loop, wait};
use crate::thread::spawn_thread;
use std::fmt;
use std::sync::Arc;
use std::thread::JoinHandle;

type Job = Box<dyn FnOnce() + Send>;

/// Where handlers that block or compute for long can run, for `register_rpc_func_on`. Clones share
/// it. When it is full, calls fail as overloaded. Notifications queue up, each in one of its
/// connection's call slots, so their sender waits once those are taken.
#[derive(Clone)]
pub struct Executor(Arc<Kind>);

enum Kind {
    Threads(Threads),
    #[cfg(feature = "may")]
    May(Arc<May>),
    #[cfg(feature = "tokio")]
    Tokio(super::tokio_pool::TokioPool),
}

struct Threads {
    jobs: Option<crossbeam_channel::Sender<Job>>,
    queue: usize,
    threads: Vec<JoinHandle<()>>,
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.jobs = None;
        if !runs_handlers() {
            self.threads.drain(..).for_each(|thread| drop(thread.join()));
        }
    }
}

thread_local! {
    static IN_POOL: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether this thread runs handlers, and so must not wait for a thread that waits for them.
pub fn runs_handlers() -> bool {
    on_a_loop() || IN_POOL.get()
}

fn enter_pool() {
    IN_POOL.set(true);
}

fn full() -> Error {
    Error::new(ErrorKind::Overloaded, "the handler's executor is full")
}

impl Executor {
    /// `threads` threads (1 to 4,096), with room for `queue` more calls (1 to 1,048,576) to wait.
    /// They end when the last clone is dropped.
    pub fn thread_pool(threads: usize, queue: usize) -> Result<Executor> {
        check_range("the pool's thread count", threads, 1..=4096)?;
        check_range("the pool's queue", queue, 1..=1 << 20)?;
        let (jobs, queued) = crossbeam_channel::unbounded::<Job>();
        let mut pool = Threads { jobs: Some(jobs), queue, threads: Vec::new() };
        for index in 0..threads {
            let queued = queued.clone();
            let work = move || {
                enter_pool();
                for job in queued {
                    let _ = contain("a handler", job);
                }
            };
            pool.threads.push(spawn_thread(format_args!("pool-{index}"), work)?);
        }
        Ok(Executor(Arc::new(Kind::Threads(pool))))
    }

    /// The process-wide scheduler of the `may` crate, with at most `max_handlers` (1 to 1,048,576)
    /// of these handlers unfinished.
    ///
    /// # Safety
    /// `may` moves a coroutine to another thread when it yields. No handler that runs here may hold
    /// a reference to a thread-local, or a value that is not `Send`, across a wait, and each must fit
    /// `stack_size`.
    #[cfg(feature = "may")]
    #[allow(unsafe_code)]
    pub unsafe fn may(max_handlers: usize) -> Result<Executor> {
        check_range("max_handlers", max_handlers, 1..=1 << 20)?;
        crate::event_loop::scope::MAY_HANDLERS.store(true, std::sync::atomic::Ordering::Relaxed);
        // The scheduler's threads inherit the cores of the thread that starts it.
        let start = spawn_thread("may", || spawn_on_may(|| {}, 32 << 10))?;
        start.join().expect("a panic of `may` is contained")?;
        let may = May { limit: max_handlers, state: Default::default() };
        Ok(Executor(Arc::new(Kind::May(Arc::new(may)))))
    }

    /// The application's tokio runtime, with at most `max_handlers` (1 to 1,048,576) of these
    /// handlers unfinished.
    ///
    /// An `async` handler can use that runtime's timers, sockets and clients, and its future need not
    /// be `Send`: it is a local task on one of as many threads as the runtime has workers. A plain
    /// handler runs as by `spawn_blocking`.
    #[cfg(feature = "tokio")]
    pub fn tokio(runtime: &tokio::runtime::Handle, max_handlers: usize) -> Result<Executor> {
        check_range("max_handlers", max_handlers, 1..=1 << 20)?;
        super::tokio_pool::TokioPool::start(runtime, max_handlers, enter_pool)
            .map(|it| Executor(Kind::Tokio(it).into()))
    }

    /// Whether it runs `async` handlers side by side.
    #[doc(hidden)]
    pub fn runs_tasks(&self) -> bool {
        #[cfg(feature = "tokio")]
        if let Kind::Tokio(_) = &*self.0 {
            return true;
        }
        false
    }

    /// Runs `body` where it can use what this executor's handlers can.
    #[doc(hidden)]
    pub fn in_context<R>(&self, body: impl FnOnce() -> R) -> R {
        #[cfg(feature = "tokio")]
        let _entered =
            if let Kind::Tokio(pool) = &*self.0 { Some(pool.runtime.enter()) } else { None };
        body()
    }

    pub(super) fn spawn_task(
        &self,
        task: MakeTask,
        must_run: bool,
        stack_bytes: usize,
    ) -> Result<()> {
        #[cfg(feature = "tokio")]
        if let Kind::Tokio(pool) = &*self.0 {
            return pool.spawn(task, must_run).then_some(()).ok_or_else(full);
        }
        self.spawn(Box::new(|| drop(wait(task()))), must_run, stack_bytes)
    }

    /// A job that `must_run` is queued even past the limit.
    pub(super) fn spawn(&self, job: Job, must_run: bool, _stack_bytes: usize) -> Result<()> {
        match &*self.0 {
            Kind::Threads(pool) => {
                let jobs = pool.jobs.as_ref().filter(|jobs| must_run || jobs.len() < pool.queue);
                jobs.and_then(|jobs| jobs.send(job).ok()).ok_or_else(full)
            }
            #[cfg(feature = "may")]
            Kind::May(may) => may.spawn(job, must_run, _stack_bytes),
            #[cfg(feature = "tokio")]
            Kind::Tokio(_) => {
                let task = || -> crate::event_loop::Task {
                    Box::pin(super::tokio_pool::run_blocking(job))
                };
                self.spawn_task(Box::new(task), must_run, _stack_bytes)
            }
        }
    }
}

#[cfg(feature = "may")]
struct May {
    limit: usize,
    /// The coroutines that run, and the jobs that wait for one.
    state: parking_lot::Mutex<(usize, std::collections::VecDeque<Job>)>,
}

#[cfg(feature = "may")]
impl May {
    fn spawn(self: &Arc<Self>, job: Job, must_run: bool, stack_bytes: usize) -> Result<()> {
        let mut state = self.state.lock();
        if state.0 == self.limit {
            return must_run.then(|| state.1.push_back(job)).ok_or_else(full);
        }
        let this = self.clone();
        let work = move || {
            let jobs = std::iter::once(job).chain(std::iter::from_fn(|| this.next_job()));
            jobs.for_each(|job| drop(contain("a handler", job)));
        };
        spawn_on_may(work, stack_bytes).map(|()| state.0 += 1)
    }

    fn next_job(&self) -> Option<Job> {
        let (running, waiting) = &mut *self.state.lock();
        *running -= usize::from(waiting.is_empty());
        waiting.pop_front()
    }
}

#[cfg(feature = "may")]
#[allow(unsafe_code)]
fn spawn_on_may(work: impl FnOnce() + Send + 'static, stack_bytes: usize) -> Result<()> {
    // `may` counts in words, and an odd count makes it paint the whole stack.
    let builder =
        may::coroutine::Builder::new().stack_size((stack_bytes / size_of::<usize>()) & !1);
    // SAFETY: `may` asks that no thread-local is kept across a yield and that the stack suffices.
    // coverb's own code keeps none, and the caller of `Executor::may` vouches for the handlers.
    let spawn = || unsafe { builder.spawn(work) }.map(drop).map_err(Error::from);
    // It panics if it cannot map a stack.
    contain("starting a coroutine on `may`", spawn).flatten()
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").finish_non_exhaustive()
    }
}
