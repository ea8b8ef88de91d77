//! What a typed client calls over.

use coverb_client::Channel;
use coverb_core::{Connection, Message, Op, Payload};
use std::time::Duration;

/// What the client of a typed service calls over: a [`Connection`] or a [`Channel`].
///
/// It cannot be implemented elsewhere.
pub trait CallTarget: Sealed {}

impl CallTarget for Connection {}
impl CallTarget for Channel {}

/// Whether a method does no harm if it runs more than once.
#[derive(Clone, Copy)]
pub enum Runs {
    AtMostOnce,
    Idempotently,
}

pub trait Sealed {
    fn start(&self, id: u32, request: Payload<'_>, runs: Runs) -> Op<Message>;
    fn limited_to(&self, timeout: Option<Duration>) -> Self;
}

impl Sealed for Connection {
    #[inline(always)]
    fn start(&self, id: u32, request: Payload<'_>, _: Runs) -> Op<Message> {
        self.call(id, request)
    }

    fn limited_to(&self, timeout: Option<Duration>) -> Connection {
        self.with_timeout(timeout)
    }
}

impl Sealed for Channel {
    fn start(&self, id: u32, request: Payload<'_>, runs: Runs) -> Op<Message> {
        match runs {
            Runs::AtMostOnce => self.call(id, request),
            Runs::Idempotently => self.call_idempotent(id, request),
        }
    }

    fn limited_to(&self, timeout: Option<Duration>) -> Channel {
        self.with_timeout(timeout)
    }
}

pub fn with_timeout<C: CallTarget>(target: &C, timeout: Option<Duration>) -> C {
    target.limited_to(timeout)
}
