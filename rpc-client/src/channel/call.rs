//! One call through a channel: its attempts, and which failures allow another.

use super::Channel;
use super::backoff::Backoff;
use super::roster::Pick;
use coverb_core::event_loop::sleep_until;
use coverb_core::{Connection, Error, ErrorKind, Message, Op, Payload, Result, Time, yield_now};

/// When a call that failed on its way may be sent again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repeat {
    IfNotRun,
    EvenIfRun,
}

impl Repeat {
    /// Failures that another attempt would only repeat, such as a handler's, are final.
    fn allows(self, error: &Error) -> bool {
        use ErrorKind::{Cancelled, Closed, Overloaded, ShuttingDown};
        // A server cancels the calls that outlast its drain timeout.
        matches!(error.kind(), Closed | ShuttingDown | Overloaded | Cancelled)
            && (self == Repeat::EvenIfRun || !error.may_have_run())
    }
}

struct Call {
    channel: Channel,
    id: u32,
    request: Payload<'static>,
    repeat: Repeat,
    deadline: Time,
    backoff: Backoff,
    /// The failure of the latest attempt that may have run.
    doubt: Option<Error>,
}

struct Attempt {
    conn: Connection,
    reply: Op<Message>,
}

pub(super) fn start(
    channel: &Channel,
    id: u32,
    request: Payload<'_>,
    repeat: Repeat,
) -> Op<Message> {
    let pick = match channel.roster().pick_or_queue() {
        Ok(pick) => pick,
        Err(error) => return Op::ready(Err(error)),
    };
    let call = Call {
        channel: channel.clone(),
        id,
        request: request.into_owned(),
        repeat,
        deadline: channel.deadline(),
        backoff: channel.owner.shared.options.backoff,
        doubt: None,
    };
    // Not `Op::then`: cancelling that reaches the first attempt only.
    match pick {
        Pick::Ready(conn) => {
            let first = call.submit(conn.clone());
            Op::driving(&conn, call.finish(first))
        }
        queued => Op::from_future(async move {
            let first = call.submit(queued.connection(call.deadline).await?);
            call.finish(first).await
        }),
    }
}

impl Call {
    fn submit(&self, conn: Connection) -> Result<Attempt> {
        let left = self.deadline.left();
        if left.is_some_and(|left| left.is_zero()) {
            return Err(Error::new(ErrorKind::DeadlineExceeded, "the deadline passed"));
        }
        Ok(Attempt { reply: conn.with_timeout(left).call(self.id, self.request.clone()), conn })
    }

    async fn finish(mut self, first: Result<Attempt>) -> Result<Message> {
        let result = self.persist(first?).await;
        // The last failure must not claim that nothing ran if an earlier attempt may have.
        result.map_err(|last| match self.doubt {
            Some(doubt) if !last.may_have_run() => {
                doubt.context(format_args!("{last}; an earlier attempt may have run"))
            }
            _ => last,
        })
    }

    async fn persist(&mut self, mut attempt: Attempt) -> Result<Message> {
        let mut attempts_left = self.channel.owner.shared.options.max_attempts;
        loop {
            let Attempt { conn, reply } = attempt;
            let error = match reply.await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            let kind = error.kind();
            if let Some(why) = conn.refusal() {
                self.channel.roster().retire(&conn, why);
            }
            attempts_left -= 1;
            if attempts_left == 0 || !self.repeat.allows(&error) {
                return Err(error);
            }
            if error.may_have_run() {
                self.doubt = Some(error);
            }
            // This fails if it was the handler that makes this call that was cancelled.
            yield_now().await?;
            let next = self.next_connection(conn, kind).await?;
            attempt = self.submit(next)?;
        }
    }

    /// Another connection at once, if there is one. The same one gets time to recover.
    async fn next_connection(&mut self, failed: Connection, why: ErrorKind) -> Result<Connection> {
        let roster = self.channel.roster();
        if let Some(other) = roster.pick(Some(&failed))? {
            return Ok(other);
        }
        drop(failed);
        if matches!(why, ErrorKind::Overloaded | ErrorKind::Cancelled) {
            let resume = Time::now().after(self.backoff.next_pause());
            sleep_until(resume.min(self.deadline), false).await?;
        }
        roster.pick_or_queue()?.connection(self.deadline).await
    }
}
