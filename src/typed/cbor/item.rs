//! The items of a message, one at a time. Nothing here recurses.

use super::{BIG_NEGATIVE_TAG, BIG_TAG, BREAK, LENT_TAG, Major, NONE, SOME_TAG, U8S, U8S_TAG};
use crate::__private::depth::Depth;
use crate::__private::fault::{Coded, Fault};
use minicbor::data::Type;
use serde::de::{Error, Expected, Unexpected};

/// In place of a length, in the low bits of an item's first byte.
const INDEFINITE: u8 = 31;

/// A scalar, or the start of what holds more. A length of `None` means "until a break".
#[derive(Clone, Copy)]
pub enum Item<'de> {
    Bool(bool),
    Unsigned(u64),
    Negative(i64),
    Big(u128),
    BigNegative(i128),
    F32(f32),
    F64(f64),
    Text(&'de str),
    Bytes(&'de [u8]),
    U8s(&'de [u8]),
    Unit,
    None,
    Some,
    Array(Option<usize>),
    Map(Option<usize>),
    Lent(u64),
}

impl Item<'_> {
    #[cold]
    pub fn mismatch(self, expected: &dyn Expected) -> Fault {
        let found = match self {
            Item::Bool(value) => Unexpected::Bool(value),
            Item::Unsigned(value) => Unexpected::Unsigned(value),
            Item::Negative(value) => Unexpected::Signed(value),
            Item::Big(_) | Item::BigNegative(_) => Unexpected::Other("128-bit integer"),
            Item::F32(value) => Unexpected::Float(value.into()),
            Item::F64(value) => Unexpected::Float(value),
            Item::Text(text) => Unexpected::Str(text),
            Item::Bytes(bytes) | Item::U8s(bytes) => Unexpected::Bytes(bytes),
            Item::Unit => Unexpected::Unit,
            Item::None => Unexpected::Other("`None`"),
            Item::Some => Unexpected::Option,
            Item::Array(_) => Unexpected::Seq,
            Item::Map(_) => Unexpected::Map,
            Item::Lent(_) => Unexpected::Other("lent buffer"),
        };
        Fault::invalid_type(found, expected)
    }
}

/// A message that is being read.
pub struct Decoder<'de> {
    pub(super) rest: &'de [u8],
    /// Every element takes a byte of its own, so all lengths together are at most the message's.
    /// That bounds what collections reserve, however they nest.
    unclaimed: usize,
    is_absent: bool,
    /// The message that the bytes are part of, if they are.
    pub(crate) owner: Option<&'de coverb_core::Message>,
    pub(super) depth: Depth,
}

fn tagged<'de>(cbor: &mut minicbor::Decoder<'de>) -> Coded<Item<'de>> {
    Ok(match cbor.probe().tag()? {
        BIG_TAG => Item::Big(cbor.u128()?),
        BIG_NEGATIVE_TAG => Item::BigNegative(cbor.i128()?),
        _ => match cbor.tag()? {
            U8S_TAG => Item::U8s(cbor.bytes()?),
            SOME_TAG => Item::Some,
            LENT_TAG => Item::Lent(cbor.u64()?),
            other => return Err(Fault::malformed(format_args!("no value has the tag {other}"))),
        },
    })
}

#[cold]
fn overclaimed(len: u64) -> Fault {
    Fault::malformed(format_args!("{len} elements are more than were sent"))
}

impl<'de> Decoder<'de> {
    #[inline(always)]
    pub(crate) fn new(bytes: &'de [u8]) -> Decoder<'de> {
        Decoder {
            rest: bytes,
            unclaimed: bytes.len(),
            is_absent: false,
            owner: None,
            depth: Depth::new(),
        }
    }

    /// What stands for an argument that was not sent. Only an `Option` can be read from it.
    pub(crate) fn absent() -> Decoder<'de> {
        Decoder { is_absent: true, ..Decoder::new(&[]) }
    }

    /// Takes the head of an item of the `major` type, if a whole one comes next, and gives its number.
    /// The commonest items are read through this, in a fraction of the time that `item` takes.
    #[inline(always)]
    pub(crate) fn head(&mut self, major: Major) -> Option<u64> {
        let (&first, rest) = self.rest.split_first()?;
        let (number, len) = match first.wrapping_sub(major as u8) {
            small @ ..24 => (small.into(), 1),
            24 => ((*rest.first()?).into(), 2),
            25 => (u16::from_be_bytes(*rest.first_chunk()?).into(), 3),
            26 => (u32::from_be_bytes(*rest.first_chunk()?).into(), 5),
            27 => (u64::from_be_bytes(*rest.first_chunk()?), 9),
            _ => return None,
        };
        self.rest = &self.rest[len..];
        Some(number)
    }

    /// Takes the head of an array or a map and gives its length, or else refuses what comes next.
    #[inline(always)]
    pub(super) fn open(&mut self, major: Major, expected: &dyn Expected) -> Coded<Option<usize>> {
        match self.head(major) {
            None if !self.take([major as u8 | INDEFINITE]) => Err(self.refuse(expected)),
            len => self.claim(len),
        }
    }

    /// Whether a sequence of `u8` or a byte string comes next.
    #[inline(always)]
    pub(super) fn is_at_bytes(&self) -> bool {
        self.rest.starts_with(&U8S)
            || self.rest.first().copied().is_some_and(|it| it & 0xe0 == Major::Bytes as u8)
    }

    /// Takes a byte string or a text, if one comes next.
    #[inline(always)]
    fn string(&mut self, major: Major) -> Option<&'de [u8]> {
        let start = self.rest;
        let bytes = self.head(major).and_then(|len| self.rest.split_off(..len.try_into().ok()?));
        if bytes.is_none() {
            self.rest = start;
        }
        bytes
    }

    /// Takes a sequence of `u8` or a byte string, or else refuses what comes next.
    #[inline(always)]
    pub(crate) fn u8s(&mut self, expected: &dyn Expected) -> Coded<&'de [u8]> {
        self.take(U8S);
        self.bytes(expected)
    }

    #[inline(always)]
    pub(crate) fn bytes(&mut self, expected: &dyn Expected) -> Coded<&'de [u8]> {
        self.string(Major::Bytes).ok_or_else(|| self.refuse(expected))
    }

    /// The name of an argument, a field or a variant. A number would stand for a position.
    #[inline(always)]
    pub(crate) fn name(&mut self) -> Coded<&'de str> {
        self.text(&"a name")
    }

    #[inline(always)]
    pub(super) fn text(&mut self, expected: &dyn Expected) -> Coded<&'de str> {
        match self.string(Major::Text) {
            Some(bytes) => as_text(bytes).map_err(Fault::malformed),
            None => Err(self.refuse(expected)),
        }
    }

    /// Why what comes next is not what is `expected`.
    #[cold]
    pub(crate) fn refuse(&mut self, expected: &dyn Expected) -> Fault {
        self.item().map_or_else(|fault| fault, |item| item.mismatch(expected))
    }

    pub(crate) fn item(&mut self) -> Coded<Item<'de>> {
        let mut cbor = minicbor::Decoder::new(self.rest);
        let item = self.read(&mut cbor)?;
        self.rest = &self.rest[cbor.position()..];
        Ok(item)
    }

    fn read(&mut self, cbor: &mut minicbor::Decoder<'de>) -> Coded<Item<'de>> {
        Ok(match cbor.datatype()? {
            Type::U8 | Type::U16 | Type::U32 | Type::U64 => Item::Unsigned(cbor.u64()?),
            Type::String => Item::Text(cbor.str()?),
            Type::Map | Type::MapIndef => {
                let len = cbor.map()?;
                Item::Map(self.claim(len)?)
            }
            Type::Array | Type::ArrayIndef => {
                let len = cbor.array()?;
                Item::Array(self.claim(len)?)
            }
            Type::Bytes => Item::Bytes(cbor.bytes()?),
            Type::Tag => tagged(cbor)?,
            Type::I8 | Type::I16 | Type::I32 | Type::I64 => Item::Negative(cbor.i64()?),
            Type::Int => Item::BigNegative(cbor.int()?.into()),
            Type::Bool => Item::Bool(cbor.bool()?),
            Type::F32 => Item::F32(cbor.f32()?),
            Type::F64 => Item::F64(cbor.f64()?),
            Type::Null => cbor.null().map(|()| Item::None)?,
            Type::Undefined => cbor.undefined().map(|()| Item::Unit)?,
            other => return Err(Fault::malformed(format_args!("no value is written as {other}"))),
        })
    }

    #[inline(always)]
    fn claim(&mut self, len: Option<u64>) -> Coded<Option<usize>> {
        let Some(len) = len else { return Ok(None) };
        if len > self.unclaimed as u64 {
            return Err(overclaimed(len));
        }
        self.unclaimed -= len as usize;
        Ok(Some(len as usize))
    }

    /// Passes over `bytes`, if they come next.
    #[inline(always)]
    pub(crate) fn take<const N: usize>(&mut self, bytes: [u8; N]) -> bool {
        let found = self.rest.first_chunk() == Some(&bytes);
        if found {
            self.rest = &self.rest[N..];
        }
        found
    }

    #[inline]
    pub(crate) fn take_none(&mut self) -> bool {
        self.take([NONE]) || self.is_absent
    }

    /// Passes over a whole value.
    pub fn skip(&mut self) -> Coded {
        if self.rest.first().copied() == Some(BREAK) {
            return Err(Fault::malformed("a value is missing"));
        }
        let mut cbor = minicbor::Decoder::new(self.rest);
        cbor.skip()?;
        self.rest = &self.rest[cbor.position()..];
        Ok(())
    }

    #[inline]
    pub(crate) fn finish(&self) -> Coded {
        match self.rest.len() {
            0 => Ok(()),
            left => Err(Fault::malformed(format_args!("{left} bytes are left over"))),
        }
    }
}

/// As `str::from_utf8`, which takes longer to call than a name takes to check.
#[inline(always)]
#[allow(unsafe_code)]
pub(super) fn as_text(bytes: &[u8]) -> Result<&str, std::str::Utf8Error> {
    if bytes.len() <= 16 && bytes.iter().all(u8::is_ascii) {
        // SAFETY: ASCII is UTF-8.
        return Ok(unsafe { str::from_utf8_unchecked(bytes) });
    }
    str::from_utf8(bytes)
}
