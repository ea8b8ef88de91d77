//! Places other than a receiver thread for handlers to run.

use crate::error::{Error, ErrorKind, Result, check_range};
use crate::reactor::Reactor;
use std::fmt;
use std::sync::Arc;
use std::thread::JoinHandle;

type Job = Box<dyn FnOnce() + Send>;

/// Where handlers that block or compute for long can run, for `register_rpc_func_on`. Clones share
/// it. When it is full, calls fail as overloaded and notifications are logged and dropped.
#[derive(Clone)]
pub struct Executor(Arc<Kind>);

enum Kind {
    Threads(Threads),
    #[cfg(feature = "may")]
    May {
        running: Arc<()>,
        limit: usize,
    },
}

struct Threads {
    jobs: async_channel::Sender<Job>,
    threads: Vec<JoinHandle<()>>,
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.jobs.close();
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
    Reactor::is_here() || IN_POOL.get()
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
        let (jobs, queued) = async_channel::bounded::<Job>(queue);
        let mut pool = Threads { jobs, threads: Vec::new() };
        for index in 0..threads {
            let queued = queued.clone();
            let work = move || {
                IN_POOL.set(true);
                while let Ok(job) = queued.recv_blocking() {
                    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job));
                }
            };
            pool.threads.push(
                std::thread::Builder::new().name(format!("coverb-pool-{index}")).spawn(work)?,
            );
        }
        Ok(Executor(Arc::new(Kind::Threads(pool))))
    }

    /// The process-wide scheduler of the `may` crate, with at most `max_handlers` (1 to 1,048,576)
    /// of these handlers unfinished.
    ///
    /// `may` moves a coroutine to another thread when it yields, so such a handler must keep no
    /// thread-local across a wait, and it must fit `stack_size`. coverb cannot check either. The
    /// scheduler's threads inherit the pinning of the thread that starts it, which this may do.
    #[cfg(feature = "may")]
    pub fn may(max_handlers: usize) -> Result<Executor> {
        check_range("max_handlers", max_handlers, 1..=1 << 20)?;
        crate::reactor::scope::MAY_HANDLERS.store(true, std::sync::atomic::Ordering::Relaxed);
        spawn_on_may(Box::new(|| {}), 32 << 10)?;
        Ok(Executor(Arc::new(Kind::May { running: Arc::new(()), limit: max_handlers })))
    }

    pub(super) fn spawn(&self, job: Job, _stack_bytes: usize) -> Result<()> {
        match &*self.0 {
            Kind::Threads(pool) => pool.jobs.try_send(job).map_err(|_| full()),
            #[cfg(feature = "may")]
            Kind::May { running, limit } => {
                let counted = running.clone();
                if Arc::strong_count(&counted) - 1 > *limit {
                    return Err(full());
                }
                let job = move || {
                    job();
                    drop(counted);
                };
                spawn_on_may(Box::new(job), _stack_bytes)
            }
        }
    }
}

#[cfg(feature = "may")]
#[allow(unsafe_code)]
fn spawn_on_may(job: Job, stack_bytes: usize) -> Result<()> {
    // `may` counts in words, and an odd count makes it paint the whole stack.
    let builder =
        may::coroutine::Builder::new().stack_size((stack_bytes / size_of::<usize>()) & !1);
    // SAFETY: `may` asks that no thread-local is kept across a yield and that the stack suffices.
    // coverb's own code keeps none, and `Executor::may` passes both duties on to the application.
    unsafe { builder.spawn(job) }.map(drop).map_err(Error::from)
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").finish_non_exhaustive()
    }
}
