//! Values that belong to the process that made them.

use crate::error::{Failure, Outcome};
use coverb::{CloseReason, Error};
use coverb_core::{forks, forks_so_far};
use pyo3::prelude::*;

/// A value that a forked child neither uses nor drops. Its locks may have been held, at the fork, by
/// threads that the child does not have.
pub struct Local<T> {
    value: Option<T>,
    forks: u32,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Local<T> {
        Local { value: Some(value), forks: forks_so_far() }
    }

    pub fn get(&self) -> Outcome<&T> {
        self.own().ok_or_else(|| inherited(false))
    }

    /// Like `get`, for an operation, which goes on in the parent.
    pub fn get_submitted(&self) -> Outcome<&T> {
        self.own().ok_or_else(|| inherited(true))
    }

    fn own(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.forks == forks())
    }
}

#[cold]
fn inherited(may_have_run: bool) -> Failure {
    let cause = "this object belongs to the parent of this forked process; make a new one here";
    Error::closed(&CloseReason::Lost(cause.into())).having_run(may_have_run).into()
}

/// Waits for detached operations and reports the lost ones, for a process that ends by `os._exit`.
#[pyfunction]
pub fn finish_at_exit(py: Python<'_>) {
    py.detach(|| coverb_core::finish_at_exit());
}

/// Whether the interpreter is ending, so that the program runs no more code of its own.
#[allow(unsafe_code)]
pub fn is_exiting() -> bool {
    // SAFETY: this only reads a flag, and may be called at any time.
    unsafe { pyo3::ffi::Py_IsInitialized() == 0 }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.forks != forks() {
            std::mem::forget(self.value.take());
        }
    }
}
