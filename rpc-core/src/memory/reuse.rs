//! Boxes that a thread uses again, so that steady traffic allocates nothing.
//!
//! What a call carries is boxed because it changes hands many times. Moving a value of several
//! words just after writing it stalls the processor each time, and moving a pointer does not.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::thread::LocalKey;

/// The most that a thread keeps of each type.
const SPARE_BYTES: usize = 1 << 20;

pub(crate) struct Spares<T> {
    #[allow(clippy::vec_box)]
    boxes: Vec<(Box<T>, usize)>,
    bytes: usize,
}

impl<T> Spares<T> {
    pub const fn new() -> RefCell<Spares<T>> {
        RefCell::new(Spares { boxes: Vec::new(), bytes: 0 })
    }
}

pub(crate) trait Reuse: Default + 'static {
    const SPARES: &'static LocalKey<RefCell<Spares<Self>>>;

    /// Lets go of all but empty capacity, and returns the bytes of that.
    fn reset(&mut self) -> usize;
}

/// It holds its box until it is dropped.
pub(crate) struct Reused<T: Reuse>(Option<Box<T>>);

impl<T: Reuse> Default for Reused<T> {
    // Not inlined, here and below: a `may` coroutine can change threads, and a caller must not
    // keep the address of a thread-local across that.
    #[inline(never)]
    fn default() -> Reused<T> {
        let spare = T::SPARES.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            let (spare, bytes) = spares.boxes.pop()?;
            spares.bytes -= bytes;
            Some(spare)
        });
        Reused(Some(spare.ok().flatten().unwrap_or_default()))
    }
}

impl<T: Reuse> Drop for Reused<T> {
    #[inline(never)]
    fn drop(&mut self) {
        let Some(mut spare) = self.0.take() else { return };
        let bytes = size_of::<T>() + spare.reset();
        let _ = T::SPARES.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.bytes + bytes <= SPARE_BYTES {
                spares.bytes += bytes;
                spares.boxes.push((spare, bytes));
            }
        });
    }
}

impl<T: Reuse> Deref for Reused<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("the box is taken only when this is dropped")
    }
}

impl<T: Reuse> DerefMut for Reused<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("the box is taken only when this is dropped")
    }
}
