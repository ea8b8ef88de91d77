//! A queue of slots that any can leave at little cost, however long it is.

use crate::wire::Slot;
use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct Turns {
    queue: BTreeMap<u64, Slot>,
    last: u64,
}

/// A place in [`Turns`], or none.
#[derive(Default)]
pub(super) struct Turn(Option<u64>);

impl Turns {
    pub fn first(&self) -> Option<Slot> {
        self.queue.first_key_value().map(|it| *it.1)
    }

    /// Puts `slot` last, wherever it was.
    pub fn join(&mut self, slot: Slot, turn: &mut Turn) {
        self.leave(turn);
        self.last += 1;
        self.queue.insert(*turn.0.insert(self.last), slot);
    }

    pub fn leave(&mut self, turn: &mut Turn) {
        turn.0.take().and_then(|turn| self.queue.remove(&turn));
    }
}
