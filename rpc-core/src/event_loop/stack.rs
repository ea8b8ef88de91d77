//! Where a stack ends. Stacks grow down, towards a guard page that cannot be read.
#![allow(unsafe_code)]

use corosensei::stack::{DefaultStack, Stack};
use rustix::param::page_size;
use std::mem::MaybeUninit;

/// The usable addresses of a stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Bounds {
    pub floor: usize,
    pub top: usize,
}

impl Bounds {
    pub fn of(stack: &DefaultStack) -> Bounds {
        Bounds { floor: stack.limit().get() + page_size(), top: stack.base().get() }
    }

    fn of_this_thread() -> Option<Bounds> {
        let (mut attributes, mut floor, mut len) = (MaybeUninit::uninit(), std::ptr::null_mut(), 0);
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are read and destroyed only if they were filled in.
        unsafe {
            if libc::pthread_getattr_np(libc::pthread_self(), attributes) != 0 {
                return None;
            }
            libc::pthread_attr_getstack(attributes, &mut floor, &mut len);
            libc::pthread_attr_destroy(attributes);
        }
        Some(Bounds { floor: floor.addr(), top: floor.addr() + len })
    }
}

thread_local! {
    static OF_THREAD: Option<Bounds> = Bounds::of_this_thread();
}

/// The bytes of stack below the caller, up to `wanted`. The caller may be on `fiber`.
///
/// It is not inlined, since a `may` coroutine must not keep the address of a thread-local.
#[inline(never)]
pub(super) fn left(fiber: Option<Bounds>, wanted: usize) -> usize {
    let here = (&raw const wanted).addr();
    let is_here = |bounds: &Bounds| (bounds.floor..bounds.top).contains(&here);
    let floor = match fiber.filter(is_here).or_else(|| OF_THREAD.with(|it| it.filter(is_here))) {
        Some(bounds) => bounds.floor,
        // `may` does not say where its stacks are, so look for the guard page.
        None => {
            let mut floor = here & !(page_size() - 1);
            while here - floor < wanted && is_readable(floor - page_size()) {
                floor -= page_size();
            }
            floor
        }
    };
    wanted.min(here - floor)
}

fn is_readable(address: usize) -> bool {
    const NO_OPERATION: libc::c_long = -1;
    const MASK_BYTES: usize = 8;
    // SAFETY: the kernel reads a signal mask there, or fails to, and then refuses the operation.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, NO_OPERATION, address, 0usize, MASK_BYTES) };
    std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: usize = 256 << 10;

    fn measure() {
        let all = left(None, usize::MAX);
        assert!((BYTES - (32 << 10)..=BYTES).contains(&all), "{all}");
        assert_eq!(left(None, 10_000), 10_000);
    }

    #[test]
    fn thread_knows_what_is_left() {
        std::thread::Builder::new().stack_size(BYTES).spawn(measure).unwrap().join().unwrap();
    }

    #[test]
    fn foreign_stack_ends_at_its_guard_page() {
        corosensei::on_stack(DefaultStack::new(BYTES).unwrap(), measure);
    }
}
