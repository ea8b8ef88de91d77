//! Closing what is made of several connections.

use coverb_core::{DetachedOps, Error, ErrorKind, Op};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The detached operations of a channel or of rails, which its close lets finish.
#[derive(Default)]
pub(crate) struct Closing {
    pub detached: DetachedOps,
    has_begun: AtomicBool,
}

impl Closing {
    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Relaxed)
    }

    /// Refuses a new operation once a close has begun.
    pub fn check(&self) -> Result<(), Error> {
        if self.has_begun() { Err(closed()) } else { Ok(()) }
    }

    /// Runs `close_parts` after the last detached operation, even if the result is dropped. That
    /// fails with the first loss, or with the first failure of a part.
    pub fn close(&self, close_parts: impl Fn() -> Vec<Op<()>> + Clone + Send + 'static) -> Op<()> {
        self.has_begun.store(true, Relaxed);
        let (ended, idle, start) =
            (self.detached.close(), self.detached.idle(), close_parts.clone());
        let started = Op::new(async move { idle.await.map(|()| drop(start())) }).detach();
        Op::new(async move {
            let mut outcome = started.and(ended.await);
            if outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::Cancelled) {
                // Only the wait has ended, and the detached operations still need their connections.
                return outcome;
            }
            for close in close_parts() {
                outcome = outcome.and(close.await);
            }
            outcome
        })
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the channel is closed")
}
