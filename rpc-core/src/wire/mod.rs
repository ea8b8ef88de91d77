//! The wire format, version 2. Only this module knows offsets and byte order.
//!
//! docs/wire-format.md describes the same thing for other implementations.

mod descriptor;
mod failure;
mod frame;
mod handshake;
mod setup;
mod system;
#[cfg(test)]
mod tests;

pub use descriptor::{Access, RemoteAddr, RemoteRegion};
pub(crate) use descriptor::{Grant, Key, Serial, Tag, Target, append_lent, split_lent};
pub(crate) use failure::Failure;
pub use frame::Rpc;
pub(crate) use frame::{
    Atomic, Denial, Farewell, Frame, HEADER_BYTES, Head, Offer, Part, Ping, Probe, Report,
    RequestKind, Size, Slot, StreamKey, Verdict,
};
pub(crate) use handshake::{Greeting, Hello, Nonce, Proof, Welcome};
pub(crate) use setup::{
    PACKET_HEADER_BYTES, QueueSetup, ShmNotice, packet_header, returned_credits,
};
pub use system::RegionName;
pub(crate) use system::{OPEN_REGION, OpenRegion, SERVER_STATS};

use std::ops::RangeInclusive;

pub(crate) const VERSION: u32 = 2;
pub(crate) const MESSAGE_BUFFER_BYTES: RangeInclusive<usize> = 1 << 10..=1 << 20;
pub(crate) const MAX_MESSAGE_BYTES: usize = 2 << 30;
pub(crate) const MAX_CREDENTIAL_BYTES: usize = 900;
/// The longest status message or reason. It fits the smallest message buffer.
pub(crate) const MAX_TEXT_BYTES: usize = 900;
/// An announced message up to this size follows at once, without being asked for.
pub(crate) const EAGER_BYTES: usize = 64 << 10;
/// One-sided frames that a peer may have unanswered.
pub(crate) const SERVED_WINDOW: usize = 256;
/// The bytes of a stream that may be sent past what its reader has taken.
pub(crate) const STREAM_WINDOW_BYTES: usize = 256 << 10;
/// Regions that one end may have exposed on a connection.
pub(crate) const MAX_REGIONS: usize = 16_384;

/// Bytes that are not what the protocol allows at this point.
#[derive(Debug, PartialEq)]
pub(crate) struct Malformed(pub String);

impl Malformed {
    #[cold]
    pub fn new(what: impl Into<String>) -> Malformed {
        Malformed(what.into())
    }

    pub fn version(theirs: u32) -> Malformed {
        Malformed(format!(
            "one end speaks protocol version {theirs} and the other {VERSION}; upgrade the older"
        ))
    }
}

/// The start of `text` that fits a frame, cut between characters.
pub(crate) fn clip(text: &str) -> &[u8] {
    &text.as_bytes()[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// Reads little-endian fields off the front of a slice.
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl Reader<'_> {
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (field, rest) =
            self.0.split_first_chunk().ok_or_else(|| Malformed::new("a message is cut short"))?;
        self.0 = rest;
        Ok(*field)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_le_bytes)
    }
}

/// Lays `fields` end to end. Together they must fill the array.
#[inline(always)]
pub(crate) fn join<const N: usize>(fields: &[&[u8]]) -> [u8; N] {
    let mut bytes = [0; N];
    let mut at = 0;
    for field in fields {
        bytes[at..at + field.len()].copy_from_slice(field);
        at += field.len();
    }
    debug_assert_eq!(at, N);
    bytes
}
