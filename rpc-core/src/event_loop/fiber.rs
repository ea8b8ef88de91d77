//! Pooled stackful coroutines, each with a guard page.
//!
//! A fiber never leaves its thread. It is never freed while a job is on its stack: its waits fail
//! instead, and the job returns.
#![allow(unsafe_code)]

use super::stack::{self, Bounds};
use super::tasks::{Task, Tasks};
use super::{overflow, scope, spans};
use crate::error::{Error, Result, contain};
use crate::memory::pin_in_spare;
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::task::{Poll, Waker};

/// Idle fibers beyond this many give their stacks back.
const SPARE_FIBERS: usize = 1024;
const NO_STACK: &str = "cannot allocate a stack; see vm.max_map_count and `ulimit -v`";

/// What a fiber runs.
pub(crate) trait Job: 'static {
    /// What the log calls it.
    type Label: Display + Copy;

    fn label(&self) -> Self::Label;
    fn run(self);
}

enum Pause {
    Waiting,
    Finished,
}

/// What code on a fiber knows of it.
struct Shared {
    /// It lives at the base of the stack, and is set before the first job runs.
    yielder: Cell<*const Yielder<(), Pause>>,
    /// The waker that the resumer has lent for this turn. Most jobs never wait, so the first turn
    /// has none.
    waker: Cell<*const Waker>,
    bounds: Bounds,
}

thread_local! {
    /// The innermost fiber that is being resumed. Only a [`Resumed`] writes it.
    static RUNNING: Cell<*const Shared> = const { Cell::new(std::ptr::null()) };
}

/// Marks a fiber as running for as long as its resumer waits for it, however that ends.
struct Resumed {
    outer: *const Shared,
}

impl Drop for Resumed {
    #[inline(always)]
    fn drop(&mut self) {
        RUNNING.set(self.outer);
    }
}

#[inline(always)]
fn with_running<R>(access: impl FnOnce(&Shared) -> R) -> Option<R> {
    // SAFETY: a fiber is in the cell only while `resume` borrows it, and so this code runs on it.
    // If `access` suspends, the fiber is busy, and a busy fiber is never freed.
    unsafe { RUNNING.get().as_ref() }.map(access)
}

/// Whether this code runs on a fiber.
#[inline(never)]
pub(super) fn is_running() -> bool {
    !RUNNING.get().is_null()
}

/// The stack of the running fiber. A signal handler may call this.
#[inline(never)]
fn bounds() -> Option<Bounds> {
    with_running(|fiber| fiber.bounds)
}

/// The bytes of stack that are left to the caller, up to `wanted`, on whatever stack it runs.
pub fn stack_left(wanted: usize) -> usize {
    stack::left(bounds(), wanted)
}

/// The waker of the running fiber's task.
#[inline(never)]
pub(super) fn waker() -> Option<Waker> {
    with_running(|fiber| {
        if fiber.waker.get().is_null() {
            // The second turn follows at once.
            pause();
        }
        // SAFETY: every turn sets the waker, and its resumer borrows that until the turn ends.
        unsafe { fiber.waker.get().as_ref() }.cloned()
    })?
}

/// Lets the loop go on until the running fiber's task is woken.
#[inline(never)]
pub(super) fn suspend() {
    set_aside(pause);
}

/// Runs `switch` outside the call and the spans of the running fiber.
fn set_aside(switch: impl FnOnce()) {
    spans::set_aside(|| scope::set_aside(switch));
}

fn pause() {
    // SAFETY: the yielder lives at the base of the running fiber's stack.
    with_running(|fiber| unsafe { &*fiber.yielder.get() }.suspend(Pause::Waiting))
        .expect("only a fiber suspends");
}

pub(crate) struct Fiber<J> {
    coroutine: ManuallyDrop<Coroutine<(), Pause, ()>>,
    /// The coroutine holds this too, so it lasts as long as the stack.
    shared: Rc<Shared>,
    next_job: Rc<Cell<Option<J>>>,
    busy: bool,
}

impl<J: Job> Fiber<J> {
    #[cold]
    fn new(stack_bytes: usize) -> Result<Box<Fiber<J>>> {
        let stack = overflow::report_on_this_thread(bounds)
            .and_then(|()| DefaultStack::new(stack_bytes))
            .map_err(|cause| Error::os(NO_STACK, cause))?;
        let shared =
            Shared { yielder: Cell::default(), waker: Cell::default(), bounds: Bounds::of(&stack) };
        let (shared, next_job) = (Rc::new(shared), Rc::<Cell<Option<J>>>::default());
        let (own, jobs) = (shared.clone(), next_job.clone());
        let coroutine = Coroutine::with_stack(stack, move |yielder, ()| {
            own.yielder.set(yielder);
            while let Some(job) = jobs.take() {
                // Jobs catch the application's panics. This is for those in destructors.
                let _ = contain("a destructor", || job.run());
                yielder.suspend(Pause::Finished);
            }
        });
        Ok(Box::new(Fiber {
            coroutine: ManuallyDrop::new(coroutine),
            shared,
            next_job,
            busy: false,
        }))
    }
}

impl<J> Fiber<J> {
    #[inline(always)]
    fn resume(&mut self, waker: Option<&Waker>) {
        let shared = &*self.shared;
        shared.waker.set(waker.map_or(std::ptr::null(), std::ptr::from_ref));
        let resumed = Resumed { outer: RUNNING.replace(shared) };
        if resumed.outer.is_null() { self.switch() } else { self.switch_from_a_fiber() }
    }

    #[inline(always)]
    fn switch(&mut self) {
        self.busy = matches!(self.coroutine.resume(()), CoroutineResult::Yield(Pause::Waiting));
    }

    /// This fiber may outlive the outer one's call, so it must not see that.
    #[cold]
    fn switch_from_a_fiber(&mut self) {
        set_aside(|| self.switch());
    }
}

impl<J> Drop for Fiber<J> {
    fn drop(&mut self) {
        if !self.busy {
            // With no job, the loop ends.
            self.resume(None);
            // SAFETY: the coroutine is not used again.
            unsafe { ManuallyDrop::drop(&mut self.coroutine) };
        }
    }
}

pub(crate) struct FiberPool<J> {
    #[allow(clippy::vec_box)]
    spare: RefCell<Vec<Box<Fiber<J>>>>,
    stack_bytes: usize,
}

impl<J: Job> FiberPool<J> {
    pub fn new(stack_bytes: usize) -> Rc<FiberPool<J>> {
        Rc::new(FiberPool { spare: RefCell::default(), stack_bytes })
    }

    pub fn stack_bytes(&self) -> usize {
        self.stack_bytes
    }

    /// A fiber for [`FiberPool::start`].
    #[inline(always)]
    pub fn take(&self) -> Result<Box<Fiber<J>>> {
        let spare = self.spare.borrow_mut().pop();
        match spare {
            Some(fiber) => Ok(fiber),
            None => Fiber::new(self.stack_bytes),
        }
    }

    #[inline(always)]
    fn give_back(&self, fiber: Box<Fiber<J>>) {
        let mut spare = self.spare.borrow_mut();
        if spare.len() < SPARE_FIBERS {
            spare.push(fiber);
        }
    }

    /// Runs `job` now, until it finishes or waits. From then on it is a task of the loop.
    #[inline(always)]
    pub fn start(self: &Rc<Self>, tasks: &Rc<Tasks>, mut fiber: Box<Fiber<J>>, job: J) {
        let label = job.label();
        // The fiber took its last job, so there is none to drop.
        std::mem::forget(fiber.next_job.replace(Some(job)));
        fiber.resume(None);
        match fiber.busy {
            true => self.adopt(tasks, fiber, label),
            false => self.give_back(fiber),
        }
    }

    #[inline(never)]
    fn adopt(self: &Rc<Self>, tasks: &Rc<Tasks>, mut fiber: Box<Fiber<J>>, label: J::Label) {
        tasks.start(|waker| {
            fiber.resume(Some(waker));
            if fiber.busy {
                return Some(self.clone().finish(tasks.clone(), fiber, label));
            }
            self.give_back(fiber);
            None
        });
    }

    fn finish(self: Rc<Self>, tasks: Rc<Tasks>, mut fiber: Box<Fiber<J>>, label: J::Label) -> Task {
        pin_in_spare(async move {
            poll_fn(|context| {
                fiber.resume(Some(context.waker()));
                tasks.clock.overran(label);
                if fiber.busy { Poll::Pending } else { Poll::Ready(()) }
            })
            .await;
            self.give_back(fiber);
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Body = Box<dyn FnOnce()>;

    impl Job for Body {
        type Label = &'static str;

        fn label(&self) -> &'static str {
            "a test"
        }

        fn run(self) {
            self()
        }
    }

    fn run(fiber: &mut Fiber<Body>, body: impl FnOnce() + 'static) {
        fiber.next_job.set(Some(Box::new(body)));
        fiber.resume(None);
    }

    #[test]
    fn payload_whose_destructor_panics_leaves_the_fiber_usable() {
        struct Bomb;
        impl Drop for Bomb {
            fn drop(&mut self) {
                std::panic::resume_unwind(Box::new(Bomb));
            }
        }
        let mut fiber = Fiber::new(256 << 10).unwrap();
        run(&mut fiber, || drop(Bomb));
        assert!(!is_running() && !fiber.busy);
        run(&mut fiber, pause);
        assert!(!is_running() && fiber.busy);
        fiber.resume(None);
        assert!(!fiber.busy);
    }

    #[test]
    fn fiber_that_starts_another_stays_itself() {
        let (mut outer, seen) = (Fiber::new(256 << 10).unwrap(), Rc::new(RefCell::new(Vec::new())));
        let (own, log) = (Some(outer.shared.bounds), seen.clone());
        run(&mut outer, move || {
            let mut inner = Fiber::new(64 << 10).unwrap();
            run(&mut inner, suspend);
            log.borrow_mut().push((inner.busy, bounds()));
            suspend();
            inner.resume(None);
            log.borrow_mut().push((inner.busy, bounds()));
        });
        assert!(outer.busy && !is_running());
        outer.resume(None);
        assert!(!outer.busy && !is_running());
        assert_eq!(*seen.borrow(), [(true, own), (false, own)]);
    }

    #[test]
    fn stack_left_is_that_of_the_fiber() {
        let left = Rc::new(Cell::new(0));
        let seen = left.clone();
        run(&mut Fiber::new(32 << 10).unwrap(), move || seen.set(stack_left(1 << 20)));
        assert!((24 << 10..32 << 10).contains(&left.get()), "{left:?}");
    }
}
