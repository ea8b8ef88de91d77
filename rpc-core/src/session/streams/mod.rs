//! The byte streams of a connection: their table, their turns on the link, and who waits on them.

mod inbound;
mod outbound;
mod state;

pub(crate) use inbound::ReadId;
pub(crate) use outbound::BUFFER_BYTES;
pub(crate) use state::{Departure, StreamState};

use super::ops::{Milestone, OpId, Ops, Output, State};
use super::outbox::{Outbox, Step};
use crate::effects::Waiters;
use crate::error::{Error, ErrorKind, Result};
use crate::link::Link;
use crate::memory::Raw;
use crate::time::{Time, Timeout};
use crate::wire::{Failure, Malformed, Metadata, StreamKey, Verdict};
use state::Opening;
use std::collections::{HashMap, VecDeque};
use std::task::Waker;

/// Streams that each side of a connection may have opened. One counts until it is dropped.
const MAX_STREAMS: usize = 1024;

struct Entry {
    state: StreamState,
    /// Operations that end at the next change. That of a posted read waits until bytes reach it.
    waiters: Vec<(OpId, Option<ReadId>)>,
    /// The handler's, for when the peer leaves.
    watchers: Waiters,
    /// It is in `due`.
    queued: bool,
    /// The position in the ordered lane that must have left before its data.
    after: u64,
    /// Without handles: what the peer had taken when that last grew, and when to give up.
    linger: Option<(u64, Time)>,
}

#[derive(Default)]
pub(crate) struct Streams {
    // Keys come from the peer, so the hash is keyed.
    table: HashMap<StreamKey, Entry>,
    accepted: usize,
    last_opened: u64,
    /// Those with something to send, in turn.
    due: VecDeque<StreamKey>,
    /// What has come of the metadata of the stream that the peer opens next.
    arriving: Option<(StreamKey, Vec<u8>)>,
    /// A stream has ended while bytes of it were on their way.
    pub has_cut_short: bool,
}

impl Streams {
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// The streams that wait for their turn to send.
    pub(super) fn due_count(&self) -> usize {
        self.due.len()
    }

    pub fn are_delivered(&self) -> bool {
        self.table.values().all(|it| it.state.is_delivered())
    }

    pub fn are_spent(&self) -> bool {
        self.table.values().all(|it| it.state.is_spent())
    }

    fn insert(&mut self, key: StreamKey, opening: Opening, after: u64) -> &mut StreamState {
        let (waiters, watchers, state) =
            (Vec::new(), Waiters::default(), StreamState::new(key, opening));
        let entry = Entry { state, waiters, watchers, queued: false, after, linger: None };
        &mut self.table.entry(key).insert_entry(entry).into_mut().state
    }

    pub(super) fn open(
        &mut self,
        id: u32,
        metadata: &Metadata,
        ops: &mut Ops,
        outbox: &mut Outbox,
    ) -> Result<StreamKey> {
        if self.table.len() - self.accepted == MAX_STREAMS {
            let fault = format!("{MAX_STREAMS} streams are open on the connection already");
            return Err(Error::new(ErrorKind::Overloaded, fault));
        }
        self.last_opened += 2;
        let key = StreamKey(self.last_opened);
        self.insert(key, Opening::Due(id), outbox.last_write()).unsent_metadata =
            metadata.encoded().into();
        self.with(key, ops, outbox, |_| ());
        Ok(key)
    }

    pub fn on_metadata(&mut self, key: StreamKey, part: Raw<'_>) -> Result<(), Malformed> {
        self.arriving.take_if(|it| it.0 != key);
        let (_, bytes) = self.arriving.get_or_insert((key, Vec::new()));
        if bytes.len() + part.len() > Metadata::MAX_BYTES {
            return Err(Malformed::new("a stream's metadata is over the limit"));
        }
        part.append_to(bytes);
        Ok(())
    }

    pub fn take_metadata(&mut self, key: StreamKey) -> Result<Metadata, Malformed> {
        let (mut metadata, arrived) = (Metadata::new(), self.arriving.take());
        arrived.iter().filter(|it| it.0 == key).try_for_each(|it| metadata.decode(&it.1))?;
        Ok(metadata)
    }

    /// Says whether there is room for the stream.
    pub fn on_open(
        &mut self,
        key: StreamKey,
        id: u32,
        metadata: Metadata,
    ) -> Result<bool, Malformed> {
        if !key.is_accepted() || self.table.contains_key(&key) {
            return Err(Malformed::new("a stream was opened twice, or with an even key"));
        }
        let room = self.accepted < MAX_STREAMS;
        if room {
            self.accepted += 1;
            self.insert(key, Opening::Offered(id), 0).metadata = metadata;
        }
        Ok(room)
    }

    /// Runs `body` on a stream, if that still exists, and acts on what it has changed.
    pub(super) fn with<R>(
        &mut self,
        key: StreamKey,
        ops: &mut Ops,
        outbox: &mut Outbox,
        body: impl FnOnce(&mut StreamState) -> R,
    ) -> Option<R> {
        let entry = self.table.get_mut(&key)?;
        let written = entry.state.outbound.written;
        let result = body(&mut entry.state);
        if entry.state.outbound.written > written {
            entry.after = outbox.last_write();
        }
        if std::mem::take(&mut entry.state.changed) {
            self.has_cut_short |= entry.state.is_cut_short();
            let state = &entry.state;
            let unreached =
                state.inbound.first_unreached().filter(|_| state.read_ending().is_none());
            let is_concerned =
                |read: Option<ReadId>| read.zip(unreached).is_none_or(|it| it.0 < it.1);
            let concerned = entry.waiters.extract_if(.., |it| is_concerned(it.1));
            concerned.for_each(|(op, _)| ops.finish(op, Ok(Output::Nothing)));
        }
        if entry.state.departure().is_some() || entry.state.orphaned {
            entry.watchers.wake_all();
        }
        if entry.state.has_output() {
            if !std::mem::replace(&mut entry.queued, true) {
                self.due.push_back(key);
            }
            outbox.note_backlog();
        } else if entry.state.orphaned && entry.state.is_over() {
            self.table.remove(&key);
            self.accepted -= usize::from(key.is_accepted());
        }
        Some(result)
    }

    /// An operation that ends when the stream changes.
    pub fn next_change(
        &mut self,
        key: StreamKey,
        read: Option<ReadId>,
        ops: &mut Ops,
        deadline: Time,
    ) -> OpId {
        let waiters = &mut self.table.get_mut(&key).expect("a handle keeps its stream").waiters;
        if waiters.len() == waiters.capacity() {
            waiters.retain(|it| ops.is_live(it.0));
            waiters.reserve(waiters.len());
        }
        waiters.push_mut((ops.insert(deadline, State::Until(Milestone::StreamChange)), read)).0
    }

    /// How the peer has left, if it has. Otherwise `waker` is woken when it does.
    pub fn departure(&mut self, key: StreamKey, waker: Option<&Waker>) -> Option<Departure> {
        let entry = self.table.get_mut(&key)?;
        let departure = entry.state.departure();
        if let (None, Some(waker)) = (departure, waker) {
            entry.watchers.add(waker);
        }
        departure
    }

    pub(super) fn step(
        &mut self,
        link: &mut dyn Link,
        most_bytes: usize,
        ops: &mut Ops,
        outbox: &mut Outbox,
    ) -> Step {
        let Some(&key) = self.due.front() else { return Step::Idle };
        if let Some(entry) = self.table.get_mut(&key) {
            let blocked = entry.state.has_output()
                && !(outbox.has_passed(entry.after)
                    && entry
                        .state
                        .send(most_bytes, |frame, payload| outbox.emit(link, frame, payload)));
            if blocked {
                return Step::Blocked;
            }
            // No other stream's opening may come between the frames of this one's.
            if let Opening::Due(_) = entry.state.opening {
                return Step::Moved;
            }
            entry.queued = false;
        }
        self.due.pop_front();
        self.with(key, ops, outbox, |_| ());
        Step::Moved
    }

    /// Gives up the streams without handles whose peer has taken nothing for `limit`, and returns
    /// how many were looked at.
    pub(super) fn expire(
        &mut self,
        now: Time,
        limit: Timeout,
        ops: &mut Ops,
        outbox: &mut Outbox,
    ) -> usize {
        let mut overdue = Vec::new();
        for (&key, entry) in self.table.iter_mut().filter(|it| it.1.state.orphaned) {
            let taken = entry.state.outbound.taken;
            entry.linger.take_if(|it| it.0 != taken);
            match entry.linger.get_or_insert((taken, limit.counted_from(now))).1 {
                until if until > now => ops.expire_by(until),
                _ => overdue.push(key),
            }
        }
        for key in overdue {
            let why = "a dropped stream's last bytes were not read in time";
            ops.detached.note_loss(why.into());
            self.with(key, ops, outbox, |state| state.abort(Failure::new(Verdict::Cancelled, why)));
        }
        self.table.len()
    }

    /// The connection has ended. A peer that has `answered_all` has started no stream unasked.
    pub(super) fn lose_all(
        &mut self,
        error: &Error,
        answered_all: bool,
        ops: &mut Ops,
        outbox: &mut Outbox,
    ) {
        for key in self.table.keys().copied().collect::<Vec<_>>() {
            self.with(key, ops, outbox, |state| {
                let may_have_run = state.opening == Opening::Asked && !answered_all;
                state.lose(error.duplicate().having_run(may_have_run))
            });
        }
    }
}
