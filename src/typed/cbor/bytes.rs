//! Sequences of `u8`, which serde would go through one by one or copy, recognised by their types.
#![allow(unsafe_code)]

use super::{Decoder, Major, U8S};
use crate::__private::codec::{Decode, Encode};
use crate::__private::encoder::Encoder;
use crate::__private::fault::{Coded, Fault};
use bytes::Bytes;
use coverb_core::{Payload, SharedBuffer};
use serde::Serialize;
use serde::de::{Deserialize, Deserializer, Error, Visitor};
use std::any::TypeId;
use std::fmt;
use std::mem::{ManuallyDrop, transmute_copy};

#[inline(always)]
pub(super) fn put_u8s(bytes: &[u8], output: &mut Encoder) {
    output.extend(&U8S);
    output.string(Major::Bytes, bytes);
}

/// `value`, if it is a `u8`.
#[inline(always)]
pub(super) fn as_u8<T: ?Sized>(value: &T) -> Option<u8> {
    cast(value).copied()
}

/// `sequence`, if it is a `&[u8]` or a `&Vec<u8>`.
#[inline(always)]
pub(super) fn as_u8s<T>(sequence: &T) -> Option<&[u8]> {
    // SAFETY: `T` is that type but for its lifetime, which outlasts the borrow of `sequence`.
    unsafe {
        if typeid::of::<T>() == TypeId::of::<&[u8]>() {
            Some(transmute_copy::<T, &[u8]>(sequence))
        } else if typeid::of::<T>() == TypeId::of::<&Vec<u8>>() {
            Some(transmute_copy::<T, &Vec<u8>>(sequence))
        } else {
            None
        }
    }
}

/// What `V` would make of `bytes`, if it is the visitor of `Vec<u8>`. Another visitor that makes a
/// `Vec<u8>` may check or change the bytes, so it must run.
#[inline(always)]
pub(super) fn as_vec<'de, V: Visitor<'de>>(bytes: &[u8]) -> Option<V::Value> {
    let is_vec = typeid::of::<V::Value>() == TypeId::of::<Vec<u8>>()
        && Vec::<u8>::deserialize(Probe).is_err_and(|it| it.0 == Some(typeid::of::<V>()));
    // SAFETY: `V::Value` is `Vec<u8>`, and the original is not dropped.
    is_vec.then(|| unsafe { transmute_copy(&ManuallyDrop::new(bytes.to_vec())) })
}

/// Below this, a copy costs less than keeping the bytes apart.
const SHARE_FROM_BYTES: usize = 64 << 10;

/// `value`, if it is a `U`.
#[inline(always)]
fn cast<T: ?Sized, U: 'static>(value: &T) -> Option<&U> {
    // SAFETY: `T` is `U`, which has no lifetime.
    (typeid::of::<T>() == TypeId::of::<U>()).then(|| unsafe { &*(&raw const *value).cast() })
}

/// Writes any value. The bytes of a large `Bytes` or `SharedBuffer` stay where they are.
#[inline(always)]
pub(super) fn put_value<T: Serialize + ?Sized>(value: &T, output: &mut Encoder) -> Coded {
    fn put(bytes: &[u8], owned: impl FnOnce() -> Payload<'static>, output: &mut Encoder) -> Coded {
        output.head(Major::Bytes, bytes.len() as u64);
        if bytes.len() <= SHARE_FROM_BYTES || !output.share(owned) {
            output.extend(bytes);
        }
        Ok(())
    }
    match (cast::<T, Bytes>(value), cast::<T, SharedBuffer>(value)) {
        (Some(bytes), _) => put(bytes, || bytes.clone().into(), output),
        (_, Some(buffer)) => put(buffer, || buffer.clone().into(), output),
        _ => value.serialize(output),
    }
}

/// What `V` would make of `bytes`, with no copy, if it is the visitor of `Bytes` and they are a large
/// part of a message.
#[inline(always)]
pub(super) fn as_shared<'de, V: Visitor<'de>>(
    bytes: &[u8],
    input: &Decoder<'de>,
) -> Option<V::Value> {
    let is_bytes = typeid::of::<V::Value>() == TypeId::of::<Bytes>()
        && Bytes::deserialize(Probe).is_err_and(|it| it.0 == Some(typeid::of::<V>()));
    let shared = Bytes::from(input.owner.filter(|_| is_bytes)?.shared_part(bytes)?);
    // SAFETY: `V::Value` is `Bytes`, and the original is not dropped.
    Some(unsafe { transmute_copy(&ManuallyDrop::new(shared)) })
}

/// Fails with the type of the visitor that it is given, since serde does not export that.
struct Probe;

#[derive(Debug)]
struct VisitorType(Option<TypeId>);

impl<'de> Deserializer<'de> for Probe {
    type Error = VisitorType;

    #[inline(always)]
    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, VisitorType> {
        Err(VisitorType(Some(typeid::of::<V>())))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl fmt::Display for VisitorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for VisitorType {}

impl Error for VisitorType {
    fn custom<T>(_: T) -> VisitorType {
        VisitorType(None)
    }
}

/// The codec of what is written as `[u8; N]`, for which serde stops at 32.
pub struct ByteArray;

impl<const N: usize> Encode<[u8; N]> for ByteArray {
    #[inline]
    fn encode(bytes: &[u8; N], output: &mut Encoder) -> Coded {
        put_u8s(bytes, output);
        Ok(())
    }
}

impl<const N: usize> Decode<'_, [u8; N]> for ByteArray {
    #[inline]
    fn decode(input: &mut Decoder<'_>) -> Coded<[u8; N]> {
        let bytes = input.u8s(&"an array of bytes")?;
        bytes.try_into().map_err(|_| Fault::invalid_length(bytes.len(), &&*format!("{N} bytes")))
    }
}
