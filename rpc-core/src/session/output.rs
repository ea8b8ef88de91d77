//! The order in which queued things leave.
//!
//! Control frames go first. Five lanes then take turns, a frame's worth of bulk data at a time:
//! replies, this side's requests and one-sided work in submission order, answers to the peer's
//! one-sided frames, large messages, and streams.

use super::Session;
use super::lifecycle::Phase;
use super::ops::{OpId, State};
use crate::link::{Doorbell, Link};
use crate::memory::Raw;
use crate::wire::{Frame, HEADER_BYTES, Ping, Probe, Slot};
use std::collections::VecDeque;

/// One pump moves about this much, so that a busy connection leaves time for the others.
const PUMP_BYTES: u64 = 4 << 20;

/// What came of giving a lane its turn.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    Moved,
    Idle,
    Blocked,
}

#[derive(Clone, Copy)]
struct Ordered {
    op: OpId,
    /// A request's slot.
    slot: Option<Slot>,
    /// It waits for the reads and atomics before it.
    fenced: bool,
    position: u64,
}

#[derive(Default)]
pub(super) struct Output {
    ordered: VecDeque<Ordered>,
    pushed: u64,
    /// The position of the last write in `ordered`. A later reply waits for it.
    pub last_write: u64,
    next_lane: usize,
    /// Whether a pump may find something to do.
    backlog: bool,
    stalled: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub stalls: u64,
}

impl Output {
    #[inline(always)]
    pub fn emit(&mut self, link: &mut dyn Link, frame: Frame, payload: Raw<'_>) -> bool {
        self.emit_ringing(link, frame, payload, Doorbell::Later)
    }

    #[inline(always)]
    pub fn emit_ringing(
        &mut self,
        link: &mut dyn Link,
        frame: Frame,
        payload: Raw<'_>,
        doorbell: Doorbell,
    ) -> bool {
        let head = frame.encode(payload.len());
        let sent = match doorbell {
            Doorbell::Now => link.send_last(&head, payload),
            Doorbell::Later => link.send(&head, payload),
        };
        if sent {
            self.bytes_sent += (HEADER_BYTES + payload.len()) as u64;
        }
        sent
    }

    #[inline]
    pub fn note_backlog(&mut self) {
        self.backlog = true;
    }

    fn push(&mut self, op: OpId, slot: Option<Slot>, fenced: bool) {
        self.pushed += 1;
        self.ordered.push_back(Ordered { op, slot, fenced, position: self.pushed });
        self.backlog = true;
    }

    pub fn push_request(&mut self, op: OpId, slot: Slot, fenced: bool) {
        self.push(op, Some(slot), fenced);
    }

    pub fn push_transfer(&mut self, op: OpId, fenced: bool, writes: bool) {
        self.push(op, None, fenced);
        if writes {
            self.last_write = self.pushed;
        }
    }

    #[inline]
    pub fn has_passed(&self, position: u64) -> bool {
        self.ordered.front().is_none_or(|next| next.position > position)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ordered.is_empty()
    }

    pub fn clear(&mut self) {
        self.ordered.clear();
    }
}

impl Session {
    pub(super) fn send_control(&mut self, frame: Frame) {
        self.control.push_back(frame);
        self.output.backlog = true;
    }

    /// Whether `message` fits one frame, and the limit.
    #[inline]
    pub(super) fn is_small(&self, message: Raw<'_>) -> bool {
        message.len() <= self.peer.message_buffer_bytes.min(self.peer.max_message_bytes)
    }

    /// Whether a new frame may go straight to the link.
    #[inline]
    pub(super) fn way_is_clear(&self) -> bool {
        self.phase == Phase::Open && self.control.is_empty()
    }

    /// Whether something waits for room or for the peer.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.output.backlog
    }

    /// Moves what it can from the queues to the link.
    #[inline]
    pub fn pump(&mut self, link: &mut dyn Link) {
        if self.output.backlog {
            self.output.backlog = false;
            let blocked = !self.pump_lanes(link);
            self.output.stalls += u64::from(blocked && !self.output.stalled);
            self.output.stalled = blocked;
            self.output.backlog |= blocked;
        }
    }

    /// Returns whether every lane was emptied.
    fn pump_lanes(&mut self, link: &mut dyn Link) -> bool {
        const LANES: [fn(&mut Session, &mut dyn Link) -> Step; 5] = [
            Session::step_replies,
            Session::step_ordered,
            Session::step_answers,
            Session::step_large,
            |it, link| it.streams.step(link, it.abilities.chunk_bytes, &mut it.ops, &mut it.output),
        ];

        self.settle_regions(link);
        if !self.send_handshake(link) {
            return false;
        }
        if !matches!(self.phase, Phase::Open | Phase::Draining) {
            return true;
        }
        let moved = |output: &Output| output.bytes_sent + output.bytes_received;
        let (start, mut quiet_lanes, mut blocked) = (moved(&self.output), 0, false);
        while quiet_lanes < LANES.len() {
            if !self.flush_control(link) || moved(&self.output) - start > PUMP_BYTES {
                return false;
            }
            self.output.next_lane = (self.output.next_lane + 1) % LANES.len();
            match LANES[self.output.next_lane](self, link) {
                Step::Moved => (quiet_lanes, blocked, self.active) = (0, false, true),
                step => {
                    (quiet_lanes, blocked) = (quiet_lanes + 1, blocked || step == Step::Blocked)
                }
            }
        }
        if self.phase == Phase::Draining {
            // Completions do not note a backlog, so keep looking until all have come.
            return self.finish_draining(link) && self.send_handshake(link);
        }
        !blocked
    }

    pub(super) fn flush_control(&mut self, link: &mut dyn Link) -> bool {
        while let Some(&frame) = self.control.front() {
            let frame =
                if let Frame::Ping(queued) = frame { self.ping(queued.probe) } else { frame };
            if !self.output.emit(link, frame, Raw::EMPTY) {
                return false;
            }
            self.control.pop_front();
            match frame {
                Frame::ImmediatesDone(count) => self.callee.open_immediates -= count as usize,
                Frame::Ping(Ping { probe: Probe::Answer, .. }) => self.life.answer_queued = false,
                _ => {}
            }
        }
        true
    }

    fn step_ordered(&mut self, link: &mut dyn Link) -> Step {
        let mut outcome = Step::Idle;
        while let Some(next) = self.output.ordered.front_mut() {
            if next.fenced && self.transfers.is_fetching() {
                return Step::Blocked;
            }
            next.fenced = false;
            let Ordered { op, slot, .. } = *next;
            if !self.control.is_empty() {
                return Step::Moved;
            }
            let step = match (self.ops.live(op).map(|entry| &entry.state), slot) {
                (Some(State::Request { .. }), Some(slot)) => self.send_request(link, op, slot),
                (Some(State::Transfer(_)), _) => self.step_transfer(link, op),
                _ => Step::Idle,
            };
            match step {
                Step::Idle => {
                    // A sweep may have removed it already, if it failed just now.
                    if self.output.ordered.pop_front_if(|first| first.op == op).is_some() {
                        slot.into_iter().for_each(|slot| self.release_if_unsent(slot));
                    }
                    outcome = Step::Moved;
                }
                Step::Blocked if outcome == Step::Idle => return Step::Blocked,
                _ => return Step::Moved,
            }
        }
        outcome
    }

    /// Drops the ids of ended operations once they outnumber the live ones, so that a stuck queue
    /// does not grow with every timeout.
    pub(super) fn sweep_queues(&mut self) {
        let (ops, most) = (&mut self.ops, 2 * self.peer.call_slots + 64);
        if self.output.ordered.len() > most + 2 * ops.pending {
            self.output.ordered.retain(|it| it.slot.is_some() || ops.live(it.op).is_some());
        }
        if self.caller.waiting.len() > 64 + 2 * self.ops.pending {
            self.caller.waiting.retain(|&(op, _)| self.ops.live(op).is_some());
        }
    }
}
