//! The operations that a completion set can start.

use super::{CompletionKind as Kind, CompletionSet, Entry, Outcome};
use crate::Client;
use coverb_core::{Connection, Destination, Op, Payload, RemoteAddr, Source, Stream};
use std::fmt;

/// Room for one operation in a [`CompletionSet`], from [`CompletionSet::submit`].
///
/// Each method starts an operation on its first argument, with the deadline and ordering that it
/// has outside a set.
#[must_use = "nothing is submitted until one of its methods is called"]
pub struct Submission<'set, Tag> {
    pub(super) set: &'set mut CompletionSet<Tag>,
    pub(super) tag: Tag,
}

fn pieces<S: Into<Outcome>>(sources: Vec<S>) -> Outcome {
    Outcome::Pieces(sources.into_iter().map(S::into).collect())
}

impl<Tag> Submission<'_, Tag> {
    /// [`Client::connect`]. The outcome is [`Outcome::Connection`].
    pub fn connect(self, client: &Client, address: impl fmt::Display) {
        self.add(Kind::Connect, client.connect(address), Outcome::Connection);
    }

    /// [`Connection::call`]. The outcome is [`Outcome::Reply`].
    pub fn call<'a>(self, conn: &Connection, id: u32, request: impl Into<Payload<'a>>) {
        self.add(Kind::Call, conn.call(id, request), Outcome::Reply);
    }

    /// [`Connection::notify`]. The outcome is [`Outcome::Done`].
    pub fn notify<'a>(self, conn: &Connection, id: u32, request: impl Into<Payload<'a>>) {
        let request = request.into();
        let bytes = request.len() as u64;
        self.add_counted(Kind::Notify, conn.notify(id, request), move |()| (Outcome::Done, bytes));
    }

    /// [`Connection::read`]. The outcome is `into`.
    pub fn read<D: Destination + Into<Outcome>>(
        self,
        conn: &Connection,
        into: D,
        from: RemoteAddr,
    ) {
        self.add(Kind::Read, conn.read(into, from), D::into);
    }

    /// [`Connection::write`]. The outcome is `from`.
    pub fn write<S: Source + Into<Outcome>>(self, conn: &Connection, from: S, to: RemoteAddr) {
        self.add(Kind::Write, conn.write(from, to), S::into);
    }

    /// [`Connection::write_with_imm`]. The outcome is `from`.
    pub fn write_with_imm<S: Source + Into<Outcome>>(
        self,
        conn: &Connection,
        from: S,
        to: RemoteAddr,
        immediate: u32,
    ) {
        self.add(Kind::Write, conn.write_with_imm(from, to, immediate), S::into);
    }

    /// [`Connection::read_many`]. The outcome is [`Outcome::Pieces`].
    pub fn read_many<D: Destination + Into<Outcome>>(
        self,
        conn: &Connection,
        reads: impl IntoIterator<Item = (D, RemoteAddr)>,
    ) {
        self.add(Kind::Read, conn.read_many(reads), pieces);
    }

    /// [`Connection::read_many_with_imm`]. The outcome is [`Outcome::Pieces`].
    pub fn read_many_with_imm<D: Destination + Into<Outcome>>(
        self,
        conn: &Connection,
        reads: impl IntoIterator<Item = (D, RemoteAddr)>,
        immediate: u32,
    ) {
        self.add(Kind::Read, conn.read_many_with_imm(reads, immediate), pieces);
    }

    /// [`Connection::write_many`]. The outcome is [`Outcome::Pieces`].
    pub fn write_many<S: Source + Into<Outcome>>(
        self,
        conn: &Connection,
        writes: impl IntoIterator<Item = (S, RemoteAddr)>,
    ) {
        self.add(Kind::Write, conn.write_many(writes), pieces);
    }

    /// [`Connection::write_many_with_imm`]. The outcome is [`Outcome::Pieces`].
    pub fn write_many_with_imm<S: Source + Into<Outcome>>(
        self,
        conn: &Connection,
        writes: impl IntoIterator<Item = (S, RemoteAddr)>,
        immediate: u32,
    ) {
        self.add(Kind::Write, conn.write_many_with_imm(writes, immediate), pieces);
    }

    /// [`Connection::fetch_add`]. The outcome is [`Outcome::Word`].
    pub fn fetch_add(self, conn: &Connection, word: RemoteAddr, addend: u64) {
        self.add(Kind::Atomic, conn.fetch_add(word, addend), Outcome::Word);
    }

    /// [`Connection::compare_swap`]. The outcome is [`Outcome::Word`].
    pub fn compare_swap(self, conn: &Connection, word: RemoteAddr, expected: u64, new: u64) {
        self.add(Kind::Atomic, conn.compare_swap(word, expected, new), Outcome::Word);
    }

    /// [`Connection::close`]. The outcome is [`Outcome::Done`].
    pub fn close(self, conn: &Connection) {
        self.add(Kind::Close, conn.close(), |()| Outcome::Done);
    }

    /// [`Connection::open_stream`]. The outcome is [`Outcome::Stream`].
    pub fn open_stream(self, conn: &Connection, id: u32) {
        self.add(Kind::StreamOpen, conn.open_stream(id), Outcome::Stream);
    }

    /// [`Stream::post_read`], of exactly `len` bytes. The outcome is [`Outcome::Bytes`].
    pub fn read_stream(self, stream: &Stream, len: usize) {
        self.add(Kind::StreamRead, stream.post_read(len), Outcome::Bytes);
    }

    /// [`Stream::post_write`], of all of `bytes`. The outcome is [`Outcome::Done`].
    pub fn write_stream<'a>(self, stream: &Stream, bytes: impl Into<Payload<'a>>) {
        let write = stream.post_write(bytes);
        self.add_counted(Kind::StreamWrite, write, |bytes| (Outcome::Done, bytes as u64));
    }

    /// [`Stream::finish`]. The outcome is [`Outcome::Done`].
    pub fn finish_stream(self, stream: &Stream) {
        self.add(Kind::StreamFinish, stream.finish(), |()| Outcome::Done);
    }

    /// [`Stream::close`]. The outcome is [`Outcome::Done`].
    pub fn close_stream(self, stream: &Stream) {
        self.add(Kind::StreamClose, stream.close(), |()| Outcome::Done);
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
