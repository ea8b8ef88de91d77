//! Keeps `tracing` spans with the coroutine that entered them. Subscribers track them by thread.

use tracing::Span;
use tracing::level_filters::LevelFilter;

/// A subscriber that never pops a span must not hang us.
const DEEPEST: usize = 64;

/// Whether any subscriber wants anything.
#[inline]
fn can_exist() -> bool {
    LevelFilter::current() != LevelFilter::OFF
}

/// The span that is entered now, if one is.
#[inline]
pub(crate) fn current_span() -> Option<Box<Span>> {
    can_exist().then(Span::current).filter(|it| !it.is_none()).map(Box::new)
}

/// Runs `suspension` outside every span that is entered now, and enters them again afterwards.
#[inline]
pub(super) fn set_aside<R>(suspension: impl FnOnce() -> R) -> R {
    if !can_exist() {
        return suspension();
    }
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
