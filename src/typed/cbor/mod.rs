//! The default codec: serde's values as CBOR, with the names of fields and variants.
//!
//! The mapping from serde is here, because the ready-made ones turn `Some(None)` into `None`, go
//! through a `Vec<u8>` byte by byte, and cannot be told how much stack there is. `minicbor` reads,
//! writes and skips items. Only the heads of the commonest are done in place, since a call into it
//! for each would add half to the time of a small RPC.

mod access;
mod bytes;
mod deserializer;
mod item;
mod serializer;
#[cfg(test)]
mod tests;

pub use bytes::ByteArray;
pub use item::Decoder;
pub(super) use item::Item;

use super::codec::{Decode, Encode};
use super::encoder::Encoder;
use super::fault::Coded;
use minicbor::data::Tag;
use serde::{Deserialize, Serialize};

/// RFC 8949's tags for a big number `n`, and for `-1 - n`.
const BIG_TAG: Tag = Tag::new(2);
const BIG_NEGATIVE_TAG: Tag = Tag::new(3);
/// RFC 8746's tag for a sequence of `u8` in a byte string.
const U8S_TAG: Tag = Tag::new(64);
/// Stands for a `Some` around what would otherwise read as `None`.
const SOME_TAG: Tag = Tag::new(0xc0b0);
/// Marks the index of a lent buffer.
pub(super) const LENT_TAG: Tag = Tag::new(0xc0b1);

/// The bytes of CBOR's `false`, `true`, `null`, `undefined` and `break`, and of [`SOME_TAG`] and [`U8S_TAG`].
const FALSE: u8 = 0xf4;
const TRUE: u8 = 0xf5;
const NONE: u8 = 0xf6;
const UNIT: u8 = 0xf7;
const BREAK: u8 = 0xff;
const SOME: [u8; 3] = [0xd9, 0xc0, 0xb0];
const U8S: [u8; 2] = [0xd8, 64];

/// The major types of CBOR, as the high bits of an item's first byte.
#[derive(Clone, Copy)]
pub enum Major {
    Unsigned = 0x00,
    Bytes = 0x40,
    Text = 0x60,
    Array = 0x80,
    Map = 0xa0,
}

/// serde says this to whatever it has buffered, as for `untagged` and `flatten`. With the other
/// answer, an `IpAddr` in there would be written in one form and read in another.
const HUMAN_READABLE: bool = true;

/// The default codec.
pub struct Cbor;

#[diagnostic::do_not_recommend]
impl<T: Serialize> Encode<T> for Cbor {
    #[inline]
    fn encode(value: &T, output: &mut Encoder) -> Coded {
        bytes::put_value(value, output)
    }
}

#[diagnostic::do_not_recommend]
impl<'de, T: Deserialize<'de>> Decode<'de, T> for Cbor {
    #[inline]
    fn decode(input: &mut Decoder<'de>) -> Coded<T> {
        input.depth.expect::<T>();
        T::deserialize(input)
    }
}
