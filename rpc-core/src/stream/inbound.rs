//! The direction of a stream that this end reads.
//!
//! A chunk is taken at once, whatever the reader does: the peer may send only up to the limit that
//! it was granted, which is at most a window past what has been read.

use crate::wire::Malformed;
use crate::wire::stream::{CHUNKS_IN_FLIGHT, Intake};
use slab::Slab;
use std::collections::VecDeque;
use std::io::{IoSliceMut, Read};

/// A posted read allocates this much at most before its bytes have come.
const RESERVED_BYTES: usize = 1 << 20;

/// A posted read's place, until it is withdrawn.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ReadId(usize);

struct PostedRead {
    bytes: Vec<u8>,
    len: usize,
    /// Where in the stream its bytes so far end.
    end: u64,
}

pub(super) struct Inbound {
    intake: Intake,
    /// Bytes in order that nobody has read. Empty while a posted read is unfilled.
    ready: VecDeque<u8>,
    /// Chunks that overtook an earlier one, with their offsets.
    early: Vec<(u64, Vec<u8>)>,
    /// The offset up to which everything has come.
    pub received: u64,
    /// The offset up to which the peer may send.
    pub limit: u64,
    /// The peer writes no more, and everything has come.
    pub ended: bool,
    reads: Slab<PostedRead>,
    unfilled: VecDeque<ReadId>,
}

impl Inbound {
    pub fn new(intake: Intake) -> Inbound {
        Inbound {
            intake,
            ready: VecDeque::new(),
            early: Vec::new(),
            received: 0,
            limit: intake.window_bytes.into(),
            ended: false,
            reads: Slab::new(),
            unfilled: VecDeque::new(),
        }
    }

    pub fn on_chunk(&mut self, offset: u64, data: &[u8]) -> Result<(), Malformed> {
        let end = offset.saturating_add(data.len() as u64);
        let overlaps = |(at, other): &(u64, Vec<u8>)| offset < at + other.len() as u64 && *at < end;
        let fault = if self.ended {
            "comes after the end"
        } else if data.len() > self.intake.chunk_bytes as usize {
            "is over the chunk size"
        } else if end > self.limit {
            "is outside the window"
        } else if offset < self.received || self.early.iter().any(overlaps) {
            "overlaps another"
        } else if offset == self.received {
            self.append(data);
            while let Some(next) = self.early.iter().position(|it| it.0 == self.received) {
                let (_, data) = self.early.swap_remove(next);
                self.append(&data);
            }
            return Ok(());
        } else if self.early.len() + 1 < CHUNKS_IN_FLIGHT {
            self.early.push((offset, data.to_vec()));
            return Ok(());
        } else {
            "is too many chunks ahead"
        };
        Err(Malformed(format!("a stream's chunk at offset {offset} {fault}")))
    }

    fn append(&mut self, data: &[u8]) {
        self.received += data.len() as u64;
        self.ready.extend(data);
        self.fill_reads();
    }

    pub fn on_end(&mut self, length: u64) -> Result<(), Malformed> {
        if length != self.received || !self.early.is_empty() {
            let received = self.received;
            return Err(Malformed(format!("a stream ends at {length}, but {received} bytes came")));
        }
        self.ended = true;
        Ok(())
    }

    /// The limit to grant, once it is worth a message.
    pub fn next_limit(&self) -> Option<u64> {
        let window = u64::from(self.intake.window_bytes);
        let limit = self.received - self.ready.len() as u64 + window;
        (!self.ended && limit >= self.limit + window / 4).then_some(limit)
    }

    #[cfg(feature = "tokio")]
    pub fn readable(&self) -> usize {
        self.ready.len()
    }

    /// Copies out what has come, and says how much that was.
    pub fn read(&mut self, buffers: &mut [IoSliceMut<'_>]) -> usize {
        let mut total = 0;
        for buffer in buffers {
            let count = buffer.len().min(self.ready.len());
            self.ready.read_exact(&mut buffer[..count]).expect("that many bytes are there");
            total += count;
        }
        total
    }

    /// Whether a read that finds nothing now may find something later, with no more input.
    pub fn has_unfilled_reads(&self) -> bool {
        !self.unfilled.is_empty()
    }

    pub fn posted_reads(&self) -> usize {
        self.reads.len()
    }

    pub fn post(&mut self, len: usize) -> ReadId {
        let id = ReadId(self.reads.insert(PostedRead { bytes: Vec::new(), len, end: 0 }));
        if len > 0 {
            self.unfilled.push_back(id);
            self.fill_reads();
        }
        id
    }

    fn fill_reads(&mut self) {
        while let Some(id) = self.unfilled.front().filter(|_| !self.ready.is_empty()) {
            let PostedRead { bytes, len, end } = &mut self.reads[id.0];
            if bytes.is_empty() {
                bytes.reserve_exact(RESERVED_BYTES.min(*len));
            }
            let piece = self.ready.as_slices().0;
            let count = piece.len().min(*len - bytes.len());
            bytes.extend_from_slice(&piece[..count]);
            self.ready.drain(..count);
            *end = self.received - self.ready.len() as u64;
            if bytes.len() == *len {
                self.unfilled.pop_front();
            }
        }
    }

    /// The bytes that a posted read has so far.
    pub fn filled(&self, id: ReadId) -> usize {
        self.reads[id.0].bytes.len()
    }

    /// Ends a posted read and returns its bytes, if it is full. Otherwise they are read again.
    pub fn withdraw(&mut self, id: ReadId) -> Option<Vec<u8>> {
        if self.reads[id.0].bytes.len() == self.reads[id.0].len {
            return Some(self.reads.remove(id.0).bytes);
        }
        self.give_back(id);
        None
    }

    /// Ends a posted read. Its bytes are read again, unless a later read has gone past them.
    pub fn give_back(&mut self, id: ReadId) {
        let PostedRead { mut bytes, end, .. } = self.reads.remove(id.0);
        self.unfilled.retain(|other| *other != id);
        if !bytes.is_empty() && end == self.received - self.ready.len() as u64 {
            bytes.extend(self.ready.drain(..));
            self.ready = bytes.into();
            self.fill_reads();
        }
    }

    /// Frees what nobody will read.
    pub fn discard(&mut self) {
        (self.ready, self.early) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inbound() -> Inbound {
        Inbound::new(Intake { window_bytes: 1024, chunk_bytes: 512 })
    }

    #[track_caller]
    fn refused(result: Result<(), Malformed>, text: &str) {
        let fault = result.unwrap_err().0;
        assert!(fault.contains(text), "{fault}");
    }

    #[test]
    fn chunks_in_any_order_are_read_in_order() {
        for seed in 0..50 {
            let (mut inbound, mut offsets) = (inbound(), [0, 1, 2, 3, 4, 5, 6, 7]);
            fastrand::Rng::with_seed(seed).shuffle(&mut offsets);
            let read = inbound.post(8);
            offsets.iter().for_each(|&it| inbound.on_chunk(it.into(), &[it]).unwrap());
            assert_eq!(inbound.withdraw(read).unwrap(), [0, 1, 2, 3, 4, 5, 6, 7]);
        }
    }

    #[test]
    fn wrong_offsets_sizes_and_counts_are_refused() {
        let mut inbound = inbound();
        refused(inbound.on_chunk(0, &[0; 513]), "chunk size");
        refused(inbound.on_chunk(1024, &[0]), "window");
        refused(inbound.on_chunk(u64::MAX, &[0; 2]), "window");
        inbound.on_chunk(0, &[0; 4]).unwrap();
        refused(inbound.on_chunk(3, &[0]), "overlaps");
        refused(inbound.on_end(5), "ends at 5");
        (1..8).for_each(|it| inbound.on_chunk(it * 10, &[0; 2]).unwrap());
        refused(inbound.on_chunk(4, &[0; 7]), "overlaps");
        refused(inbound.on_chunk(100, &[0]), "too many");
        refused(inbound.on_end(4), "ends at 4");
    }

    #[test]
    fn nothing_comes_after_the_end() {
        let mut inbound = inbound();
        inbound.on_end(0).unwrap();
        refused(inbound.on_chunk(0, &[0]), "after the end");
    }

    #[test]
    fn only_reading_moves_the_limit() {
        let mut inbound = inbound();
        inbound.on_chunk(0, &[0; 512]).unwrap();
        assert_eq!(inbound.next_limit(), None);
        assert_eq!(inbound.read(&mut [IoSliceMut::new(&mut [0; 300])]), 300);
        assert_eq!(inbound.next_limit(), Some(1324));
    }
}
