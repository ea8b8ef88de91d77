//! The table of this side's operations. Each ends once, through [`Ops::finish`] or its shortcut
//! for replies, [`Ops::finish_call`].

use super::Session;
use super::transfer::Transfer;
use super::wakers::Wakers;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Body, Message};
use crate::time::{Time, Timeout};
use crate::wire::{RequestKind, Slot};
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
    Vacant,
}

#[derive(Clone, Copy, Default)]
struct Flags {
    detached: bool,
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
    pub deadline: Time,
    /// The deadline that it would have on nobody's behalf, if it `inherits`.
    own_deadline: Time,
    waker: Option<Waker>,
    pub state: State,
}

impl Entry {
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
    table: Vec<Entry>,
    vacant: Vec<u32>,
    /// Where a new entry starts, so that no id of one that was given back can match it.
    first_generation: u32,
    batches: Vec<(BatchId, Vec<OpId>)>,
    next_batch: u64,
    detached: usize,
    /// Operations that have not ended.
    pub pending: usize,
    /// Those of them with a task to wake.
    awaited: usize,
    /// The earliest deadline of anything in the session. It may be too early, never too late.
    pub next_expiry: Time,
    pub wakers: Wakers,
    /// The entry that was last given a waker.
    last_watched: usize,
    /// The first thing that was not delivered and of which nobody else is told.
    pub loss: Option<String>,
}

impl Default for Ops {
    fn default() -> Ops {
        Ops {
            table: Vec::new(),
            vacant: Vec::new(),
            first_generation: 0,
            batches: Vec::new(),
            next_batch: 0,
            detached: 0,
            pending: 0,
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
        self.insert_with(deadline, || state)
    }

    #[inline(always)]
    pub fn insert_with(&mut self, deadline: Time, state: impl FnOnce() -> State) -> OpId {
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
    fn occupied(&self) -> usize {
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

    /// The operation, unless it has ended. Queues keep the ids of ended ones and skip them.
    #[inline(always)]
    pub fn live(&mut self, id: OpId) -> Option<&mut Entry> {
        let entry = self.table.get_mut(id.key())?;
        (entry.generation == id.generation() && entry.is_live()).then_some(entry)
    }

    #[inline(never)]
    pub fn finish(&mut self, id: OpId, result: Result<Output>) {
        let Some(entry) = self.live(id) else { return };
        if entry.flags.detached {
            if let (true, Err(error)) = (entry.flags.one_way, &result) {
                tracing::warn!("a detached notification or write failed: {error}");
                self.loss.get_or_insert_with(|| {
                    format!("a detached notification or write failed: {error}")
                });
            }
            *self.vacate(id) = State::Vacant;
            self.detached -= 1;
        } else {
            let awaited = entry.awaited();
            entry.state = State::Done(result);
            if let Some(waker) = entry.waker.take() {
                self.wakers.wake(waker);
                self.awaited -= awaited;
            }
        }
        self.pending -= 1;
    }

    /// [`Ops::finish`] for a call, with the reply in a register all the way.
    #[inline(always)]
    pub fn finish_call(&mut self, id: OpId, reply: Message) {
        match self.live(id) {
            Some(
                entry @ Entry {
                    state: State::Sent(_),
                    flags: Flags { detached: false, .. },
                    waker: None,
                    ..
                },
            ) => {
                let done = State::Done(Ok(Output::Reply(reply)));
                std::mem::forget(std::mem::replace(&mut entry.state, done));
                self.pending -= 1;
            }
            _ => self.finish(id, Ok(Output::Reply(reply))),
        }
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
        self.table
            .iter()
            .all(|it| !it.is_live() || matches!(it.state, State::Until(Milestone::Gone)))
    }

    pub fn has_detached(&self) -> bool {
        self.detached > 0
    }

    pub fn is_detached(entry: &Entry) -> bool {
        entry.flags.detached
    }
}

impl Session {
    /// The deadline for a new operation, unless it cannot start.
    #[inline]
    pub(super) fn admit_op(&mut self, options: SubmitOptions) -> Result<Time> {
        if let Some(reason) = self.close_reason() {
            return Err(Error::closed(reason));
        }
        if options.timeout == Timeout::ZERO {
            return Err(timed_out());
        }
        self.active = true;
        Ok(self.clock.deadline(options.timeout))
    }

    /// Adds an operation with its own `deadline`, and queues it unless its options hold it back.
    pub(super) fn submit(
        &mut self,
        state: State,
        deadline: Time,
        options: SubmitOptions,
        one_way: bool,
    ) -> OpId {
        let id = self.ops.insert(deadline, state);
        self.apply_options(id, options, one_way);
        match self.ops.batches.iter_mut().find(|(batch, _)| Some(*batch) == options.batch) {
            Some((_, members)) => {
                members.push(id);
                self.ops.table[id.key()].flags.batched = true;
            }
            None => self.enqueue(id, false),
        }
        id
    }

    pub(super) fn apply_options(&mut self, id: OpId, options: SubmitOptions, one_way: bool) {
        let entry = &mut self.ops.table[id.key()];
        entry.flags.one_way = one_way;
        if options.inherited < options.timeout {
            (entry.flags.inherits, entry.own_deadline) = (true, entry.deadline);
            entry.flags.overdue = options.inherited == Timeout::ZERO;
            if !entry.flags.overdue {
                let deadline = self.clock.deadline(options.inherited);
                entry.deadline = deadline;
                self.ops.expire_by(deadline);
            }
        }
    }

    /// Frees an operation from the deadline that it inherited.
    pub fn lift_deadline(&mut self, id: OpId) {
        let Some(entry) = self.ops.live(id).filter(|it| it.flags.inherits) else { return };
        (entry.deadline, entry.flags.inherits) = (entry.own_deadline, false);
        let (deadline, overdue) = (entry.deadline, std::mem::take(&mut entry.flags.overdue));
        match entry.state {
            State::Sent(slot) => self.move_deadline(slot, deadline),
            _ if overdue && !entry.flags.batched => self.enqueue(id, true),
            _ => {}
        }
        self.active = true;
    }

    fn enqueue(&mut self, id: OpId, fenced: bool) {
        match self.ops.live(id).filter(|it| !it.flags.overdue).map(|entry| &entry.state) {
            Some(State::Request { .. }) => self.enqueue_request(id, fenced),
            Some(State::Transfer(transfer)) => {
                let writes = transfer.writes();
                self.output.push_transfer(id, fenced, writes);
            }
            _ => {}
        }
    }

    pub fn open_batch(&mut self) -> BatchId {
        let batch = BatchId(NonZeroU64::MIN.saturating_add(self.ops.next_batch));
        self.ops.next_batch += 1;
        self.ops.batches.push((batch, Vec::new()));
        batch
    }

    pub fn submit_batch(&mut self, batch: BatchId) {
        let Some(at) = self.ops.batches.iter().position(|(it, _)| *it == batch) else { return };
        let mut fetched = false;
        for id in self.ops.batches.swap_remove(at).1 {
            let Some(entry) = self.ops.live(id) else { continue };
            entry.flags.batched = false;
            // A handler or a hook could touch any bytes, so it waits for every read before it.
            let fenced = match &entry.state {
                State::Transfer(transfer) => {
                    let fenced = fetched && transfer.signals();
                    fetched |= transfer.fetches();
                    fenced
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

    #[inline(always)]
    pub fn has_result(&self, id: OpId) -> bool {
        matches!(self.ops.table[id.key()].state, State::Done(_))
    }

    /// The operation's result, once it has one. After that the id is void.
    #[inline(always)]
    pub fn collect(&mut self, id: OpId) -> Option<Result<Output>> {
        if !self.has_result(id) {
            return None;
        }
        match std::mem::replace(self.ops.vacate(id), State::Vacant) {
            State::Done(result) => Some(result),
            _ => None,
        }
    }

    /// [`Session::collect`] for a reply, in a register all the way. It leaves any other result.
    #[inline(always)]
    pub fn collect_reply(&mut self, id: OpId) -> Option<Message> {
        let State::Done(Ok(Output::Reply(_))) = self.ops.table[id.key()].state else { return None };
        match std::mem::replace(self.ops.vacate(id), State::Vacant) {
            State::Done(Ok(Output::Reply(reply))) => Some(reply),
            other => {
                std::mem::forget(other);
                None
            }
        }
    }

    /// Wakes `waker` when the operation ends or makes progress.
    pub fn watch(&mut self, id: OpId, waker: &Waker) {
        let Some(entry) = self.ops.live(id) else { return };
        if entry.flags.batched || entry.flags.overdue {
            let fault = "an operation of a batch can be waited for only after the batch is built";
            let error = if entry.flags.batched { Error::invalid(fault) } else { timed_out() };
            self.fail(id, error);
            return self.ops.wakers.wake(waker.clone());
        }
        match &mut entry.waker {
            Some(old) if old.will_wake(waker) => {}
            Some(old) => {
                let old = std::mem::replace(old, waker.clone());
                self.ops.wakers.discard(old);
            }
            None => {
                entry.waker = Some(waker.clone());
                let awaited = entry.awaited();
                self.ops.awaited += awaited;
                self.ops.last_watched = id.key();
            }
        }
    }

    /// Undoes [`Session::watch`].
    #[inline]
    pub fn unwatch(&mut self, id: OpId) {
        let entry = &mut self.ops.table[id.key()];
        self.ops.awaited -= entry.awaited();
        entry.waker.take().into_iter().for_each(|waker| self.ops.wakers.discard(waker));
    }

    #[inline]
    pub fn is_unfinished(&self, id: OpId) -> bool {
        self.ops.table.get(id.key()).is_some_and(|it| {
            it.generation == id.generation() && it.is_live() && !it.flags.detached
        })
    }

    /// Whether polling the link is what brings an unfinished operation to its end.
    #[inline]
    pub fn needs_polling(&self, id: OpId) -> bool {
        let entry = &self.ops.table[id.key()];
        !(entry.flags.batched
            || entry.flags.overdue
            || matches!(entry.state, State::Until(Milestone::Gone)))
    }

    /// Whether a task other than that of `waker` seems to sleep until an operation ends.
    #[inline]
    pub fn others_are_awaited(&self, id: OpId, waker: &Waker) -> bool {
        let last = || self.ops.table.get(self.ops.last_watched)?.waker.as_ref();
        self.ops.awaited > self.ops.table[id.key()].awaited()
            && last().is_none_or(|it| !it.will_wake(waker))
    }

    /// Wakes one of the tasks that sleep until an operation ends, and returns that operation.
    pub fn wake_a_task(&mut self) -> Option<OpId> {
        let table = &self.ops.table;
        let mut keys = (self.ops.last_watched..table.len()).chain(0..table.len());
        let key = keys.find(|&key| table[key].awaited() == 1)?;
        self.ops.wakers.wake(table[key].waker.clone()?);
        Some(OpId::new(key as u32, table[key].generation))
    }

    pub(super) fn report_progress(&mut self, id: OpId) {
        if let Some(waker) = self.ops.live(id).and_then(|entry| entry.waker.take()) {
            self.ops.wakers.wake(waker);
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
            State::Transfer(transfer) => {
                if transfer.in_flight > 0 {
                    self.transfers.abandon(id, transfer);
                }
                transfer.explain(error)
            }
            _ => error,
        };
        self.ops.finish(id, Err(error));
        self.active = true;
        self.sweep_queues();
    }

    /// Cancels the operation if it has not ended, and voids the id.
    pub fn abandon(&mut self, id: OpId) -> Option<Result<Output>> {
        if self.ops.live(id).is_some() {
            self.unwatch(id);
            self.fail(id, cancelled());
        }
        self.collect(id)
    }

    /// Lets the operation run on with nobody waiting, and voids the id, unless that is refused.
    pub fn detach(&mut self, id: OpId) -> Result<()> {
        let full = self.ops.detached >= MAX_DETACHED;
        if !full {
            self.lift_deadline(id);
        }
        match self.ops.live(id) {
            Some(_) if full => self.fail(id, too_many_detached()),
            Some(entry) => {
                entry.flags.detached = true;
                self.unwatch(id);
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
        self.ops.occupied() > self.ops.pending
    }

    /// Fails what is overdue, and returns how many operations there are.
    pub(super) fn expire_ops(&mut self, now: Time) -> usize {
        self.ops.shrink();
        let mut next = Time::NEVER;
        let overdue = self.ops.select(|entry| {
            if entry.deadline > now {
                next = next.min(entry.deadline);
            }
            entry.deadline <= now
        });
        self.ops.expire_by(next);
        overdue.into_iter().for_each(|id| self.fail(id, timed_out()));
        self.ops.occupied()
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
        assert!(burst(&mut ops).into_iter().all(|id| ops.live(id).is_some()));
        assert!(ops.live(old[0]).is_some() && old[1..].iter().all(|&id| ops.live(id).is_none()));
    }
}
