//! One end of a stream in the simulation: it writes its bytes, and checks those that it reads.

use super::pattern::pattern;
use crate::session::Session;
use crate::wire::StreamKey;
use std::io::{IoSlice, IoSliceMut};

/// A stream's id is its number, and fixes the bytes of both directions.
pub(super) struct StreamEnd {
    key: StreamKey,
    number: u32,
    written: usize,
    read: usize,
}

fn bytes_from(key: StreamKey, number: u32) -> &'static [u8] {
    let number = number + u32::from(key.is_accepted());
    pattern(number, [0, 1, 5000, 300_000][number as usize % 4])
}

impl StreamEnd {
    pub fn new(key: StreamKey, number: u32) -> StreamEnd {
        StreamEnd { key, number, written: 0, read: 0 }
    }

    /// Writes and reads up to `most` bytes. Once it is over, says whether its end was clean.
    pub fn work(&mut self, session: &mut Session, most: usize) -> Option<bool> {
        let [own, theirs] = [self.key, self.key.other_end()].map(|it| bytes_from(it, self.number));
        let (mut buffer, before) = (vec![0; most], self.written + self.read);
        let ending = session.stream(self.key, |state| {
            let rest = &own[self.written..];
            let part = IoSlice::new(&rest[..rest.len().min(most)]);
            self.written += state.write(&[part]).and_then(Result::ok).unwrap_or(0);
            if self.written == own.len() {
                state.finish();
            }
            match state.read(&mut [IoSliceMut::new(&mut buffer)])? {
                Ok(0) => assert_eq!(self.read, theirs.len(), "a stream ended early and clean"),
                Ok(count) => {
                    assert!(buffer[..count] == theirs[self.read..][..count]);
                    self.read += count;
                    return None;
                }
                Err(_) => return Some(false),
            }
            state
                .written_when(false)
                .filter(|_| self.written < own.len())
                .or(state.finished())
                .map(|it| it.is_ok())
        });
        session.cx.active |= self.written + self.read > before;
        ending.expect("a handle keeps its stream")
    }

    pub fn drop_handle(self, session: &mut Session) {
        session.orphan_stream(self.key);
    }
}
