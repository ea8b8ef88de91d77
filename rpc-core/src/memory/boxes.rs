//! Boxes for futures, whose memory a thread uses again, so that an operation of several steps
//! allocates nothing in a steady run.
#![allow(unsafe_code)]

use std::alloc::{Layout, dealloc};
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll};

/// A program has few types of future in steady use, so two seldom meet in one list.
const LISTS: usize = 61;
/// The most that one list keeps.
const SPARE_BYTES: usize = 256 << 10;

/// Unused allocations of the global allocator, all with one layout.
struct List(Layout, Vec<NonNull<u8>>);

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: each was allocated with this layout, and only the list has it.
        self.1.iter().for_each(|it| unsafe { dealloc(it.as_ptr(), self.0) });
    }
}

thread_local! {
    static SPARE: RefCell<Vec<List>> = const { RefCell::new(Vec::new()) };
}

/// Runs `access` on this thread's list for `layout`, unless another layout is using that.
#[inline]
fn with_list<R>(
    layout: Layout,
    access: impl FnOnce(&mut Vec<NonNull<u8>>) -> Option<R>,
) -> Option<R> {
    let find = |lists: &RefCell<Vec<List>>| {
        let mut lists = lists.borrow_mut();
        if lists.is_empty() {
            lists.resize_with(LISTS, || List(layout, Vec::new()));
        }
        let list = &mut lists[layout.size() / 8 % LISTS];
        if list.1.is_empty() {
            list.0 = layout;
        }
        (list.0 == layout).then(|| access(&mut list.1))?
    };
    SPARE.try_with(find).ok().flatten()
}

// These two are not inlined: a `may` coroutine can change threads.
#[inline(never)]
fn take(layout: Layout) -> Option<NonNull<u8>> {
    with_list(layout, Vec::pop)
}

#[inline(never)]
fn keep(layout: Layout, memory: NonNull<u8>) -> bool {
    with_list(layout, |it| (it.len() * layout.size() < SPARE_BYTES).then(|| it.push(memory)))
        .is_some()
}

/// Like `Box::pin`, in memory that a [`Recycled`] has left if there is some.
#[inline]
pub(crate) fn pin_in_spare<T>(value: T) -> Pin<Box<T>> {
    let Some(memory) = take(Layout::new::<T>()).map(NonNull::cast::<T>) else {
        return Box::pin(value);
    };
    // SAFETY: the memory is unused, and comes from the global allocator with the layout of a `T`.
    Box::into_pin(unsafe {
        memory.write(value);
        Box::from_raw(memory.as_ptr())
    })
}

/// A box that leaves its memory to [`pin_in_spare`].
pub(crate) struct Recycled<T: ?Sized>(ManuallyDrop<Pin<Box<T>>>);

impl<T: ?Sized> Recycled<T> {
    pub fn new(value: Pin<Box<T>>) -> Recycled<T> {
        Recycled(ManuallyDrop::new(value))
    }

    pub fn as_mut(&mut self) -> Pin<&mut T> {
        self.0.as_mut()
    }
}

impl<F: Future + ?Sized> Future for Recycled<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        self.get_mut().as_mut().poll(context)
    }
}

impl<T: ?Sized> Drop for Recycled<T> {
    fn drop(&mut self) {
        let layout = Layout::for_value::<T>(&**self.0);
        // SAFETY: the box is not used again. Its value is dropped where it was pinned, before the
        // memory is kept or freed. A value without a size has no memory.
        unsafe {
            let value = Box::into_raw(Pin::into_inner_unchecked(ManuallyDrop::take(&mut self.0)));
            value.drop_in_place();
            if layout.size() > 0 && !keep(layout, NonNull::new_unchecked(value.cast())) {
                dealloc(value.cast(), layout);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::any::Any;
    use std::rc::Rc;

    #[test]
    fn value_is_dropped_and_its_memory_serves_only_its_own_layout() {
        #[repr(align(64))]
        struct Aligned([u64; 8]);
        let alive = Rc::new(());
        let first = pin_in_spare((alive.clone(), [0u64; 7]));
        let address = std::ptr::from_ref(&*first).addr();
        drop(Recycled::<dyn Any>::new(first));
        assert_eq!(Rc::strong_count(&alive), 1);
        let aligned = pin_in_spare(Aligned([1; 8]));
        assert!(std::ptr::from_ref(&*aligned).addr() != address && aligned.0 == [1; 8]);
        assert_eq!(std::ptr::from_ref(&*pin_in_spare([2u64; 8])).addr(), address);
    }
}
