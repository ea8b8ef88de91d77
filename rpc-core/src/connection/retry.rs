//! A call that keeps what is needed to make it again, at no cost unless it fails.

use super::op::Convert;
use super::{Connection, Method, Op};
use crate::error::Error;
use crate::memory::{Message, Payload, Reuse, Reused, Spares};
use crate::time::{Clock, Time, Timeout};
use std::sync::Arc;
use std::thread::LocalKey;
use std::time::Duration;

/// What decides about a call whose first attempt has failed.
pub trait RetryPolicy: Send + Sync {
    /// The rest of `call`, after `error`.
    fn retry(self: Arc<Self>, call: KeptCall, error: Error) -> Op<Message>;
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
pub(super) struct Retry(Option<(Arc<dyn RetryPolicy>, KeptCall)>);

thread_local! {
    static SPARE_RETRIES: Spares<Retry> = const { Spares::new() };
}

impl Reuse for Retry {
    const SPARES: &'static LocalKey<Spares<Self>> = &SPARE_RETRIES;

    fn reset(&mut self) -> usize {
        self.0 = None;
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

impl Connection {
    /// Like [`Connection::call`] with this `timeout`, but a failure goes to `policy`. The request
    /// comes back unless the call is a small and plain one.
    #[doc(hidden)]
    #[inline]
    pub fn call_with_retry<'a>(
        &self,
        (method, idempotent): (Method, bool),
        request: Payload<'a>,
        timeout: Option<Duration>,
        policy: Arc<dyn RetryPolicy>,
    ) -> Result<Op<Message>, Payload<'a>> {
        let Some(bytes) = request.small_slice().filter(|_| self.is_plain()) else {
            return Err(request);
        };
        let timeout = Timeout::from(timeout);
        let id = self.request_plainly(method.0, bytes, timeout);
        let (request, deadline) = (request.into_owned(), Clock::System.deadline(timeout));
        let mut retry = Reused::<Retry>::default();
        retry.0 = Some((
            policy,
            KeptCall { method, idempotent, request, deadline, connection: self.id() },
        ));
        Ok(Op::submitted(&self.inner, id, Convert::Reply(|reply| reply)).retrying(retry))
    }
}
