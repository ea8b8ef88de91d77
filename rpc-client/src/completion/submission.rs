//! The operations that a completion set can start.

use super::{CompletionKind as Kind, CompletionSet, Entry, Outcome};
use crate::Client;
use coverb_core::{Connection, Destination, Op, Payload, RemoteAddr, Source, Stream};
use std::fmt;

/// Room for one operation in a [`CompletionSet`], from [`CompletionSet::submit`].
///
/// Each method starts an operation on its first argument, with the deadline and ordering that it
/// has outside a set. Its value comes as the [`Outcome`] of that type.
#[must_use = "nothing is submitted until one of its methods is called"]
pub struct Submission<'set, Tag> {
    pub(super) set: &'set mut CompletionSet<Tag>,
    pub(super) tag: Tag,
}

fn pieces<S: Into<Outcome>>(sources: Vec<S>) -> Outcome {
    Outcome::Pieces(sources.into_iter().map(S::into).collect())
}

/// Defines a method for each row: its name, its target and arguments, the target's method that it
/// calls, the kind of the completion, and how the value becomes the outcome.
macro_rules! forward {
    ($($name:ident $([$($generics:tt)*])? ($target:ident: $Target:ident $(, $arg:ident: $Arg:ty)*)
        => $method:ident, $kind:ident, $outcome:expr;)*) => {$(
        #[doc = concat!("[`", stringify!($Target), "::", stringify!($method), "`], as a completion ")]
        #[doc = concat!("of the kind [`", stringify!($kind), "`](Kind::", stringify!($kind), ").")]
        pub fn $name $(<$($generics)*>)? (self, $target: &$Target $(, $arg: $Arg)*) {
            self.add(Kind::$kind, $target.$method($($arg),*), $outcome);
        }
    )*};
}

impl<Tag> Submission<'_, Tag> {
    forward! {
        connect(client: Client, address: impl fmt::Display) => connect, Connect, Outcome::Connection;
        call['a](conn: Connection, id: u32, request: impl Into<Payload<'a>>)
            => call, Call, Outcome::Reply;
        read[D: Destination + Into<Outcome>](conn: Connection, into: D, from: RemoteAddr)
            => read, Read, D::into;
        write[S: Source + Into<Outcome>](conn: Connection, from: S, to: RemoteAddr)
            => write, Write, S::into;
        write_with_imm[S: Source + Into<Outcome>]
            (conn: Connection, from: S, to: RemoteAddr, immediate: u32)
            => write_with_imm, Write, S::into;
        read_many[D: Destination + Into<Outcome>]
            (conn: Connection, reads: impl IntoIterator<Item = (D, RemoteAddr)>)
            => read_many, Read, pieces;
        read_many_with_imm[D: Destination + Into<Outcome>]
            (conn: Connection, reads: impl IntoIterator<Item = (D, RemoteAddr)>, immediate: u32)
            => read_many_with_imm, Read, pieces;
        write_many[S: Source + Into<Outcome>]
            (conn: Connection, writes: impl IntoIterator<Item = (S, RemoteAddr)>)
            => write_many, Write, pieces;
        write_many_with_imm[S: Source + Into<Outcome>]
            (conn: Connection, writes: impl IntoIterator<Item = (S, RemoteAddr)>, immediate: u32)
            => write_many_with_imm, Write, pieces;
        fetch_add(conn: Connection, word: RemoteAddr, addend: u64)
            => fetch_add, Atomic, Outcome::Word;
        compare_swap(conn: Connection, word: RemoteAddr, expected: u64, new: u64)
            => compare_swap, Atomic, Outcome::Word;
        close(conn: Connection) => close, Close, |()| Outcome::Done;
        open_stream(conn: Connection, id: u32) => open_stream, StreamOpen, Outcome::Stream;
        read_stream(stream: Stream, len: usize) => post_read, StreamRead, Outcome::Bytes;
        finish_stream(stream: Stream) => finish, StreamFinish, |()| Outcome::Done;
        close_stream(stream: Stream) => close, StreamClose, |()| Outcome::Done;
    }

    /// [`Connection::notify`]. The completion counts the request's bytes.
    pub fn notify<'a>(self, conn: &Connection, id: u32, request: impl Into<Payload<'a>>) {
        let request = request.into();
        let bytes = request.len() as u64;
        self.add_counted(Kind::Notify, conn.notify(id, request), move |()| (Outcome::Done, bytes));
    }

    /// [`Stream::post_write`]. The completion counts the bytes written.
    pub fn write_stream<'a>(self, stream: &Stream, bytes: impl Into<Payload<'a>>) {
        let write = stream.post_write(bytes);
        self.add_counted(Kind::StreamWrite, write, |bytes| (Outcome::Done, bytes as u64));
    }

    /// Takes over any other operation, such as a channel's call, a timer or
    /// [`Connection::closed`]. The outcome is [`Outcome::Other`], which holds a `T`.
    pub fn other<T: Send + 'static>(self, op: Op<T>) {
        self.add(Kind::Other, op, |value| Outcome::Other(Box::new(value)));
    }

    fn add<T: Send + 'static>(self, kind: Kind, op: Op<T>, wrap: fn(T) -> Outcome) {
        self.add_counted(kind, op, move |value| {
            let outcome = wrap(value);
            let bytes = outcome.bytes();
            (outcome, bytes)
        });
    }

    fn add_counted<T: Send + 'static>(
        self,
        kind: Kind,
        op: Op<T>,
        finish: impl FnOnce(T) -> (Outcome, u64) + Send + 'static,
    ) {
        let op = op.then(|op| async { op.await.map(finish) });
        self.set.entries.push(Entry { tag: Some(self.tag), kind, op });
    }
}

impl<Tag> fmt::Debug for Submission<'_, Tag> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submission").finish_non_exhaustive()
    }
}
