//! Calls that outlive connections.
//!
//! A [`keeper`] task for each address connects and reconnects, and posts the result on the
//! [`roster`]. A [`call`] takes a connection from there for each of its attempts. Every attempt is
//! an operation of one connection, so a reply cannot reach any other.

mod backoff;
mod builder;
mod call;
mod keeper;
mod roster;

pub use builder::ChannelBuilder;
pub use roster::{ChannelState, EndpointStatus};

use crate::Client;
use builder::Options;
use call::Repeat;
use coverb_core::event_loop::Handle;
use coverb_core::{Connection, Message, Op, Payload, Time};
use roster::Endpoints;
use std::fmt;
use std::sync::{Arc, Once};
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
    owner: Arc<Owner>,
    timeout: Option<Duration>,
}

/// What the handles and the keepers share.
struct Shared {
    client: Client,
    options: Options,
    roster: Arc<Endpoints>,
}

/// What only the handles share, so that the keepers end with the last of them.
struct Owner {
    shared: Arc<Shared>,
    /// The background loop. A receiver thread could end before the channel does.
    home: Handle,
    started: Once,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.roster.close();
    }
}

impl Channel {
    /// A builder for a channel that connects to `addresses` with the settings and handlers of
    /// `client`. An address that is given twice gets two connections.
    pub fn builder(
        client: &Client,
        addresses: impl IntoIterator<Item = impl fmt::Display>,
    ) -> ChannelBuilder {
        ChannelBuilder::new(client, addresses)
    }

    /// Calls function `id` on one of the servers. The call is tried again only if it certainly did
    /// not run, so it runs at most once.
    ///
    /// If a connection is up, the call is submitted before this returns. Otherwise that happens
    /// while it is waited for or detached, and so do further attempts. One deadline covers them all.
    pub fn call<'a>(&self, id: u32, request: impl Into<Payload<'a>>) -> Op<Message> {
        call::start(self, id, request.into(), Repeat::IfNotRun)
    }

    /// Like [`Channel::call`], for a call that does no harm if it runs more than once, even on two
    /// servers at the same time. It is also tried again if its connection ends before the reply.
    pub fn call_idempotent<'a>(&self, id: u32, request: impl Into<Payload<'a>>) -> Op<Message> {
        call::start(self, id, request.into(), Repeat::EvenIfRun)
    }

    /// The connection whose turn it is, once there is one: for one-sided operations, notifications
    /// and calls that must stay in order. It has the channel's timeout, and nothing that is done on
    /// it is tried again.
    pub fn connection(&self) -> Op<Connection> {
        let (channel, deadline) = (self.clone(), self.deadline());
        match self.roster().pick_or_queue() {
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
        self.owner.shared.roster.state()
    }

    /// How each address stands, in the order in which they were given.
    pub fn endpoints(&self) -> Vec<EndpointStatus> {
        self.owner.shared.roster.statuses()
    }

    /// Closes the channel for all its handles. Calls that wait for a connection fail, and the
    /// connections close as by [`Connection::close`]. Closing goes on if the operation is dropped.
    pub fn close(&self) -> Op<()> {
        let closes: Vec<_> =
            self.owner.shared.roster.close().iter().map(Connection::close).collect();
        Op::from_future(async {
            for close in closes {
                close.await?;
            }
            Ok(())
        })
    }

    /// The roster, with its keepers at work.
    fn roster(&self) -> &Arc<Endpoints> {
        let Owner { shared, home, started } = &*self.owner;
        started.call_once(|| {
            let (count, shared) = (shared.roster.start(), shared.clone());
            home.run(move |event_loop| {
                (0..count).for_each(|index| event_loop.spawn(keeper::keep(shared.clone(), index)));
            });
        });
        &shared.roster
    }

    fn deadline(&self) -> Time {
        self.timeout.map_or(Time::NEVER, |timeout| Time::now().after(timeout))
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.endpoints()).finish()
    }
}
