//! The table of this side's operations. Each ends once, through [`Ops::finish`].

use super::Session;
use super::transfer::Transfer;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Body, Message};
use crate::time::Time;
use crate::wire::{RequestKind, Slot};
use slab::Slab;
use smallvec::SmallVec;
use std::task::Waker;
use std::time::Duration;

/// Nothing else bounds operations that nobody holds.
const MAX_DETACHED: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpId {
    key: u32,
    generation: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BatchId(u64);

/// The conditions under which an operation is submitted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terms {
    pub timeout: Option<Duration>,
    pub batch: Option<BatchId>,
}

pub(crate) enum Output {
    Nothing,
    Reply(Message),
    Transfer(Box<Transfer>),
}

/// A point in the connection's life that can be waited for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Milestone {
    Open,
    /// The link is gone, and with it all remote access.
    Gone,
}

pub(super) enum State {
    /// A request that has not left.
    Request {
        kind: RequestKind,
        body: Box<Body>,
    },
    Sent(Slot),
    /// Boxed, so that a call's entry is small enough to move in registers.
    Transfer(Box<Transfer>),
    /// Ends at the milestone at the latest. A revocation ends sooner.
    Until(Milestone),
    Done(Result<Output>),
}

pub(super) struct Entry {
    generation: u32,
    detached: bool,
    /// In a batch that is still being built.
    held: bool,
    pub deadline: Time,
    waker: Option<Waker>,
    pub state: State,
}

impl Entry {
    /// 1 if a task needs somebody to poll for this. One that waits for the connection's end does
    /// not, or it would keep the background thread polling beside every caller.
    #[inline]
    fn awaited(&self) -> usize {
        (self.waker.is_some() && !matches!(self.state, State::Until(Milestone::Gone))).into()
    }
}

pub(super) struct Ops {
    table: Slab<Entry>,
    next_generation: u32,
    batches: Vec<(BatchId, Vec<OpId>)>,
    next_batch: u64,
    detached: usize,
    /// Operations that have not ended.
    pub pending: usize,
    /// Those of them with a task to wake.
    awaited: usize,
    /// The earliest deadline of anything in the session. It may be too early, never too late.
    pub next_expiry: Time,
    pub woken: SmallVec<[Waker; 2]>,
}

impl Default for Ops {
    fn default() -> Ops {
        Ops {
            table: Slab::new(),
            next_generation: 0,
            batches: Vec::new(),
            next_batch: 0,
            detached: 0,
            pending: 0,
            awaited: 0,
            next_expiry: Time::NEVER,
            woken: SmallVec::new(),
        }
    }
}

impl Ops {
    #[inline(always)]
    pub fn insert(&mut self, deadline: Time, state: State) -> OpId {
        self.next_generation = self.next_generation.wrapping_add(1);
        self.pending += 1;
        self.expire_by(deadline);
        let generation = self.next_generation;
        let entry =
            Entry { generation, detached: false, held: false, deadline, waker: None, state };
        OpId { key: self.table.insert(entry) as u32, generation }
    }

    #[inline]
    pub fn expire_by(&mut self, deadline: Time) {
        self.next_expiry = self.next_expiry.min(deadline);
    }

    #[inline]
    fn entry(&mut self, id: OpId) -> Option<&mut Entry> {
        self.table.get_mut(id.key as usize).filter(|entry| entry.generation == id.generation)
    }

    /// The operation, unless it has ended. Queues keep the ids of ended ones and skip them.
    #[inline]
    pub fn live(&mut self, id: OpId) -> Option<&mut Entry> {
        self.entry(id).filter(|entry| !matches!(entry.state, State::Done(_)))
    }

    #[inline(always)]
    pub fn finish(&mut self, id: OpId, result: Result<Output>) {
        let Some(entry) = self.live(id) else { return };
        if entry.detached {
            self.table.remove(id.key as usize);
            self.detached -= 1;
        } else {
            let awaited = entry.awaited();
            entry.state = State::Done(result);
            if let Some(waker) = entry.waker.take() {
                self.woken.push(waker);
                self.awaited -= awaited;
            }
        }
        self.pending -= 1;
    }

    pub fn select(&self, mut wanted: impl FnMut(&Entry) -> bool) -> Vec<OpId> {
        let live = self.table.iter().filter(|(_, entry)| !matches!(entry.state, State::Done(_)));
        live.filter(|(_, entry)| wanted(entry))
            .map(|(key, entry)| OpId { key: key as u32, generation: entry.generation })
            .collect()
    }

    pub fn reach(&mut self, milestone: Milestone) {
        for id in self.select(|entry| matches!(entry.state, State::Until(it) if it == milestone)) {
            self.finish(id, Ok(Output::Nothing));
        }
    }

    pub fn only_await_the_end(&self) -> bool {
        self.table
            .iter()
            .all(|(_, it)| matches!(it.state, State::Done(_) | State::Until(Milestone::Gone)))
    }

    pub fn is_detached(entry: &Entry) -> bool {
        entry.detached
    }
}

impl Session {
    /// The deadline for a new operation, unless it cannot start.
    #[inline]
    pub(super) fn admit_op(&mut self, terms: Terms) -> Result<Time> {
        if let Some(reason) = self.close_reason() {
            return Err(Error::closed(reason));
        }
        if terms.timeout == Some(Duration::ZERO) {
            return Err(timed_out());
        }
        self.active = true;
        Ok(self.clock.deadline(terms.timeout))
    }

    /// Queues a new operation, or keeps it for its batch.
    pub(super) fn submit(&mut self, id: OpId, terms: Terms) {
        match self.ops.batches.iter_mut().find(|(batch, _)| Some(*batch) == terms.batch) {
            Some((_, members)) => {
                members.push(id);
                self.ops.table[id.key as usize].held = true;
            }
            None => self.enqueue(id, false),
        }
    }

    fn enqueue(&mut self, id: OpId, fenced: bool) {
        match self.ops.live(id).map(|entry| &entry.state) {
            Some(State::Request { .. }) => self.enqueue_request(id, fenced),
            Some(State::Transfer(transfer)) => {
                let writes = transfer.writes();
                self.output.push_transfer(id, fenced, writes);
            }
            _ => {}
        }
    }

    pub fn open_batch(&mut self) -> BatchId {
        self.ops.next_batch += 1;
        let batch = BatchId(self.ops.next_batch);
        self.ops.batches.push((batch, Vec::new()));
        batch
    }

    pub fn submit_batch(&mut self, batch: BatchId) {
        let Some(at) = self.ops.batches.iter().position(|(it, _)| *it == batch) else { return };
        let (mut fetched, mut unfenced_fetch) = (false, false);
        for id in self.ops.batches.swap_remove(at).1 {
            let Some(entry) = self.ops.live(id) else { continue };
            entry.held = false;
            // A request may wait for a slot and be passed, so its fence covers nothing after it.
            let fenced = match &entry.state {
                State::Transfer(transfer) => {
                    fetched |= transfer.fetches();
                    std::mem::replace(&mut unfenced_fetch, transfer.fetches())
                }
                _ => fetched,
            };
            self.enqueue(id, fenced);
        }
        self.active = true;
    }

    pub fn until(&mut self, milestone: Milestone) -> OpId {
        let id = self.ops.insert(Time::NEVER, State::Until(milestone));
        if let Some(result) = self.milestone_result(milestone) {
            self.ops.finish(id, result.map(|()| Output::Nothing));
        }
        id
    }

    /// The operation's result, once it has one. After that the id is void.
    #[inline(always)]
    pub fn collect(&mut self, id: OpId) -> Option<Result<Output>> {
        if !matches!(self.ops.table[id.key as usize].state, State::Done(_)) {
            return None;
        }
        match self.ops.table.remove(id.key as usize).state {
            State::Done(result) => Some(result),
            _ => None,
        }
    }

    /// Wakes `waker` when the operation ends or makes progress.
    pub fn watch(&mut self, id: OpId, waker: &Waker) {
        let Some(entry) = self.ops.live(id) else { return };
        if entry.held {
            let fault = "an operation of a batch can be waited for only after the batch is built";
            self.fail(id, Error::invalid(fault));
            return self.ops.woken.push(waker.clone());
        }
        match &mut entry.waker {
            Some(old) => old.clone_from(waker),
            None => {
                entry.waker = Some(waker.clone());
                let awaited = entry.awaited();
                self.ops.awaited += awaited;
            }
        }
    }

    pub(super) fn report_progress(&mut self, id: OpId) {
        if let Some(waker) = self.ops.live(id).and_then(|entry| entry.waker.take()) {
            self.ops.woken.push(waker);
            self.ops.awaited -= 1;
        }
    }

    /// Ends an operation early. `error` learns whether it may have run.
    pub fn fail(&mut self, id: OpId, error: Error) {
        let Some(entry) = self.ops.live(id) else { return };
        let error = match &mut entry.state {
            &mut State::Sent(slot) => {
                self.cancel_call(slot);
                error.having_run(true)
            }
            State::Transfer(transfer) => transfer.explain(error),
            _ => error,
        };
        self.ops.finish(id, Err(error));
        self.active = true;
        self.sweep_queues();
    }

    /// Cancels the operation if it has not ended, and voids the id.
    pub fn abandon(&mut self, id: OpId) -> Option<Result<Output>> {
        if self.ops.live(id).is_some() {
            self.fail(id, cancelled());
        }
        self.collect(id)
    }

    /// Lets the operation run on with nobody waiting, and voids the id, unless that is refused.
    pub fn detach(&mut self, id: OpId) -> Result<()> {
        let full = self.ops.detached >= MAX_DETACHED;
        match self.ops.live(id) {
            Some(_) if full => {
                let fault = format!("{MAX_DETACHED} detached operations are unfinished already");
                self.fail(id, Error::new(ErrorKind::Overloaded, fault));
            }
            Some(entry) => {
                entry.detached = true;
                let awaited = entry.awaited();
                entry.waker = None;
                self.ops.awaited -= awaited;
                self.ops.detached += 1;
                return Ok(());
            }
            None => {}
        }
        self.collect(id).transpose().map(drop)
    }

    /// Whether a task sleeps until one of the operations ends.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.ops.awaited > 0
    }

    /// Whether results are ready that nobody has taken yet.
    #[inline]
    pub fn has_results(&self) -> bool {
        self.ops.table.len() > self.ops.pending
    }

    /// Fails what is overdue, and returns how many operations were looked at.
    pub(super) fn expire_ops(&mut self, now: Time) -> usize {
        let mut next = Time::NEVER;
        let overdue = self.ops.select(|entry| {
            if entry.deadline > now {
                next = next.min(entry.deadline);
            }
            entry.deadline <= now
        });
        self.ops.expire_by(next);
        overdue.into_iter().for_each(|id| self.fail(id, timed_out()));
        self.ops.table.len()
    }
}

pub(crate) fn timed_out() -> Error {
    Error::new(ErrorKind::DeadlineExceeded, "the deadline passed")
}

pub(crate) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "cancelled")
}
