//! The channel as the application holds it.

use super::call::{Owner, deadline};
use super::endpoints::{ChannelState, EndpointStatus};
use coverb_core::{Connection, Message, Op, Payload};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// Makes calls to any of several equivalent servers, and reconnects to those that it loses.
///
/// It starts to connect at its first use. Calls go to the connected addresses in turn, and wait
/// while there is none. Clones share the connections, which close once the last clone is dropped
/// and its last call has ended.
///
/// Calls through a channel are not ordered among themselves.
#[derive(Clone)]
pub struct Channel {
    pub(super) owner: Arc<Owner>,
    pub(super) timeout: Option<Duration>,
}

impl Channel {
    /// Calls function `id` on one of the servers. The call is tried again only if it certainly did
    /// not run, so it runs at most once.
    ///
    /// If a connection is up, the call is submitted before this returns. Otherwise that happens
    /// while it is waited for or detached, and so do further attempts. One deadline covers them all.
    pub fn call<'a>(&self, id: u32, request: impl Into<Payload<'a>>) -> Op<Message> {
        self.owner.call((id, false), request.into(), self.timeout)
    }

    /// Like [`Channel::call`], for a call that does no harm if it runs more than once, even on two
    /// servers at the same time. It is also tried again if its connection ends before the reply.
    pub fn call_idempotent<'a>(&self, id: u32, request: impl Into<Payload<'a>>) -> Op<Message> {
        self.owner.call((id, true), request.into(), self.timeout)
    }

    /// The connection whose turn it is, once there is one: for one-sided operations, notifications
    /// and calls that must stay in order. It has the channel's timeout, and nothing that is done on
    /// it is tried again.
    pub fn connection(&self) -> Op<Connection> {
        let (channel, deadline) = (self.clone(), deadline(self.timeout));
        match self.owner.endpoints().pick_or_queue() {
            Ok(pick) => Op::from_future(async move {
                let conn = pick.connection(deadline).await;
                // The channel stays open until here.
                let held = channel;
                conn.map(|conn| conn.with_timeout(held.timeout))
            }),
            Err(error) => Op::ready(Err(error)),
        }
    }

    /// A handle to the same channel whose calls have this deadline, or none. The default is the
    /// client's timeout.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Channel {
        Channel { owner: self.owner.clone(), timeout: timeout.into() }
    }

    /// The state of the address that is nearest to taking calls.
    pub fn state(&self) -> ChannelState {
        self.owner.shared.endpoints.state()
    }

    /// How each address stands, in the order in which they were given.
    pub fn endpoints(&self) -> Vec<EndpointStatus> {
        self.owner.shared.endpoints.statuses()
    }

    /// Closes the channel for all its handles. Calls that wait for a connection fail, and the
    /// connections close as by [`Connection::close`]. Closing goes on if the operation is dropped.
    pub fn close(&self) -> Op<()> {
        let closes: Vec<_> =
            self.owner.shared.endpoints.close().iter().map(|conn| conn.close()).collect();
        Op::from_future(async {
            for close in closes {
                close.await?;
            }
            Ok(())
        })
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.endpoints()).finish()
    }
}
