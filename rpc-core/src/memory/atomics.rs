//! Who does the atomics on which bytes of an allocation.
//!
//! Most cards are atomic only against themselves. So a word's atomics are done either by one card
//! or by processors, and whichever comes first keeps the other out.

use super::Span;
use super::busy::overlap;
use crate::error::Error;
use parking_lot::Mutex;
use slab::Slab;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Tells one card from the others of this process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CardId(pub usize);

pub(super) struct AtomicOwners {
    cards: Mutex<Slab<(CardId, Range<usize>)>>,
    /// The length of `cards`. It and the next two change under that lock.
    card_count: AtomicUsize,
    /// A range around every word on which processors have done atomics. It only grows.
    processors_from: AtomicUsize,
    processors_to: AtomicUsize,
}

impl Default for AtomicOwners {
    fn default() -> AtomicOwners {
        let (cards, card_count, processors_to) = Default::default();
        AtomicOwners { cards, card_count, processors_from: usize::MAX.into(), processors_to }
    }
}

impl AtomicOwners {
    fn of_processors(&self) -> Range<usize> {
        self.processors_from.load(Acquire)..self.processors_to.load(Acquire)
    }
}

/// Leaves a span's atomics to one card until it is dropped.
pub(crate) struct CardClaim {
    span: Span,
    key: usize,
}

pub(crate) fn taken_by_a_card() -> Error {
    Error::bad_access(
        "an RDMA card does the atomics on this word, and is atomic only against itself; the owner \
         must grant Access::HOST_ATOMIC in place of Access::ATOMIC",
    )
}

impl Span {
    /// Fails if processors or another card do atomics on any of the bytes.
    pub(crate) fn claim_for_card(&self, card: CardId) -> Option<CardClaim> {
        let (owners, range) = (&self.claims().atomics, self.range());
        let mut cards = owners.cards.lock();
        let rival =
            |(other, held): &(CardId, Range<usize>)| *other != card && overlap(held, &range);
        if overlap(&owners.of_processors(), &range) || cards.iter().any(|(_, it)| rival(it)) {
            return None;
        }
        let key = cards.insert((card, range));
        owners.card_count.store(cards.len(), Release);
        Some(CardClaim { span: self.clone(), key })
    }

    /// Keeps cards out of `len` bytes at `offset` from now on, unless one is there.
    #[inline]
    pub(crate) fn claim_for_processors(&self, offset: usize, len: usize) -> bool {
        let (owners, start) = (&self.claims().atomics, self.range().start + offset);
        // The count comes second: the range may have grown round a card's since.
        let held = owners.of_processors();
        if held.start <= start && start + len <= held.end && owners.card_count.load(Acquire) == 0 {
            return true;
        }
        let cards = owners.cards.lock();
        let free = !cards.iter().any(|(_, (_, held))| overlap(held, &(start..start + len)));
        if free {
            owners.processors_from.fetch_min(start, Release);
            owners.processors_to.fetch_max(start + len, Release);
        }
        free
    }
}

impl Drop for CardClaim {
    fn drop(&mut self) {
        let owners = &self.span.claims().atomics;
        let mut cards = owners.cards.lock();
        cards.remove(self.key);
        owners.card_count.store(cards.len(), Release);
    }
}
