//! Postcard's input, with a limit on nesting, so that a peer cannot overflow a handler's stack.

use super::codec::{Coded, Fault};
use postcard::de_flavors::Flavor;
use postcard::{Deserializer, Error, Result};
use serde::Deserialize;

/// Half of a coroutine's default stack.
const STACK_BYTES: usize = 128 << 10;
/// Postcard's errors carry no text, and decoding never gives this one by itself.
const TOO_DEEP: Error = Error::SerializeBufferFull;

/// A flavour is not told of levels, but each level of a recursive type takes a tag or a length.
struct Input<'de> {
    bytes: &'de [u8],
    stack_floor: usize,
}

#[inline(always)]
fn stack_position() -> usize {
    let marker = 0u8;
    (&raw const marker).addr()
}

impl<'de> Flavor<'de> for Input<'de> {
    type Remainder = &'de [u8];
    type Source = &'de [u8];

    #[inline]
    fn pop(&mut self) -> Result<u8> {
        if stack_position() < self.stack_floor {
            return Err(TOO_DEEP);
        }
        self.bytes.split_off_first().copied().ok_or(Error::DeserializeUnexpectedEnd)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.bytes.len())
    }

    #[inline]
    fn try_take_n(&mut self, count: usize) -> Result<&'de [u8]> {
        self.bytes.split_off(..count).ok_or(Error::DeserializeUnexpectedEnd)
    }

    #[inline]
    fn finalize(self) -> Result<&'de [u8]> {
        Ok(self.bytes)
    }
}

/// Takes a value off the front of `input`.
#[inline]
pub(super) fn take_shallow<'de, T: Deserialize<'de>>(input: &mut &'de [u8]) -> Coded<T> {
    let stack_floor = stack_position().saturating_sub(STACK_BYTES);
    let mut decoder = Deserializer::from_flavor(Input { bytes: input, stack_floor });
    let value = T::deserialize(&mut decoder).map_err(fault)?;
    *input = decoder.finalize().map_err(fault)?;
    Ok(value)
}

#[cold]
fn fault(error: Error) -> Fault {
    match error {
        TOO_DEEP => {
            Fault::new(format_args!("it nests deeper than {STACK_BYTES} bytes of stack hold"))
        }
        other => Fault::new(other),
    }
}
