//! Items to serde's values. An item becomes a value of another type only if nothing is lost.

use super::access::{Entries, Keys, Variant, visit_u8s};
use super::bytes::{as_shared, as_vec};
use super::{Decoder, FALSE, HUMAN_READABLE, Item, Major, SOME, TRUE, UNIT};
use crate::__private::fault::{Coded, Fault};
use serde::de::{Deserializer, Visitor};

macro_rules! forward {
    ($($target:ident: $($method:ident)*;)*) => {$($(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
            self.$target(visitor)
        }
    )*)*};
}

impl<'de> Decoder<'de> {
    /// The visitor checks the range.
    #[inline(always)]
    fn integer<V: Visitor<'de>>(&mut self, visitor: V) -> Coded<V::Value> {
        match self.head(Major::Unsigned) {
            Some(value) => visitor.visit_u64(value),
            None => self.other_integer(visitor),
        }
    }

    #[inline(never)]
    fn other_integer<V: Visitor<'de>>(&mut self, visitor: V) -> Coded<V::Value> {
        match self.item()? {
            Item::Negative(value) => visitor.visit_i64(value),
            Item::Big(value) => match value.try_into() {
                Ok(narrow) => visitor.visit_u64(narrow),
                Err(_) => visitor.visit_u128(value),
            },
            Item::BigNegative(value) => match value.try_into() {
                Ok(narrow) => visitor.visit_i64(narrow),
                Err(_) => visitor.visit_i128(value),
            },
            other => Err(other.mismatch(&visitor)),
        }
    }

    /// Visits what holds other values, for a type that has not said what it expects.
    fn nested<V: Visitor<'de>>(&mut self, item: Item<'de>, visitor: V) -> Coded<V::Value> {
        self.depth.check()?;
        self.depth.buffered += 1;
        let value = match item {
            Item::Array(len) => Entries::new(self, len, Keys::Any).visit_seq(visitor),
            Item::Map(len) => Entries::new(self, len, Keys::Any).visit_map(visitor),
            _ => visitor.visit_some(&mut *self),
        };
        self.depth.buffered -= 1;
        value
    }

    fn flat<V: Visitor<'de>>(item: Item<'de>, visitor: V) -> Coded<V::Value> {
        match item {
            Item::Bool(value) => visitor.visit_bool(value),
            Item::Unsigned(value) => visitor.visit_u64(value),
            Item::Negative(value) => visitor.visit_i64(value),
            Item::Big(value) => visitor.visit_u128(value),
            Item::BigNegative(value) => visitor.visit_i128(value),
            Item::F32(value) => visitor.visit_f32(value),
            Item::F64(value) => visitor.visit_f64(value),
            Item::Text(text) => visitor.visit_borrowed_str(text),
            Item::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
            Item::U8s(bytes) => visit_u8s(bytes, visitor),
            Item::Unit => visitor.visit_unit(),
            Item::None => visitor.visit_none(),
            other => Err(other.mismatch(&visitor)),
        }
    }

    #[inline]
    fn map<V: Visitor<'de>>(&mut self, keys: Keys, visitor: V) -> Coded<V::Value> {
        self.depth.check()?;
        let len = self.open(Major::Map, &visitor)?;
        Entries::new(self, len, keys).visit_map(visitor)
    }
}

impl<'de> Deserializer<'de> for &mut Decoder<'de> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        match self.item()? {
            item @ (Item::Array(_) | Item::Map(_) | Item::Some) => self.nested(item, visitor),
            item => Decoder::flat(item, visitor),
        }
    }

    forward! {
        integer: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128;
        integer: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128;
        deserialize_str: deserialize_char deserialize_string;
        deserialize_bytes: deserialize_byte_buf;
    }

    #[inline]
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        match self.take([TRUE]) {
            false if !self.take([FALSE]) => Err(self.refuse(&visitor)),
            value => visitor.visit_bool(value),
        }
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        match self.item()? {
            Item::F32(value) => visitor.visit_f32(value),
            Item::F64(value) if f64::from(value as f32) == value => visitor.visit_f32(value as f32),
            other => Err(other.mismatch(&visitor)),
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        match self.item()? {
            Item::F32(value) => visitor.visit_f64(value.into()),
            Item::F64(value) => visitor.visit_f64(value),
            other => Err(other.mismatch(&visitor)),
        }
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        let text = self.text(&visitor)?;
        visitor.visit_borrowed_str(text)
    }

    #[inline]
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        if !self.is_at_bytes() {
            return self.deserialize_any(visitor);
        }
        let bytes = self.u8s(&visitor)?;
        as_shared::<V>(bytes, self).map_or_else(|| visitor.visit_borrowed_bytes(bytes), Ok)
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        if self.take([UNIT]) { visitor.visit_unit() } else { Err(self.refuse(&visitor)) }
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        if self.take_none() {
            return visitor.visit_none();
        }
        self.depth.check()?;
        self.take(SOME);
        visitor.visit_some(self)
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Coded<V::Value> {
        self.deserialize_unit(visitor)
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Coded<V::Value> {
        self.depth.check()?;
        visitor.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        self.depth.check()?;
        if self.is_at_bytes() {
            let bytes = self.u8s(&visitor)?;
            return as_vec::<V>(bytes).map_or_else(|| visit_u8s(bytes, visitor), Ok);
        }
        let len = self.open(Major::Array, &visitor)?;
        Entries::new(self, len, Keys::Any).visit_seq(visitor)
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Coded<V::Value> {
        self.deserialize_seq(visitor)
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: usize,
        visitor: V,
    ) -> Coded<V::Value> {
        self.deserialize_seq(visitor)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        self.map(Keys::Any, visitor)
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Coded<V::Value> {
        self.map(Keys::Names, visitor)
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Coded<V::Value> {
        self.depth.check()?;
        match self.item()? {
            Item::Text(name) => visitor.visit_enum(Variant { name, content: None }),
            Item::Map(Some(1)) => {
                visitor.visit_enum(Variant { name: self.name()?, content: Some(self) })
            }
            other => Err(other.mismatch(&visitor)),
        }
    }

    /// Only a struct with a `flatten` field asks, and any key may belong to a map in there.
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        self.deserialize_any(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        self.skip()?;
        visitor.visit_unit()
    }

    fn is_human_readable(&self) -> bool {
        HUMAN_READABLE
    }
}
