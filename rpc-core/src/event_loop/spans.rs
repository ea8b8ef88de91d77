//! Keeps `tracing` spans with the coroutine that entered them. Subscribers track them by thread.

use tracing::Span;

/// A subscriber that never pops a span must not hang us.
const DEEPEST: usize = 64;

/// Runs `suspension` outside every span that is entered now, and enters them again afterwards.
#[inline]
pub(super) fn set_aside<R>(suspension: impl FnOnce() -> R) -> R {
    let mut left = Vec::new();
    while left.len() < DEEPEST {
        let span = Span::current();
        if span.with_subscriber(|(id, subscriber)| subscriber.exit(id)).is_none() {
            break;
        }
        left.push(span);
    }
    let result = suspension();
    for span in left.iter().rev() {
        span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
    }
    result
}
