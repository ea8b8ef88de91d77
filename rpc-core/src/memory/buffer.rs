//! Registered bytes that can be borrowed as slices, because no peer can write them meanwhile.
#![allow(unsafe_code)]

use super::{Block, Memory, Span};
use crate::error::{Error, Result};
use bytes::Bytes;
use std::fmt;
use std::ops::{Deref, DerefMut, RangeBounds};

/// Exclusively owned, registered bytes from a [`Pool`](crate::Pool).
///
/// An operation takes the buffer and gives it back as its result. If the operation fails before
/// anything was sent, [`Error::take_buffers`] gives it back; otherwise it returns to the pool once
/// the device has finished with it.
pub struct Buffer(pub(crate) Span);

impl Buffer {
    /// Cuts the buffer in two at `at`, keeps the front and returns the rest. The pool gets the
    /// bytes back when every part has been dropped.
    pub fn split_off(&mut self, at: usize) -> Result<Buffer> {
        let rest = self.0.slice(at..)?;
        self.0.truncate(at);
        Ok(Buffer(rest))
    }

    /// Shortens the buffer to at most `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.0.truncate(len);
    }

    /// Makes the bytes read-only, so that many operations can send them at once.
    pub fn freeze(self) -> SharedBuffer {
        SharedBuffer(self.0)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the span is initialised, and while a `Buffer` holds it nothing else writes it.
        unsafe { std::slice::from_raw_parts(self.0.start(), self.0.len()) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: pool memory is writable, and while a `Buffer` holds it nothing else uses it.
        unsafe { std::slice::from_raw_parts_mut(self.0.start(), self.0.len()) }
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Read-only registered bytes, from [`Buffer::freeze`]. Clones and slices share them.
#[derive(Clone)]
pub struct SharedBuffer(pub(crate) Span);

impl SharedBuffer {
    /// A part of the same bytes.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<SharedBuffer> {
        self.0.slice(range).map(SharedBuffer)
    }
}

impl From<Bytes> for SharedBuffer {
    /// The same bytes, which are registered on first use.
    fn from(bytes: Bytes) -> SharedBuffer {
        SharedBuffer(Span::whole(Block::frozen(bytes)))
    }
}

impl From<SharedBuffer> for Bytes {
    fn from(buffer: SharedBuffer) -> Bytes {
        Bytes::from_owner(buffer)
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the span is initialised, and nothing writes it once it is frozen.
        unsafe { std::slice::from_raw_parts(self.0.start(), self.0.len()) }
    }
}

/// Proof that the caller is this crate. Sealing a trait stops others from implementing it, but not
/// from calling its methods through a bound.
///
/// ```compile_fail,E0061
/// fn forge<A: coverb_core::Source, B: coverb_core::Source>(a: A) -> B {
///     B::from_span(a.into_span())
/// }
/// ```
pub struct Sealed(pub(crate) ());

mod sealed {
    pub trait Registered: Sized + Send + Sync + 'static {
        /// Whether the bytes may be written once the value has been given up.
        const WRITABLE: bool;
        /// Whether the value is the only way to its bytes.
        const EXCLUSIVE: bool;
        fn into_span(self) -> super::Span;
        fn from_span(span: super::Span, _: super::Sealed) -> Self;
    }
}

/// What a write can send and a region can expose: [`Buffer`], [`SharedBuffer`] or [`Memory`].
/// No other type can implement it.
#[diagnostic::on_unimplemented(
    note = "copy the bytes with `conn.buffer_from(..)`, or hand them over with `Memory::from(..)`"
)]
pub trait Source: sealed::Registered {}

/// What a read can fill: [`Buffer`] or [`Memory`].
pub trait Destination: Source {}

macro_rules! registered {
    ($($type:ident: writable $writable:literal, exclusive $exclusive:literal;)*) => {$(
        impl sealed::Registered for $type {
            const WRITABLE: bool = $writable;
            const EXCLUSIVE: bool = $exclusive;

            fn into_span(self) -> Span {
                self.0
            }

            fn from_span(span: Span, _: Sealed) -> Self {
                $type(span)
            }
        }

        impl Source for $type {}
    )*};
}

registered! {
    Buffer: writable true, exclusive true;
    SharedBuffer: writable false, exclusive false;
    Memory: writable true, exclusive false;
}

/// Undoes `into_span`, once no operation or peer can touch the bytes.
pub(crate) fn from_span<S: Source>(span: Span) -> S {
    S::from_span(span, Sealed(()))
}

impl Destination for Buffer {}
impl Destination for Memory {}

impl Error {
    /// The buffers that the failed operation was given and has finished with, in their order:
    /// those of a one-sided operation that was not sent, and those lent to a call.
    pub fn take_buffers(&mut self) -> Vec<Buffer> {
        self.take_returned().unwrap_or_default()
    }
}

macro_rules! byte_slice_traits {
    ($($type:ident)*) => {$(
        impl AsRef<[u8]> for $type {
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} bytes)", stringify!($type), self.len())
            }
        }
    )*};
}

byte_slice_traits!(Buffer SharedBuffer);
