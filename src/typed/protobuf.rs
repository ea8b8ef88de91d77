//! The protobuf codec. Each value is a message behind its length as a varint.

use super::codec::{Coded, Decode, Encode, Fault};
use super::encoder::Encoder;
use prost::Message;

/// The codec of `#[coverb::service(codec = "prost")]`.
pub struct Prost;

#[diagnostic::do_not_recommend]
impl<T: Message> Encode<T> for Prost {
    #[inline]
    fn encode(value: &T, output: &mut Encoder) -> Coded {
        let len = value.encoded_len();
        let mut room = output.grow(prost::length_delimiter_len(len) + len);
        value.encode_length_delimited(&mut room).map_err(Fault::new)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Message + Default> Decode<'_, T> for Prost {
    #[inline]
    fn decode(input: &mut &[u8]) -> Coded<T> {
        T::decode_length_delimited(input).map_err(Fault::new)
    }
}
