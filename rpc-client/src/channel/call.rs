//! One call through a channel: its attempts, and which failures allow another.

use super::backoff::Backoff;
use super::choice::Choice;
use super::endpoints::{Endpoints, PickRequest, Purpose};
use super::health::Ending;
use super::upkeep::supervise;
use crate::client::Client;
use crate::closing::{Closing, closed};
use coverb_core::event_loop::{Handle, sleep_until};
use coverb_core::settings::Settings;
use coverb_core::{Connection, Error, ErrorKind, Metadata, Op, Result, Time, yield_now};
use futures_lite::future::or;
use parking_lot::Mutex;
use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::sync::{Arc, Once};
use std::task::{Context, Poll, ready};
use std::time::Duration;

/// What only the handles and their calls hold, so that the channel closes with the last of them.
pub(super) struct Owner {
    /// Until the channel starts or closes, so that a closed channel keeps no client's threads.
    pub client: Mutex<Option<Client>>,
    /// The client's, which decide what addresses it takes.
    pub settings: Settings,
    pub all: Arc<Endpoints>,
    /// The background loop. A receiver thread could end before the channel does.
    pub home: Handle,
    pub started: Once,
    pub closing: Closing,
    /// The connections that a close has taken, for which a later one waits too.
    pub closed: Mutex<Vec<Connection>>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.closing.check_process().is_ok() {
            self.all.close();
        }
    }
}

impl Owner {
    /// The endpoints, with their tasks at work.
    pub fn endpoints(&self) -> &Endpoints {
        self.started.call_once(|| {
            let Some(client) = self.client.lock().take() else { return };
            let all = self.all.clone();
            all.start();
            self.home
                .run(|event_loop| event_loop.spawn(supervise(event_loop.clone(), client, all)));
        });
        &self.all
    }
}

pub(super) struct CallOptions {
    /// For all attempts together.
    pub timeout: Option<Duration>,
    pub idempotent: bool,
    /// Two attempts may be in flight at once.
    pub hedges: bool,
    pub key: Option<u64>,
    pub metadata: Metadata,
}

impl CallOptions {
    fn first_request(&self) -> PickRequest<'static> {
        PickRequest { key: self.key, purpose: Purpose::First, tried: &[] }
    }
}

pub(super) struct Attempt<T> {
    op: Op<T>,
    choice: Choice,
    timeout: Option<Duration>,
}

impl<T> Attempt<T> {
    /// The first attempt of a call, if a connection is up. `start` makes it.
    #[inline]
    pub fn first(
        owner: &Owner,
        call_options: &CallOptions,
        start: impl FnOnce(&Connection) -> Op<T>,
    ) -> Result<Option<Attempt<T>>> {
        owner.closing.check()?;
        let choice = owner.endpoints().pick(call_options.first_request())?;
        Ok(choice.map(|choice| {
            Attempt::new(&owner.all, call_options, (choice, call_options.timeout), start)
        }))
    }

    #[inline]
    fn new(
        all: &Endpoints,
        call_options: &CallOptions,
        (choice, time_left): (Choice, Option<Duration>),
        start: impl FnOnce(&Connection) -> Op<T>,
    ) -> Attempt<T> {
        let (conn, timeout) =
            (choice.conn(), time_left.into_iter().chain(all.options.attempt_timeout).min());
        let op = match conn.timeout() == timeout && call_options.metadata.is_empty() {
            true => start(conn),
            false => {
                start(&conn.with_timeout(timeout).with_metadata(call_options.metadata.clone()))
            }
        };
        Attempt { op, choice, timeout }
    }

    /// Polls the operation, and reports how it ends.
    fn poll(&mut self, all: &Endpoints, context: &mut Context<'_>) -> Poll<Result<T>> {
        let outcome = ready!(Pin::new(&mut self.op).poll(context));
        self.choice.end(outcome.as_ref().err().map_or(Ending::Answered, |error| {
            all.check(self.choice.conn());
            self.choice.ending_of(error, self.timeout, all.options.attempt_timeout)
        }));
        Poll::Ready(outcome)
    }
}

impl<T> Drop for Attempt<T> {
    /// A result that has come and was not collected is not one that the server withheld.
    fn drop(&mut self) {
        if !std::thread::panicking() && self.choice.is_open() && self.op.has_ended() {
            self.choice.end(Ending::Inconclusive);
        }
    }
}

pub(super) struct Call<S> {
    owner: Arc<Owner>,
    call_options: CallOptions,
    deadline: Time,
    start: S,
    backoff: Backoff,
    /// The connection of each attempt so far.
    tried: Vec<u64>,
    /// The failure of the latest attempt that may have run.
    maybe_run: Option<Error>,
}

/// Whether `error` speaks against the server, and not against the call.
fn is_the_servers_fault(error: &Error) -> bool {
    use ErrorKind::{DeadlineExceeded, Handler, Overloaded, Unavailable};
    matches!(error.kind(), DeadlineExceeded | Handler | Overloaded | Unavailable)
}

impl<T: Send + 'static, S: Fn(&Connection) -> Op<T> + Send + Sync + 'static> Call<S> {
    /// `start` makes one attempt.
    #[inline]
    pub fn begin(
        owner: Arc<Owner>,
        call_options: CallOptions,
        mut first: Option<Attempt<T>>,
        start: S,
    ) -> Op<T> {
        let began = first.as_ref().map_or_else(Time::now, |it| it.choice.started());
        let hedges = call_options.hedges && owner.all.options.hedge_after.is_some();
        let waits = first.is_none();
        let mut op = Op::new(async move {
            let mut failure = None;
            // Most calls end here, and so never need the room that further attempts take.
            if let Some(attempt) = first.as_mut().filter(|_| !hedges) {
                match owner.closing.detached.track(poll_fn(|it| attempt.poll(&owner.all, it))).await
                {
                    Ok(value) => return Ok(value),
                    Err(error) => failure = Some(error),
                }
            }
            let (detached, backoff) = (owner.closing.detached.clone(), owner.all.options.backoff);
            let deadline = call_options.timeout.map_or(Time::NEVER, |timeout| began.after(timeout));
            let call = Call {
                owner,
                call_options,
                deadline,
                start,
                backoff,
                tried: Vec::new(),
                maybe_run: None,
            };
            detached.track(Box::pin(call.finish(first, failure))).await
        });
        // It takes its place among those that wait for a connection, or is refused, at once.
        waits.then(|| op.has_ended());
        op
    }

    /// Goes on from the `first` attempt, which may have ended in `failure`.
    async fn finish(mut self, first: Option<Attempt<T>>, failure: Option<Error>) -> Result<T> {
        let result = self.persist(first, failure).await;
        // The last failure must not claim that nothing ran if an earlier attempt may have.
        result.map_err(|last| match self.maybe_run {
            Some(maybe_run) if !last.may_have_run() => {
                maybe_run.context(format_args!("{last}; an earlier attempt may have run"))
            }
            _ => last,
        })
    }

    async fn persist(&mut self, first: Option<Attempt<T>>, failure: Option<Error>) -> Result<T> {
        self.tried.extend(first.as_ref().map(|it| it.choice.conn().id()));
        let mut outcome = match (first.filter(|_| failure.is_none()), failure) {
            (_, Some(error)) => Err(error),
            (Some(attempt), _) => self.race(attempt).await,
            (None, _) => {
                let choice = self.wait_for(self.call_options.first_request(), false).await?;
                let attempt = self.attempt(choice.ok_or_else(closed)?);
                self.race(attempt).await
            }
        };
        loop {
            let error = match outcome {
                Err(error) if self.has_attempts() && self.may_repeat(&error) => error,
                last => return last,
            };
            let adds_load = is_the_servers_fault(&error);
            if adds_load && !self.owner.all.may_add_load() {
                return Err(error.context("the channel's retry budget is spent"));
            }
            // This fails if the call has been cancelled, or the handler that makes it.
            if yield_now().await.is_err() {
                return Err(error);
            }
            let (kind, has_run, mut error) = (error.kind(), error.may_have_run(), Some(error));
            if has_run {
                self.maybe_run = error.take();
            }
            outcome = match self.next_connection(kind).await? {
                Some(choice) => {
                    let attempt = self.attempt(choice);
                    self.race(attempt).await
                }
                None => {
                    return Err(error
                        .or_else(|| self.maybe_run.take())
                        .expect("one has the failure"));
                }
            };
        }
    }

    fn has_attempts(&self) -> bool {
        self.tried.len() < self.owner.all.options.max_attempts as usize
    }

    /// Failures that another attempt would only repeat, such as a handler's, are final.
    fn may_repeat(&self, error: &Error) -> bool {
        use ErrorKind::*;
        let is_passing = match error.kind() {
            // A server that closes the connection cancels its calls.
            Closed | ShuttingDown | Overloaded | Unavailable | UnknownRpc | Cancelled => true,
            DeadlineExceeded => {
                self.owner.all.options.attempt_timeout.is_some() && Time::now() < self.deadline
            }
            _ => false,
        };
        is_passing && (self.call_options.idempotent || !error.may_have_run())
    }

    fn attempt(&mut self, choice: Choice) -> Attempt<T> {
        self.tried.push(choice.conn().id());
        Attempt::new(
            &self.owner.all,
            &self.call_options,
            (choice, self.deadline.left()),
            &self.start,
        )
    }

    /// Makes an attempt, and while that has not ended, hedges it with others.
    async fn race(&mut self, first: Attempt<T>) -> Result<T> {
        let hedge_after = self.owner.all.options.hedge_after.filter(|_| self.call_options.hedges);
        let (mut running, mut delay, mut change) = (vec![first], hedge_after, None);
        loop {
            let due = delay.filter(|_| self.has_attempts()).map(|it| Time::now().after(it));
            let time_is_up = async {
                match due {
                    Some(due) if sleep_until(due, false).await.is_ok() => None,
                    _ => pending().await,
                }
            };
            let servers_have_changed = async {
                match change.take() {
                    Some(change) => change.await,
                    None => pending().await,
                }
                None
            };
            let hedge_is_due = or(time_is_up, servers_have_changed);
            let first_to_end = poll_fn(|context| {
                let mut polls =
                    running.iter_mut().map(|it| it.poll(&self.owner.all, context)).enumerate();
                polls
                    .find(|it| it.1.is_ready())
                    .map_or(Poll::Pending, |(at, poll)| poll.map(|it| Some((at, it))))
            });
            let Some((at, outcome)) = or(first_to_end, hedge_is_due).await else {
                let request = PickRequest {
                    key: self.call_options.key,
                    tried: &self.tried,
                    purpose: Purpose::Hedge,
                };
                let next_change = self.owner.all.next_change();
                (delay, change) = match self.owner.all.pick(request).ok().flatten() {
                    Some(choice) => {
                        running.push(self.attempt(choice));
                        (hedge_after, None)
                    }
                    // Nothing announces that a server is restored or the budget refilled, so the call
                    // still looks again, but ever less often.
                    None => (delay.map(|it| it.saturating_mul(2)), Some(next_change)),
                };
                continue;
            };
            running.remove(at);
            match outcome {
                Err(error)
                    if !running.is_empty()
                        && (self.may_repeat(&error) || is_the_servers_fault(&error)) =>
                {
                    self.maybe_run =
                        Some(error).filter(Error::may_have_run).or(self.maybe_run.take());
                }
                outcome => {
                    // Those that started earlier and have lost are slow.
                    let (earlier, later) = running.split_at_mut(at);
                    earlier.iter_mut().for_each(|it| it.choice.end(Ending::Failed));
                    later.iter_mut().for_each(|it| it.choice.end(Ending::Inconclusive));
                    return outcome.map_err(|error| {
                        let has_run = error.may_have_run() || !running.is_empty();
                        error.having_run(has_run)
                    });
                }
            }
        }
    }

    fn wait_for<'a>(
        &'a self,
        request: PickRequest<'a>,
        gives_up: bool,
    ) -> impl Future<Output = Result<Option<Choice>>> + Send + 'a {
        let (all, deadline) = (&*self.owner.all, self.deadline);
        // A close waits for detached calls, but not for a server that is down.
        all.wait_for(request, deadline, move || {
            (gives_up || self.owner.closing.has_begun()) && !all.expects_more()
        })
    }

    /// Another connection at once, if there is one. One that has been tried gets time to recover.
    async fn next_connection(&mut self, why: ErrorKind) -> Result<Option<Choice>> {
        let any = PickRequest { key: self.call_options.key, ..PickRequest::default() };
        let untried = PickRequest { tried: &self.tried, ..any };
        if why == ErrorKind::UnknownRpc {
            return self.wait_for(untried, true).await;
        }
        if let choice @ Some(_) = self.owner.all.pick(untried)? {
            return Ok(choice);
        }
        if matches!(why, ErrorKind::Overloaded | ErrorKind::Unavailable | ErrorKind::Cancelled) {
            let resume = Time::now().after(self.backoff.next_pause()).min(self.deadline);
            sleep_until(resume, false).await?;
        }
        self.wait_for(any, false).await
    }
}
