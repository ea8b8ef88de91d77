//! The protobuf codec. Each value is a message in a byte string.

use super::cbor::{Decoder, Major};
use super::codec::{Decode, Encode};
use super::depth::Depth;
use super::encoder::Encoder;
use super::fault::{Coded, Fault, SAME_TYPE};
use prost::Message;
use prost::bytes::Buf;

/// The codec of `#[coverb::service(codec = "prost")]`.
pub struct Prost;

#[diagnostic::do_not_recommend]
impl<T: Message> Encode<T> for Prost {
    #[inline]
    fn encode(value: &T, output: &mut Encoder) -> Coded {
        let len = value.encoded_len();
        output.head(Major::Bytes, len as u64);
        value.encode(&mut output.grow(len)).map_err(serde::ser::Error::custom)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Message + Default> Decode<'_, T> for Prost {
    #[inline]
    fn decode(input: &mut Decoder<'_>) -> Coded<T> {
        let bytes = &input.bytes(&"a protobuf message")?;
        let mut source = Source { bytes, depth: Depth::new(), too_deep: None };
        let decoded = T::decode(&mut source);
        source.too_deep.map_or(decoded.map_err(|error| Fault::new(error, SAME_TYPE)), Err)
    }
}

/// The input of prost, whose own limit of 100 levels is more than a small stack holds.
///
/// A `Buf` can neither fail nor shrink. So once the nesting is too deep, the rest reads as zeroes,
/// with which no field starts.
struct Source<'de> {
    bytes: &'de [u8],
    depth: Depth,
    too_deep: Option<Fault>,
}

impl Buf for Source<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        match self.too_deep {
            None => self.bytes,
            Some(_) => &[0; 64][..self.bytes.len().min(64)],
        }
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        self.bytes = &self.bytes[count..];
        if self.too_deep.is_none() {
            self.too_deep = self.depth.check().err();
        }
    }
}
