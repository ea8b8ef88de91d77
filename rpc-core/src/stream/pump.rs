//! The task that sends one end's chunks and updates, so that they leave with nobody waiting and on
//! behalf of no call.

use super::end::{End, violation};
use crate::connection::{Connection, Op, sleep};
use crate::error::{CloseReason, Error, ErrorKind, Result};
use crate::memory::Message;
use crate::wire::Rpc;
use crate::wire::stream::{CHUNK, CHUNKS_IN_FLIGHT, Receipt, UPDATE};
use bytes::Bytes;
use futures_lite::FutureExt;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

/// The pause before a call is made again that found the peer at its limit of handlers.
const RETRY: Duration = Duration::from_millis(2);

/// A call that is repeated for as long as the peer is overloaded.
struct Errand {
    rpc: Rpc,
    request: Bytes,
    call: Op<Message>,
    pause: Option<Op<()>>,
}

impl Errand {
    fn start(conn: &Connection, rpc: Rpc, request: Bytes) -> Errand {
        Errand { rpc, call: conn.call_as(rpc, false, request.clone().into()), request, pause: None }
    }

    fn poll(&mut self, conn: &Connection, context: &mut Context<'_>) -> Poll<Result<Message>> {
        loop {
            if let Some(pause) = &mut self.pause {
                ready!(pause.poll(context))?;
                *self = Errand::start(conn, self.rpc, self.request.clone());
            }
            match ready!(self.call.poll(context)) {
                Err(error) if error.kind() == ErrorKind::Overloaded && !error.may_have_run() => {
                    self.pause = Some(sleep(RETRY));
                }
                result => return Poll::Ready(result),
            }
        }
    }
}

pub(super) struct Pump {
    end: Arc<End>,
    /// It has no deadline and no batch. Heartbeats notice a dead peer.
    conn: Connection,
    /// It keeps a client's connection open until the stream is over.
    _owner: Connection,
    closed: Op<CloseReason>,
    /// Each with the offset at which it ends. Answers are taken in this order.
    chunks: VecDeque<(Errand, u64)>,
    update: Option<Errand>,
    /// How long a stream without handles may still try to deliver.
    linger: Option<Op<()>>,
}

impl Pump {
    pub fn spawn(end: Arc<End>, owner: &Connection) {
        let home = &owner.core.home;
        let conn = Connection::new(owner.core.clone()).with_timeout(None);
        let (closed, _owner) = (conn.closed(), owner.clone());
        let mut pump =
            Pump { end, conn, _owner, closed, chunks: VecDeque::new(), update: None, linger: None };
        home.run(|reactor| reactor.spawn(poll_fn(move |context| pump.poll(context))));
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        // Answers that came before the connection ended still count, so they are taken after this.
        let closed = self.closed.poll(context);
        let mut moved = false;
        loop {
            moved |= self.take_answers(context);
            if let Poll::Ready(reason) = closed {
                let error = reason.map_or_else(|error| error, |reason| Error::closed(&reason));
                self.end.with(|state| state.fail(&error));
                return Poll::Ready(());
            }
            if !self.send(context) {
                break;
            }
            moved = true;
        }
        if moved {
            self.end.announce();
        }
        let (over, orphaned) = self.end.pump(context.waker(), |it| (it.is_over(), it.orphaned));
        if over && self.update.is_none() {
            return Poll::Ready(());
        }
        if orphaned { self.linger(context) } else { Poll::Pending }
    }

    /// Says whether there were any.
    fn take_answers(&mut self, context: &mut Context<'_>) -> bool {
        let (conn, mut any) = (&self.conn, false);
        while let Some((chunk, offset)) = self.chunks.front_mut()
            && let Poll::Ready(reply) = chunk.poll(conn, context)
        {
            let decode = |reply: Message| Receipt::decode(&reply).map_err(|it| violation(conn, it));
            let receipt = reply.and_then(decode);
            self.end.pump(context.waker(), |state| {
                state
                    .outbound
                    .on_receipt(*offset, *receipt.as_ref().unwrap_or(&Receipt::Discarded));
                receipt.err().inspect(|error| state.abort_for(error));
            });
            self.chunks.pop_front();
            any = true;
        }
        if let Some(Poll::Ready(reply)) = self.update.as_mut().map(|it| it.poll(conn, context)) {
            self.end.pump(context.waker(), |state| match reply {
                Ok(_) => state.on_update_answered(),
                Err(error) => state.abort_for(&error),
            });
            (self.update, any) = (None, true);
        }
        any
    }

    /// Says whether there was anything.
    fn send(&mut self, context: &Context<'_>) -> bool {
        let (waker, mut any) = (context.waker(), false);
        if self.update.is_none()
            && let Some(update) = self.end.pump(waker, |state| state.next_update())
        {
            self.update = Some(Errand::start(&self.conn, UPDATE, update.encode().into()));
            any = true;
        }
        while self.chunks.len() < CHUNKS_IN_FLIGHT
            && let Some((chunk, offset)) = self.end.pump(waker, |state| state.next_chunk())
        {
            self.chunks.push_back((Errand::start(&self.conn, CHUNK, chunk.into()), offset));
            any = true;
        }
        any
    }

    /// Gives up on a peer that takes nothing: first with an abort, then without a word.
    fn linger(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let Some(limit) = self.conn.core.settings.timeout else { return Poll::Pending };
        let _ = ready!(self.linger.get_or_insert_with(|| sleep(limit)).poll(context));
        if self.end.with(|state| state.is_over()) {
            return Poll::Ready(());
        }
        let error = Error::new(ErrorKind::DeadlineExceeded, "its last bytes were not read in time");
        self.end.with(|state| state.abort_for(&error));
        self.linger = None;
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Drop for Pump {
    /// Also reached if the reactor has ended before the task could start.
    fn drop(&mut self) {
        self.end.change(|state| {
            if !state.is_over() {
                state.fail(&Error::new(ErrorKind::Cancelled, "the server has shut down"));
            }
            state.retired = true;
        });
    }
}
