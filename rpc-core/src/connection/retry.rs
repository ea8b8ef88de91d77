//! A call that keeps what is needed to make it again, at no cost unless it fails.

use super::op::{Convert, KeptCall, Retry, RetryPolicy};
use super::{Connection, Method, Op};
use crate::memory::{Message, Payload, Reused};
use crate::time::{Clock, Timeout};
use std::sync::Arc;
use std::time::Duration;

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
        let bytes = if self.is_plain() { request.into_small_slice() } else { Err(request) }?;
        let timeout = Timeout::from(timeout);
        let id = self.request_plainly(method.0, bytes, timeout);
        let (request, deadline) =
            (Payload::from(bytes).into_owned(), Clock::System.deadline(timeout));
        let mut retry = Reused::<Retry>::default();
        retry.0 = Some((
            policy,
            KeptCall { method, idempotent, request, deadline, connection: self.id() },
        ));
        Ok(Op::submitted(&self.inner, id, Convert::Reply(|reply| reply)).retrying(retry))
    }
}
