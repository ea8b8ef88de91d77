//! What a handler is given, and how its call gets exactly one answer.

use super::context::ThreadStates;
use crate::connection::{Connection, yield_now};
use crate::error::{Error, Result, escape, panicked};
use crate::event_loop::scope::{self, Scope};
use crate::event_loop::{blocker, is_stopping, sleep_for, wait};
use crate::memory::{Message, Outgoing, Payload};
use crate::meters::Served;
use crate::session::{Claim, Request};
use crate::time::Time;
use crate::wire::{EAGER_BYTES, Failure, Metadata, RemoteRegion, Rpc, Verdict};
use std::any::Any;
use std::cell::{Cell, OnceCell};
use std::fmt;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

impl Claim {
    /// The commonest reply, for which the compiler can drop most of what the session tests.
    #[inline(never)]
    fn reply_plainly(&self, conn: &Connection, bytes: &[u8], is_error: bool) -> Result<()> {
        self.send_reply(conn, bytes, is_error)
    }

    /// Counts the call as one error if the reply is one, is refused, or comes too late for its caller.
    #[inline(always)]
    fn send_reply<'p>(
        &self,
        conn: &Connection,
        payload: impl Outgoing<'p>,
        is_error: bool,
    ) -> Result<()> {
        // A handler that has kept its thread has kept the session from noticing the time.
        let now = Time::coarse();
        let (is_late, sent) = conn.inner.with(|engine| {
            let is_late = engine.session.watch_call(self.ticket, None).is_some()
                || engine.session.call_deadline(self.ticket).is_some_and(|it| it <= now);
            (is_late, engine.reply(self.ticket, payload))
        });
        if is_error || is_late || sent.is_err() {
            self.count_error(conn);
        }
        sent
    }

    #[inline(never)]
    fn reply(
        &self,
        conn: &Connection,
        mut payload: Payload<'_>,
        request: Option<&Message>,
        is_error: bool,
    ) -> Result<()> {
        if payload.len() > EAGER_BYTES {
            payload = request.into_iter().fold(payload, |payload, request| request.share(payload));
            payload = conn.inner.prepare(payload).inspect_err(|error| self.fail(conn, error))?;
        }
        self.send_reply(conn, payload, is_error)
    }

    #[cold]
    fn count_error(&self, conn: &Connection) {
        conn.inner.meters.count_error(Served::Call(self.rpc));
    }

    /// Times the call from `start` to its answer, and says whether that is still to come. One that
    /// is timed already stops being a sample.
    #[inline(never)]
    pub(super) fn time(&self, conn: &Connection, start: Time, is_sample: bool) -> bool {
        let Some(meter) = conn.inner.meters.of(Served::Call(self.rpc)) else { return false };
        conn.inner.with(|engine| {
            let Some(extras) = engine.session.extras(self.ticket) else { return false };
            match &mut extras.timer {
                Some(timer) => timer.is_sample = false,
                None => extras.timer = Some(meter.timer(start, is_sample)),
            }
            true
        })
    }

    #[cold]
    fn fail(&self, conn: &Connection, error: &Error) {
        self.reject(conn, Failure::of_handler(error, self.rpc, conn.peer_addr()));
    }

    #[cold]
    pub(super) fn reject(&self, conn: &Connection, failure: Failure) {
        if self.one_way {
            tracing::warn!(peer = %conn.peer_addr(), "a notification was not served: {}", escape(failure.text.as_bytes()));
        }
        self.count_error(conn);
        conn.inner.submit(|session, _| session.reject(self.ticket, failure));
    }

    /// Nobody is left to answer. That is in order only for a one-way call.
    fn lapse(&self, conn: &Connection, what: &str) {
        match self.one_way {
            true => drop(self.reply(conn, Payload::from(&[]), None, false)),
            false => {
                let fault = format!("{} {what} without replying", self.rpc);
                self.reject(conn, Failure::new(Verdict::Failed, &fault))
            }
        }
    }

    fn ending(&self, conn: &Connection, waker: Option<&Waker>) -> Option<Error> {
        conn.inner.with(|engine| engine.session.watch_call(self.ticket, waker))
    }

    /// A handler that keeps its thread keeps the session from noticing the time.
    pub(super) fn is_cancelled(&self, conn: &Connection) -> bool {
        Time::now() >= self.latest_deadline(conn) || self.ending(conn, None).is_some()
    }

    /// A caller that detaches its call moves the deadline.
    fn latest_deadline(&self, conn: &Connection) -> Time {
        match self.deadline {
            Time::NEVER => Time::NEVER,
            first => {
                conn.inner.with(|engine| engine.session.call_deadline(self.ticket)).unwrap_or(first)
            }
        }
    }

    fn deadline(&self, conn: &Connection) -> Option<Instant> {
        self.latest_deadline(conn).left().and_then(|left| Instant::now().checked_add(left))
    }

    /// If the call is one-way, tells its sender that it is sure to run.
    #[inline(always)]
    pub(super) fn accept(&self, conn: &Connection) {
        if self.one_way {
            std::hint::cold_path();
            conn.inner.submit(|session, _| session.accept(self.ticket));
        }
    }
}

impl Request {
    /// The span around its handler, if a subscriber wants one. Built-in calls have none.
    #[inline(always)]
    fn span(&self) -> Option<Box<tracing::Span>> {
        let wanted = tracing::level_filters::LevelFilter::current() >= tracing::Level::DEBUG;
        if wanted || self.span.is_some() { self.make_span() } else { None }
    }

    #[cold]
    fn make_span(&self) -> Option<Box<tracing::Span>> {
        let _outer = self.span.as_deref().map(tracing::Span::enter);
        match self.claim.rpc {
            Rpc::App(id) if tracing::span_enabled!(tracing::Level::DEBUG) => {
                Some(Box::new(tracing::debug_span!("rpc", id)))
            }
            _ => self.span.clone(),
        }
    }
}

/// What cancels the code that works for a call before its handler does.
pub(super) fn scope_of<'a>(conn: &'a Connection, request: &'a Request) -> impl Scope {
    Run::new(conn, None, request)
}

#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Owed,
    Given,
    HandedOver,
}

/// One run of a handler.
struct Run<'a> {
    conn: &'a Connection,
    states: Option<&'a ThreadStates>,
    accepted: &'a Request,
    answer: Cell<Answer>,
    /// Each unfinished `shield_async` holds a clone.
    shields: OnceCell<Arc<()>>,
}

impl Scope for Run<'_> {
    fn forwarded(&self) -> Metadata {
        self.accepted.message.metadata().only(&self.conn.inner.settings.forwarded_keys)
    }

    fn deadline(&self) -> Time {
        if self.answer.get() == Answer::Given {
            Time::NEVER
        } else {
            self.accepted.claim.latest_deadline(self.conn)
        }
    }

    fn ending(&self, waker: Option<&Waker>) -> Option<Error> {
        self.accepted.claim.ending(self.conn, waker)
    }

    fn keep_running(&self) -> Option<Arc<()>> {
        Some(self.shields.get_or_init(Arc::default).clone())
    }
}

type Outcome = std::thread::Result<Result<()>>;

impl<'a> Run<'a> {
    #[inline]
    fn new(
        conn: &'a Connection,
        states: Option<&'a ThreadStates>,
        accepted: &'a Request,
    ) -> Run<'a> {
        Run { conn, states, accepted, answer: Cell::new(Answer::Owed), shields: OnceCell::new() }
    }

    /// Whether the handler may go on after a wait. It may not while replies pile up that the peer has
    /// yet to take, since its own would be the next.
    fn may_resume(&self, waker: &Waker) -> bool {
        let ticket = self.accepted.claim.ticket;
        self.answer.get() != Answer::Owed
            || self.conn.inner.with(|engine| engine.session.may_resume(ticket, waker))
    }

    /// Waits for `pause`, and then for the turn to go on.
    fn wait(&self, pause: impl Future<Output = Result<()>>) -> Result<()> {
        blocker().map_err(|error| error.having_run(true))?.block_on(pin!(pause))?;
        if self.may_resume(Waker::noop()) {
            return Ok(());
        }
        wait(poll_fn(
            |it| {
                if self.may_resume(it.waker()) { Poll::Ready(()) } else { Poll::Pending }
            },
        ))
    }

    #[inline(always)]
    fn finish(&self, outcome: Outcome) {
        match outcome {
            Ok(Ok(())) if self.answer.get() == Answer::Given => {}
            _ => self.finish_otherwise(outcome),
        }
    }

    #[cold]
    fn finish_otherwise(&self, outcome: Outcome) {
        let (claim, conn) = (&self.accepted.claim, self.conn);
        match (outcome, self.answer.get()) {
            (Ok(Ok(())), Answer::Owed) => claim.lapse(conn, "returned"),
            (Ok(Ok(())), _) => {}
            (Ok(Err(error)), Answer::Given) => {
                tracing::warn!("{} failed after its reply: {error}", claim.rpc)
            }
            (Ok(Err(error)), _) => claim.fail(conn, &error),
            (Err(panic), _) => claim.fail(conn, &panicked("its handler", panic)),
        }
    }
}

#[inline(always)]
pub(super) fn run(
    handler: &(impl Fn(&mut Call<'_>) -> Result<()> + ?Sized),
    conn: &Connection,
    states: Option<&ThreadStates>,
    accepted: &Request,
) {
    let entered = accepted.span().map(|span| Box::new(span.entered()));
    let run = Run::new(conn, states, accepted);
    run.finish(catch_unwind(AssertUnwindSafe(|| {
        scope::enter(&run, || handler(&mut Call { run: &run, is_error: false }))
    })));
    if let Some(entered) = entered {
        std::hint::cold_path();
        drop(entered);
    }
}

pub(super) async fn run_async(
    handler: &impl AsyncFn(&mut Call<'_>) -> Result<()>,
    conn: &Connection,
    states: Option<&ThreadStates>,
    accepted: &Request,
) {
    let run = Run::new(conn, states, accepted);
    let mut call = Call { run: &run, is_error: false };
    let mut future = pin!(async { handler(&mut call).await });
    let span = accepted.span();
    let (mut started, mut warned) = (false, false);
    let outcome = poll_fn(|context| {
        if std::mem::replace(&mut started, true)
            && !is_stopping()
            && !run.may_resume(context.waker())
        {
            return Poll::Pending;
        }
        let _entered = span.as_deref().map(tracing::Span::enter);
        let poll =
            catch_unwind(AssertUnwindSafe(|| scope::enter(&run, || future.as_mut().poll(context))));
        match poll {
            Ok(Poll::Ready(result)) => Poll::Ready(Ok(result)),
            Err(panic) => Poll::Ready(Err(panic)),
            // A handler that waits for something foreign would never see that its call has ended.
            Ok(Poll::Pending) if is_stopping() => {
                Poll::Ready(Ok(scope::interruption(None).map_or(Ok(()), Err)))
            }
            Ok(Poll::Pending) if run.shields.get().is_some_and(|it| Arc::strong_count(it) > 1) => {
                Poll::Pending
            }
            Ok(Poll::Pending) => match run.ending(Some(context.waker())) {
                None => Poll::Pending,
                Some(error) if warned => Poll::Ready(Ok(Err(error))),
                Some(_) => {
                    // One more poll lets a wait of coverb's own fail, and cleanup start.
                    warned = true;
                    context.waker().wake_by_ref();
                    Poll::Pending
                }
            },
        }
    });
    run.finish(outcome.await);
}

/// One call, as its handler sees it.
///
/// The handler answers once: with [`Call::reply`], by returning an error, or later through
/// [`Call::responder`]. If it returns or panics without an answer, the caller gets an error.
/// Until the answer, what the handler waits for inherits the caller's deadline and cancellation.
pub struct Call<'a> {
    run: &'a Run<'a>,
    /// Its reply counts among its function's errors.
    is_error: bool,
}

impl<'a> Call<'a> {
    /// The request's bytes.
    #[inline]
    pub fn request(&self) -> &'a [u8] {
        &self.run.accepted.message
    }

    /// The request as a value that can be kept. A large one is not copied.
    pub fn request_owned(&self) -> Message {
        self.run.accepted.message.clone()
    }

    /// What the caller sent along with the request, as the interceptors have left it.
    pub fn metadata(&self) -> &'a Metadata {
        self.run.accepted.message.metadata()
    }

    /// Sends a pair along with the reply, or with the failure. It fails as [`Metadata::insert`]
    /// does, and once the call has been answered.
    pub fn set_reply_metadata(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        self.run.conn.set_reply_metadata(self.run.accepted.claim.ticket, key, value.as_ref())
    }

    #[doc(hidden)]
    pub fn message(&self) -> &'a Message {
        &self.run.accepted.message
    }

    /// Counts the call among its function's errors, although it gets a reply.
    #[doc(hidden)]
    pub fn count_error(&mut self) {
        self.is_error = true;
    }

    /// The buffers that the caller lent to this call, to read or write through [`Call::conn`].
    pub fn lent(&self) -> &'a [RemoteRegion] {
        &self.run.accepted.lent
    }

    /// The connection that the call came on.
    #[inline]
    pub fn conn(&self) -> &'a Connection {
        self.run.conn
    }

    /// The id that was called.
    pub fn id(&self) -> u32 {
        let (Rpc::App(id) | Rpc::System(id)) = self.run.accepted.claim.rpc;
        id
    }

    #[inline]
    fn take_answer(&mut self, answer: Answer) -> Result<&'a Claim> {
        if self.run.answer.get() != Answer::Owed {
            return Err(Error::invalid("the call has been answered already"));
        }
        self.run.answer.set(answer);
        Ok(&self.run.accepted.claim)
    }

    /// Sends the reply. The handler may go on afterwards.
    ///
    /// A reply fails if it is over the size limit, or is large while unsent replies fill the
    /// `message_budget`, and the caller gets the same error. A reply to a caller that has gone,
    /// or to a notification, is dropped.
    #[inline]
    pub fn reply<'p>(&mut self, reply: impl Into<Payload<'p>>) -> Result<()> {
        let (claim, reply) = (self.take_answer(Answer::Given)?, reply.into());
        match reply.into_small_slice() {
            Ok(bytes) => claim.reply_plainly(self.run.conn, bytes, self.is_error),
            Err(reply) => {
                claim.reply(self.run.conn, reply, Some(&self.run.accepted.message), self.is_error)
            }
        }
    }

    /// Sends a reply of `len` bytes that `fill` builds in place. They start as zeros.
    pub fn reply_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let settings = &self.run.conn.inner.settings;
        if len > settings.max_message_bytes {
            let error = crate::session::too_large("reply", len, settings.max_message_bytes);
            let failure = Failure::new(Verdict::ReplyTooLarge, &error.to_string());
            self.take_answer(Answer::Given)?.reject(self.run.conn, failure);
            return Err(error);
        }
        self.reply(Message::build(len, &settings.pool, fill)?)
    }

    /// Takes over the duty to answer, so that it can be done later and from any thread.
    pub fn responder(&mut self) -> Result<Responder> {
        let claim = *self.take_answer(Answer::HandedOver)?;
        claim.time(self.run.conn, Time::now(), false);
        Ok(Responder { claim, conn: Some(self.run.conn.clone()), is_error: false })
    }

    /// When the caller stops waiting, if it has set a deadline.
    pub fn deadline(&self) -> Option<Instant> {
        self.run.accepted.claim.deadline(self.run.conn)
    }

    /// Whether the caller has cancelled the call, has gone, or is past its deadline. A handler on a
    /// receiver thread learns of the first two when it yields.
    pub fn is_cancelled(&self) -> bool {
        self.run.answer.get() != Answer::Given
            && self.run.accepted.claim.is_cancelled(self.run.conn)
    }

    /// Short for [`sleep(duration).wait()`](crate::sleep).
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        self.run.wait(sleep_for(duration))
    }

    /// Short for [`yield_now().wait()`](crate::yield_now).
    pub fn yield_now(&self) -> Result<()> {
        self.run.wait(yield_now())
    }

    /// This receiver thread's value of type `T`, from the server builder's `thread_state`. It is an
    /// error if there is none, as on another executor.
    pub fn thread_state<T: Any>(&self) -> Result<Rc<T>> {
        self.run.states.and_then(ThreadStates::get).ok_or_else(|| {
            Error::invalid(format!(
                "this thread has no state of type {}",
                std::any::type_name::<T>()
            ))
        })
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Call({} from {})", self.run.accepted.claim.rpc, self.conn().peer_addr())
    }
}

/// The duty to answer a call, from [`Call::responder`]. Dropping it fails the call.
pub struct Responder {
    claim: Claim,
    /// `None` once answered. It does not keep the context, in which a responder may well be kept.
    conn: Option<Connection>,
    is_error: bool,
}

impl Responder {
    /// Like [`Call::reply`].
    pub fn reply<'p>(mut self, reply: impl Into<Payload<'p>>) -> Result<()> {
        self.conn
            .take()
            .map_or(Ok(()), |conn| self.claim.reply(&conn, reply.into(), None, self.is_error))
    }

    /// Fails the call, as a handler does by returning `error`. A [`Status`](crate::Status) will do.
    pub fn fail(mut self, error: impl Into<Error>) {
        self.conn.take().inspect(|conn| self.claim.fail(conn, &error.into()));
    }

    /// Like [`Call::set_reply_metadata`].
    pub fn set_reply_metadata(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        let set =
            |conn: &Connection| conn.set_reply_metadata(self.claim.ticket, key, value.as_ref());
        self.conn.as_ref().map_or(Ok(()), set)
    }

    /// Like [`Call::count_error`].
    #[doc(hidden)]
    pub fn count_error(&mut self) {
        self.is_error = true;
    }

    /// Like [`Call::deadline`].
    pub fn deadline(&self) -> Option<Instant> {
        self.claim.deadline(self.conn.as_ref()?)
    }

    /// Like [`Call::is_cancelled`].
    pub fn is_cancelled(&self) -> bool {
        self.conn.as_ref().is_some_and(|conn| self.claim.is_cancelled(conn))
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
