//! The futures that a loop runs. They never leave its thread.

use super::clock::LoopClock;
use super::handle::{Handle, Woken, with_woken};
use crate::error::contain;
use crate::memory::Recycled;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Waker};

/// One that runs for each call is made by [`pin_in_spare`](crate::memory::pin_in_spare).
pub(crate) type Task = Pin<Box<dyn Future<Output = ()>>>;

thread_local! {
    /// The id of this thread's loop while [`tasks_follow`], and else 0.
    static TASKS_FOLLOW: Cell<usize> = const { Cell::new(0) };
}

/// Whether this is a task of the loop with the id `home`, which runs others after it in the same round.
#[inline(never)]
pub(crate) fn tasks_follow(home: usize) -> bool {
    TASKS_FOLLOW.get() == home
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
        let (count, began) = (self.slots.borrow().ready.len(), self.clock.now());
        for left in (0..count).rev() {
            TASKS_FOLLOW.set(if left > 0 { self.handle.id() } else { 0 });
            self.run_next();
            if self.clock.now() != began {
                // A task has taken long, so what waits for a doorbell leaves before the next runs.
                TASKS_FOLLOW.set(0);
                with_woken(|woken| woken.push(Woken::NOTHING));
                break;
            }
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
