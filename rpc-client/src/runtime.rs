//! A thread of the application's as an event loop.

use coverb_core::dispatch::{Service, Worker, end_spawned};
use coverb_core::event_loop::{EventLoop, Handle};
use coverb_core::settings::Settings;
use coverb_core::{Error, ErrorKind, PollMode, Pool, Result};
use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

/// Runs a client's coroutines and tasks on the calling thread, as a server runs its handlers.
///
/// Connections that are opened inside belong to that thread: it polls them in one loop, and their
/// operations cross no thread. [`spawn`](coverb_core::spawn) adds a coroutine, and
/// [`spawn_local`](coverb_core::event_loop::spawn_local) a task. For several cores, run one on each
/// of several threads.
#[derive(Clone)]
#[must_use]
pub struct Runtime {
    settings: Settings,
    core: Option<usize>,
}

impl Runtime {
    /// A runtime with the default settings.
    pub fn new() -> Runtime {
        Runtime { settings: Settings::new(Pool::default()), core: None }
    }

    /// Pins the thread to `core`, for good. Default: it keeps its cores.
    pub fn pin_to(self, core: usize) -> Runtime {
        Runtime { core: Some(core), ..self }
    }

    coverb_core::setters! { settings:
        /// What the thread does while it has nothing to do. Default: adaptive.
        poll_mode(mode: PollMode) => poll_mode = mode;
        /// The stack of each coroutine. Default 256 KiB; at least 32 KiB.
        stack_size(bytes: usize) => stack_bytes = bytes;
    }

    /// Runs `main` as a coroutine, and returns its result.
    ///
    /// When it has returned, the other coroutines are cancelled, and may clean up in a
    /// [`shield`](coverb_core::event_loop::shield). Once they have returned too, every task is
    /// dropped, the connections close in good order, and then this returns. It fails if one of them
    /// has lost a detached operation, and no close has said so.
    pub fn run<T: 'static>(self, main: impl FnOnce() -> Result<T> + 'static) -> Result<T> {
        self.settings.check()?;
        if EventLoop::current().is_some() {
            return Err(Error::new(
                ErrorKind::WouldDeadlock,
                "this thread runs a loop already; use coverb::spawn",
            ));
        }
        self.core.map_or(Ok(()), coverb_core::pin_this_thread)?;
        let (handle, outcome, mut worker) = (Handle::new()?, Rc::new(Cell::new(None)), None);
        let mut ended = None;
        EventLoop::run(handle.clone(), self.settings.poll_mode, |event_loop| {
            event_loop.start_adopting();
            ended = Some(event_loop.clone());
            let own = Worker::new(event_loop, Service::default().into(), &self.settings, 1);
            let (outcome, here) = (outcome.clone(), event_loop.clone());
            worker.insert(own).run_hook("the runtime's main coroutine", main, move |result| {
                outcome.set(Some(result.unwrap_or_else(|panic| Err(panic.having_run(true)))));
                let event_loop = here.clone();
                here.spawn(async move {
                    end_spawned().await;
                    // Their later steps may need the connections that end with the loop.
                    for detached in event_loop.adopted() {
                        let _ = detached.idle().await;
                    }
                    handle.stop();
                });
            });
        });
        let value = outcome.take().expect("the loop ends only after its main coroutine")?;
        let losses = ended.into_iter().flat_map(|event_loop| event_loop.take_losses());
        losses.map(|it| it.finish().wait()).fold(Ok(()), Result::and).map(|()| value)
    }

    /// Like [`Runtime::run`], for a future, which need not be `Send`.
    pub fn block_on<T: 'static>(
        self,
        main: impl Future<Output = Result<T>> + 'static,
    ) -> Result<T> {
        self.run(|| coverb_core::event_loop::wait(main)?)
    }
}

impl Default for Runtime {
    fn default() -> Runtime {
        Runtime::new()
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("core", &self.core).finish_non_exhaustive()
    }
}
