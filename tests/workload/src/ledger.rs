//! The record of a run, in memory that its processes share. It outlives those that are killed.

use crate::failure::Fault;
use coverb::{Error, Memory};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::marker::PhantomData;
use std::time::Duration;

const SLOT_BYTES: usize = 512;
const TEXT_CHARS: usize = 300;

/// A number that any thread or process can raise.
pub struct Count(Memory);

impl Count {
    /// Raises it, and returns the new value.
    pub fn add(&self, more: u64) -> u64 {
        self.0.fetch_add(0, more).expect("it is one aligned word") + more
    }

    pub fn get(&self) -> u64 {
        self.add(0)
    }
}

/// A value that keeps what was set first.
pub struct Slot<T> {
    setters: Count,
    len: Count,
    json: Memory,
    value: PhantomData<fn(T) -> T>,
}

impl<T: Serialize + DeserializeOwned> Slot<T> {
    pub fn set(&self, value: T) {
        if self.setters.add(1) == 1 {
            let json = serde_json::to_vec(&value).expect("it is plain data");
            self.json.copy_in(0, &json).expect("its text has been cut to fit");
            self.len.add(json.len() as u64);
        }
    }

    pub fn get(&self) -> Option<T> {
        let mut json = vec![0; Some(self.len.get()).filter(|&it| it > 0)? as usize];
        self.json.copy_out(0, &mut json).expect("it fitted when it was set");
        Some(serde_json::from_slice(&json).expect("it was whole before its length was set"))
    }
}

/// As much of `text` as fits a slot.
pub fn cut(text: impl ToString) -> String {
    let plain = |it: char| if it.is_ascii_graphic() && !"\"\\".contains(it) { it } else { ' ' };
    text.to_string().chars().take(TEXT_CHARS).map(plain).collect()
}

/// What a caller was told of its operation.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Detached,
    /// It was dropped or aborted, which says nothing of whether it ran.
    Abandoned,
    Failed {
        kind: String,
        may_have_run: bool,
        after: Duration,
        text: String,
    },
}

impl Outcome {
    pub fn failed(error: &Error, may_have_run: bool, after: Duration) -> Outcome {
        Outcome::Failed {
            kind: format!("{:?}", error.kind()),
            may_have_run,
            after,
            text: cut(error),
        }
    }
}

pub struct StepRecord {
    /// How often it reached a handler, which may have turned it away.
    pub visits: Count,
    /// How often its handler or hook began its work, and how often that got to its end.
    pub runs: Count,
    pub finishes: Count,
    /// Its place among all first runs.
    pub order: Count,
    pub outcome: Slot<Outcome>,
}

pub struct GroupRecord {
    /// The error of the route's close, if it had one.
    pub close: Slot<Option<String>>,
    /// The same for the `Runtime` that opened the route.
    pub runtime: Slot<Option<String>>,
    /// What the process said of lost work when it exited.
    pub exit: Slot<Option<String>>,
}

pub struct Ledger {
    /// The first fault that a caller or a handler saw.
    pub fault: Slot<Fault>,
    /// For each server: its own address, and the one that clients use, which may be a wire's.
    pub addresses: [Slot<String>; 2],
    pub entrances: [Slot<String>; 2],
    pub open_routes: Count,
    pub started_steps: Count,
    pub runs: Count,
    pub gate_is_open: Count,
    pub groups: Vec<GroupRecord>,
    /// For each script: the batches that it has got through, and one more at its end.
    pub batches: Vec<Count>,
    pub steps: Vec<StepRecord>,
}

/// Hands out the memory, piece by piece.
struct Layout<'a>(&'a Memory, usize);

impl Layout<'_> {
    fn take(&mut self, bytes: usize) -> Memory {
        self.1 += bytes;
        self.0.slice(self.1 - bytes..self.1).expect("`Ledger::bytes` allows for it")
    }

    fn count(&mut self) -> Count {
        Count(self.take(8))
    }

    fn slot<T>(&mut self) -> Slot<T> {
        let (setters, len) = (self.count(), self.count());
        Slot { setters, len, json: self.take(SLOT_BYTES), value: PhantomData }
    }
}

impl Ledger {
    /// Enough for a plan with so many steps, which has no more groups or scripts than that.
    pub fn bytes(steps: usize) -> usize {
        (steps + 16) * (SLOT_BYTES + 64)
    }

    pub fn new(memory: Memory, [groups, scripts, steps]: [usize; 3]) -> Ledger {
        let it = &mut Layout(&memory, 0);
        let group = |it: &mut Layout<'_>| GroupRecord {
            close: it.slot(),
            runtime: it.slot(),
            exit: it.slot(),
        };
        let step = |it: &mut Layout<'_>| StepRecord {
            visits: it.count(),
            runs: it.count(),
            finishes: it.count(),
            order: it.count(),
            outcome: it.slot(),
        };
        Ledger {
            fault: it.slot(),
            addresses: [it.slot(), it.slot()],
            entrances: [it.slot(), it.slot()],
            open_routes: it.count(),
            started_steps: it.count(),
            runs: it.count(),
            gate_is_open: it.count(),
            groups: (0..groups).map(|_| group(it)).collect(),
            batches: (0..scripts).map(|_| it.count()).collect(),
            steps: (0..steps).map(|_| step(it)).collect(),
        }
    }
}
