//! Who does the atomics on which bytes of an allocation.
//!
//! Most cards are atomic only against themselves. So a word's atomics are done either by one card
//! or by processors, and whichever comes first keeps the other out.

use super::Span;
use super::claims::{CardId, overlap};
use crate::error::{Error, Result};
use crate::fork::between_forks;
use crate::wire::Atomic;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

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
    /// Applies `update` to the word at `offset` and returns its old value, unless a card does that
    /// word's atomics.
    pub(crate) fn atomic(&self, offset: usize, update: Atomic) -> Result<u64> {
        let word = self.word(offset)?;
        let old = match update {
            // A load cannot undo a card's update.
            Atomic::FetchAdd(0) => word.load(SeqCst),
            _ if self.claim_for_processors(offset, 8) => update.apply(word),
            _ => return Err(taken_by_a_card()),
        };
        self.block().check_intact().map(|()| old)
    }

    /// Fails if processors or another card do atomics on any of the bytes.
    pub(crate) fn claim_for_card(&self, card: CardId) -> Option<CardClaim> {
        let (owners, range) = (&self.claims().atomics, self.range());
        between_forks(|| {
            let mut cards = owners.cards.lock();
            let rival =
                |(other, held): &(CardId, Range<usize>)| *other != card && overlap(held, &range);
            if overlap(&owners.of_processors(), &range) || cards.iter().any(|(_, it)| rival(it)) {
                return None;
            }
            let key = cards.insert((card, range));
            owners.card_count.store(cards.len(), Release);
            Some(CardClaim { span: self.clone(), key })
        })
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
        between_forks(|| {
            let cards = owners.cards.lock();
            let free = !cards.iter().any(|(_, (_, held))| overlap(held, &(start..start + len)));
            if free {
                owners.processors_from.fetch_min(start, Release);
                owners.processors_to.fetch_max(start + len, Release);
            }
            free
        })
    }
}

impl Drop for CardClaim {
    fn drop(&mut self) {
        let owners = &self.span.claims().atomics;
        between_forks(|| {
            let mut cards = owners.cards.lock();
            cards.remove(self.key);
            owners.card_count.store(cards.len(), Release);
        });
    }
}
