//! Pooled stackful coroutines, each with a guard page.
//!
//! A fiber is resumed only by its reactor, never from another fiber. It is never dropped while a
//! job is on its stack: its waits fail instead, and the job returns.
#![allow(unsafe_code)]

use super::{Reactor, Task, scope, spans};
use crate::error::{Error, Result};
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::task::{Poll, Waker};

/// Idle fibers beyond this many give their stacks back.
const SPARE_FIBERS: usize = 1024;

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

/// The running fiber, and the waker that its resumer has lent it for this turn. Most jobs never
/// wait, so the first turn has none.
#[derive(Clone, Copy)]
struct Running {
    yielder: *const Yielder<*const Waker, Pause>,
    waker: *const Waker,
}

thread_local! {
    static RUNNING: Cell<Option<Running>> = const { Cell::new(None) };
}

/// Whether this code runs on a fiber.
#[inline(never)]
pub(super) fn is_running() -> bool {
    RUNNING.get().is_some()
}

/// The waker of the running fiber's task.
#[inline(never)]
pub(super) fn waker() -> Option<Waker> {
    if RUNNING.get()?.waker.is_null() {
        // The second turn follows at once.
        pause();
    }
    // SAFETY: the resumer borrows the waker until the fiber next pauses, which clears `RUNNING`.
    unsafe { RUNNING.get()?.waker.as_ref() }.cloned()
}

/// Lets the reactor go on until the running fiber's task is woken.
#[inline(never)]
pub(super) fn suspend() {
    spans::set_aside(|| scope::set_aside(pause));
}

fn pause() {
    let running = RUNNING.take().expect("only a fiber suspends");
    // SAFETY: the yielder lives at the bottom of the stack that we are on.
    let yielder = unsafe { &*running.yielder };
    let waker = yielder.suspend(Pause::Waiting);
    RUNNING.set(Some(Running { waker, ..running }));
}

pub(crate) struct Fiber<J> {
    coroutine: ManuallyDrop<Coroutine<*const Waker, Pause, ()>>,
    next_job: Rc<Cell<Option<J>>>,
    busy: bool,
}

impl<J: Job> Fiber<J> {
    #[cold]
    fn new(stack_bytes: usize) -> Result<Box<Fiber<J>>> {
        let stack = DefaultStack::new(stack_bytes)
            .map_err(|cause| Error::os("cannot allocate a stack", cause))?;
        let next_job = Rc::<Cell<Option<J>>>::default();
        let jobs = next_job.clone();
        let coroutine = Coroutine::with_stack(stack, move |yielder, mut waker| {
            while let Some(job) = jobs.take() {
                RUNNING.set(Some(Running { yielder, waker }));
                // Jobs catch the application's panics. This is for those in destructors.
                let _ = catch_unwind(AssertUnwindSafe(|| job.run()));
                RUNNING.set(None);
                waker = yielder.suspend(Pause::Finished);
            }
        });
        Ok(Box::new(Fiber { coroutine: ManuallyDrop::new(coroutine), next_job, busy: false }))
    }
}

impl<J> Fiber<J> {
    #[inline(always)]
    fn resume(&mut self, waker: Option<&Waker>) {
        let waker = waker.map_or(std::ptr::null(), std::ptr::from_ref);
        self.busy = matches!(self.coroutine.resume(waker), CoroutineResult::Yield(Pause::Waiting));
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

    /// Runs `job` now, until it finishes or waits. From then on it is a task of the reactor.
    #[inline(always)]
    pub fn start(self: &Rc<Self>, reactor: &Rc<Reactor>, mut fiber: Box<Fiber<J>>, job: J) {
        let label = job.label();
        // The fiber took its last job, so there is none to drop.
        std::mem::forget(fiber.next_job.replace(Some(job)));
        fiber.resume(None);
        match fiber.busy {
            true => self.adopt(reactor, fiber, label),
            false => self.give_back(fiber),
        }
    }

    #[inline(never)]
    fn adopt(self: &Rc<Self>, reactor: &Rc<Reactor>, mut fiber: Box<Fiber<J>>, label: J::Label) {
        reactor.start(|waker| {
            fiber.resume(Some(waker));
            if fiber.busy {
                return Some(self.clone().finish(reactor.clone(), fiber, label));
            }
            self.give_back(fiber);
            None
        });
    }

    fn finish(
        self: Rc<Self>,
        reactor: Rc<Reactor>,
        mut fiber: Box<Fiber<J>>,
        label: J::Label,
    ) -> Task {
        Box::pin(async move {
            poll_fn(|context| {
                fiber.resume(Some(context.waker()));
                reactor.overran(label);
                if fiber.busy { Poll::Pending } else { Poll::Ready(()) }
            })
            .await;
            self.give_back(fiber);
        })
    }
}
