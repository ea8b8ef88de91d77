//! An operation that is a future, whose steps are other operations.
//!
//! It knows nothing of them. It polls the future in a scope that says what has been done to it, and
//! each step that is polled there does the same to itself.

use crate::error::{Error, Result};
use crate::event_loop::scope::{self, Cancellation, Notes, Scope};
use crate::memory::{Recycled, pin_in_spare};
use crate::wire::Metadata;
use std::task::{Context, Poll};

pub(super) struct Steps<T> {
    future: Recycled<dyn Future<Output = Result<T>> + Send>,
    cancellation: Option<Box<Cancellation>>,
}

impl<T> Steps<T> {
    #[inline]
    pub fn new(future: impl Future<Output = Result<T>> + Send + 'static) -> Steps<T> {
        Steps { future: Recycled::new(pin_in_spare(future)), cancellation: None }
    }

    /// It takes effect at the next poll. The first error stands.
    pub fn cancel(&mut self, cancellation: Cancellation) {
        match &mut self.cancellation {
            Some(earlier) => earlier.aborts |= cancellation.aborts,
            None => self.cancellation = Some(cancellation.into()),
        }
    }

    /// The result comes with the metadata of the reply that it was made of. Unless the poll `waits`,
    /// it only looks.
    pub fn poll(&mut self, context: &mut Context<'_>, waits: bool) -> Poll<(Result<T>, Metadata)> {
        let notes = Notes::default();
        let poll = scope::with(|outer| {
            let cancellation = self.cancellation.as_deref().or(outer.cancellation);
            let scope = Scope { cancellation, notes: Some(&notes), ..*outer };
            let poll = scope.enter(|| self.future.as_mut().poll(context));
            if poll.is_pending() {
                outer.note_waiting();
                // A future that waits for something foreign would never see that it is to end.
                if !notes.is_waiting.get()
                    && (waits || cancellation.is_some())
                    && let Some(error) = scope.interruption(Some(context.waker()))
                {
                    return Poll::Ready(Err(error.having_run(true)));
                }
            }
            poll
        });
        poll.map(|result| (result.map_err(Error::of_operation), notes.metadata.take()))
    }
}
