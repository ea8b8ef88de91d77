//! Decodes the input as a typed reply of each of several types. A value that is accepted must
//! encode to bytes that decode to the same again.
#![no_main]

use bytes::Bytes;
use coverb::__private::{
    ByteArray, Cbor, Codec, Encoder, Input, VALUE, put, put_reply, take, take_value,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

/// The decoder measures the stack by the addresses of locals, which this check would move to the heap.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"detect_stack_use_after_return=0".as_ptr()
}

#[derive(Serialize, Deserialize)]
struct Level(u8);

#[derive(Serialize, Deserialize)]
enum Tree {
    A,
    B(Option<Option<Box<Tree>>>),
    C(i128, char, bool),
    D { a: Vec<Tree>, b: Option<IpAddr> },
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Text(String),
    Raw(Bytes),
    List(Vec<Untagged>),
}

#[derive(Serialize, Deserialize)]
struct Flattened {
    a: Option<Bytes>,
    #[serde(flatten)]
    rest: BTreeMap<String, String>,
}

fn decode<T: Serialize + DeserializeOwned>(reply: &[u8]) -> Option<T> {
    take_value(Codec::Cbor, Input(reply, None), take::<Cbor, T>).ok()
}

fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    let mut output = Encoder::contiguous();
    put_reply((Codec::Cbor, VALUE), value, &mut output, put::<Cbor, T>).unwrap();
    output.into_vec()
}

fn check<T: Serialize + DeserializeOwned>(reply: &[u8]) {
    let Some(value) = decode::<T>(reply) else { return };
    let written = encode(&value);
    assert_eq!(encode(&decode::<T>(&written).unwrap()), written);
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check::<()>(bytes);
    let reply = &[&b"c"[..], &VALUE, bytes].concat();
    check::<serde_json::Value>(reply);
    check::<Tree>(reply);
    check::<Untagged>(reply);
    check::<Flattened>(reply);
    check::<Bytes>(reply);
    check::<Vec<u8>>(reply);
    check::<Vec<f32>>(reply);
    check::<Vec<Option<Level>>>(reply);
    check::<VecDeque<i64>>(reply);
    check::<BTreeMap<u128, (f64, Vec<u16>)>>(reply);
    _ = take_value(Codec::Cbor, Input(reply, None), take::<ByteArray, [u8; 3]>);
    _ = take_value(Codec::Cbor, Input(reply, None), |input| {
        take::<Cbor, (&str, &[u8])>(input).map(drop)
    });
});
