//! The table of this side's operations. Each ends once, through [`Ops::finish`].

use super::content::Content;
use super::stats::ConnectionStats;
use super::transfer::Transfer;
use super::wakers::Wakers;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Message, TransferList};
use crate::time::{Clock, Time, Timeout};
use crate::wire::{RequestKind, Serial, Slot};
use std::num::NonZeroU64;
use std::task::Waker;

/// Nothing else bounds operations that nobody holds.
pub(crate) const MAX_DETACHED: usize = 4096;

/// A table of up to this many entries is never shrunk.
const SMALL_TABLE: usize = 1024;

/// An entry's generation and its key, in one word, so that it travels in a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpId(NonZeroU64);

impl OpId {
    #[inline(always)]
    fn new(key: u32, generation: u32) -> OpId {
        OpId(NonZeroU64::MIN | u64::from(key) << 1 | u64::from(generation) << 32)
    }

    #[inline(always)]
    fn key(self) -> usize {
        (self.0.get() as u32 >> 1) as usize
    }

    #[inline(always)]
    fn generation(self) -> u32 {
        (self.0.get() >> 32) as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BatchId(NonZeroU64);

/// The conditions under which an operation is submitted.
#[derive(Clone, Copy, Default)]
pub(crate) struct SubmitOptions {
    pub timeout: Timeout,
    /// What is left to the call on whose behalf it is submitted. Detaching it lifts this.
    pub inherited: Timeout,
    pub batch: Option<BatchId>,
}

impl SubmitOptions {
    #[inline(always)]
    pub fn left(self) -> Timeout {
        self.timeout.min(self.inherited)
    }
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
    /// The next change of a stream, which ends the operation itself.
    StreamChange,
}

pub(super) enum State {
    /// A request that has not left.
    Request(Box<(RequestKind, Content)>),
    Sent(Slot),
    /// Boxed, so that a call's entry is small enough to move in registers.
    Transfer(Box<Transfer>),
    /// Fails once a piece of the list is taken back.
    Watch(Box<(Serial, TransferList)>),
    /// Ends at the milestone at the latest. A revocation ends sooner.
    Until(Milestone),
    /// Its state has been taken out, to be put back or finished.
    Taken,
    Done(Result<Output>),
    Vacant,
}

#[derive(Clone, Copy, Default)]
struct Flags {
    detached: bool,
    /// It is a step of a detached operation, which takes its result.
    unattended: bool,
    /// A notification or a write: its success is all that it returns.
    one_way: bool,
    /// In a batch that is still being built.
    batched: bool,
    inherits: bool,
    /// Its inherited deadline had passed already. It is sent only if it is detached.
    overdue: bool,
}

/// Entries stay in place and are written field by field, since moving one costs as much as the
/// rest of a call's bookkeeping. A vacant one has no waker, and no flag is set.
pub(super) struct Entry {
    /// It changes when the entry falls vacant.
    generation: u32,
    flags: Flags,
    deadline: Time,
    /// The deadline that it would have on nobody's behalf, if it `inherits`.
    own_deadline: Time,
    waker: Option<Waker>,
    state: State,
}

/// An operation is free of the deadline that it inherited.
pub(super) struct Lifted {
    pub deadline: Time,
    /// It has not been queued, because that had passed.
    pub was_overdue: bool,
}

impl Entry {
    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn is_detached(&self) -> bool {
        self.flags.detached || self.flags.unattended
    }

    /// Whether nobody learns of its failure. The step of a detached call has others around it.
    fn is_unheeded(&self) -> bool {
        let is_call = matches!(self.state, State::Request(_) | State::Sent(_));
        if self.flags.one_way { self.is_detached() } else { is_call && self.flags.detached }
    }

    #[inline]
    fn is_live(&self) -> bool {
        !matches!(self.state, State::Done(_) | State::Vacant)
    }

    /// 1 if a task needs somebody to poll for this. One that waits for the connection's end does
    /// not, or it would keep the background thread polling beside every caller.
    #[inline]
    fn awaited(&self) -> usize {
        (self.waker.is_some() && !matches!(self.state, State::Until(Milestone::Gone))).into()
    }
}

pub(super) struct Ops {
    /// Of the operations that have been started, and those that have failed.
    pub counts: ConnectionStats,
    table: Vec<Entry>,
    vacant: Vec<u32>,
    /// Where a new entry starts, so that no id of one that was given back can match it.
    first_generation: u32,
    batches: Vec<(BatchId, Vec<OpId>)>,
    next_batch: u64,
    detached: usize,
    /// Operations that have not ended.
    pending: usize,
    /// Those of them that end with the connection at the latest.
    until_gone: usize,
    /// Those of them with a task to wake.
    awaited: usize,
    /// The earliest deadline of anything in the session. It may be too early, never too late.
    next_expiry: Time,
    wakers: Wakers,
    /// The entry that was last given a waker.
    last_watched: usize,
    /// The first thing that was not delivered and of which nobody else is told.
    loss: Option<String>,
}

impl Default for Ops {
    fn default() -> Ops {
        Ops {
            counts: ConnectionStats::default(),
            table: Vec::new(),
            vacant: Vec::new(),
            first_generation: 0,
            batches: Vec::new(),
            next_batch: 0,
            detached: 0,
            pending: 0,
            until_gone: 0,
            awaited: 0,
            next_expiry: Time::NEVER,
            wakers: Wakers::default(),
            last_watched: 0,
            loss: None,
        }
    }
}

impl Ops {
    pub fn insert(&mut self, deadline: Time, state: State) -> OpId {
        self.until_gone += usize::from(matches!(state, State::Until(Milestone::Gone)));
        self.insert_with(deadline, || state)
    }

    /// Adds a call or a transfer.
    #[inline(always)]
    pub fn submit(
        &mut self,
        clock: &Clock,
        options: SubmitOptions,
        one_way: bool,
        state: impl FnOnce() -> State,
    ) -> OpId {
        let id = self.insert_with(clock.deadline(options.timeout), state);
        self.table[id.key()].flags.one_way = one_way;
        if options.inherited < options.timeout {
            self.inherit(id, clock, options.inherited);
        }
        id
    }

    #[inline(never)]
    fn inherit(&mut self, id: OpId, clock: &Clock, left: Timeout) {
        let entry = &mut self.table[id.key()];
        (entry.flags.inherits, entry.own_deadline) = (true, entry.deadline);
        entry.flags.overdue = left == Timeout::ZERO;
        if !entry.flags.overdue {
            entry.deadline = clock.deadline(left);
            self.next_expiry = self.next_expiry.min(entry.deadline);
        }
    }

    pub fn lift_deadline(&mut self, id: OpId) -> Option<Lifted> {
        let entry = self.live(id).filter(|it| it.flags.inherits)?;
        (entry.deadline, entry.flags.inherits) = (entry.own_deadline, false);
        let lifted = Lifted {
            deadline: entry.deadline,
            was_overdue: std::mem::take(&mut entry.flags.overdue),
        };
        self.expire_by(lifted.deadline);
        Some(lifted)
    }

    #[inline(always)]
    fn insert_with(&mut self, deadline: Time, state: impl FnOnce() -> State) -> OpId {
        self.pending += 1;
        self.expire_by(deadline);
        let key = self.vacant.pop().unwrap_or_else(|| self.grow());
        let entry = &mut self.table[key as usize];
        entry.deadline = deadline;
        std::mem::forget(std::mem::replace(&mut entry.state, state()));
        OpId::new(key, entry.generation)
    }

    /// Operations that have not ended, and results that nobody has taken yet.
    #[inline]
    pub fn occupied(&self) -> usize {
        self.table.len() - self.vacant.len()
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let (generation, deadline, state) = (self.first_generation, Time::NEVER, State::Vacant);
        let entry = Entry {
            generation,
            flags: Flags::default(),
            deadline,
            own_deadline: deadline,
            waker: None,
            state,
        };
        self.table.push(entry);
        self.table.len() as u32 - 1
    }

    /// Gives back what a burst has left vacant at the table's end, which every scan would visit.
    fn shrink(&mut self) {
        if self.table.len() < SMALL_TABLE.max(4 * self.occupied()) {
            return;
        }
        while let Some(last) = self.table.pop_if(|it| matches!(it.state, State::Vacant)) {
            self.first_generation = self.first_generation.max(last.generation);
        }
        self.vacant.retain(|&key| (key as usize) < self.table.len());
        // The lowest are taken first, so that the end stays vacant.
        self.vacant.sort_unstable_by_key(|&key| std::cmp::Reverse(key));
        self.table.shrink_to(SMALL_TABLE);
        self.vacant.shrink_to(SMALL_TABLE);
    }

    /// Voids the id, and returns the state for its taker to make vacant.
    #[inline(always)]
    fn vacate(&mut self, id: OpId) -> &mut State {
        self.vacant.push(id.key() as u32);
        let entry = &mut self.table[id.key()];
        (entry.generation, entry.flags) = (id.generation().wrapping_add(1), Flags::default());
        &mut entry.state
    }

    #[inline]
    pub fn expire_by(&mut self, deadline: Time) {
        self.next_expiry = self.next_expiry.min(deadline);
    }

    #[inline]
    pub fn next_expiry(&self) -> Time {
        self.next_expiry
    }

    /// Puts the next search for deadlines off until `earliest`.
    pub fn expire_after(&mut self, earliest: Time) {
        self.next_expiry = self.next_expiry.max(earliest);
    }

    /// The operations whose deadline has passed. Every other part must note its deadlines anew.
    pub fn overdue(&mut self, now: Time) -> Vec<OpId> {
        self.shrink();
        let deadlines = self.table.iter().filter(|it| it.is_live()).map(|it| it.deadline);
        self.next_expiry = deadlines.filter(|&it| it > now).min().unwrap_or(Time::NEVER);
        self.select(|entry| entry.deadline <= now)
    }

    pub fn pending(&self) -> usize {
        self.pending
    }

    #[inline(always)]
    pub fn wakers(&mut self) -> &mut Wakers {
        &mut self.wakers
    }

    /// What this side sent that may not have arrived, if nobody else has been told.
    pub fn loss(&self) -> Option<&str> {
        self.loss.as_deref()
    }

    pub fn note_loss(&mut self, what: impl ToString) {
        self.loss.get_or_insert_with(|| what.to_string());
    }

    pub fn note_detached_failure(&mut self, one_way: bool, error: &Error) {
        let what = if one_way { "notification or write" } else { "call" };
        if one_way || error.is_loss() {
            tracing::warn!("a detached {what} failed: {error}");
            // Whoever reports the loss adds why the connection has ended.
            match error.close_reason() {
                Some(_) => self.note_loss(format_args!("a detached {what} was cut off")),
                None => self.note_loss(format_args!("a detached {what} failed: {error}")),
            }
        }
    }

    #[inline(always)]
    fn live(&mut self, id: OpId) -> Option<&mut Entry> {
        let entry = self.table.get_mut(id.key())?;
        (entry.generation == id.generation() && entry.is_live()).then_some(entry)
    }

    /// The operation's state, unless it has ended. Queues keep the ids of ended ones and skip them.
    #[inline]
    pub fn state(&self, id: OpId) -> Option<&State> {
        let entry = self.table.get(id.key())?;
        (entry.generation == id.generation() && entry.is_live()).then_some(&entry.state)
    }

    #[inline]
    pub fn is_live(&self, id: OpId) -> bool {
        self.state(id).is_some()
    }

    #[inline]
    pub fn transfer(&mut self, id: OpId) -> Option<&mut Transfer> {
        if let State::Transfer(transfer) = &mut self.live(id)?.state {
            Some(transfer)
        } else {
            None
        }
    }

    pub fn take_state(&mut self, id: OpId) -> Option<State> {
        Some(std::mem::replace(&mut self.live(id)?.state, State::Taken))
    }

    pub fn put_state(&mut self, id: OpId, state: State) {
        self.table[id.key()].state = state;
    }

    /// Replaces every deadline that the operation had.
    pub fn set_deadline(&mut self, id: OpId, deadline: Time) {
        let entry = &mut self.table[id.key()];
        (entry.deadline, entry.flags.inherits) = (deadline, false);
        self.expire_by(deadline);
    }

    pub fn deadline(&self, id: OpId) -> Time {
        self.table[id.key()].deadline
    }

    pub fn finish(&mut self, id: OpId, result: Result<Output>) {
        if self.is_live(id) {
            self.tidy(id, result.as_ref().err());
            self.set_result(id, || result);
        }
    }

    /// Like [`Ops::finish`], for a call that is `Sent`.
    #[inline(always)]
    pub fn finish_call(&mut self, id: OpId, reply: Message) {
        let Some(entry) = self.live(id) else { return };
        if entry.waker.is_some() {
            self.report_progress(id);
        }
        self.set_result(id, || Ok(Output::Reply(reply)));
    }

    /// What is left of the old state owns nothing.
    #[inline(always)]
    fn set_result(&mut self, id: OpId, result: impl FnOnce() -> Result<Output>) {
        self.pending -= 1;
        let entry = &mut self.table[id.key()];
        std::mem::forget(std::mem::replace(&mut entry.state, State::Done(result())));
        if entry.flags.detached {
            self.discard(id);
        }
    }

    /// Wakes the task of an operation that ends, and drops what its state holds.
    fn tidy(&mut self, id: OpId, failure: Option<&Error>) {
        let (entry, failed) = (&self.table[id.key()], failure.is_some());
        if let Some(error) = failure.filter(|_| entry.is_unheeded()) {
            self.note_detached_failure(entry.flags.one_way, error);
        }
        self.report_progress(id);
        let state = std::mem::replace(&mut self.table[id.key()].state, State::Taken);
        match state {
            State::Until(Milestone::Gone) => self.until_gone -= 1,
            State::Request(_) | State::Sent(_) => self.counts.call_errors += u64::from(failed),
            State::Transfer(_) => self.counts.one_sided_errors += u64::from(failed),
            _ => {}
        }
    }

    /// Drops the result of a detached operation.
    #[inline(never)]
    fn discard(&mut self, id: OpId) {
        self.detached -= 1;
        self.collect(id);
    }

    pub fn leave_unattended(&mut self, id: OpId) {
        self.live(id).into_iter().for_each(|it| it.flags.unattended = true);
    }

    pub fn select(&self, mut wanted: impl FnMut(&Entry) -> bool) -> Vec<OpId> {
        let chosen = (0..).zip(&self.table).filter(|(_, entry)| entry.is_live() && wanted(entry));
        chosen.map(|(key, entry)| OpId::new(key, entry.generation)).collect()
    }

    pub fn reach(&mut self, milestone: Milestone) {
        for id in self.select(|entry| matches!(entry.state, State::Until(it) if it == milestone)) {
            self.finish(id, Ok(Output::Nothing));
        }
    }

    pub fn only_await_the_end(&self) -> bool {
        self.pending == self.until_gone
    }

    pub fn has_detached(&self) -> bool {
        self.detached > 0
    }

    pub fn open_batch(&mut self) -> BatchId {
        let batch = BatchId(NonZeroU64::MIN.saturating_add(self.next_batch));
        self.next_batch += 1;
        self.batches.push((batch, Vec::new()));
        batch
    }

    /// Holds an operation back until `batch` is closed, if that is open.
    pub fn join_batch(&mut self, id: OpId, batch: Option<BatchId>) {
        if let Some((_, members)) = self.batches.iter_mut().find(|it| Some(it.0) == batch) {
            members.push(id);
            self.table[id.key()].flags.batched = true;
        }
    }

    /// The batch's operations that have not ended, in order.
    pub fn close_batch(&mut self, batch: BatchId) -> Vec<OpId> {
        let at = self.batches.iter().position(|it| it.0 == batch);
        let mut members = at.map(|at| self.batches.swap_remove(at).1).unwrap_or_default();
        members.retain(|&id| self.live(id).map(|it| it.flags.batched = false).is_some());
        members
    }

    #[inline(always)]
    pub fn has_result(&self, id: OpId) -> bool {
        matches!(self.table[id.key()].state, State::Done(_))
    }

    /// The operation's result, once it has one. After that the id is void.
    #[inline(always)]
    pub fn collect(&mut self, id: OpId) -> Option<Result<Output>> {
        if !self.has_result(id) {
            return None;
        }
        match std::mem::replace(self.vacate(id), State::Vacant) {
            State::Done(result) => Some(result),
            _ => unreachable!("it has a result"),
        }
    }

    /// Wakes `waker` when the operation ends or makes progress. The error is one that the
    /// operation must fail with, because it is held back.
    pub fn watch(&mut self, id: OpId, waker: &Waker) -> Result<()> {
        let Some(entry) = self.live(id) else { return Ok(()) };
        let flags = entry.flags;
        match &mut entry.waker {
            Some(old) if old.will_wake(waker) => {}
            Some(old) => {
                let old = std::mem::replace(old, waker.clone());
                self.wakers.discard(old);
            }
            None => {
                entry.waker = Some(waker.clone());
                let awaited = entry.awaited();
                self.awaited += awaited;
                self.last_watched = id.key();
            }
        }
        if flags.batched {
            let fault = "an operation of a batch can be waited for only after the batch is built";
            return Err(Error::invalid(fault));
        }
        if flags.overdue { Err(timed_out()) } else { Ok(()) }
    }

    /// Whether only the peer can bring the operation to a good end.
    pub fn needs_peer(&self, id: OpId) -> bool {
        self.state(id)
            .is_some_and(|it| !matches!(it, State::Until(Milestone::Open | Milestone::Gone)))
    }

    /// Undoes [`Ops::watch`].
    #[inline]
    pub fn unwatch(&mut self, id: OpId) {
        let entry = &mut self.table[id.key()];
        self.awaited -= entry.awaited();
        entry.waker.take().into_iter().for_each(|waker| self.wakers.discard(waker));
    }

    #[inline]
    pub fn is_unfinished(&self, id: OpId) -> bool {
        self.table.get(id.key()).is_some_and(|it| {
            it.generation == id.generation() && it.is_live() && !it.flags.detached
        })
    }

    /// Whether polling the link is what brings an unfinished operation to its end.
    #[inline]
    pub fn needs_polling(&self, id: OpId) -> bool {
        let entry = &self.table[id.key()];
        !(entry.flags.batched
            || entry.flags.overdue
            || matches!(entry.state, State::Until(Milestone::Gone)))
    }

    /// Whether a task other than that of `waker` seems to sleep until an operation ends.
    #[inline]
    pub fn others_are_awaited(&self, id: OpId, waker: &Waker) -> bool {
        let last = || self.table.get(self.last_watched)?.waker.as_ref();
        self.awaited > self.table[id.key()].awaited()
            && last().is_none_or(|it| !it.will_wake(waker))
    }

    /// Wakes one of the tasks that sleep until an operation ends, and returns that operation.
    pub fn wake_a_task(&mut self) -> Option<OpId> {
        let table = &self.table;
        let mut keys = (self.last_watched..table.len()).chain(0..table.len());
        let key = keys.find(|&key| table[key].awaited() == 1)?;
        self.wakers.wake(table[key].waker.clone()?);
        Some(OpId::new(key as u32, table[key].generation))
    }

    /// Wakes the task that waits for the operation.
    pub fn report_progress(&mut self, id: OpId) {
        let entry = &mut self.table[id.key()];
        self.awaited -= entry.awaited();
        entry.waker.take().into_iter().for_each(|waker| self.wakers.wake(waker));
    }

    /// Lets an operation run on with nobody waiting, unless it has ended or too many do.
    pub fn detach(&mut self, id: OpId) -> bool {
        let detaches = self.detached < MAX_DETACHED && self.is_live(id);
        if detaches {
            self.table[id.key()].flags.detached = true;
            self.unwatch(id);
            self.detached += 1;
        }
        detaches
    }

    /// Whether a task sleeps until one of the operations ends.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.awaited > 0
    }

    /// Whether results are ready that nobody has taken yet.
    #[inline]
    pub fn has_results(&self) -> bool {
        self.occupied() > self.pending
    }
}

pub(crate) fn timed_out() -> Error {
    Error::new(ErrorKind::DeadlineExceeded, "the deadline passed")
}

pub(crate) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "cancelled")
}

pub(crate) fn too_many_detached() -> Error {
    let fault = format!("{MAX_DETACHED} detached operations are unfinished already");
    Error::new(ErrorKind::Overloaded, fault)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_shrinks_after_a_burst_and_old_ids_stay_void() {
        let mut ops = Ops::default();
        let burst = |ops: &mut Ops| {
            let insert = |_| ops.insert(Time::NEVER, State::Until(Milestone::Open));
            (0..10_000).map(insert).collect::<Vec<_>>()
        };
        let old = burst(&mut ops);
        for &id in &old[1..] {
            ops.live(id).unwrap().flags.detached = true;
            ops.detached += 1;
            ops.finish(id, Ok(Output::Nothing));
        }
        ops.shrink();
        assert_eq!((ops.table.len(), ops.vacant.len()), (1, 0));
        assert!(burst(&mut ops).into_iter().all(|id| ops.is_live(id)));
        assert!(ops.live(old[0]).is_some() && old[1..].iter().all(|&id| ops.live(id).is_none()));
    }
}
