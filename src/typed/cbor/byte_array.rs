//! The codec of what is written as `[u8; N]`, for which serde stops at 32.

use super::Decoder;
use super::known_types::Numbers;
use super::number::Format;
use crate::__private::codec::{Decode, Encode};
use crate::__private::encoder::Encoder;
use crate::__private::fault::Coded;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use std::fmt;

pub struct ByteArray;

impl<const N: usize> Encode<[u8; N]> for ByteArray {
    #[inline]
    fn encode(bytes: &[u8; N], output: &mut Encoder) -> Coded {
        Numbers(Format::U8, [bytes, &[]]).put(output);
        Ok(())
    }
}

impl<const N: usize> Decode<'_, [u8; N]> for ByteArray {
    #[inline]
    fn decode(input: &mut Decoder<'_>) -> Coded<[u8; N]> {
        let start = input.rest;
        match input.u8s().map(<[u8; N]>::try_from) {
            Some(Ok(bytes)) => Ok(bytes),
            _ => {
                std::hint::cold_path();
                input.rest = start;
                input.deserialize_seq(OneByOne)
            }
        }
    }
}

/// Reads the array from a list of any other form.
struct OneByOne<const N: usize>;

impl<'de, const N: usize> Visitor<'de> for OneByOne<N> {
    type Value = [u8; N];

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an array of {N} bytes")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<[u8; N], A::Error> {
        let mut bytes = [0; N];
        for (index, byte) in bytes.iter_mut().enumerate() {
            *byte = list.next_element()?.ok_or_else(|| Error::invalid_length(index, &self))?;
        }
        Ok(bytes)
    }
}
