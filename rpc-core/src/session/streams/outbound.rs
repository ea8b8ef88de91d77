//! The direction of a stream that this end writes.
//!
//! `taken <= sent <= written` and `sent` stays within what is granted. What the peer grants decides
//! when bytes leave, never how many are held here.

use crate::memory::{Body, Raw};
use crate::wire::{Malformed, STREAM_WINDOW_BYTES};
use std::collections::VecDeque;
use std::io::IoSlice;

/// The unsent bytes past which a write waits.
pub(crate) const BUFFER_BYTES: usize = 256 << 10;

/// Small, so that other streams and calls get their turn.
pub(crate) const CHUNK_BYTES: usize = 32 << 10;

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
pub(crate) struct Outbound {
    queue: VecDeque<Segment>,
    /// The bytes of the first segment that have been sent.
    cursor: usize,
    pub written: u64,
    pub sent: u64,
    /// The offset up to which the peer is known to have everything.
    pub taken: u64,
    /// How far past the first window the peer takes bytes.
    granted: u64,
}

impl Outbound {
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
                Some(Segment::Copied(last)) if last.len() < CHUNK_BYTES => last.extend(part),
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

    /// Whether everything has been sent or discarded.
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// The next bytes that may leave, up to `most`.
    pub fn chunk(&self, most: usize) -> Option<Raw<'_>> {
        let rest = self.queue.front()?.raw().skip(self.cursor);
        let allowed = self.granted + STREAM_WINDOW_BYTES as u64 - self.sent;
        Some(rest.front(most.min(allowed as usize))).filter(|it| it.len() > 0)
    }

    pub fn advance(&mut self, bytes: usize) {
        (self.sent, self.cursor) = (self.sent + bytes as u64, self.cursor + bytes);
        if self.queue.pop_front_if(|first| first.raw().len() == self.cursor).is_some() {
            self.cursor = 0;
        }
    }

    /// The peer has `received` bytes, and `room` for more.
    pub fn on_report(&mut self, received: u64, room: u32) -> Result<(), Malformed> {
        if !(self.taken..=self.sent).contains(&received) || room as usize > STREAM_WINDOW_BYTES {
            return Err(Malformed::new("a stream's report does not fit what was sent"));
        }
        self.taken = received;
        self.granted = self
            .granted
            .max((received + u64::from(room)).saturating_sub(STREAM_WINDOW_BYTES as u64));
        Ok(())
    }

    /// Frees what will never leave.
    pub fn discard(&mut self) {
        self.queue = VecDeque::new();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_stop_at_the_window_and_a_false_report_is_refused() {
        let mut outbound = Outbound::default();
        outbound.post(Body::Bytes(vec![0; 2 * STREAM_WINDOW_BYTES].into()));
        assert_eq!(outbound.chunk(usize::MAX).unwrap().len(), STREAM_WINDOW_BYTES);
        outbound.advance(STREAM_WINDOW_BYTES);
        assert!(outbound.chunk(1).is_none());
        let all = STREAM_WINDOW_BYTES as u64;
        assert!(
            outbound.on_report(all + 1, 0).is_err() && outbound.on_report(0, u32::MAX).is_err()
        );
        outbound.on_report(all, 100).unwrap();
        assert_eq!(outbound.chunk(usize::MAX).unwrap().len(), 100);
        assert!(outbound.on_report(all - 1, 0).is_err());
    }
}
