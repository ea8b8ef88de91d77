//! The direction of a stream that this end reads.
//!
//! Bytes stay in one queue until the application takes them. A posted read only reserves its part,
//! so one that is dropped leaves its bytes to the next.

use crate::memory::Raw;
use crate::wire::{Malformed, STREAM_WINDOW_BYTES};
use std::collections::VecDeque;
use std::io::{IoSliceMut, Read};
use std::ops::Range;

/// Later reads have greater ones.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct ReadId(u64);

struct PostedRead {
    id: ReadId,
    len: usize,
    /// The application has taken bytes that come after this read's.
    passed: bool,
}

#[derive(Default)]
pub(crate) struct Inbound {
    bytes: VecDeque<u8>,
    pub received: u64,
    /// How far past its first window the peer may send.
    granted: u64,
    /// No more bytes will come, so a read that is short reserves none.
    pub closed: bool,
    reads: VecDeque<PostedRead>,
    last_read: u64,
}

impl Inbound {
    pub fn on_data(&mut self, data: Raw<'_>) -> Result<(), Malformed> {
        if data.len() == 0 || data.len() > self.room() || self.closed {
            return Err(Malformed::new(
                "a stream's data is empty, outside its window or after its end",
            ));
        }
        self.received += data.len() as u64;
        let mut stage = [0; 4096];
        for start in (0..data.len()).step_by(stage.len()) {
            let part = &mut stage[..(data.len() - start).min(4096)];
            data.slice(start, part.len()).copy_to(part);
            self.bytes.extend(&*part);
        }
        Ok(())
    }

    /// The bytes that the peer may still send.
    pub fn room(&self) -> usize {
        (self.granted + STREAM_WINDOW_BYTES as u64 - self.received) as usize
    }

    fn grantable(&self) -> u64 {
        self.granted.max(self.received - self.readable() as u64)
    }

    pub fn grant_is_due(&self) -> bool {
        !self.closed && self.grantable() >= self.granted + STREAM_WINDOW_BYTES as u64 / 4
    }

    pub fn grant(&mut self) {
        self.granted = self.grantable();
    }

    /// The posted reads, each with the part of the queue that it reserves or, if none, would.
    fn places(&self) -> impl Iterator<Item = (&PostedRead, Range<usize>, bool)> {
        self.reads.iter().scan(0, |start, read| {
            let place = *start..*start + read.len;
            let reserves = !self.closed || place.end <= self.bytes.len();
            *start = if reserves { place.end } else { *start };
            Some((read, place, reserves))
        })
    }

    /// The first posted read that no byte has come for.
    pub fn first_unreached(&self) -> Option<ReadId> {
        self.places().find(|it| it.1.start >= self.bytes.len()).map(|it| it.0.id)
    }

    fn reserved(&self) -> usize {
        self.places().filter(|it| it.2).last().map_or(0, |it| it.1.end)
    }

    /// The bytes that have come and that no posted read reserves.
    pub fn readable(&self) -> usize {
        self.bytes.len().saturating_sub(self.reserved())
    }

    fn take(&mut self, place: Range<usize>) -> Vec<u8> {
        if place.is_empty() {
            return Vec::new();
        }
        let earlier: Vec<_> = self.places().map(|it| it.2 && it.1.end <= place.start).collect();
        self.reads.iter_mut().zip(earlier).for_each(|(read, earlier)| read.passed |= earlier);
        if place.start == 0 && 2 * place.end >= self.bytes.capacity() {
            let rest = self.bytes.split_off(place.end);
            return std::mem::replace(&mut self.bytes, rest).into();
        }
        let taken = self.bytes.make_contiguous()[place.clone()].to_vec();
        self.bytes.drain(place);
        taken
    }

    /// Copies out what has come, and says how much that was.
    pub fn read(&mut self, buffers: &mut [IoSliceMut<'_>]) -> usize {
        let mut total = 0;
        for buffer in buffers {
            let (start, count) = (self.reserved(), buffer.len().min(self.readable()));
            match start {
                0 => {
                    self.bytes.read_exact(&mut buffer[..count]).expect("that many bytes are there")
                }
                _ => buffer[..count].copy_from_slice(&self.take(start..start + count)),
            }
            total += count;
        }
        total
    }

    pub fn posted_reads(&self) -> usize {
        self.reads.len()
    }

    pub fn post(&mut self, len: usize) -> ReadId {
        self.last_read += 1;
        self.reads.push_back(PostedRead { id: ReadId(self.last_read), len, passed: false });
        ReadId(self.last_read)
    }

    fn place_of(&self, id: ReadId) -> Range<usize> {
        self.places().find(|it| it.0.id == id).map_or(0..0, |it| it.1)
    }

    /// The bytes that a posted read has so far.
    pub fn filled(&self, id: ReadId) -> usize {
        let place = self.place_of(id);
        place.len().min(self.bytes.len().saturating_sub(place.start))
    }

    /// Ends a posted read that is full, and returns its bytes.
    pub fn collect(&mut self, id: ReadId) -> Vec<u8> {
        let bytes = self.take(self.place_of(id));
        self.reads.retain(|it| it.id != id);
        bytes
    }

    /// Ends a posted read. Returns `false` if its bytes cannot be read again in their order.
    pub fn give_back(&mut self, id: ReadId) -> bool {
        let read =
            self.reads.iter().position(|it| it.id == id).and_then(|at| self.reads.remove(at));
        read.is_none_or(|read| !read.passed || read.len == 0)
    }

    /// Frees what nobody will read. Posted reads that are full keep their bytes if `spare_full`.
    pub fn discard(&mut self, spare_full: bool) {
        let full = self
            .places()
            .map(|it| it.1.end)
            .take_while(|&end| spare_full && end <= self.bytes.len());
        self.bytes.truncate(full.last().unwrap_or(0));
        self.bytes.shrink_to_fit();
        self.closed = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reading_widens_the_window() {
        let mut inbound = Inbound::default();
        inbound.on_data(vec![0; STREAM_WINDOW_BYTES][..].into()).unwrap();
        assert!(!inbound.grant_is_due() && inbound.on_data([0][..].into()).is_err());
        assert_eq!(inbound.read(&mut [IoSliceMut::new(&mut [0; 70_000])]), 70_000);
        assert!(inbound.grant_is_due());
        inbound.grant();
        assert_eq!(inbound.room(), 70_000);
    }

    #[test]
    fn reads_that_end_in_any_order_skip_nothing_unnoticed() {
        for seed in 0..500 {
            let (mut inbound, mut random) = (Inbound::default(), fastrand::Rng::with_seed(seed));
            inbound.on_data((0..100).collect::<Vec<u8>>()[..].into()).unwrap();
            let mut reads: Vec<_> = (0..5).map(|_| inbound.post(random.usize(..9))).collect();
            random.shuffle(&mut reads);
            let mut taken = Vec::new();
            let whole = reads.into_iter().all(|id| match random.bool() {
                true => {
                    taken.extend(inbound.collect(id));
                    true
                }
                false => inbound.give_back(id),
            });
            taken.sort_unstable();
            taken.extend(&inbound.bytes);
            assert_eq!(whole, taken.into_iter().eq(0..100), "seed {seed}");
        }
    }
}
