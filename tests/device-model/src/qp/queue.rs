//! A work queue. Requests are numbered from zero as they are posted, and each keeps its slot from
//! then until a completion at or after it is polled.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

pub(crate) type Serial = u64;

pub(super) struct WorkQueue<T> {
    slots: VecDeque<T>,
    depth: usize,
    /// The oldest request that still has a slot.
    oldest: Serial,
    /// The oldest request that has not completed.
    pub completed: Serial,
}

impl<T> WorkQueue<T> {
    pub fn new(depth: u32) -> Self {
        Self { slots: VecDeque::new(), depth: depth as usize, oldest: 0, completed: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.slots.len() == self.depth
    }

    /// The number that the next request gets.
    pub fn end(&self) -> Serial {
        self.oldest + self.slots.len() as Serial
    }

    pub fn push(&mut self, request: T) {
        self.slots.push_back(request);
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.slots.iter()
    }

    /// Frees the oldest slot, if it `is_free`.
    pub fn pop_if(&mut self, is_free: impl Fn(Serial, &T) -> bool) -> Option<T> {
        let request = self.slots.pop_front_if(|request| is_free(self.oldest, request))?;
        self.oldest += 1;
        Some(request)
    }
}

impl<T> Index<Serial> for WorkQueue<T> {
    type Output = T;

    fn index(&self, serial: Serial) -> &T {
        &self.slots[(serial - self.oldest) as usize]
    }
}

impl<T> IndexMut<Serial> for WorkQueue<T> {
    fn index_mut(&mut self, serial: Serial) -> &mut T {
        &mut self.slots[(serial - self.oldest) as usize]
    }
}
