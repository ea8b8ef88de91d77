//! Waiting for time to pass.

use super::Op;
use crate::error::Result;
use crate::event_loop::{interruptible, scope, sleep_until};
use crate::session::timed_out;
use crate::time::Time;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

/// Ends after `duration`, to within a microsecond or so on a receiver thread that has the time.
/// In a handler it fails if the call is cancelled or its deadline passes.
pub fn sleep(duration: Duration) -> Op<()> {
    Op::new(sleep_until(Time::now().after(duration), true))
}

/// Lets everything else that is ready on this thread run first. In a handler it fails if the call
/// has been cancelled or its deadline has passed.
pub fn yield_now() -> Op<()> {
    Op::new(yielding())
}

pub(crate) fn yielding() -> impl Future<Output = Result<()>> {
    let mut yielded = false;
    poll_fn(move |context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(scope::interruption(None).map_or(Ok(()), Err));
        }
        scope::with(|scope| scope.note_waiting());
        context.waker().wake_by_ref();
        Poll::Pending
    })
}

/// Runs `future` until `deadline`, unless the handler that waits for it is cancelled.
pub async fn within<T>(deadline: Time, future: impl Future<Output = T>) -> Result<T> {
    let expiry = async {
        sleep_until(deadline, false).await?;
        Err(timed_out())
    };
    futures_lite::future::or(interruptible(future), expiry).await
}
