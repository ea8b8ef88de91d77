//! The protocol of one connection, for every transport and both directions.
//!
//! A session does no I/O and waits for nothing. Input comes through [`Sink`]; output goes to the
//! link that a method is given; time comes from its [`Clock`]. Input only changes state and fills
//! queues, which [`Session::pump`] empties.

mod arrival;
mod callee;
mod caller;
mod handshake;
mod in_flight;
mod input;
mod large;
mod lifecycle;
mod ops;
mod output;
mod peer_regions;
mod regions;
#[cfg(any(test, fuzzing))]
pub(crate) mod sim;
mod streams;
mod transfer;
mod wakers;

pub(crate) use arrival::{Arrival, Claim, Incoming, Request, Ticket};
pub(crate) use caller::too_large;
pub(crate) use handshake::Side;
pub(crate) use lifecycle::LINGER;
pub(crate) use ops::{
    BatchId, MAX_DETACHED, Milestone, OpId, Output, SubmitOptions, cancelled, timed_out,
    too_many_detached,
};
pub(crate) use streams::{BUFFER_BYTES, Departure, ReadId, StreamState};
pub(crate) use transfer::{MAX_PIECES, Piece, Pieces, Transfer, Verb};
pub(crate) use wakers::{Released, Wakers};

use crate::error::Result;
use crate::link::{Abilities, Link};
use crate::memory::Budget;
use crate::settings::Settings;
use crate::time::{Clock, Time};
use crate::wire::{Frame, Greeting, Malformed, StreamKey, Tag, Verdict};
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::task::Waker;

/// Refusals of streams that may wait for room on the link.
const MAX_REFUSALS: usize = 1 << 19;
/// How long after its last handle a stream that is not over starts to be timed.
const ORPHAN_CHECK: std::time::Duration = std::time::Duration::from_millis(100);

/// What one connection has done, and what it holds at present.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ConnectionStats {
    /// Bytes of frames sent and of one-sided writes.
    pub bytes_sent: u64,
    /// Bytes of frames received and of one-sided reads.
    pub bytes_received: u64,
    /// How often something had to wait for credits, a call slot or room in a queue.
    pub stalls: u64,
    /// Calls that this side has sent and the peer has not finished with.
    pub calls_out: usize,
    /// Calls of the peer that this side has not finished with.
    pub calls_in: usize,
    /// Operations of this side that have not ended.
    pub operations: usize,
    /// Large messages on their way, in either direction.
    pub large_messages: usize,
    /// Regions that the peer can reach.
    pub regions: usize,
    /// On RDMA, the packets that may be sent before the peer returns credits.
    pub credits: Option<u32>,
}

pub(crate) struct Session {
    settings: Arc<Settings>,
    clock: Clock,
    abilities: Abilities,
    own: Greeting,
    /// The peer's greeting, with each size limit lowered to ours.
    peer: Greeting,
    phase: lifecycle::Phase,
    life: lifecycle::Life,
    handshake: handshake::Handshake,
    ops: ops::Ops,
    caller: caller::Caller,
    callee: callee::Callee,
    large: large::Large,
    transfers: in_flight::InFlight,
    peer_regions: peer_regions::PeerRegions,
    regions: regions::Regions,
    streams: streams::Streams,
    /// Frames without payload that pass everything else. That a `Cancel` or `Taken` leaves before
    /// the next request in its slot is why slots need no generation on the wire.
    control: VecDeque<Frame>,
    output: output::Output,
    /// Something other than a heartbeat has happened since [`Session::take_activity`].
    active: bool,
}

impl Session {
    pub fn new(
        side: Side,
        settings: Arc<Settings>,
        budget: Budget,
        abilities: Abilities,
        clock: Clock,
    ) -> Session {
        let own = Greeting {
            tag: Tag(RandomState::new().hash_one(0) as u32),
            message_buffer_bytes: settings.message_buffer_bytes.min(abilities.payload_bytes),
            max_message_bytes: settings.max_message_bytes,
            silence_limit: settings.silence_limit,
            call_slots: settings.call_slots,
            keyed: settings.shared_key.is_some(),
        };
        let mut session = Session {
            phase: lifecycle::Phase::Handshake,
            life: lifecycle::Life::new(clock.now().after(settings.handshake_timeout)),
            handshake: handshake::Handshake::new(side),
            ops: ops::Ops::default(),
            caller: caller::Caller::default(),
            callee: callee::Callee::default(),
            large: large::Large::new(budget),
            transfers: in_flight::InFlight::default(),
            peer_regions: peer_regions::PeerRegions::default(),
            regions: regions::Regions::default(),
            streams: streams::Streams::default(),
            control: VecDeque::new(),
            output: output::Output::default(),
            active: true,
            peer: own,
            own,
            settings,
            clock,
            abilities,
        };
        if let Err(reason) = session.start_handshake() {
            session.lose(reason);
        }
        session
    }

    /// Whether anything but heartbeats has happened since this was last asked.
    #[inline]
    pub fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.active)
    }

    #[inline]
    pub fn wakers(&mut self) -> &mut Wakers {
        &mut self.ops.wakers
    }

    pub fn open_stream(&mut self, id: u32) -> Result<StreamKey> {
        self.admit_op(SubmitOptions::default())?;
        self.streams.open(id, &mut self.ops, &mut self.output)
    }

    fn on_stream_open(&mut self, key: StreamKey, id: u32) -> Result<(), Malformed> {
        let verdict = match self.callee.refuses {
            false if self.streams.on_open(key, id)? => {
                self.callee.arrivals.push_back(Arrival::Stream(key));
                return Ok(());
            }
            _ if self.control.len() > MAX_REFUSALS => {
                return Err(Malformed::new("streams are opened faster than the peer reads"));
            }
            false => Verdict::Overloaded,
            true => Verdict::ShuttingDown,
        };
        self.send_control(Frame::StreamAbort(key.other_end(), verdict, 0));
        Ok(())
    }

    /// Runs `body` on a stream, unless that has no handle and is over.
    pub fn stream<R>(
        &mut self,
        key: StreamKey,
        body: impl FnOnce(&mut StreamState) -> R,
    ) -> Option<R> {
        let result = self.streams.with(key, &mut self.ops, &mut self.output, body);
        self.active |= self.has_backlog();
        result
    }

    /// The last handle of a stream has gone.
    pub fn orphan_stream(&mut self, key: StreamKey) {
        self.stream(key, StreamState::orphan);
        self.ops.expire_by(self.clock.now().after(ORPHAN_CHECK));
        self.active = true;
    }

    /// An operation that ends when the stream next changes.
    pub fn stream_change(&mut self, key: StreamKey, deadline: Time) -> OpId {
        // A new deadline is news to whoever sleeps on the link.
        self.active |= deadline < self.next_timer();
        self.streams.next_change(key, &mut self.ops, deadline)
    }

    /// How the peer has left a stream, if it has. Otherwise `waker` is woken when it does.
    pub fn stream_departure(&mut self, key: StreamKey, waker: Option<&Waker>) -> Option<Departure> {
        self.streams.departure(key, waker, &mut self.ops)
    }

    /// Whether a stream may still send or take bytes.
    pub fn has_live_streams(&self) -> bool {
        !self.streams.are_spent()
    }

    /// When [`Session::tick`] is next due.
    #[inline]
    pub fn next_timer(&self) -> Time {
        self.ops.next_expiry.min(self.life.next_timer).min(self.large.retry_at)
    }

    /// Does what is due by now. Drain the link first, so that a peer is not judged silent for
    /// want of reading.
    pub fn tick(&mut self) {
        let now = self.clock.now();
        if now >= self.ops.next_expiry {
            self.ops.next_expiry = Time::NEVER;
            let scanned = self.expire_ops(now)
                + self.expire_incoming(now)
                + self.expire_revocations(now)
                + self.streams.expire(
                    now,
                    self.settings.timeout.into(),
                    &mut self.ops,
                    &mut self.output,
                );
            // Each scan visits everything, so many distinct deadlines must share scans.
            let pause = std::time::Duration::from_nanos(100 * scanned as u64);
            self.ops.next_expiry = self.ops.next_expiry.max(now.after(pause));
        }
        if now >= self.large.retry_at {
            self.retry_admission();
        }
        if now >= self.life.next_timer {
            self.tick_life(now);
        }
    }

    pub fn shared_id(&self) -> u64 {
        let (own, peer) = (self.own.tag.0, self.peer.tag.0);
        u64::from(own.min(peer)) << 32 | u64::from(own.max(peer))
    }

    pub fn stats(&self, link: &dyn Link) -> ConnectionStats {
        ConnectionStats {
            bytes_sent: self.output.bytes_sent,
            bytes_received: self.output.bytes_received,
            stalls: self.output.stalls,
            calls_out: self.caller.busy_slots(),
            calls_in: self.callee.busy_slots,
            operations: self.ops.pending,
            large_messages: self.large.count(),
            regions: self.regions.count(),
            credits: link.credits(),
        }
    }
}
