//! The built-in calls that carry byte streams. docs/streams.md describes them.

use super::{Malformed, Reader, Rpc, clip, join};
use crate::error::Status;

pub(crate) const OPEN: Rpc = Rpc::System(2);
pub(crate) const CHUNK: Rpc = Rpc::System(3);
pub(crate) const UPDATE: Rpc = Rpc::System(4);

pub(crate) const CHUNK_HEADER_BYTES: usize = 16;
/// Chunks that a sender may have out, counted from its oldest unanswered one.
pub(crate) const CHUNKS_IN_FLIGHT: usize = 8;
/// The least that an end may state as its window or its chunk size.
const LEAST_BYTES: u32 = 512;

const FINISHED: u8 = 1;
const SAW_END: u8 = 2;
const STOPPED: u8 = 4;

/// One end of a stream: even where it was opened, and the next odd number where it was accepted.
/// A message carries the key of the end that it is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(pub u64);

impl Key {
    pub fn other_end(self) -> Key {
        Key(self.0 ^ 1)
    }

    pub fn is_accepted(self) -> bool {
        self.0 & 1 == 1
    }
}

/// What one end is prepared to receive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Intake {
    pub window_bytes: u32,
    pub chunk_bytes: u32,
}

impl Intake {
    fn encode(self) -> [u8; 8] {
        join(&[&self.window_bytes.to_le_bytes(), &self.chunk_bytes.to_le_bytes()])
    }

    fn decode(fields: &mut Reader<'_>) -> Result<Intake, Malformed> {
        let (window_bytes, chunk_bytes) = (fields.u32()?, fields.u32()?);
        if window_bytes.min(chunk_bytes) < LEAST_BYTES {
            return Err(Malformed(format!(
                "a stream's window or chunk size is under {LEAST_BYTES}"
            )));
        }
        Ok(Intake { window_bytes, chunk_bytes })
    }
}

/// The request of [`OPEN`].
#[derive(Debug, PartialEq)]
pub(crate) struct Open {
    pub key: Key,
    pub id: u32,
    pub intake: Intake,
}

impl Open {
    pub fn encode(&self) -> [u8; 20] {
        join(&[&self.key.0.to_le_bytes(), &self.id.to_le_bytes(), &self.intake.encode()])
    }

    pub fn decode(bytes: &[u8]) -> Result<Open, Malformed> {
        let mut fields = Reader(bytes);
        let (key, id) = (Key(fields.u64()?), fields.u32()?);
        if !key.is_accepted() {
            return Err(Malformed::new("a stream was opened with an even key"));
        }
        Ok(Open { key, id, intake: Intake::decode(&mut fields)? })
    }
}

/// The reply to [`OPEN`].
#[derive(Debug, PartialEq)]
pub(crate) enum Opened {
    Accepted(Intake),
    UnknownId,
    TooMany,
}

impl Opened {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Opened::Accepted(intake) => [&[0][..], &intake.encode()].concat(),
            Opened::UnknownId => vec![1],
            Opened::TooMany => vec![2],
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Opened, Malformed> {
        let mut fields = Reader(bytes);
        match fields.array()? {
            [0] => Intake::decode(&mut fields).map(Opened::Accepted),
            [1] => Ok(Opened::UnknownId),
            [2] => Ok(Opened::TooMany),
            [other] => Err(Malformed(format!("{other} is no answer to opening a stream"))),
        }
    }
}

/// The request of [`CHUNK`].
#[derive(Debug, PartialEq)]
pub(crate) struct Chunk<'a> {
    pub key: Key,
    pub offset: u64,
    pub data: &'a [u8],
}

impl Chunk<'_> {
    /// What goes in front of the data.
    pub fn header(key: Key, offset: u64) -> [u8; CHUNK_HEADER_BYTES] {
        join(&[&key.0.to_le_bytes(), &offset.to_le_bytes()])
    }

    pub fn decode(bytes: &[u8]) -> Result<Chunk<'_>, Malformed> {
        let mut fields = Reader(bytes);
        let (key, offset) = (Key(fields.u64()?), fields.u64()?);
        if fields.0.is_empty() {
            return Err(Malformed::new("a stream's chunk is empty"));
        }
        Ok(Chunk { key, offset, data: fields.0 })
    }
}

/// The reply to [`CHUNK`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Receipt {
    Taken,
    /// The end reads no more, and says why in an update.
    Discarded,
}

impl Receipt {
    pub fn encode(self) -> [u8; 1] {
        [u8::from(self == Receipt::Discarded)]
    }

    pub fn decode(bytes: &[u8]) -> Result<Receipt, Malformed> {
        match Reader(bytes).array()? {
            [0] => Ok(Receipt::Taken),
            [1] => Ok(Receipt::Discarded),
            [other] => Err(Malformed(format!("{other} is no answer to a stream's chunk"))),
        }
    }
}

/// Why an end has given a stream up.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Abort {
    Cancelled(String),
    HandlerFailed(String),
    Status(Status),
}

/// The request of [`UPDATE`]: the whole state of the end that sends it. The reply is empty.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Update {
    pub key: Key,
    /// The offset up to which the sender of this may be sent bytes. Once it has stopped, the
    /// offset up to which it took them.
    pub limit: u64,
    /// It has written this many bytes, and writes no more.
    pub length: Option<u64>,
    /// It has been told the other direction's length.
    pub saw_end: bool,
    /// It reads no more.
    pub stopped: bool,
    pub abort: Option<Abort>,
}

impl Update {
    pub fn encode(&self) -> Vec<u8> {
        let flags = (u8::from(self.length.is_some()) * FINISHED)
            | (u8::from(self.saw_end) * SAW_END)
            | (u8::from(self.stopped) * STOPPED);
        let (cause, code, text) = match &self.abort {
            None => (0, 0, ""),
            Some(Abort::Cancelled(text)) => (1, 0, &text[..]),
            Some(Abort::HandlerFailed(text)) => (2, 0, &text[..]),
            Some(Abort::Status(status)) => (3, status.code(), status.message()),
        };
        let fields: [&[u8]; _] = [
            &self.key.0.to_le_bytes(),
            &self.limit.to_le_bytes(),
            &self.length.unwrap_or(0).to_le_bytes(),
            &[flags, cause],
            &code.to_le_bytes(),
            clip(text),
        ];
        fields.concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Update, Malformed> {
        let mut fields = Reader(bytes);
        let (key, limit, length) = (Key(fields.u64()?), fields.u64()?, fields.u64()?);
        let ([flags, cause], code) = (fields.array()?, fields.u32()?);
        if fields.0.len() > super::MAX_TEXT_BYTES {
            return Err(Malformed::new("the reason for aborting a stream is too long"));
        }
        let text = String::from_utf8_lossy(fields.0).into_owned();
        let abort = match cause {
            0 => None,
            2 => Some(Abort::HandlerFailed(text)),
            3 => Some(Abort::Status(Status::new(code, text))),
            _ => Some(Abort::Cancelled(text)),
        };
        let length = (flags & FINISHED != 0).then_some(length);
        let (saw_end, stopped) = (flags & SAW_END != 0, flags & STOPPED != 0);
        Ok(Update { key, limit, length, saw_end, stopped, abort })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const INTAKE: Intake = Intake { window_bytes: 0x4_0000, chunk_bytes: 0x8000 };

    #[test]
    fn opening_has_these_bytes() {
        let open = Open { key: Key(3), id: 0x0102, intake: INTAKE };
        let bytes = b"\x03\0\0\0\0\0\0\0\x02\x01\0\0\0\0\x04\0\0\x80\0\0";
        assert_eq!((&open.encode(), Open::decode(bytes)), (bytes, Ok(open)));
        let answers: [(_, &[u8]); _] = [
            (Opened::Accepted(INTAKE), b"\0\0\0\x04\0\0\x80\0\0"),
            (Opened::UnknownId, b"\x01"),
            (Opened::TooMany, b"\x02"),
        ];
        for (answer, bytes) in answers {
            assert_eq!((&answer.encode()[..], Opened::decode(bytes)), (bytes, Ok(answer)));
        }
    }

    #[test]
    fn chunk_has_these_bytes() {
        let bytes = b"\x02\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0hi";
        assert_eq!(Chunk::header(Key(2), 256), bytes[..16]);
        assert_eq!(Chunk::decode(bytes), Ok(Chunk { key: Key(2), offset: 256, data: b"hi" }));
        for (receipt, bytes) in [(Receipt::Taken, [0]), (Receipt::Discarded, [1])] {
            assert_eq!((receipt.encode(), Receipt::decode(&bytes)), (bytes, Ok(receipt)));
        }
    }

    #[test]
    fn update_has_these_bytes() {
        let abort = Some(Abort::Status(Status::new(9, "no")));
        let update =
            Update { key: Key(1), limit: 2, length: Some(3), saw_end: false, stopped: true, abort };
        let bytes = b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x05\x03\x09\0\0\0no";
        assert_eq!((update.encode(), Update::decode(bytes)), (bytes.to_vec(), Ok(update)));
    }

    #[test]
    fn even_key_tiny_window_and_empty_chunk_are_malformed() {
        assert!(Open::decode(&Open { key: Key(2), id: 1, intake: INTAKE }.encode()).is_err());
        let intake = Intake { window_bytes: 0, ..INTAKE };
        assert!(Open::decode(&Open { key: Key(1), id: 1, intake }.encode()).is_err());
        assert!(Chunk::decode(&Chunk::header(Key(1), 0)).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]
        #[test]
        fn no_bytes_make_a_decoder_panic(bytes in prop::collection::vec(any::<u8>(), 0..40)) {
            let _ = (Open::decode(&bytes), Opened::decode(&bytes), Chunk::decode(&bytes));
            let _ = (Receipt::decode(&bytes), Update::decode(&bytes));
        }
    }
}
