//! DER values, taken apart one level at a time. `None` means that the bytes are malformed.
//!
//! Only what is asked for is interpreted. A parser of whole certificates gives up on a long serial
//! number, a large OID or a rare string type anywhere in them, although the chain is valid.

use yasna::models::{GeneralizedTime, UTCTime};
use yasna::tags::{
    TAG_BITSTRING, TAG_BMPSTRING, TAG_BOOLEAN, TAG_GENERALIZEDTIME, TAG_IA5STRING,
    TAG_NUMERICSTRING, TAG_PRINTABLESTRING, TAG_TELETEXSTRING, TAG_UNIVERSALSTRING, TAG_UTCTIME,
    TAG_UTF8STRING, TAG_VISIBLESTRING,
};
use yasna::{ASN1Result, BERReader, Tag};

#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    pub tag: Tag,
    /// With the tag and the length.
    pub encoded: &'a [u8],
    pub contents: &'a [u8],
}

/// An extension of a certificate, of a revocation list or of an entry in one.
pub(super) struct Extension<'a> {
    /// The contents of its OID.
    pub id: &'a [u8],
    pub is_critical: bool,
    encoded: &'a [u8],
}

impl<'a> Extension<'a> {
    pub fn value(&self) -> Option<Value<'a>> {
        Value::parse(self.encoded)
    }
}

impl<'a> Value<'a> {
    fn read(reader: BERReader<'a, '_>) -> ASN1Result<Value<'a>> {
        let (value, encoded) = reader.read_with_buffer(|it| it.read_tagged_der())?;
        let contents = &encoded[encoded.len() - value.value().len()..];
        Ok(Value { tag: value.tag(), encoded, contents })
    }

    pub fn parse(encoded: &'a [u8]) -> Option<Value<'a>> {
        yasna::parse_der(encoded, Value::read).ok()
    }

    /// What a sequence, a set or an explicit tag holds.
    pub fn items(self) -> Option<Vec<Value<'a>>> {
        let items = |reader: BERReader<'a, '_>| reader.collect_sequence_of(Value::read);
        yasna::parse_der(self.encoded, |it| it.read_tagged_implicit(self.tag, items)).ok()
    }

    pub fn first(self) -> Option<Value<'a>> {
        self.items()?.first().copied()
    }

    /// The optional field `[number]` of a sequence.
    pub fn field(self, number: u64) -> Option<Value<'a>> {
        self.items()?.into_iter().find(|it| it.tag == Tag::context(number))
    }

    pub fn is_true(self) -> bool {
        self.tag == TAG_BOOLEAN && self.contents != [0]
    }

    /// The bytes of a bit string. Its bit 0 is the highest of the first byte.
    pub fn bits(self) -> Option<&'a [u8]> {
        self.contents.get(1..).filter(|_| self.tag == TAG_BITSTRING)
    }

    /// In seconds since 1970.
    pub fn time(self) -> Option<i64> {
        match self.tag {
            // RFC 5280 allows no other zone, and yasna panics if one takes the year past 9999.
            _ if !self.contents.iter().all(|it| matches!(it, b'0'..=b'9' | b'Z')) => None,
            TAG_UTCTIME => Some(UTCTime::parse(self.contents)?.datetime().unix_timestamp()),
            TAG_GENERALIZEDTIME => {
                Some(GeneralizedTime::parse(self.contents)?.datetime().unix_timestamp())
            }
            _ => None,
        }
    }

    /// A string of any type. Those with one byte for each character are Latin-1, as in openssl.
    pub fn text(self) -> Option<String> {
        match (self.tag, self.contents.as_chunks(), self.contents.as_chunks()) {
            (TAG_UTF8STRING, ..) => String::from_utf8(self.contents.into()).ok(),
            (TAG_BMPSTRING, (pairs, []), _) => {
                let units = pairs.iter().map(|&it| u16::from_be_bytes(it));
                char::decode_utf16(units).map(Result::ok).collect()
            }
            (TAG_UNIVERSALSTRING, _, (quads, [])) => {
                quads.iter().map(|&it| char::from_u32(u32::from_be_bytes(it))).collect()
            }
            (
                TAG_PRINTABLESTRING | TAG_TELETEXSTRING | TAG_IA5STRING | TAG_VISIBLESTRING
                | TAG_NUMERICSTRING,
                ..,
            ) => Some(self.contents.iter().map(|&it| char::from(it)).collect()),
            _ => None,
        }
    }

    pub fn extensions(self) -> Option<Vec<Extension<'a>>> {
        let extension = |it: Value<'a>| match it.items()?[..] {
            [id, ref critical @ .., value] => Some(Extension {
                id: id.contents,
                is_critical: critical.iter().any(|it| it.is_true()),
                encoded: value.contents,
            }),
            _ => None,
        };
        self.items()?.into_iter().map(extension).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_only_in_utc() {
        let time = |encoded| Value::parse(encoded).unwrap().time();
        assert_eq!(time(b"\x17\x0d691231235959Z"), Some(-1));
        assert_eq!(time(b"\x18\x0f99991231235959Z"), Some(253_402_300_799));
        assert_eq!(time(b"\x18\x1399991231235959-0100"), None);
        assert_eq!(time(b"\x18\x1499991231235959-0100Z"), None);
    }
}
