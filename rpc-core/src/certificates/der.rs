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
use yasna::{Tag, TagClass};

/// The bit of a value's first byte that says that it holds other values.
const CONSTRUCTED: u8 = 0x20;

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

/// The number with these digits, of which the highest comes first, if it fits.
fn number(mut digits: impl Iterator<Item = u8>, base: u64) -> Option<u64> {
    digits.try_fold(0u64, |sum, digit| sum.checked_mul(base)?.checked_add(digit.into()))
}

impl<'a> Value<'a> {
    /// Takes the first value off `input`. yasna's own way to do that panics on a length near 2⁶⁴.
    fn take(input: &mut &'a [u8]) -> Option<Value<'a>> {
        use TagClass::{Application, ContextSpecific, Private, Universal};
        let start = *input;
        let first = *input.split_off_first()?;
        let tag_class = [Universal, Application, ContextSpecific, Private][usize::from(first >> 6)];
        let tag_number = match first & 0x1f {
            // The number follows, with seven bits in each byte.
            0x1f => {
                let digits = input.split_off(..=input.iter().position(|it| it & 0x80 == 0)?)?;
                number(digits.iter().map(|it| it & 0x7f), 0x80).filter(|&it| it >= 0x1f)?
            }
            short => short.into(),
        };
        let len = match *input.split_off_first()? {
            short @ ..0x80 => short.into(),
            long => {
                let digits = input.split_off(..usize::from(long & 0x7f))?;
                number(digits.iter().copied(), 0x100).filter(|&it| it >= 0x80)?
            }
        };
        let contents = input.split_off(..usize::try_from(len).ok()?)?;
        let encoded = &start[..start.len() - input.len()];
        Some(Value { tag: Tag { tag_class, tag_number }, encoded, contents })
    }

    pub fn parse(mut encoded: &'a [u8]) -> Option<Value<'a>> {
        Value::take(&mut encoded).filter(|_| encoded.is_empty())
    }

    /// What a sequence, a set or an explicit tag holds.
    pub fn items(self) -> Option<Vec<Value<'a>>> {
        let mut rest = (self.encoded[0] & CONSTRUCTED != 0).then_some(self.contents)?;
        std::iter::from_fn(|| (!rest.is_empty()).then(|| Value::take(&mut rest))).collect()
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
    fn a_false_length_is_malformed() {
        let longest = [&[0x04, 0x88][..], &[0xff; 8]].concat();
        let too_long = [&[0x04, 0x89, 1][..], &[0; 8]].concat();
        for bad in
            [&longest[..], &too_long, b"\x04\x02a", b"\x04\x81\x01a", b"\x24\x80\0\0", b"\x04"]
        {
            assert!(Value::parse(bad).is_none(), "{bad:x?}");
            let around = [&[0x30, bad.len() as u8], bad].concat();
            assert!(Value::parse(&around).unwrap().items().is_none(), "{bad:x?}");
        }
    }

    #[test]
    fn long_tags_and_lengths_are_read() {
        let encoded = [&b"\x30\x81\x87\x9f\x81\x00\x81\x80"[..], &[7; 128], b"\x05\0"].concat();
        let [long, null] = Value::parse(&encoded).unwrap().items().unwrap()[..] else { panic!() };
        assert_eq!((long.tag, long.contents), (Tag::context(128), &[7; 128][..]));
        assert_eq!(null.encoded, b"\x05\0");
        assert!(null.items().is_none() && Value::parse(b"\x05\0\0").is_none());
    }

    #[test]
    fn a_time_is_read_only_in_utc() {
        let time = |encoded| Value::parse(encoded).unwrap().time();
        assert_eq!(time(b"\x17\x0d691231235959Z"), Some(-1));
        assert_eq!(time(b"\x18\x0f99991231235959Z"), Some(253_402_300_799));
        assert_eq!(time(b"\x18\x1399991231235959-0100"), None);
        assert_eq!(time(b"\x18\x1499991231235959-0100Z"), None);
    }
}
