//! Values to bytes and back. A message is its values one after another, so each delimits itself.

use super::encoder::Encoder;
use super::nesting::take_shallow;
use coverb_core::{Error, ErrorKind};
use postcard::ser_flavors::Flavor;
use serde::{Deserialize, Serialize};
use std::fmt::Display;

/// Why a value could not be encoded or decoded.
pub struct Fault(Box<str>);

pub type Coded<T = ()> = Result<T, Fault>;

impl Fault {
    #[cold]
    pub(super) fn new(cause: impl Display) -> Fault {
        Fault(cause.to_string().into())
    }

    /// The error of `method`, which could not do `what`.
    #[cold]
    pub(super) fn of(self, method: &str, what: &str) -> Error {
        Error::new(ErrorKind::Codec, format!("{method}: cannot {what}: {}", self.0))
    }
}

#[diagnostic::on_unimplemented(
    message = "`{T}` cannot be sent by this service's codec",
    label = "this needs `serde::Serialize`, or `prost::Message` in a protobuf service"
)]
pub trait Encode<T> {
    fn encode(value: &T, output: &mut Encoder) -> Coded;
}

#[diagnostic::on_unimplemented(
    message = "`{T}` cannot be received by this service's codec",
    label = "this needs `serde::Deserialize`, or `prost::Message` in a protobuf service"
)]
pub trait Decode<'de, T> {
    /// Takes a value off the front of `input`.
    fn decode(input: &mut &'de [u8]) -> Coded<T>;
}

#[inline]
pub fn put<C: Encode<T>, T>(value: &T, output: &mut Encoder) -> Coded {
    C::encode(value, output)
}

#[inline]
pub fn take<'de, C: Decode<'de, T>, T>(input: &mut &'de [u8]) -> Coded<T> {
    C::decode(input)
}

/// A reply or the application's error, behind a byte that says which.
#[inline]
pub fn put_either<T, E>(
    either: Result<&T, &E>,
    output: &mut Encoder,
    put_value: impl FnOnce(&T, &mut Encoder) -> Coded,
    put_error: impl FnOnce(&E, &mut Encoder) -> Coded,
) -> Coded {
    output.extend(&[either.is_err().into()]);
    match either {
        Ok(value) => put_value(value, output),
        Err(error) => put_error(error, output),
    }
}

#[inline]
pub fn take_either<'de, T, E>(
    input: &mut &'de [u8],
    take_value: impl FnOnce(&mut &'de [u8]) -> Coded<T>,
    take_error: impl FnOnce(&mut &'de [u8]) -> Coded<E>,
) -> Coded<Result<T, E>> {
    match input.split_off_first() {
        Some(0) => take_value(input).map(Ok),
        Some(1) => take_error(input).map(Err),
        _ => Err(Fault::new("it is marked as neither a value nor an error")),
    }
}

/// Runs `take`, which must use up `bytes`.
#[inline]
pub(super) fn take_all<'de, T>(
    mut bytes: &'de [u8],
    take: impl FnOnce(&mut &'de [u8]) -> Coded<T>,
) -> Coded<T> {
    let value = take(&mut bytes)?;
    match bytes.len() {
        0 => Ok(value),
        left => Err(Fault::new(format_args!("{left} bytes are left over"))),
    }
}

/// The default codec.
pub struct Postcard;

impl Flavor for &mut Encoder {
    type Output = ();

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.extend(&[byte]);
        Ok(())
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.extend(bytes);
        Ok(())
    }

    #[inline]
    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize> Encode<T> for Postcard {
    #[inline]
    fn encode(value: &T, output: &mut Encoder) -> Coded {
        postcard::serialize_with_flavor(value, output).map_err(Fault::new)
    }
}

#[diagnostic::do_not_recommend]
impl<'de, T: Deserialize<'de>> Decode<'de, T> for Postcard {
    #[inline]
    fn decode(input: &mut &'de [u8]) -> Coded<T> {
        take_shallow(input)
    }
}
