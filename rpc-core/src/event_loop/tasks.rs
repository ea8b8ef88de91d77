//! The futures that a loop runs. They never leave its thread.

use super::clock::LoopClock;
use super::handle::{Handle, Woken};
use crate::error::contain;
use crate::memory::Recycled;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Waker};

/// One that runs for each call is made by [`pin_in_spare`](crate::memory::pin_in_spare).
pub(crate) type Task = Pin<Box<dyn Future<Output = ()>>>;

thread_local! {
    static TASKS_FOLLOW: Cell<bool> = const { Cell::new(false) };
}

/// Whether this is a task of a loop, which runs others after it in the same round.
#[inline(never)]
pub(crate) fn tasks_follow() -> bool {
    TASKS_FOLLOW.get()
}

/// Slots are reused with their wakers, so starting a task allocates nothing.
struct TaskSlot {
    key: usize,
    waker: Waker,
    task: Option<Recycled<dyn Future<Output = ()>>>,
}

#[derive(Default)]
struct Slots {
    /// Those whose task waits or is ready, by key.
    parked: Vec<Option<Box<TaskSlot>>>,
    queued: Vec<bool>,
    ready: VecDeque<usize>,
    #[allow(clippy::vec_box)]
    vacant: Vec<Box<TaskSlot>>,
}

impl Slots {
    #[inline(always)]
    fn put_back(&mut self, slot: Box<TaskSlot>) {
        match (slot.key, slot.task.is_some()) {
            (key, true) => self.parked[key] = Some(slot),
            (_, false) => self.vacant.push(slot),
        }
    }
}

pub(crate) struct Tasks {
    handle: Handle,
    pub clock: LoopClock,
    slots: RefCell<Slots>,
}

impl Tasks {
    pub(super) fn new(handle: &Handle) -> Tasks {
        Tasks {
            handle: handle.clone(),
            clock: LoopClock::new(handle.clone()),
            slots: RefCell::default(),
        }
    }

    /// Runs the first turn of a new task now. `begin` returns the task unless it has finished.
    #[inline(always)]
    pub fn start(&self, begin: impl FnOnce(&Waker) -> Option<Task>) {
        let vacant = self.slots.borrow_mut().vacant.pop();
        let mut slot = vacant.unwrap_or_else(|| self.new_slot());
        // Even after a panic the slot must come back, or the loop could never stop.
        slot.task = contain("a task", || begin(&slot.waker)).unwrap_or(None).map(Recycled::new);
        self.slots.borrow_mut().put_back(slot);
    }

    #[cold]
    fn new_slot(&self) -> Box<TaskSlot> {
        let mut slots = self.slots.borrow_mut();
        let key = slots.parked.len();
        slots.parked.push(None);
        slots.queued.push(false);
        Box::new(TaskSlot { key, waker: self.handle.waker(Woken::Task(key)), task: None })
    }

    #[inline]
    pub(super) fn wake(&self, key: usize) {
        let mut slots = self.slots.borrow_mut();
        if !std::mem::replace(&mut slots.queued[key], true) {
            slots.ready.push_back(key);
        }
    }

    pub(super) fn wake_all(&self) {
        let count = self.slots.borrow().parked.len();
        (0..count).for_each(|key| self.wake(key));
    }

    pub(super) fn is_empty(&self) -> bool {
        let slots = self.slots.borrow();
        slots.parked.len() == slots.vacant.len()
    }

    /// Gives each ready task one turn, and says whether there was any.
    #[inline]
    pub(super) fn run_ready(&self) -> bool {
        let count = self.slots.borrow().ready.len();
        for left in (0..count).rev() {
            TASKS_FOLLOW.set(left > 0);
            self.run_next();
        }
        count > 0
    }

    fn run_next(&self) {
        let mut slots = self.slots.borrow_mut();
        let Some(key) = slots.ready.pop_front() else { return };
        slots.queued[key] = false;
        let Some(mut slot) = slots.parked[key].take() else { return };
        drop(slots);
        let TaskSlot { waker, task, .. } = &mut *slot;
        // The panic hook has reported a task that panics, and the others go on.
        let pending = contain("a task", || {
            task.as_mut().is_some_and(|task| {
                task.as_mut().poll(&mut Context::from_waker(waker)).is_pending()
            })
        });
        if !pending.unwrap_or(false) {
            let _ = contain("a task", || *task = None);
        }
        self.slots.borrow_mut().put_back(slot);
    }
}
