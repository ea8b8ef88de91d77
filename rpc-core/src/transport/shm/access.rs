//! One-sided work on a region of the peer's that this process has mapped.
#![allow(unsafe_code)]

use super::gate::Gate;
use super::restartable::Restartable;
use crate::error::{Error, Result};
use crate::link::{Action, Work};
use crate::memory::Span;
use crate::wire::Extent;

pub(super) struct Mapping {
    pub span: Span,
    /// What the peer calls its start.
    pub addr: u64,
}

impl Mapping {
    fn offset(&self, extent: &Extent) -> usize {
        extent.addr.wrapping_sub(self.addr) as usize
    }

    /// Does `work` unless `gate` has closed, and returns an atomic's result.
    pub fn access(
        &self,
        gate: &Gate,
        Work { action, region, extents, of_list }: Work<'_>,
    ) -> Result<u64> {
        let mut all = extents.iter().map(|it| (it.local, self.offset(it), it.len as usize));
        let access = || match action {
            Action::Write { from, .. } => all
                .try_for_each(|(local, remote, len)| {
                    self.span.write(remote, from.read(local, len)?)
                })
                .map(|()| 0),
            Action::Read { into } => all
                .try_for_each(|(local, remote, len)| {
                    into.write(local, self.span.read(remote, len)?)
                })
                .map(|()| 0),
            Action::Atomic(update) => {
                self.span.word(self.offset(&extents[0])).map(|word| update.apply(word))
            }
        };
        let outcome = match action {
            Action::Write { from, .. }
                if of_list && let Some(how) = self.restartable(from, extents) =>
            {
                let copy = |it: &Extent| {
                    (
                        from.raw().slice(it.local, it.len as usize),
                        self.span.start().wrapping_add(self.offset(it)),
                    )
                };
                // SAFETY: `restartable` has checked the ranges.
                let whole = unsafe { gate.copy(region, how, extents.iter().map(copy)) };
                whole.map(|whole| if whole { Ok(0) } else { Err(Error::revoked()) })
            }
            Action::Read { .. } if of_list => gate.look(region, access),
            _ => gate.pass(region, access),
        };
        let intact = |value| {
            self.span
                .block()
                .check_intact()
                .map_err(|error| error.context("at the region's owner"))?;
            if let Action::Write { from, .. } = action {
                from.block().check_intact()?;
            }
            value
        };
        outcome.map_or_else(
            || Err(Error::revoked()),
            |it| intact(it).map_err(|error: Error| error.having_run(true)),
        )
    }

    /// The means to write `extents` restartably, if they lie within the mapping. A source that peers
    /// may write must be read by whole words too, so those of both sides must line up.
    fn restartable(&self, from: &Span, extents: &[Extent]) -> Option<Restartable> {
        let fits = |it: &Extent| {
            let (offset, len) = (self.offset(it), it.len as usize);
            (!from.raw().is_shared() || (from.start().addr() + it.local) % 8 == offset % 8)
                && self.span.check(offset, len).is_ok()
        };
        Restartable::get()
            .filter(|_| self.span.check_writable().is_ok() && extents.iter().all(fits))
    }
}
