//! A call that is answered after its handler has returned.

use crate::connection::{Connection, Op};
use crate::error::{Error, Result};
use crate::memory::Payload;
use crate::session::{Claim, Holder};
use crate::time::Time;
use std::fmt;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Instant;

/// The duty to answer a call, from [`Call::responder`](crate::Call::responder). Dropping it fails the call.
///
/// If the caller gives up first, the call frees its slot at once, and a later answer is dropped.
pub struct Responder {
    claim: Claim,
    /// `None` once answered. It does not keep the context, in which a responder may well be kept.
    conn: Option<Connection>,
    is_error: bool,
}

impl Responder {
    pub(super) fn new(claim: Claim, conn: &Connection, started: Time) -> Responder {
        claim.time(conn, started, false);
        claim.hand_to(conn, Holder::Responder, None);
        Responder { claim, conn: Some(conn.clone()), is_error: false }
    }

    /// Like [`Call::reply`](crate::Call::reply).
    pub fn reply<'p>(mut self, reply: impl Into<Payload<'p>>) -> Result<()> {
        self.conn
            .take()
            .map_or(Ok(()), |conn| self.claim.reply_later(&conn, reply.into(), self.is_error))
    }

    /// Fails the call, as a handler does by returning `error`. A [`Status`](crate::Status) will do.
    pub fn fail(mut self, error: impl Into<Error>) {
        if let Some(conn) = self.conn.take() {
            self.claim.fail(&conn, error.into());
        }
    }

    /// Like [`Call::set_reply_metadata`](crate::Call::set_reply_metadata).
    pub fn set_reply_metadata(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        let set =
            |conn: &Connection| conn.set_reply_metadata(self.claim.ticket, key, value.as_ref());
        self.conn.as_ref().map_or(Ok(()), set)
    }

    /// Like [`Call::count_error`](crate::Call::count_error).
    #[doc(hidden)]
    pub fn count_error(&mut self) {
        self.is_error = true;
    }

    /// Like [`Call::deadline`](crate::Call::deadline).
    pub fn deadline(&self) -> Option<Instant> {
        self.claim.deadline(self.conn.as_ref()?)
    }

    /// Like [`Call::is_cancelled`](crate::Call::is_cancelled).
    pub fn is_cancelled(&self) -> bool {
        let is_over = |conn: &Connection| {
            self.claim.is_cancelled(conn)
                || conn.inner.with(|it| it.session.callee.deadline(self.claim.ticket).is_none())
        };
        self.conn.as_ref().is_some_and(is_over)
    }

    /// Ends when the call needs no answer any more: it is [cancelled](Responder::is_cancelled), or
    /// this responder has answered it. Whoever keeps responders waits for this to let go of them.
    /// A notification is never cancelled, since its sender was told that it will run.
    pub fn cancelled(&self) -> Op<()> {
        let (conn, ticket) = (self.conn.clone(), self.claim.ticket);
        Op::new(poll_fn(move |context| {
            let is_wanted = |conn: &Connection| {
                conn.inner.with(|engine| {
                    let callee = &mut engine.session.callee;
                    callee.watch(ticket, Some(context.waker())).is_none()
                        && callee.deadline(ticket).is_some()
                })
            };
            if conn.as_ref().is_some_and(is_wanted) { Poll::Pending } else { Poll::Ready(Ok(())) }
        }))
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.conn.take().inspect(|conn| self.claim.lapse(conn, "dropped its responder"));
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Responder({})", self.claim.rpc)
    }
}
