//! One call through a channel: its attempts, and which failures allow another.

use super::backoff::Backoff;
use super::choice::Choice;
use super::detached::Detached;
use super::endpoints::{Endpoints, Purpose, Wish};
use super::health::Ending;
use super::upkeep::supervise;
use crate::client::Client;
use coverb_core::event_loop::{Handle, sleep_until};
use coverb_core::{
    Cancellation, Connection, Error, ErrorKind, Metadata, Op, Result, Time, yield_now,
};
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
    pub all: Arc<Endpoints>,
    /// The background loop. A receiver thread could end before the channel does.
    pub home: Handle,
    pub started: Once,
    pub detached: Arc<Detached>,
    /// The connections that a close has taken, for which a later one waits too.
    pub closing: Mutex<Vec<Connection>>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.all.close();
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

pub(super) struct Terms {
    /// For all attempts together.
    pub deadline: Time,
    pub idempotent: bool,
    /// Two attempts may be in flight at once.
    pub hedges: bool,
    pub key: Option<u64>,
    pub metadata: Metadata,
}

struct Attempt<T> {
    op: Op<T>,
    choice: Choice,
    timeout: Option<Duration>,
    /// Until it has been passed on to `op`.
    cancellation: Option<Cancellation>,
}

impl<T> Attempt<T> {
    /// Polls the operation, and reports how it ends.
    fn poll(&mut self, all: &Endpoints, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.cancellation.take_if(|it| it.is_raised()).inspect(|_| self.op.cancel());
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
        if !std::thread::panicking() && self.op.has_ended() {
            self.choice.end(Ending::Inconclusive);
        }
    }
}

pub(super) struct Call<S> {
    owner: Arc<Owner>,
    terms: Terms,
    start: S,
    cancellation: Cancellation,
    backoff: Backoff,
    /// The connection of each attempt so far.
    tried: Vec<u64>,
    /// The failure of the latest attempt that may have run.
    doubt: Option<Error>,
}

/// Whether `error` speaks against the server, and not against the call.
fn is_the_servers_fault(error: &Error) -> bool {
    use ErrorKind::{DeadlineExceeded, Handler, Overloaded, Unavailable};
    matches!(error.kind(), DeadlineExceeded | Handler | Overloaded | Unavailable)
}

impl<T: Send + 'static, S: Fn(&Connection) -> Op<T> + Send + Sync + 'static> Call<S> {
    /// `start` makes one attempt.
    pub fn begin(owner: Arc<Owner>, terms: Terms, start: S) -> Op<T> {
        Op::in_steps(|cancellation| async move {
            let (backoff, detached) = (owner.all.options.backoff, owner.detached.clone());
            let mut call =
                Call { owner, terms, start, cancellation, backoff, tried: Vec::new(), doubt: None };
            let result = detached.watch(call.persist()).await;
            // The last failure must not claim that nothing ran if an earlier attempt may have.
            result.map_err(|last| match call.doubt {
                Some(doubt) if !last.may_have_run() => {
                    doubt.context(format_args!("{last}; an earlier attempt may have run"))
                }
                _ => last,
            })
        })
    }

    async fn persist(&mut self) -> Result<T> {
        let wish = Wish { key: self.terms.key, purpose: Purpose::First, tried: &[] };
        let choice = self.wait_for(wish, false).await?;
        let mut outcome = self.race(choice.expect("the wait does not give up")).await;
        loop {
            let error = match outcome {
                Err(error) if self.has_attempts() && self.may_repeat(&error) => error,
                last => return last,
            };
            let adds_load = is_the_servers_fault(&error);
            if adds_load && !self.owner.all.may_add_load() {
                return Err(error.context("the channel's retry budget is spent"));
            }
            let (kind, has_run, mut error) = (error.kind(), error.may_have_run(), Some(error));
            if has_run {
                self.doubt = error.take();
            }
            // This fails if it was the handler that makes this call that was cancelled.
            self.cancellation.interrupt(yield_now()).await?;
            outcome = match self.next_connection(kind).await? {
                Some(choice) => self.race(choice).await,
                None => {
                    return Err(error.or_else(|| self.doubt.take()).expect("one has the failure"));
                }
            };
        }
    }

    fn has_attempts(&self) -> bool {
        self.tried.len() < self.owner.all.options.max_attempts as usize
            && !self.cancellation.is_raised()
    }

    /// Failures that another attempt would only repeat, such as a handler's, are final.
    fn may_repeat(&self, error: &Error) -> bool {
        use ErrorKind::*;
        let is_passing = match error.kind() {
            // A server that closes the connection cancels its calls.
            Closed | ShuttingDown | Overloaded | Unavailable | UnknownRpc | Cancelled => true,
            DeadlineExceeded => {
                self.owner.all.options.attempt_timeout.is_some()
                    && Time::now() < self.terms.deadline
            }
            _ => false,
        };
        is_passing && (self.terms.idempotent || !error.may_have_run())
    }

    fn attempt(&mut self, choice: Choice) -> Attempt<T> {
        self.tried.push(choice.conn().id());
        let limits = [self.terms.deadline.left(), self.owner.all.options.attempt_timeout];
        let timeout = limits.into_iter().flatten().min();
        let limited = choice.conn().with_timeout(timeout).for_attempts();
        let op = (self.start)(&limited.with_metadata(self.terms.metadata.clone()));
        Attempt { op, choice, timeout, cancellation: Some(self.cancellation.clone()) }
    }

    /// Makes an attempt, and while that has not ended, hedges it with others.
    async fn race(&mut self, first: Choice) -> Result<T> {
        let mut running = vec![self.attempt(first)];
        loop {
            let delay = self
                .owner
                .all
                .options
                .hedge_after
                .filter(|_| self.terms.hedges && self.has_attempts());
            let hedge_is_due = async {
                match delay {
                    Some(delay) if sleep_until(Time::now().after(delay), false).await.is_ok() => {
                        None
                    }
                    _ => pending().await,
                }
            };
            let first_to_end = poll_fn(|context| {
                let mut polls =
                    running.iter_mut().map(|it| it.poll(&self.owner.all, context)).enumerate();
                polls
                    .find(|it| it.1.is_ready())
                    .map_or(Poll::Pending, |(at, poll)| poll.map(|it| Some((at, it))))
            });
            let Some((at, outcome)) = or(first_to_end, hedge_is_due).await else {
                let wish =
                    Wish { key: self.terms.key, tried: &self.tried, purpose: Purpose::Hedge };
                let choice = self.owner.all.pick(wish).ok().flatten();
                running.extend(choice.map(|choice| self.attempt(choice)));
                continue;
            };
            running.remove(at);
            match outcome {
                Err(error)
                    if !running.is_empty()
                        && (self.may_repeat(&error) || is_the_servers_fault(&error)) =>
                {
                    self.doubt = Some(error).filter(Error::may_have_run).or(self.doubt.take());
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
        wish: Wish<'a>,
        gives_up: bool,
    ) -> impl Future<Output = Result<Option<Choice>>> + Send + 'a {
        let (all, deadline) = (&*self.owner.all, self.terms.deadline);
        self.cancellation
            .interrupt(all.wait_for(wish, deadline, move || gives_up && !all.expects_more()))
    }

    /// Another connection at once, if there is one. One that has been tried gets time to recover.
    async fn next_connection(&mut self, why: ErrorKind) -> Result<Option<Choice>> {
        let any = Wish { key: self.terms.key, ..Wish::default() };
        let untried = Wish { tried: &self.tried, ..any };
        if why == ErrorKind::UnknownRpc {
            return self.wait_for(untried, true).await;
        }
        if let choice @ Some(_) = self.owner.all.pick(untried)? {
            return Ok(choice);
        }
        if matches!(why, ErrorKind::Overloaded | ErrorKind::Unavailable | ErrorKind::Cancelled) {
            let resume = Time::now().after(self.backoff.next_pause()).min(self.terms.deadline);
            self.cancellation.interrupt(sleep_until(resume, false)).await?;
        }
        self.wait_for(any, false).await
    }
}
