//! Messages that do not fit one frame.
//!
//! The sender announces the length. Up to `EAGER_BYTES`, data frames follow at once, and the
//! receiver's memory grows only as they arrive. Above that the receiver sets the pace: when its
//! budget allows, it reads the offered bytes by RDMA READ, or asks for data frames. Whichever side
//! cannot register its memory falls back to data frames.

mod receive;
mod send;

use super::Session;
use super::output::Step;
use crate::link::Link;
use crate::memory::{Allowance, Budget, Busy};
use crate::time::Time;
use crate::wire::{Part, Serial};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// The announced messages that draw on one allowance.
struct Intake {
    allowance: Allowance,
    waiting: VecDeque<Part>,
    /// What this connection's unfinished arrivals take of it.
    admitted_bytes: usize,
}

pub(super) struct Large {
    outgoing: FxHashMap<Part, send::Outgoing>,
    to_stream: VecDeque<Part>,
    arriving: FxHashMap<Part, receive::Arriving>,
    /// For requests, then replies.
    intakes: [Intake; 2],
    to_read: VecDeque<Part>,
    reads_in_flight: usize,
    budget: Budget,
    admission_due: bool,
    /// Heartbeats since data last came for a message that holds budget.
    quiet_beats: u32,
    /// The serial of the last offer.
    last_offer: Serial,
    pub retry_at: Time,
}

impl Large {
    pub fn new(budget: Budget) -> Large {
        Large {
            outgoing: FxHashMap::default(),
            to_stream: VecDeque::new(),
            arriving: FxHashMap::default(),
            intakes: [&budget.requests, &budget.replies].map(|allowance| Intake {
                allowance: allowance.clone(),
                waiting: VecDeque::new(),
                admitted_bytes: 0,
            }),
            to_read: VecDeque::new(),
            reads_in_flight: 0,
            budget,
            admission_due: false,
            quiet_beats: 0,
            last_offer: Serial::LAST,
            retry_at: Time::NEVER,
        }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.outgoing.len() + self.arriving.len()
    }

    fn intake(&mut self, part: Part) -> &mut Intake {
        &mut self.intakes[usize::from(matches!(part, Part::Reply(_)))]
    }

    pub fn is_outgoing(&self, part: Part) -> bool {
        self.outgoing.contains_key(&part)
    }

    pub fn is_sending(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Forgets every message, and returns the ranges of the application's that the peer's card can
    /// read until the link is gone.
    pub fn clear(&mut self) -> Vec<Busy> {
        let old = std::mem::replace(self, Large::new(self.budget.clone()));
        old.outgoing.values().filter_map(send::Outgoing::mark_busy).collect()
    }
}

impl Session {
    pub(super) fn step_large(&mut self, link: &mut dyn Link) -> Step {
        if std::mem::take(&mut self.large.admission_due) && self.admit_arrivals(link) {
            return Step::Moved;
        }
        match self.step_reads(link) {
            Step::Moved => Step::Moved,
            reads => match self.step_streams(link) {
                Step::Idle => reads,
                streams => streams,
            },
        }
    }
}
