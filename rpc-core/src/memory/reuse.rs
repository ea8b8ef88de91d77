//! Boxes that a thread uses again, so that steady traffic allocates nothing.
//!
//! What a call carries is boxed because it changes hands many times. Moving a value of several
//! words just after writing it stalls the processor each time, and moving a pointer does not.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::thread::LocalKey;

/// The most that a thread keeps of each type.
const SPARE_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Node<T> {
    value: T,
    /// While it is spare: the next, and the bytes that this and all from there on keep.
    next: Option<Box<Node<T>>>,
    bytes: usize,
}

pub(crate) struct Spares<T>(Cell<Option<Box<Node<T>>>>);

impl<T> Spares<T> {
    pub const fn new() -> Spares<T> {
        Spares(Cell::new(None))
    }

    #[inline(always)]
    fn pop(&self) -> Option<Box<Node<T>>> {
        let mut first = self.0.take()?;
        self.refill(first.next.take());
        Some(first)
    }

    #[inline(always)]
    fn push(&self, mut node: Box<Node<T>>, bytes: usize) {
        let first = self.0.take();
        node.bytes = bytes + first.as_ref().map_or(0, |first| first.bytes);
        if node.bytes > SPARE_BYTES {
            return self.refill(first);
        }
        std::mem::forget(std::mem::replace(&mut node.next, first));
        self.refill(Some(node));
    }

    /// After a `take`, which left nothing to drop.
    #[inline(always)]
    fn refill(&self, first: Option<Box<Node<T>>>) {
        std::mem::forget(self.0.replace(first));
    }
}

impl<T> Drop for Spares<T> {
    /// One by one, since dropping the first would recurse through them all.
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

pub(crate) trait Reuse: Default + 'static {
    const SPARES: &'static LocalKey<Spares<Self>>;

    /// Lets go of all but empty capacity, and returns the bytes of that.
    fn reset(&mut self) -> usize;
}

/// It holds its box until it is dropped.
pub(crate) struct Reused<T: Reuse>(Option<Box<Node<T>>>);

// Thread-locals are reached only in these two, which are not inlined: a `may` coroutine can change
// threads, and a caller must not keep the address of one across that.
#[inline(never)]
fn take<T: Reuse>() -> Box<Node<T>> {
    #[cold]
    fn fresh<T: Default>() -> Box<Node<T>> {
        Box::default()
    }
    T::SPARES.try_with(Spares::pop).ok().flatten().unwrap_or_else(fresh)
}

#[inline(never)]
fn give_back<T: Reuse>(mut node: Box<Node<T>>) {
    let bytes = size_of::<Node<T>>() + node.value.reset();
    let _ = T::SPARES.try_with(|spares| spares.push(node, bytes));
}

impl<T: Reuse> Default for Reused<T> {
    #[inline(always)]
    fn default() -> Reused<T> {
        Reused(Some(take()))
    }
}

impl<T: Reuse> Drop for Reused<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(node) = self.0.take() {
            give_back(node);
        }
        // Tells the compiler that nothing is left to drop.
        std::mem::forget(self.0.take());
    }
}

impl<T: Reuse> Deref for Reused<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.as_ref().expect("the box is taken only when this is dropped").value
    }
}

impl<T: Reuse> DerefMut for Reused<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.as_mut().expect("the box is taken only when this is dropped").value
    }
}
