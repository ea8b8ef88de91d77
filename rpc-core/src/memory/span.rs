//! A counted reference to a range of a block.
#![allow(unsafe_code)]

use super::pool::Loan;
use super::{Block, Raw};
use crate::error::{Error, Result};
use crate::wire::Atomic;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// What a span keeps alive: a whole block, or one item of a pool's block.
enum Owner {
    Whole(Block),
    Pooled(Loan),
}

/// Bytes reached by copy. Code that writes through a span must have it from a `Memory`, from a
/// `Buffer` that was given up for the time, or from an allocation of its own.
#[derive(Clone)]
pub struct Span {
    owner: Arc<Owner>,
    /// From the start of the block.
    offset: usize,
    len: usize,
}

impl Span {
    pub(crate) fn whole(block: Block) -> Span {
        Span { offset: 0, len: block.len(), owner: Arc::new(Owner::Whole(block)) }
    }

    pub(super) fn pooled(loan: Loan, len: usize) -> Span {
        Span { offset: loan.offset, len, owner: Arc::new(Owner::Pooled(loan)) }
    }

    #[inline]
    pub(crate) fn block(&self) -> &Block {
        match &*self.owner {
            Owner::Whole(block) => block,
            Owner::Pooled(loan) => loan.block(),
        }
    }

    pub(crate) fn is_pooled(&self) -> bool {
        matches!(*self.owner, Owner::Pooled(_))
    }

    #[inline]
    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.block().start().wrapping_add(self.offset)
    }

    #[inline]
    pub(crate) fn raw(&self) -> Raw<'_> {
        // SAFETY: the range lies in the block, which lives as long as `self`.
        unsafe { Raw::new(self.start(), self.len) }
    }

    /// Refuses a range that is out of bounds.
    #[inline]
    pub(crate) fn check(&self, offset: usize, len: usize) -> Result<()> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        let all = self.len;
        Err(Error::bad_access(format!(
            "{len} bytes at offset {offset} are out of bounds of {all} bytes"
        )))
    }

    #[inline]
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.block().is_writable() {
            return Ok(());
        }
        Err(Error::bad_access("this memory is read-only"))
    }

    pub(crate) fn slice(&self, range: impl RangeBounds<usize>) -> Result<Span> {
        let start = match range.start_bound() {
            Bound::Included(&at) => at,
            Bound::Excluded(&at) => at.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&at) => at.saturating_add(1),
            Bound::Excluded(&at) => at,
            Bound::Unbounded => self.len.max(start),
        };
        let len = end
            .checked_sub(start)
            .ok_or_else(|| Error::bad_access(format!("the range {start}..{end} runs backwards")))?;
        self.check(start, len)?;
        Ok(Span { owner: self.owner.clone(), offset: self.offset + start, len })
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    #[inline]
    pub(crate) fn read(&self, offset: usize, len: usize) -> Result<Raw<'_>> {
        self.check(offset, len).map(|()| self.raw().slice(offset, len))
    }

    #[inline]
    pub(crate) fn write(&self, offset: usize, bytes: Raw<'_>) -> Result<()> {
        self.check_writable()?;
        self.check(offset, bytes.len())?;
        // SAFETY: the range is in bounds and writable, and by this type's rule no slice of it is lent.
        unsafe { bytes.copy_to_ptr(self.start().add(offset)) };
        Ok(())
    }

    /// Applies `update` to the word at `offset` and returns its old value.
    pub(crate) fn atomic(&self, offset: usize, update: Atomic) -> Result<u64> {
        self.check_writable()?;
        self.check(offset, 8)?;
        let word = self.start().wrapping_add(offset).cast::<u64>();
        if !word.addr().is_multiple_of(8) {
            return Err(Error::bad_access(format!("an atomic at offset {offset} is misaligned")));
        }
        // SAFETY: the word is in bounds, aligned and writable, and no slice of it is lent.
        let word = unsafe { AtomicU64::from_ptr(word) };
        Ok(match update {
            Atomic::FetchAdd(addend) => word.fetch_add(addend, SeqCst),
            Atomic::CompareSwap { expected, new } => {
                word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|old| old)
            }
        })
    }
}
