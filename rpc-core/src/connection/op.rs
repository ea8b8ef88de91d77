//! The one type of future that coverb returns.

use super::Method;
use super::engine::ConnectionInner;
use crate::error::{Error, Result};
use crate::event_loop::{Blocker, Handle, Parker, blocker, is_plain_thread, scope};
use crate::memory::{Message, Payload, Reuse, Reused, Spares};
use crate::session::{MAX_DETACHED, OpId, Output, cancelled, too_many_detached};
use crate::time::Time;
use crate::wire::Metadata;
use futures_lite::future::Boxed;
use parking_lot::Mutex;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker, ready};
use std::thread::LocalKey;
use std::time::Duration;

/// A poll with this waker is no wait. It is a static, since only one copy is sure to equal itself.
static LOOK: &Waker = Waker::noop();

/// An operation that has been submitted. Get its result with [`Op::wait`] or `.await`, under any
/// executor.
///
/// # Cancel safety
/// Dropping it cancels the operation. What has not left never does, and a handler that has
/// started sees that it was cancelled. One-sided work that is with the device may still take
/// effect at the peer. Its local memory is kept, and stays [busy](crate::Memory::settled), until the
/// device is done.
#[must_use = "dropping an operation cancels it; wait for it, await it or detach it"]
pub struct Op<T>(State<T>);

enum State<T> {
    Submitted(Submitted, Convert<T>),
    /// A future of several steps, and its first.
    Composed(Boxed<Result<T>>, Anchor),
    /// A future that reports its progress.
    Reporting(Boxed<Result<T>>, Reporter),
    /// A call of several steps, and what becomes of its reply.
    Decoding(Box<Op<Message>>, Convert<T>),
    /// A future whose value comes with the metadata of a reply.
    Labelling(Boxed<Result<(T, Metadata)>>, Anchor),
    Ready(Result<T>),
    Labelled(Box<(T, Metadata)>),
    Taken,
}

/// Where [`Op::on_progress`] leaves its callback for a future to call.
#[derive(Clone, Default)]
pub(crate) struct Reporter(Arc<Mutex<Option<Report>>>);

type Report = Box<dyn FnMut(u64) + Send>;

impl Reporter {
    pub fn report(&self, bytes: u64) {
        self.0.lock().iter_mut().for_each(|report| report(bytes));
    }
}

/// An operation's connection, and how to cancel it in good order.
#[derive(Clone, Default)]
struct Anchor {
    inner: Option<Arc<ConnectionInner>>,
    /// The step whose end cancels it.
    id: Option<OpId>,
    cancellation: Option<Cancellation>,
    /// A waiting thread may poll the connection, since it runs no code of the application's.
    drives: bool,
}

impl Anchor {
    fn on(inner: &Arc<ConnectionInner>, id: Option<OpId>) -> Anchor {
        Anchor { inner: Some(inner.clone()), id, cancellation: None, drives: inner.caller_driven }
    }
}

/// How [`Op::cancel`] reaches the current step of an operation of many.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    /// Whether the operation has been cancelled. It is polled right after that.
    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Waits for `step`, and passes a cancellation on to it.
    pub fn forward<T>(&self, mut step: Op<T>) -> impl Future<Output = Result<T>> + use<T> {
        let mut pending = Some(self.clone());
        poll_fn(move |context| {
            pending.take_if(|it| it.is_raised()).inspect(|_| step.cancel());
            Pin::new(&mut step).poll(context)
        })
    }

    /// Waits for `pause`, which is dropped on a cancellation.
    pub async fn interrupt<T>(&self, pause: impl Future<Output = Result<T>>) -> Result<T> {
        let raised =
            poll_fn(
                |_| if self.is_raised() { Poll::Ready(Err(cancelled())) } else { Poll::Pending },
            );
        futures_lite::future::or(raised, pause).await
    }
}

/// What decides about a call whose first attempt has failed.
pub trait RetryPolicy: Send + Sync {
    /// The rest of `call`, after `error`.
    fn retry(self: Arc<Self>, call: KeptCall, error: Error) -> Op<Message>;
    /// A first attempt has been detached. The result is dropped when that has ended.
    fn detached(self: Arc<Self>) -> Box<dyn Send + Sync>;
}

/// A call as it was first made.
pub struct KeptCall {
    /// What is called.
    pub method: Method,
    /// It does no harm if it runs more than once.
    pub idempotent: bool,
    /// The request.
    pub request: Payload<'static>,
    /// For all attempts together.
    pub deadline: Time,
    /// The id of the connection that the first attempt went to.
    pub connection: u64,
}

#[derive(Default)]
pub(super) struct Retry(pub Option<(Arc<dyn RetryPolicy>, KeptCall)>, Option<Box<dyn Send + Sync>>);

thread_local! {
    static SPARE_RETRIES: Spares<Retry> = const { Spares::new() };
}

impl Reuse for Retry {
    const SPARES: &'static LocalKey<Spares<Self>> = &SPARE_RETRIES;

    fn reset(&mut self) -> usize {
        (self.0, self.1) = (None, None);
        0
    }
}

impl Retry {
    #[cold]
    pub fn after(&mut self, error: Error) -> Op<Message> {
        let (policy, call) = self.0.take().expect("a call is retried once");
        policy.retry(call, error)
    }
}

/// An entry in a session's table. It travels in two registers.
struct Entry {
    inner: Arc<ConnectionInner>,
    /// Whoever voids the id takes it.
    id: Option<OpId>,
}

impl Drop for Entry {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(id) = self.id {
            abandon(&self.inner, id);
        }
    }
}

#[inline(never)]
fn abandon(inner: &ConnectionInner, id: OpId) {
    let result = inner.submit(|session, _| session.abandon(id));
    drop(result);
}

impl Entry {
    /// The result, if this thread may poll for it and a moment of that finds it.
    #[inline(never)]
    fn wait_briefly(mut self) -> Result<Result<Output>, Entry> {
        let polls = self.inner.caller_driven && is_plain_thread();
        let Some(result) = self.id.filter(|_| polls).and_then(|id| self.inner.wait_briefly(id))
        else {
            return Err(self);
        };
        self.id = None;
        Ok(result)
    }
}

struct Submitted {
    entry: Entry,
    retry: Option<Reused<Retry>>,
}

impl Submitted {
    /// If it is `shielded`, it runs to its end even in a cancelled handler.
    fn poll(&mut self, context: &Context<'_>, shielded: bool) -> Poll<Result<Output>> {
        // After a panic in a callback, the id may be another operation's by now.
        let Entry { inner, id: Some(id) } = &self.entry else { return Poll::Ready(Err(taken())) };
        let id = *id;
        if scope::is_shielded() {
            let is_detached = scope::is_detached();
            inner.submit(|session, _| {
                session.lift_deadline(id);
                is_detached.then(|| session.leave_unattended(id));
            });
            if let (true, Some(Retry(Some((policy, _)), token))) =
                (is_detached, self.retry.as_deref_mut())
            {
                token.get_or_insert_with(|| policy.clone().detached());
            }
        }
        let only_looks = context.waker().will_wake(LOOK);
        let mut result = match only_looks {
            true => inner.look_for(id),
            false => inner.poll_op(id, context.waker()),
        };
        if result.is_none()
            && !(shielded || only_looks)
            && let Some(error) = scope::interruption(Some(context.waker()))
        {
            result = inner.submit(|session, _| {
                session.fail(id, error);
                session.collect(id)
            });
        }
        self.entry.id = result.is_none().then_some(id);
        result.map_or(Poll::Pending, Poll::Ready)
    }
}

fn taken() -> Error {
    Error::invalid("the operation's result was taken already")
}

pub(crate) enum Convert<T> {
    Output(fn(Output) -> T),
    /// Of an operation that runs to its end even in a cancelled handler.
    Shielded(fn(Output) -> T),
    Reply(fn(Result<Message>) -> Result<T>),
}

impl<T> Clone for Convert<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Convert<T> {}

impl<T> Convert<T> {
    fn is_shielded(&self) -> bool {
        matches!(self, Convert::Shielded(_))
    }

    #[inline(always)]
    fn apply(&self, result: Result<Output>) -> Result<T> {
        match *self {
            Convert::Output(convert) | Convert::Shielded(convert) => result.map(convert),
            Convert::Reply(convert) => convert(result.map(|output| match output {
                Output::Reply(reply) => reply,
                _ => unreachable!("a call ends with a reply or an error"),
            })),
        }
    }
}

impl<T> Op<T> {
    #[inline]
    pub(crate) fn submitted(
        inner: &Arc<ConnectionInner>,
        id: Result<OpId>,
        convert: Convert<T>,
    ) -> Op<T> {
        Op(match id {
            Ok(id) => State::Submitted(
                Submitted { entry: Entry { inner: inner.clone(), id: Some(id) }, retry: None },
                convert,
            ),
            Err(error) => State::Ready(Err(error)),
        })
    }

    pub(crate) fn shielded(mut self) -> Op<T> {
        if let State::Submitted(_, convert) = &mut self.0
            && let Convert::Output(function) = *convert
        {
            *convert = Convert::Shielded(function);
        }
        self
    }

    /// An operation that has ended with `result`.
    #[doc(hidden)]
    #[inline]
    pub fn ready(result: Result<T>) -> Op<T> {
        Op(State::Ready(result))
    }

    #[doc(hidden)]
    pub fn from_future(future: impl Future<Output = Result<T>> + Send + 'static) -> Op<T> {
        Op(State::Composed(Box::pin(future), Anchor::default()))
    }

    /// An operation of several steps, of which the first is taken now.
    #[doc(hidden)]
    pub fn in_steps<F>(steps: impl FnOnce(Cancellation) -> F) -> Op<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let cancellation = Cancellation::default();
        let future = Box::pin(steps(cancellation.clone()));
        let anchor = Anchor { cancellation: Some(cancellation), ..Anchor::default() };
        let mut op = Op(State::Composed(future, anchor));
        op.has_ended();
        op
    }

    /// If this operation of several steps is detached, it counts against the limit of `inner`.
    pub(super) fn counted_on(mut self, inner: &Arc<ConnectionInner>) -> Op<T> {
        if let State::Composed(_, anchor) = &mut self.0 {
            anchor.inner = Some(inner.clone());
        }
        self
    }

    pub(crate) fn reporting<F>(start: impl FnOnce(Reporter) -> F) -> Op<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let reporter = Reporter::default();
        Op(State::Reporting(Box::pin(start(reporter.clone())), reporter))
    }

    /// Like [`Op::from_future`], where a thread that waits for it should poll `conn`.
    #[doc(hidden)]
    pub fn driving(
        conn: &super::Connection,
        future: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Op<T> {
        Op(State::Composed(Box::pin(future), Anchor::on(&conn.inner, None)))
    }

    /// An operation that waits for this one in `rest`, and is polled and cancelled as this one is.
    #[doc(hidden)]
    pub fn then<U, F>(self, rest: impl FnOnce(Op<T>) -> F) -> Op<U>
    where
        F: Future<Output = Result<U>> + Send + 'static,
    {
        let anchor = self.anchor();
        Op(State::Composed(Box::pin(rest(self)), anchor))
    }

    /// Like [`Op::then`], where `rest` also gives what [`Op::with_metadata`] returns.
    #[doc(hidden)]
    pub fn then_labelled<U, F>(self, rest: impl FnOnce(Op<T>) -> F) -> Op<U>
    where
        F: Future<Output = Result<(U, Metadata)>> + Send + 'static,
    {
        let anchor = self.anchor();
        Op(State::Labelling(Box::pin(rest(self)), anchor))
    }

    fn anchor(&self) -> Anchor {
        match &self.0 {
            State::Submitted(Submitted { entry, retry }, _) => {
                // Failing a first attempt would only bring about the next.
                Anchor::on(&entry.inner, entry.id.filter(|_| retry.is_none()))
            }
            State::Composed(_, anchor) | State::Labelling(_, anchor) => anchor.clone(),
            State::Decoding(call, _) => call.anchor(),
            _ => Anchor::default(),
        }
    }

    /// Waits for the result.
    ///
    /// In a handler or hook this suspends the coroutine, and its thread serves other calls. In a
    /// `may` coroutine it parks that. A plain thread polls the connection itself. In `async` code
    /// on a receiver thread it fails with [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock).
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        let state = match self.0 {
            State::Submitted(Submitted { entry, retry }, convert) => {
                match (entry.wait_briefly(), retry) {
                    (Ok(Err(error)), Some(mut retry)) => {
                        State::Decoding(retry.after(error).into(), convert)
                    }
                    (Ok(result), _) => return convert.apply(result),
                    (Err(entry), retry) => State::Submitted(Submitted { entry, retry }, convert),
                }
            }
            state => state,
        };
        Op(state).wait_long()
    }

    /// The same operation. A slow path that returns this leaves its caller free to keep the result of
    /// the fast one in registers. Copying it whole just after writing it would stall the processor.
    #[inline(always)]
    pub(super) fn moved_in_words(self) -> Op<T> {
        Op(match self.0 {
            State::Submitted(Submitted { entry, retry }, convert) => {
                State::Submitted(Submitted { entry, retry }, convert)
            }
            state => state,
        })
    }

    #[inline(never)]
    fn wait_long(mut self) -> Result<T> {
        let blocker = blocker().map_err(|error| error.having_run(true))?;
        let Anchor { inner, drives, .. } = self.anchor();
        match inner.filter(|_| drives && blocker == Blocker::Thread) {
            Some(inner) => inner.drive(Pin::<&mut Self>::new(&mut self), Time::NEVER, || {}),
            None => blocker.block_on(Pin::<&mut Self>::new(&mut self)),
        }
    }

    /// Like [`Op::wait`] on a plain thread, for one that has signals to look after. It gives up
    /// after `most`, and the operation goes on. `after_spin` runs between polls of the link.
    #[doc(hidden)]
    pub fn wait_at_most(&mut self, most: Duration, after_spin: fn()) -> Poll<Result<T>> {
        let until = Time::now().after(most);
        let Anchor { inner, drives, .. } = self.anchor();
        let mut poll = |context: &mut Context<'_>| match Pin::new(&mut *self).poll(context) {
            Poll::Pending if Time::now() < until => Poll::Pending,
            outcome => Poll::Ready(outcome),
        };
        match inner.filter(|_| drives) {
            Some(inner) => inner.drive(std::pin::pin!(poll_fn(poll)), until, after_spin),
            None => Parker::with(|parker| {
                loop {
                    if let Poll::Ready(outcome) = poll(&mut Context::from_waker(&parker.waker)) {
                        return outcome;
                    }
                    parker.park(until);
                    parker.take_wake();
                }
            }),
        }
    }

    /// Whether the operation has ended, so that waiting for it would return at once.
    pub fn has_ended(&mut self) -> bool {
        let mut metadata = Metadata::new();
        if !self.holds_its_end()
            && let Poll::Ready(result) =
                self.poll_labelled(&mut Context::from_waker(LOOK), |it| metadata = it.clone())
        {
            self.0 = match result {
                Ok(value) if !metadata.is_empty() => State::Labelled((value, metadata).into()),
                result => State::Ready(result),
            };
        }
        self.holds_its_end()
    }

    fn holds_its_end(&self) -> bool {
        matches!(self.0, State::Ready(_) | State::Labelled(_) | State::Taken)
    }

    /// Cancels the operation, unless it has ended. Unlike dropping it, this leaves a result to wait
    /// for, which says whether it may have run and gives back what it borrowed.
    pub fn cancel(&mut self) {
        match self.anchor() {
            Anchor { inner: Some(inner), id: Some(id), .. } => {
                inner.submit(|session, _| session.fail(id, cancelled()))
            }
            Anchor { cancellation: Some(cancellation), .. } => {
                cancellation.0.store(true, Ordering::Relaxed);
                self.has_ended();
            }
            _ if self.holds_its_end() => {}
            _ => self.0 = State::Ready(Err(cancelled().having_run(true))),
        }
    }
}

impl<T: Send + 'static> Op<T> {
    /// Lets the operation run on with nobody waiting for its result.
    ///
    /// It keeps its connection's timeout, and is free of the deadline and the cancellation of the
    /// call whose handler started it. If a notification or write fails later, the connection's
    /// [`close`](super::Connection::close) reports that.
    ///
    /// This fails if the operation has failed already. It also fails, and cancels the operation,
    /// if 4,096 detached ones are unfinished on the connection.
    pub fn detach(mut self) -> Result<()> {
        let counter = self.anchor().inner;
        match std::mem::replace(&mut self.0, State::Taken) {
            State::Submitted(Submitted { mut entry, retry: None }, _) => {
                let id = entry.id.take().ok_or_else(taken)?;
                entry.inner.submit(|session, _| session.detach(id))
            }
            State::Ready(result) => result.map(drop),
            State::Labelled(..) | State::Taken => Ok(()),
            steps => {
                let mut steps = Op(steps);
                let mut poll = move |context: &mut Context<'_>| {
                    scope::enter_anywhere(&scope::Detached, || Pin::new(&mut steps).poll(context))
                };
                // Its first step must lose the inherited deadline before that passes.
                if let Poll::Ready(result) = poll(&mut Context::from_waker(LOOK)) {
                    return result.map(drop);
                }
                let background = Handle::background()?;
                let one_more = |count| (count < MAX_DETACHED).then_some(count + 1);
                if let Some(inner) = &counter {
                    let counted =
                        inner.detached.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more);
                    counted.map_err(|_| too_many_detached().having_run(true))?;
                }
                let task = async move {
                    drop(poll_fn(poll).await);
                    counter.inspect(|inner| _ = inner.detached.fetch_sub(1, Ordering::Relaxed));
                };
                background.run(|event_loop| event_loop.spawn(task));
                Ok(())
            }
        }
    }

    /// Cancels the operation, and ends once it can have no further effect. For a transfer that is
    /// when no byte of it can land at either end, so that its pages can be given out again.
    ///
    /// A peer that does not answer within the silence limit loses the connection. Bytes that have
    /// been sent to it may then still land there, and this fails. So does the abort of a call that
    /// may have started.
    pub fn abort(mut self) -> Op<()> {
        self.start_to_abort();
        self.then(|op| async {
            match op.await {
                Err(error) if !error.has_stopped() => {
                    Err(error.context("the abort is not confirmed"))
                }
                _ => Ok(()),
            }
        })
    }

    /// Like [`Op::abort`], and leaves the operation's own result to wait for.
    #[doc(hidden)]
    pub fn start_to_abort(&mut self) {
        match self.anchor() {
            Anchor { inner: Some(inner), id: Some(id), .. } => {
                inner.submit(|session, _| session.abort(id))
            }
            _ => self.cancel(),
        }
    }

    /// For a typed call: its result, with the metadata of its reply. Other operations have none,
    /// and a [`Message`] holds its own.
    pub fn with_metadata(self) -> Op<(T, Metadata)> {
        self.then(|mut op| {
            poll_fn(move |context| {
                let mut metadata = Metadata::new();
                op.poll_labelled(context, |it| metadata = it.clone()).map_ok(|it| (it, metadata))
            })
        })
    }

    /// For a one-sided transfer, or a stream's posted read or write: calls `report` with the bytes
    /// known to be done, as that grows. It runs in whoever waits for the operation. Other
    /// operations report nothing.
    pub fn on_progress(self, mut report: impl FnMut(u64) + Send + 'static) -> Op<T> {
        if let State::Reporting(_, reporter) = &self.0 {
            *reporter.0.lock() = Some(Box::new(report));
            return self;
        }
        let Anchor { inner: Some(inner), id: Some(id), .. } = self.anchor() else { return self };
        let State::Submitted(mut submitted, convert @ Convert::Output(_)) = self.0 else {
            return self;
        };
        let mut reported = 0;
        let future = poll_fn(move |context| {
            let poll = submitted.poll(context, false);
            let done = match &poll {
                Poll::Pending => submitted.entry.inner.with(|engine| engine.session.progress(id)),
                Poll::Ready(Ok(Output::Transfer(transfer))) => Some(transfer.done_bytes),
                Poll::Ready(result) => result.as_ref().err().map(Error::bytes_done),
            };
            if let Some(done) = done.filter(|&done| done > reported) {
                reported = done;
                report(done);
            }
            poll.map(|result| convert.apply(result))
        });
        Op(State::Composed(
            Box::pin(future),
            Anchor { drives: false, ..Anchor::on(&inner, Some(id)) },
        ))
    }
}

impl Op<()> {
    /// An operation without a value.
    pub(crate) fn signal(inner: &Arc<ConnectionInner>, id: OpId) -> Op<()> {
        Op::submitted(inner, Ok(id), Convert::Output(drop))
    }
}

impl Op<Message> {
    #[inline]
    pub(super) fn retrying(mut self, mut retry: Reused<Retry>) -> Op<Message> {
        match self.0 {
            State::Submitted(ref mut submitted, _) => submitted.retry = Some(retry),
            State::Ready(Err(error)) => return retry.after(error),
            _ => {}
        }
        self
    }

    /// The same call with its result passed through `decode`, at no further cost.
    #[doc(hidden)]
    #[inline]
    pub fn decoded<U: 'static>(self, decode: fn(Result<Message>) -> Result<U>) -> Op<U> {
        match self.0 {
            State::Submitted(submitted, _) => {
                Op(State::Submitted(submitted, Convert::Reply(decode)))
            }
            State::Ready(Err(error)) => Op::ready(decode(Err(error))),
            state => Op(State::Decoding(Op(state).into(), Convert::Reply(decode))),
        }
    }
}

impl<T> Unpin for Op<T> {}

impl<T> Future for Op<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.poll_labelled(context, |_| {})
    }
}

impl<T> Op<T> {
    /// Gives `label` the metadata of the reply, if the result comes from one.
    #[inline]
    fn poll_labelled(
        &mut self,
        context: &mut Context<'_>,
        label: impl FnOnce(&Metadata),
    ) -> Poll<Result<T>> {
        let poll = match &mut self.0 {
            State::Submitted(submitted, convert) => {
                match (ready!(submitted.poll(context, convert.is_shielded())), &mut submitted.retry)
                {
                    (Err(error), Some(retry)) => {
                        self.0 = State::Decoding(retry.after(error).into(), *convert);
                        return self.poll_labelled(context, label);
                    }
                    (result, _) => {
                        if let Ok(Output::Reply(reply)) = &result {
                            label(reply.metadata());
                        }
                        Poll::Ready(convert.apply(result))
                    }
                }
            }
            State::Decoding(rest, convert) => Pin::new(rest).poll(context).map(|reply| {
                convert.apply(reply.inspect(|it| label(it.metadata())).map(Output::Reply))
            }),
            State::Composed(future, _) | State::Reporting(future, _) => {
                future.as_mut().poll(context)
            }
            State::Labelling(future, _) => {
                future.as_mut().poll(context).map_ok(|(value, metadata)| {
                    label(&metadata);
                    value
                })
            }
            state => match std::mem::replace(state, State::Taken) {
                State::Ready(result) => Poll::Ready(result),
                State::Labelled(labelled) => {
                    label(&labelled.1);
                    Poll::Ready(Ok(labelled.0))
                }
                _ => Poll::Ready(Err(taken())),
            },
        };
        if poll.is_ready() {
            self.0 = State::Taken;
        }
        poll
    }
}

impl<T> fmt::Debug for Op<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Op").finish_non_exhaustive()
    }
}
