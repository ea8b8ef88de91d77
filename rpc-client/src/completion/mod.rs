//! Many operations, on any connections, collected one by one as they end.
//!
//! Each entry has a waker of its own, so collecting one costs the same however many are pending.

mod outcome;
mod submission;

pub use outcome::{Completion, CompletionKind, Outcome};
pub use submission::Submission;

use coverb_core::event_loop::{sleep_until, wait};
use coverb_core::{Error, ErrorKind, Op, Result, Time, check_range};
use futures_lite::future::or;
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

const DEFAULT_LIMIT: usize = 65_536;

/// For programs built around an event loop: submit operations on any connections, each with a
/// tag, and wait for whichever ends next.
///
/// Every operation that is submitted yields exactly one [`Completion`], even if it fails at once.
/// Dropping the set cancels what is still in it.
pub struct CompletionSet<Tag = u64> {
    entries: FuturesUnordered<Entry<Tag>>,
    limit: usize,
}

impl<Tag> CompletionSet<Tag> {
    /// An empty set that holds up to 65,536 operations.
    pub fn new() -> Self {
        CompletionSet { entries: FuturesUnordered::new(), limit: DEFAULT_LIMIT }
    }

    /// An empty set that holds up to `limit` operations: 1 to 16,777,216.
    pub fn with_limit(limit: usize) -> Result<Self> {
        check_range("a completion set's limit", limit, 1..=1 << 24)?;
        Ok(CompletionSet { limit, ..Self::new() })
    }

    /// The operations that have been submitted and not yet collected.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there is nothing to collect.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Makes room for one operation, as in `set.submit(tag)?.add(kind, conn.call(1, "ping"))`. Tags
    /// need not be unique.
    ///
    /// If the set is at its limit, this fails with [`ErrorKind::Overloaded`]. In the line above
    /// the call has then not been started, so nothing was sent and no buffer was given up.
    pub fn submit(&mut self, tag: Tag) -> Result<Submission<'_, Tag>> {
        if self.len() >= self.limit {
            let fault = format!("the completion set holds {} operations already", self.limit);
            return Err(Error::new(ErrorKind::Overloaded, fault));
        }
        Ok(Submission { set: self, tag })
    }

    /// Waits for the next operation to end. The result is `None` only if the set is empty. A
    /// timeout of zero only looks, and `None` waits without one.
    ///
    /// The operations' own failures are in their completions. This fails with
    /// [`ErrorKind::DeadlineExceeded`] once `timeout` has passed, which cancels nothing; and where it
    /// cannot wait: in a handler whose call has ended, or in `async` code on a receiver thread.
    pub fn wait(
        &mut self,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Option<Completion<Tag>>> {
        let Some(timeout) = timeout.into() else { return wait(self.next_completion()) };
        let deadline = Time::now().after(timeout);
        let late = || {
            Error::new(
                ErrorKind::DeadlineExceeded,
                format!("no operation of the set ended within {timeout:?}"),
            )
        };
        let expiry = async { sleep_until(deadline, false).await.and_then(|()| Err(late())) };
        wait(or(async { Ok(self.next_completion().await) }, expiry))?
    }

    /// Like [`CompletionSet::wait`] without a timeout, for `async` code.
    ///
    /// # Cancel safety
    /// Dropping the future loses no completion and cancels no operation.
    pub async fn next_completion(&mut self) -> Option<Completion<Tag>> {
        self.entries.next().await
    }
}

impl<Tag> Default for CompletionSet<Tag> {
    fn default() -> Self {
        Self::new()
    }
}

impl<Tag> fmt::Debug for CompletionSet<Tag> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionSet({} of {})", self.len(), self.limit)
    }
}

struct Entry<Tag> {
    /// `None` once the operation has ended.
    tag: Option<Tag>,
    kind: CompletionKind,
    op: Op<Outcome>,
}

impl<Tag> Unpin for Entry<Tag> {}

impl<Tag> Future for Entry<Tag> {
    type Output = Completion<Tag>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Completion<Tag>> {
        Pin::new(&mut self.op).poll(context).map(|result| Completion {
            tag: self.tag.take().expect("an entry ends once"),
            kind: self.kind,
            bytes: result.as_ref().map_or_else(Error::bytes_done, Outcome::bytes),
            result,
        })
    }
}
