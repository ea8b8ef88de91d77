//! The direction of a stream that this end writes.
//!
//! `taken <= sent <= written` and `sent <= limit`. What the peer grants decides when bytes leave,
//! never how many are held here.

use crate::memory::{Body, Raw};
use crate::wire::Malformed;
use crate::wire::stream::{Intake, Receipt};
use std::collections::VecDeque;
use std::io::IoSlice;

/// The unsent bytes past which a write waits.
pub(super) const BUFFER_BYTES: usize = 256 << 10;

enum Segment {
    /// Small writes, run together.
    Copied(Vec<u8>),
    Posted(Body),
}

impl Segment {
    fn raw(&self) -> Raw<'_> {
        match self {
            Segment::Copied(bytes) => Raw::from(&bytes[..]),
            Segment::Posted(body) => body.raw(),
        }
    }
}

#[derive(Default)]
pub(super) struct Outbound {
    queue: VecDeque<Segment>,
    /// The bytes of the first segment that have been sent.
    cursor: usize,
    pub written: u64,
    pub sent: u64,
    /// The offset up to which the peer is known to have everything.
    pub taken: u64,
    limit: u64,
    window_bytes: u64,
    chunk_bytes: usize,
    /// The peer has discarded a chunk, so later receipts prove nothing.
    broken: bool,
}

impl Outbound {
    pub fn start(&mut self, peer: Intake, most_chunk_bytes: u32) {
        self.window_bytes = peer.window_bytes.into();
        self.limit = self.window_bytes;
        self.chunk_bytes = peer.chunk_bytes.min(most_chunk_bytes) as usize;
    }

    pub fn segments(&self) -> usize {
        self.queue.len()
    }

    /// The bytes that [`Outbound::copy`] would take now.
    pub fn room(&self) -> usize {
        BUFFER_BYTES.saturating_sub((self.written - self.sent) as usize)
    }

    /// Takes as much as there is room for, and says how much that was.
    pub fn copy(&mut self, slices: &[IoSlice<'_>]) -> usize {
        let before = self.written;
        for slice in slices {
            let part = &slice[..slice.len().min(self.room())];
            match self.queue.back_mut() {
                _ if part.is_empty() => {}
                // A segment that grew while it was being sent would never be freed.
                Some(Segment::Copied(last)) if last.len() < self.chunk_bytes => last.extend(part),
                _ => self.queue.push_back(Segment::Copied(part.to_vec())),
            }
            self.written += part.len() as u64;
        }
        (self.written - before) as usize
    }

    pub fn post(&mut self, body: Body) {
        let len = body.raw().len();
        if len > 0 {
            self.written += len as u64;
            self.queue.push_back(Segment::Posted(body));
        }
    }

    /// The size of the chunk that could leave now.
    pub fn sendable(&self) -> usize {
        let allowed = self.written.min(self.limit) - self.sent;
        if self.broken { 0 } else { self.chunk_bytes.min(allowed as usize) }
    }

    /// Moves the next chunk's data to the end of `message`.
    pub fn take_chunk(&mut self, message: &mut Vec<u8>) {
        let mut left = self.sendable();
        self.sent += left as u64;
        while left > 0 {
            let segment = self.queue[0].raw();
            let count = left.min(segment.len() - self.cursor);
            segment.slice(self.cursor, count).append_to(message);
            (self.cursor, left) = (self.cursor + count, left - count);
            if self.cursor == segment.len() {
                self.queue.pop_front();
                self.cursor = 0;
            }
        }
    }

    /// Takes the answer to the oldest unanswered chunk, which ends at `end`.
    pub fn on_receipt(&mut self, end: u64, receipt: Receipt) {
        self.broken |= receipt == Receipt::Discarded;
        if !self.broken {
            self.taken = self.taken.max(end);
        }
    }

    pub fn on_limit(&mut self, limit: u64) -> Result<(), Malformed> {
        // Until the reply to opening has been seen, the window is unknown and nothing was sent.
        if self.window_bytes == 0 {
            return Ok(());
        }
        if limit < self.limit || limit > self.sent + self.window_bytes {
            return Err(Malformed(format!("a stream's limit of {limit} does not fit its window")));
        }
        self.limit = limit;
        Ok(())
    }

    /// The peer reads no more, and had taken `taken` bytes by then.
    pub fn on_stop(&mut self, taken: u64) -> Result<(), Malformed> {
        if taken > self.sent {
            return Err(Malformed(format!("{taken} bytes of a stream were taken, but not sent")));
        }
        self.taken = self.taken.max(taken);
        self.discard();
        Ok(())
    }

    /// Frees what will never leave.
    pub fn discard(&mut self) {
        (self.queue, self.broken) = (VecDeque::new(), true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outbound(window_bytes: u32) -> Outbound {
        let mut outbound = Outbound::default();
        outbound.start(Intake { window_bytes, chunk_bytes: u32::MAX }, 600);
        outbound
    }

    fn chunk_len(outbound: &mut Outbound) -> usize {
        let mut chunk = Vec::new();
        outbound.take_chunk(&mut chunk);
        chunk.len()
    }

    #[test]
    fn chunks_stop_at_the_limit_and_a_false_limit_is_refused() {
        let mut outbound = outbound(1000);
        outbound.copy(&[IoSlice::new(&[0; 5000])]);
        assert_eq!([(); 3].map(|()| chunk_len(&mut outbound)), [600, 400, 0]);
        assert!(outbound.on_limit(999).is_err() && outbound.on_limit(2001).is_err());
        assert!(outbound.on_stop(1001).is_err());
        outbound.on_limit(1100).unwrap();
        assert_eq!(chunk_len(&mut outbound), 100);
    }

    #[test]
    fn huge_window_enlarges_neither_buffer_nor_chunks() {
        let mut outbound = outbound(u32::MAX);
        assert_eq!(outbound.copy(&[IoSlice::new(&vec![0; 1 << 20])]), BUFFER_BYTES);
        assert_eq!(chunk_len(&mut outbound), 600);
    }

    #[test]
    fn receipt_after_a_discarded_chunk_proves_nothing() {
        let mut outbound = outbound(1000);
        outbound.on_receipt(10, Receipt::Discarded);
        outbound.on_receipt(20, Receipt::Taken);
        assert_eq!(outbound.taken, 0);
    }
}
