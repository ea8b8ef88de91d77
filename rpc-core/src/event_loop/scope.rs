//! The call on whose behalf code runs. Its deadline and cancellation reach whatever that code waits
//! for, without being passed along.
//!
//! A `may` coroutine can change threads, and its code must not keep the address of a thread-local
//! across that. So reading the cell is never inlined, and writing it is not once such a coroutine may.
#![allow(unsafe_code)]

use super::handle::is_stopping;
use crate::error::{Error, ErrorKind};
use crate::time::Time;
use crate::wire::Metadata;
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Waker;

pub(crate) trait Scope {
    fn deadline(&self) -> Time;
    /// Why the call has ended, if it has. Otherwise `waker` is woken when it does.
    fn ending(&self, waker: Option<&Waker>) -> Option<Error>;
    /// The metadata that passes on to nested calls.
    fn forwarded(&self) -> Metadata {
        Metadata::new()
    }
    /// Whether operations that are waited for here lose the deadline that they inherited.
    fn shields(&self) -> bool {
        false
    }
    /// Whether they are the steps of a detached operation.
    fn detaches(&self) -> bool {
        false
    }
    /// A token that keeps an `async` handler from being dropped when its call ends.
    fn keep_running(&self) -> Option<Arc<()>> {
        None
    }
}

/// It holds the scope around it, which is further down the same stack.
struct Shield(Current);

impl Scope for Shield {
    fn forwarded(&self) -> Metadata {
        within(self.0, forwarded)
    }

    fn detaches(&self) -> bool {
        within(self.0, is_detached)
    }

    fn deadline(&self) -> Time {
        Time::NEVER
    }

    fn ending(&self, _: Option<&Waker>) -> Option<Error> {
        None
    }

    fn shields(&self) -> bool {
        true
    }
}

/// That of a detached operation of several steps.
pub(crate) struct Detached;

impl Scope for Detached {
    fn deadline(&self) -> Time {
        Time::NEVER
    }

    fn ending(&self, _: Option<&Waker>) -> Option<Error> {
        None
    }

    fn shields(&self) -> bool {
        true
    }

    fn detaches(&self) -> bool {
        true
    }
}

/// Whether this code takes a step of a detached operation.
pub fn is_detached() -> bool {
    ask(|scope| scope.detaches()).unwrap_or(false)
}

/// Runs `work` free of the deadline and the cancellation of the call that this handler serves, as
/// cleaning up must. Its operations have their connection's own timeout. A shutdown still ends them,
/// while a runtime waits for its coroutines' before it ends.
pub fn shield<R>(work: impl FnOnce() -> R) -> R {
    enter_anywhere(&Shield(current()), work)
}

/// Like [`shield`], for `async` code. Start the operations inside `work`.
pub async fn shield_async<F: IntoFuture>(work: F) -> F::Output {
    let mut work = std::pin::pin!(work.into_future());
    let _token = ask(|scope| scope.keep_running());
    std::future::poll_fn(|context| shield(|| work.as_mut().poll(context))).await
}

pub(crate) fn is_shielded() -> bool {
    ask(|scope| scope.shields()).unwrap_or(false)
}

#[derive(Clone, Copy)]
struct Current(Option<NonNull<dyn Scope>>);

// SAFETY: only the coroutine that entered a scope reads it, on whichever thread that runs.
unsafe impl Send for Current {}

thread_local! {
    static OF_THREAD: Cell<Current> = const { Cell::new(Current(None)) };
}

#[cfg(feature = "may")]
may::coroutine_local!(static OF_COROUTINE: Cell<Current> = Cell::new(Current(None)));

/// Set once a scope may be entered on `may`, so that other programs skip the question.
#[cfg(feature = "may")]
pub(crate) static MAY_HANDLERS: std::sync::atomic::AtomicBool =
    std::sync::atomic::AtomicBool::new(false);

#[inline(always)]
fn with_cell<R>(access: impl FnOnce(&Cell<Current>) -> R) -> R {
    #[cfg(feature = "may")]
    if MAY_HANDLERS.load(std::sync::atomic::Ordering::Relaxed) {
        return with_either_cell(access);
    }
    OF_THREAD.with(access)
}

#[cfg(feature = "may")]
#[inline(never)]
fn with_either_cell<R>(access: impl FnOnce(&Cell<Current>) -> R) -> R {
    if may::coroutine::is_coroutine() { OF_COROUTINE.with(access) } else { OF_THREAD.with(access) }
}

#[inline(always)]
fn replace(scope: Current) -> Current {
    with_cell(|cell| cell.replace(scope))
}

#[inline(never)]
fn current() -> Current {
    with_cell(Cell::get)
}

#[inline]
fn within<R>(scope: Current, body: impl FnOnce() -> R) -> R {
    struct Restore(Current);
    impl Drop for Restore {
        fn drop(&mut self) {
            replace(self.0);
        }
    }
    let _restore = Restore(replace(scope));
    body()
}

/// Runs `body` on behalf of `scope`.
#[inline]
pub(crate) fn enter<'a, R>(scope: &'a (dyn Scope + 'a), body: impl FnOnce() -> R) -> R {
    // SAFETY: this only erases the lifetime. The pointer is gone from the cell when `body` ends, and
    // a fiber takes it out while it is suspended.
    let erased =
        unsafe { std::mem::transmute::<NonNull<dyn Scope + 'a>, NonNull<dyn Scope>>(scope.into()) };
    within(Current(Some(erased)), body)
}

/// Like [`enter`], where the caller may be a `may` coroutine of the application's.
pub(crate) fn enter_anywhere<'a, R>(scope: &'a (dyn Scope + 'a), body: impl FnOnce() -> R) -> R {
    #[cfg(feature = "may")]
    if may::coroutine::is_coroutine() {
        MAY_HANDLERS.store(true, std::sync::atomic::Ordering::Relaxed);
    }
    enter(scope, body)
}

/// Runs `body` on nobody's behalf.
#[inline]
pub(crate) fn set_aside<R>(body: impl FnOnce() -> R) -> R {
    within(Current(None), body)
}

#[inline]
fn ask<R>(question: impl FnOnce(&dyn Scope) -> R) -> Option<R> {
    // SAFETY: a scope is in the cell only while `enter` borrows it further down this stack.
    current().0.map(|scope| question(unsafe { scope.as_ref() }))
}

/// Whether this code runs on nobody's behalf.
#[inline(always)]
pub(crate) fn is_empty() -> bool {
    current().0.is_none()
}

/// The metadata that new calls inherit.
pub fn forwarded() -> Metadata {
    ask(|scope| scope.forwarded()).unwrap_or_default()
}

/// The deadline that new operations inherit.
#[inline]
pub(crate) fn deadline() -> Time {
    ask(|scope| scope.deadline()).unwrap_or(Time::NEVER)
}

/// Why a wait should end early, if so. Otherwise `waker` is woken when that changes.
pub(crate) fn interruption(waker: Option<&Waker>) -> Option<Error> {
    if is_stopping() {
        return Some(Error::new(
            ErrorKind::Cancelled,
            "the server has shut down, or the runtime has ended",
        ));
    }
    ask(|scope| scope.ending(waker)).flatten()
}
