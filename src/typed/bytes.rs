//! Postcard's form of byte slices, vectors and arrays, made by one copy. serde would go through
//! them byte by byte.

use super::codec::{Coded, Decode, Encode, Fault, Postcard};
use super::encoder::Encoder;

/// The codec of values that are written as `&[u8]`, `Vec<u8>` or `[u8; N]`.
pub struct PostcardBytes;

impl Encode<&[u8]> for PostcardBytes {
    #[inline]
    fn encode(bytes: &&[u8], output: &mut Encoder) -> Coded {
        Postcard::encode(&bytes.len(), output).map(|()| output.extend(bytes))
    }
}

impl Encode<Vec<u8>> for PostcardBytes {
    #[inline]
    fn encode(bytes: &Vec<u8>, output: &mut Encoder) -> Coded {
        Self::encode(&&bytes[..], output)
    }
}

impl<const N: usize> Encode<[u8; N]> for PostcardBytes {
    #[inline]
    fn encode(bytes: &[u8; N], output: &mut Encoder) -> Coded {
        output.extend_array(*bytes);
        Ok(())
    }
}

impl<'de: 'a, 'a> Decode<'de, &'a [u8]> for PostcardBytes {
    #[inline]
    fn decode(input: &mut &'de [u8]) -> Coded<&'a [u8]> {
        Postcard::decode(input)
    }
}

impl Decode<'_, Vec<u8>> for PostcardBytes {
    #[inline]
    fn decode(input: &mut &[u8]) -> Coded<Vec<u8>> {
        Postcard::decode(input).map(<[u8]>::to_vec)
    }
}

impl<const N: usize> Decode<'_, [u8; N]> for PostcardBytes {
    #[inline]
    fn decode(input: &mut &[u8]) -> Coded<[u8; N]> {
        let cut_short = || Fault::new(postcard::Error::DeserializeUnexpectedEnd);
        let (bytes, rest) = input.split_first_chunk().ok_or_else(cut_short)?;
        *input = rest;
        Ok(*bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agrees<T: PartialEq + serde::Serialize>(value: T)
    where
        PostcardBytes: Encode<T> + for<'de> Decode<'de, T>,
    {
        let (mut ours, mut postcards) = (Encoder::default(), Encoder::default());
        assert!(PostcardBytes::encode(&value, &mut ours).is_ok());
        assert!(Postcard::encode(&value, &mut postcards).is_ok());
        let bytes = &*ours.bytes();
        assert_eq!(bytes, postcards.bytes());
        let mut input = bytes;
        assert!(PostcardBytes::decode(&mut input).ok() == Some(value) && input.is_empty());
        assert!(PostcardBytes::decode(&mut &bytes[..bytes.len() - 1]).is_err());
    }

    #[test]
    fn the_bytes_are_those_of_postcard() {
        for len in [0, 1, 5, 127, 128, 511, 20_000] {
            agrees((0..len).map(|it| it as u8).collect::<Vec<_>>());
        }
        agrees([200]);
        agrees([200; 32]);
    }
}
