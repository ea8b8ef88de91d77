//! Both ends of a typed method that streams its replies, as records on a byte stream.
//!
//! A record is a length and a message. The caller sends one; the handler sends any number, and then
//! [`END`] in place of a length.

use super::encoder::Encoder;
use super::fault::{Coded, Fault};
use super::message::Input;
use super::target::{CallTarget, Called};
use super::unary::{decode_reply, undecodable};
use coverb_core::typed::{after_reply, check_size, count_stream_error, for_caller};
use coverb_core::{Connection, Error, ErrorKind, Executor, Metadata, Op, Result, Stream};
use std::fmt;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

const END: [u8; 4] = [0xff; 4];

type Put<T> = fn(&T, &mut Encoder) -> Coded;
type Take<T> = fn(Input<'_>) -> Coded<T>;

fn record(
    (method, what): (&str, &str),
    put: impl FnOnce(&mut Encoder) -> Coded,
) -> Result<Encoder> {
    let mut record = Encoder::contiguous();
    record.extend(&END);
    put(&mut record).map_err(|fault| fault.of(method, what))?;
    let len = record.bytes().len() - END.len();
    record.bytes()[..END.len()].copy_from_slice(&(len as u32).to_le_bytes());
    Ok(record)
}

fn check_record(conn: &Connection, method: &str, record: &[u8]) -> Result<()> {
    check_size(conn, record.len() - END.len()).map_err(|error| error.context(method))
}

async fn read_header(stream: &Stream) -> Result<[u8; 4]> {
    Ok(stream.post_read(END.len()).await?.try_into().expect("a posted read is exact"))
}

async fn read_body(stream: &Stream, header: [u8; 4]) -> Result<Vec<u8>> {
    let len = u32::from_le_bytes(header) as usize;
    check_size(stream.conn(), len)?;
    stream.post_read(len).await
}

async fn read_record(stream: &Stream) -> Result<Vec<u8>> {
    read_body(stream, read_header(stream).await?).await
}

async fn read_reply(stream: &Stream) -> Result<Option<Vec<u8>>> {
    match read_header(stream).await? {
        END => Ok(None),
        header => read_body(stream, header).await.map(Some),
    }
}

/// Why the replies of `method` ended early. Only its handler can know that it did not run.
fn broken_off(method: &str, error: Error) -> Error {
    match error.kind() {
        ErrorKind::Codec => error,
        _ => after_reply(error.context(method)),
    }
}

/// The replies of a typed method that streams them.
///
/// In `async` code it is a `futures::Stream`; elsewhere use [`Replies::iter`]. It ends after the
/// last reply or the first error, and each reply has the connection's deadline. Dropping it
/// cancels the handler.
#[must_use = "dropping the replies stops the handler"]
pub struct Replies<T> {
    method: &'static str,
    take: Take<T>,
    /// `None` after the end.
    stream: Option<Stream>,
    next: Option<Op<Option<Vec<u8>>>>,
}

impl<T> Replies<T> {
    /// An iterator that waits for each reply as [`Op::wait`] does.
    pub fn iter(&mut self) -> impl Iterator<Item = Result<T>> {
        std::iter::from_fn(|| {
            let record = self.next_record()?.wait();
            self.decode(record)
        })
    }

    fn next_record(&mut self) -> Option<Op<Option<Vec<u8>>>> {
        self.next.take().or_else(|| {
            let stream = self.stream.clone()?;
            Some(Op::new(async move { read_reply(&stream).await }))
        })
    }

    fn decode(&mut self, record: Result<Option<Vec<u8>>>) -> Option<Result<T>> {
        let reply = record.transpose().map(|record| {
            let record = record.map_err(|error| broken_off(self.method, error))?;
            decode_reply(self.method, Input(&record, None), self.take)
        });
        if !matches!(reply, Some(Ok(_))) {
            self.stream = None;
        }
        reply
    }
}

impl<T> futures_core::Stream for Replies<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let Some(next) = self.next_record() else { return Poll::Ready(None) };
        let record = ready!(Pin::new(self.next.insert(next)).poll(context));
        self.next = None;
        Poll::Ready(self.decode(record))
    }
}

impl<T> fmt::Debug for Replies<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Replies({})", self.method)
    }
}

/// How a typed method streams its replies. The stream ends when the method returns.
pub struct ReplySender<T> {
    method: &'static str,
    put: Put<T>,
    stream: Stream,
}

impl<T> ReplySender<T> {
    /// Sends a reply, even if the operation is dropped. That ends when there is room for another,
    /// so waiting for it keeps the handler to the caller's pace. It fails if the caller has gone,
    /// or has read nothing by the deadline.
    pub fn send(&self, reply: &T) -> Op<()> {
        self.send_with(|output| (self.put)(reply, output))
    }

    fn send_with(&self, put: impl FnOnce(&mut Encoder) -> Coded) -> Op<()> {
        let checked =
            |mut it: Encoder| check_record(self.conn(), self.method, it.bytes()).map(|()| it);
        match record((self.method, "encode a reply"), put).and_then(checked) {
            Ok(mut record) => self.stream.write_whole(record.bytes()),
            Err(error) => Op::ready(Err(for_caller(after_reply(error)))),
        }
    }

    /// The request's metadata.
    pub fn metadata(&self) -> Metadata {
        self.stream.metadata()
    }

    /// The connection that the call came on.
    pub fn conn(&self) -> &Connection {
        self.stream.conn()
    }
}

impl<T> fmt::Debug for ReplySender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ReplySender({})", self.method)
    }
}

/// Opens the method's stream, and sends it the request that `put` encodes.
pub fn call_streaming<T: 'static>(
    target: &impl CallTarget,
    called: Called,
    put: impl FnOnce(&mut Encoder) -> Coded,
    take: Take<T>,
) -> Op<Replies<T>> {
    let method = called.name;
    let request = match record((method, "encode the request"), put) {
        Ok(request) => request.into_vec(),
        Err(error) => return Op::ready(Err(error)),
    };
    let open = target.start_stream(called);
    Op::new(async move {
        let stream = open.await.map_err(|error| error.context(method))?;
        check_record(stream.conn(), method, &request)?;
        // A failure of either shows in the replies.
        drop((stream.write_whole(&request), stream.finish()));
        Ok(Replies { method, take, stream: Some(stream), next: None })
    })
}

/// Reads the request from `stream`, and ends the stream once `handle` has sent its replies.
pub fn serve_streaming<T>(
    method: &'static str,
    stream: Stream,
    put: Put<T>,
    handle: impl FnOnce(Input<'_>, &ReplySender<T>) -> Result<()>,
) -> Result<()> {
    let request = crate::wait(read_record(&stream))?.map_err(|error| match error.kind() {
        ErrorKind::TooLarge => {
            undecodable(method, Fault::new(error, "send less, or raise `max_message_size`"))
        }
        _ => error.context(method),
    });
    let mut sender = ReplySender { method, put, stream };
    let outcome = catch_unwind(AssertUnwindSafe(|| handle(Input(&request?, None), &sender)));
    if !matches!(outcome, Ok(Ok(()))) {
        // A failure aborts the stream, which would discard the replies that have not left.
        let _ = sender.stream.flush();
        return outcome.unwrap_or_else(|panic| resume_unwind(panic));
    }
    sender.stream.write_whole(&END).wait()?;
    sender.stream.close().wait()
}

/// Sends the application's error, if there is one, as the last reply.
pub fn send_error<T, E>(
    (id, sender): (u32, &ReplySender<T>),
    outcome: Result<(), E>,
    put: Put<E>,
) -> Result<()> {
    let Err(error) = outcome else { return Ok(()) };
    count_stream_error(sender.conn(), id);
    sender.send_with(|output| put(&error, output)).wait()
}

/// Polls an `async` method that streams where it can use what the handlers of `executor` can.
pub async fn in_context<F: Future>(executor: &Option<Executor>, method: F) -> F::Output {
    let mut method = std::pin::pin!(method);
    std::future::poll_fn(|context| match executor {
        Some(executor) => executor.in_context(|| method.as_mut().poll(context)),
        None => method.as_mut().poll(context),
    })
    .await
}
