//! How an operation gets into a completion set.

use super::{CompletionKind, CompletionSet, Entry, Outcome};
use coverb_core::Op;
use std::fmt;

/// Room for one operation in a [`CompletionSet`], from [`CompletionSet::submit`].
///
/// The operation keeps the deadline and the ordering that it has outside a set.
#[must_use = "the set gets no operation until `add` or `other` is called"]
pub struct Submission<'set, Tag> {
    pub(super) set: &'set mut CompletionSet<Tag>,
    pub(super) tag: Tag,
}

impl<Tag> Submission<'_, Tag> {
    /// Takes over `op`. Its completion carries `kind`, and its value as an [`Outcome`].
    pub fn add<T: Into<Outcome> + Send + 'static>(self, kind: CompletionKind, op: Op<T>) {
        self.push(kind, op, T::into);
    }

    /// Takes over an operation whose value has no [`Outcome`] of its own, such as a typed call or
    /// [`Connection::closed`](coverb_core::Connection::closed). The outcome is [`Outcome::Other`],
    /// which holds a `T`.
    pub fn other<T: Send + 'static>(self, op: Op<T>) {
        self.push(CompletionKind::Other, op, |value| Outcome::Other(Box::new(value)));
    }

    fn push<T: Send + 'static>(self, kind: CompletionKind, op: Op<T>, wrap: fn(T) -> Outcome) {
        let op = Op::new(async move { op.await.map(wrap) });
        self.set.entries.push(Entry { tag: Some(self.tag), kind, op });
    }
}

impl<Tag> fmt::Debug for Submission<'_, Tag> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submission").finish_non_exhaustive()
    }
}
