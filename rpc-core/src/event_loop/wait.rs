//! Waiting for a future from code that is not `async`.

use super::handle::on_a_loop;
use super::park::Parker;
use super::{fiber, scope};
use crate::error::{Error, ErrorKind, Result};
use crate::time::Time;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

/// What a wait suspends.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Blocker {
    Fiber,
    #[cfg(feature = "may")]
    May,
    Thread,
}

/// Whether [`blocker`] would say [`Blocker::Thread`].
#[inline(always)]
pub(crate) fn is_plain_thread() -> bool {
    #[cfg(feature = "may")]
    if may::coroutine::is_coroutine() {
        return false;
    }
    !on_a_loop()
}

/// What a wait here would suspend, unless it would freeze a loop.
#[inline]
pub(crate) fn blocker() -> Result<Blocker> {
    if on_a_loop() {
        return match (fiber::is_running(), std::thread::panicking()) {
            (true, false) => Ok(Blocker::Fiber),
            (_, true) => Err(would_deadlock("while it unwinds from a panic")),
            (false, _) => Err(would_deadlock("outside a coroutine; in async code, use .await")),
        };
    }
    #[cfg(feature = "may")]
    if may::coroutine::is_coroutine() {
        return Ok(Blocker::May);
    }
    Ok(Blocker::Thread)
}

fn would_deadlock(when: &str) -> Error {
    Error::new(ErrorKind::WouldDeadlock, format!("a receiver thread or runtime cannot wait {when}"))
}

impl Blocker {
    /// The future is behind `dyn`, so that no address of a thread-local outlives a suspension.
    pub fn block_on<T>(self, mut future: Pin<&mut dyn Future<Output = T>>) -> T {
        let mut run = |waker: &std::task::Waker, suspend: &dyn Fn()| loop {
            match future.as_mut().poll(&mut Context::from_waker(waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => suspend(),
            }
        };
        match self {
            Blocker::Fiber => run(&fiber::waker().expect("this is a fiber"), &fiber::suspend),
            #[cfg(feature = "may")]
            Blocker::May => {
                use std::sync::atomic::{AtomicBool, Ordering::AcqRel};
                struct Unpark(may::sync::Blocker, AtomicBool);
                impl std::task::Wake for Unpark {
                    fn wake(self: std::sync::Arc<Self>) {
                        self.1.swap(true, AcqRel);
                        self.0.unpark();
                    }
                }
                let blocker =
                    std::sync::Arc::new(Unpark(may::sync::Blocker::new(false), false.into()));
                run(&blocker.clone().into(), &|| {
                    super::spans::set_aside(|| {
                        // A future that wakes itself means to let the others run.
                        if blocker.1.swap(false, AcqRel) {
                            may::coroutine::yield_now();
                        }
                        let _ = blocker.0.park(None);
                        blocker.1.swap(false, AcqRel);
                    })
                })
            }
            Blocker::Thread => Parker::with(|parker| {
                run(&parker.waker, &|| {
                    parker.park(Time::NEVER);
                    parker.take_wake();
                })
            }),
        }
    }
}

/// Runs `future`, unless the handler that waits for it is cancelled or its loop stops.
pub async fn interruptible<F: Future>(future: F) -> Result<F::Output> {
    let mut future = pin!(future);
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Ok(output)),
        Poll::Pending => scope::interruption(Some(context.waker()))
            .map_or(Poll::Pending, |it| Poll::Ready(Err(it))),
    })
    .await
}

/// Waits for any future, which any thread may wake.
///
/// In a handler or hook this suspends the coroutine, and its thread serves other calls. In a `may`
/// coroutine it parks that, and on a plain thread it blocks. It fails, and drops the future, if
/// the handler's call is cancelled or its deadline passes.
pub fn wait<F: IntoFuture>(future: F) -> Result<F::Output> {
    let outcome = blocker().and_then(|it| it.block_on(pin!(interruptible(future.into_future()))));
    // Nothing is known of what the future has done.
    outcome.map_err(|error| error.having_run(true))
}
