//! A set of parts of regions: those that their owner has taken back.

use crate::memory::Piece;
use crate::wire::{MAX_TAKEN_BACK, RegionPart, Serial};
use rangemap::RangeSet;
use std::ops::Range;

/// The regions' offsets lie one after another on a single line.
#[derive(Default)]
pub(super) struct RegionRanges(RangeSet<u128>);

fn on_line(RegionPart { region, start, end }: RegionPart) -> Range<u128> {
    let base = u128::from(region.0) << 64;
    base + u128::from(start)..base + u128::from(end)
}

fn whole(region: Serial) -> RegionPart {
    RegionPart { region, start: 0, end: u64::MAX }
}

impl RegionRanges {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn overlaps(&self, region: Serial, offset: usize, len: usize) -> bool {
        let (start, end) = (offset as u64, offset.saturating_add(len) as u64);
        !self.is_empty() && len > 0 && self.0.overlaps(&on_line(RegionPart { region, start, end }))
    }

    pub fn touches(&self, region: Serial) -> bool {
        self.overlaps(region, 0, usize::MAX)
    }

    /// The index of the first of `pieces` that reaches into the set.
    pub fn first_of(&self, region: Serial, pieces: &[Piece]) -> Option<usize> {
        self.touches(region)
            .then(|| pieces.iter().position(|it| self.overlaps(region, it.remote, it.len)))?
    }

    /// Says whether there was room.
    pub fn insert(&mut self, part: RegionPart) -> bool {
        let has_room = self.0.len() < MAX_TAKEN_BACK;
        if has_room && part.start < part.end {
            self.0.insert(on_line(part));
        }
        has_room
    }

    /// Says whether there was room, which cutting a range in two needs.
    pub fn remove(&mut self, part: RegionPart) -> bool {
        let range = on_line(part);
        let cuts =
            self.0.get(&range.start).is_some_and(|it| it.start < range.start && range.end < it.end);
        let has_room = !cuts || self.0.len() < MAX_TAKEN_BACK;
        if has_room && !range.is_empty() {
            self.0.remove(range);
        }
        has_room
    }

    pub fn forget(&mut self, region: Serial) {
        if !self.is_empty() {
            self.0.remove(on_line(whole(region)));
        }
    }
}
