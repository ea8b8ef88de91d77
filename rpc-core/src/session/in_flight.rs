//! This side's one-sided work that has left and not finished, and what must wait for it.

use super::ops::OpId;
use super::transfer::{Transfer, Verb};
use crate::memory::{Busy, overlap};
use crate::wire::{Part, SERVED_WINDOW, Serial};
use std::collections::VecDeque;

/// One work request or frame of a transfer.
#[derive(Clone, Copy)]
pub(super) struct Flight {
    pub op: OpId,
    pub verb: Verb,
    /// [`Serial::NONE`] for an immediate.
    pub region: Serial,
    pub piece: usize,
    pub offset: usize,
    pub bytes: usize,
    pub remote_addr: u64,
    pub local_addr: u64,
}

impl Flight {
    fn fetches(&self) -> bool {
        !matches!(self.verb, Verb::Write)
    }

    /// Whether this, if it starts now, could change what the unfinished `fetch` returns, or send
    /// bytes that it has yet to bring. Addresses are compared across regions, which may overlap.
    fn conflicts_with(&self, fetch: &Flight) -> bool {
        let meet = |own: u64, other: u64| {
            overlap(&(own..own + self.bytes as u64), &(other..other + fetch.bytes as u64))
        };
        let remote = meet(self.remote_addr, fetch.remote_addr);
        match (self.verb, fetch.verb) {
            (Verb::Write, Verb::Read) => remote || meet(self.local_addr, fetch.local_addr),
            (Verb::Write, Verb::Atomic(_)) | (Verb::Atomic(_), Verb::Read) => remote,
            _ => false,
        }
    }
}

pub(super) enum Posting {
    /// If its operation has ended early, the local bytes are busy until it completes.
    Transfer(Flight, Option<Busy>),
    /// A read of so many bytes of a large message.
    Message(Part, usize),
}

#[derive(Default)]
pub(super) struct InFlight {
    /// With the link.
    posted: VecDeque<Posting>,
    /// With the peer's session.
    asked: VecDeque<Flight>,
    /// The reads and atomics among both.
    fetches: usize,
    asked_immediates: usize,
}

impl InFlight {
    fn flights(&self) -> impl Iterator<Item = &Flight> {
        let posted = self.posted.iter().filter_map(|posting| match posting {
            Posting::Transfer(flight, _) => Some(flight),
            Posting::Message(..) => None,
        });
        posted.chain(&self.asked)
    }

    /// Whether posted work could overtake an access that the peer's session has yet to serve.
    pub fn awaits_answers(&self) -> bool {
        self.asked.len() > self.asked_immediates
    }

    pub fn may_ask(&self) -> bool {
        self.asked.len() < SERVED_WINDOW
    }

    pub fn is_fetching(&self) -> bool {
        self.fetches > 0
    }

    pub fn is_idle(&self) -> bool {
        self.posted.is_empty() && self.asked.is_empty()
    }

    pub fn touches(&self, region: Serial) -> bool {
        self.flights().any(|it| it.region == region)
    }

    #[inline]
    pub fn holds_back(&self, next: &Flight) -> bool {
        self.is_fetching()
            && !matches!(next.verb, Verb::Read)
            && self.flights().any(|earlier| next.conflicts_with(earlier))
    }

    pub fn post(&mut self, posting: Posting) {
        self.fetches += usize::from(matches!(&posting, Posting::Transfer(it, _) if it.fetches()));
        self.posted.push_back(posting);
    }

    pub fn complete(&mut self) -> Option<Posting> {
        let posting = self.posted.pop_front()?;
        self.fetches -= usize::from(matches!(&posting, Posting::Transfer(it, _) if it.fetches()));
        Some(posting)
    }

    /// The link is gone. Returns the ranges that were busy until then.
    pub fn clear(&mut self) -> impl Iterator<Item = Busy> + use<> {
        std::mem::take(self).posted.into_iter().filter_map(|posting| match posting {
            Posting::Transfer(_, busy) => busy,
            Posting::Message(..) => None,
        })
    }

    pub fn ask(&mut self, flight: Flight) {
        self.fetches += usize::from(flight.fetches());
        self.asked_immediates += usize::from(flight.region == Serial::NONE);
        self.asked.push_back(flight);
    }

    pub fn oldest_asked(&mut self) -> Option<&mut Flight> {
        self.asked.front_mut()
    }

    pub fn answer(&mut self, fits: impl FnOnce(Verb) -> bool) -> Option<Flight> {
        let flight = self.asked.pop_front_if(|it| fits(it.verb))?;
        self.fetches -= usize::from(flight.fetches());
        self.asked_immediates -= usize::from(flight.region == Serial::NONE);
        Some(flight)
    }

    /// Keeps the application off the bytes that the card still uses for an operation that ends
    /// early. A pool's bytes need nothing: they return only with the link's last reference.
    pub fn abandon(&mut self, op: OpId, transfer: &Transfer) {
        for posting in &mut self.posted {
            if let Posting::Transfer(flight, busy) = posting
                && flight.op == op
                && let Some(local) = transfer.pieces[flight.piece].local.as_ref()
                && !local.is_pooled()
            {
                let part = local.slice(flight.offset..flight.offset + flight.bytes);
                *busy = part.ok().map(|part| part.mark_busy());
            }
        }
    }
}
