//! What a completion set says about an operation that has ended.

use coverb_core::{Buffer, Connection, Memory, Message, Result, SharedBuffer, Stream};
use std::any::Any;

/// An operation of a [`CompletionSet`](crate::CompletionSet) that has ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion<Tag = u64> {
    /// The tag that it was submitted with.
    pub tag: Tag,
    /// The kind that it was submitted with.
    pub kind: CompletionKind,
    /// The bytes of its outcome: the length of a reply, of the buffers of a read or write, or of
    /// what a stream read or wrote; 8 for an atomic; and otherwise 0. After a failure it is
    /// [`Error::bytes_done`](coverb_core::Error::bytes_done).
    pub bytes: u64,
    /// What it produced or gave back, or why it failed.
    pub result: Result<Outcome>,
}

/// The sort of operation that a [`Completion`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompletionKind {
    /// Opening a connection.
    Connect,
    /// A call.
    Call,
    /// A one-way call.
    Notify,
    /// A one-sided read, of one piece or many.
    Read,
    /// A one-sided write, of one piece or many, with or without an immediate.
    Write,
    /// A fetch-add or a compare-swap.
    Atomic,
    /// Closing a connection.
    Close,
    /// Opening a stream.
    StreamOpen,
    /// A read from a stream.
    StreamRead,
    /// A write to a stream.
    StreamWrite,
    /// Closing a stream for writing.
    StreamFinish,
    /// Closing a stream in both directions.
    StreamClose,
    /// An operation from [`Submission::other`](crate::Submission::other).
    Other,
}

/// The value of an operation that succeeded.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// The operation has no value.
    Done,
    /// The new connection.
    Connection(Connection),
    /// The reply to a call.
    Reply(Message),
    /// The buffer that a read or write was given.
    Buffer(Buffer),
    /// The shared buffer that a write was given.
    SharedBuffer(SharedBuffer),
    /// The memory that a read or write was given.
    Memory(Memory),
    /// What a read or write of many pieces was given, in order.
    Pieces(Vec<Outcome>),
    /// The word as it was before an atomic.
    Word(u64),
    /// The new stream.
    Stream(Stream),
    /// What was read from a stream.
    Bytes(Vec<u8>),
    /// How many bytes were written to a stream.
    Written(usize),
    /// The value of an operation from [`Submission::other`](crate::Submission::other).
    Other(Box<dyn Any + Send>),
}

impl Outcome {
    /// The bytes that moved, where the value tells.
    pub(super) fn bytes(&self) -> u64 {
        match self {
            Outcome::Reply(reply) => reply.len() as u64,
            Outcome::Buffer(buffer) => buffer.len() as u64,
            Outcome::SharedBuffer(buffer) => buffer.len() as u64,
            Outcome::Memory(memory) => memory.len() as u64,
            Outcome::Pieces(pieces) => pieces.iter().map(Outcome::bytes).sum(),
            Outcome::Word(word) => size_of_val(word) as u64,
            Outcome::Bytes(bytes) => bytes.len() as u64,
            Outcome::Written(bytes) => *bytes as u64,
            Outcome::Done | Outcome::Connection(_) | Outcome::Stream(_) | Outcome::Other(_) => 0,
        }
    }
}

macro_rules! outcome_from {
    ($($value:ty => $wrap:expr,)*) => {$(
        impl From<$value> for Outcome {
            fn from(value: $value) -> Outcome {
                $wrap(value)
            }
        }
    )*};
}

fn pieces<T: Into<Outcome>>(pieces: Vec<T>) -> Outcome {
    Outcome::Pieces(pieces.into_iter().map(T::into).collect())
}

outcome_from! {
    () => |()| Outcome::Done,
    Connection => Outcome::Connection,
    Message => Outcome::Reply,
    Buffer => Outcome::Buffer,
    SharedBuffer => Outcome::SharedBuffer,
    Memory => Outcome::Memory,
    Vec<Buffer> => pieces,
    Vec<SharedBuffer> => pieces,
    Vec<Memory> => pieces,
    u64 => Outcome::Word,
    Stream => Outcome::Stream,
    Vec<u8> => Outcome::Bytes,
    usize => Outcome::Written,
}
