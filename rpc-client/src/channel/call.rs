//! One call through a channel: its attempts, and which failures allow another.

use super::backoff::Backoff;
use super::endpoints::{Endpoints, Pick};
use super::reconnect;
use super::shared::Shared;
use coverb_core::event_loop::{Handle, sleep_until};
use coverb_core::{
    Connection, Error, ErrorKind, KeptCall, Message, Op, Payload, Result, RetryPolicy, Time,
    yield_now,
};
use std::sync::{Arc, Once};
use std::time::Duration;

/// What only the handles and their calls hold, so that the channel closes with the last of them.
pub(super) struct Owner {
    pub shared: Arc<Shared>,
    /// The background loop. A receiver thread could end before the channel does.
    pub home: Handle,
    pub started: Once,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.endpoints.close();
    }
}

pub(super) fn deadline(timeout: Option<Duration>) -> Time {
    timeout.map_or(Time::NEVER, |timeout| Time::now().after(timeout))
}

impl Owner {
    /// The endpoints, with their tasks at work.
    pub fn endpoints(&self) -> &Arc<Endpoints> {
        self.started.call_once(|| {
            let (count, shared) = (self.shared.endpoints.start(), self.shared.clone());
            self.home.run(move |event_loop| {
                (0..count)
                    .for_each(|index| event_loop.spawn(reconnect::keep(shared.clone(), index)));
            });
        });
        &self.shared.endpoints
    }

    pub fn call(
        self: &Arc<Self>,
        (id, idempotent): (u32, bool),
        request: Payload<'_>,
        timeout: Option<Duration>,
    ) -> Op<Message> {
        let waiting = match self.endpoints().pick_or_queue() {
            Ok(Pick::Ready(conn)) => {
                return conn.call_with_retry((id, idempotent), request, timeout, self.clone());
            }
            Ok(waiting) => waiting,
            Err(error) => return Op::ready(Err(error)),
        };
        let (request, deadline) = (request.into_owned(), deadline(timeout));
        let mut call =
            Call::new(self.clone(), KeptCall { id, idempotent, request, deadline, connection: 0 });
        Op::from_future(async move {
            let first = call.attempt(&*waiting.connection(deadline).await?);
            match first.await {
                Err(error) => call.persist(error).await,
                reply => reply,
            }
        })
    }
}

impl RetryPolicy for Owner {
    fn retry(self: Arc<Self>, call: KeptCall, error: Error) -> Op<Message> {
        Op::from_future(Call::new(self, call).persist(error))
    }
}

struct Call {
    owner: Arc<Owner>,
    /// Its connection is that of the latest attempt.
    kept: KeptCall,
    backoff: Backoff,
    /// The failure of the latest attempt that may have run.
    doubt: Option<Error>,
}

impl Call {
    fn new(owner: Arc<Owner>, kept: KeptCall) -> Call {
        Call { backoff: owner.shared.options.backoff, owner, kept, doubt: None }
    }

    /// Failures that another attempt would only repeat, such as a handler's, are final.
    fn may_repeat(&self, error: &Error) -> bool {
        use ErrorKind::{Cancelled, Closed, Overloaded, ShuttingDown};
        // A server cancels the calls that outlast its drain timeout.
        matches!(error.kind(), Closed | ShuttingDown | Overloaded | Cancelled)
            && (self.kept.idempotent || !error.may_have_run())
    }

    fn attempt(&mut self, conn: &Connection) -> Op<Message> {
        self.kept.connection = conn.id();
        conn.with_timeout(self.kept.deadline.left()).call(self.kept.id, self.kept.request.clone())
    }

    async fn persist(mut self, first: Error) -> Result<Message> {
        let result = self.repeat(first).await;
        // The last failure must not claim that nothing ran if an earlier attempt may have.
        result.map_err(|last| match self.doubt {
            Some(doubt) if !last.may_have_run() => {
                doubt.context(format_args!("{last}; an earlier attempt may have run"))
            }
            _ => last,
        })
    }

    async fn repeat(&mut self, mut error: Error) -> Result<Message> {
        for attempts_left in (0..self.owner.shared.options.max_attempts).rev() {
            let kind = error.kind();
            self.owner.endpoints().check(self.kept.connection);
            if attempts_left == 0 || !self.may_repeat(&error) {
                break;
            }
            if error.may_have_run() {
                self.doubt = Some(error);
            }
            // This fails if it was the handler that makes this call that was cancelled.
            yield_now().await?;
            let next = self.next_connection(kind).await?;
            error = match self.attempt(&next).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
        }
        Err(error)
    }

    /// Another connection at once, if there is one. The same one gets time to recover.
    async fn next_connection(&mut self, why: ErrorKind) -> Result<Arc<Connection>> {
        let (endpoints, deadline) = (self.owner.endpoints(), self.kept.deadline);
        if let Some(other) = endpoints.pick(Some(self.kept.connection))? {
            return Ok(other);
        }
        if matches!(why, ErrorKind::Overloaded | ErrorKind::Cancelled) {
            let resume = Time::now().after(self.backoff.next_pause());
            sleep_until(resume.min(deadline), false).await?;
        }
        endpoints.pick_or_queue()?.connection(deadline).await
    }
}
