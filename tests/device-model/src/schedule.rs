//! The device's future work, ordered by a logical clock. Ties run in the order scheduled.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::qp::Stage;
use crate::sys::{ibv_cq, ibv_qp, rdma_cm_id};

pub(crate) type Ticks = u64;

/// Destroying an object cancels its tasks, so a task's pointer always names a live object.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Task {
    Qp(*mut ibv_qp, Stage),
    DeliverCmEvent(*mut rdma_cm_id),
    EmptyCqEvent(*mut ibv_cq),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    due: Ticks,
    serial: u64,
    task: Task,
}

#[derive(Default)]
pub(crate) struct Schedule {
    now: Ticks,
    serial: u64,
    entries: BinaryHeap<Reverse<Entry>>,
}

impl Schedule {
    pub fn now(&self) -> Ticks {
        self.now
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn add(&mut self, delay: Ticks, task: Task) {
        self.serial += 1;
        self.entries.push(Reverse(Entry { due: self.now + delay, serial: self.serial, task }));
    }

    pub fn cancel(&mut self, is_cancelled: impl Fn(Task) -> bool) {
        self.entries.retain(|entry| !is_cancelled(entry.0.task));
    }

    /// Moves the clock to the next task and takes it, or to `horizon` if that comes first.
    pub fn next(&mut self, horizon: Ticks) -> Option<Task> {
        let due = self.entries.peek()?.0.due;
        self.now = self.now.max(due.min(horizon));
        if due > horizon {
            return None;
        }
        self.entries.pop().map(|entry| entry.0.task)
    }
}
