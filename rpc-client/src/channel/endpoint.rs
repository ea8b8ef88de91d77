//! One server of a channel.

use super::health::Health;
use coverb_core::{Address, Connection, Error, Time, Transport};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// How long calls that want a particular server wait for its first connection.
pub(super) const FIRST_CONNECT: Duration = Duration::from_secs(1);

/// How a [`Channel`](crate::Channel), or one of its addresses, stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ChannelState {
    /// The channel has not been used yet.
    Idle,
    /// A connection is being made, or its hook is running.
    Connecting,
    /// A connection takes calls.
    Ready,
    /// It is connected, but has failed too many calls in a row. It gets calls only on trial, or if
    /// no other takes any.
    Ejected,
    /// Connecting failed or the connection was lost. Another try follows after a pause.
    BackingOff,
    /// The channel has been closed.
    Closed,
}

/// How one server of a [`Channel`](crate::Channel) stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointStatus {
    /// The address, as it was given.
    pub address: Address,
    /// If that has a name: which of its IP addresses this is.
    pub host: Option<SocketAddr>,
    /// What the channel is doing about it.
    pub state: ChannelState,
    /// The connections to it that have become ready so far.
    pub connections: u64,
    /// The attempts that have gone there.
    pub attempts: u64,
    /// How often it has been ejected.
    pub ejections: u64,
    last_error: Option<Arc<Error>>,
}

impl EndpointStatus {
    /// Why it last failed or was lost, even if it has recovered since.
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_deref()
    }
}

/// It holds a connection exactly while it is `Ready` or `Ejected`.
pub(super) struct Endpoint {
    /// No other endpoint of the channel has had it.
    pub id: u64,
    pub status: EndpointStatus,
    /// Shared, since cloning a connection counts twice.
    pub conn: Option<Arc<Connection>>,
    pub health: Health,
    /// The same in every process.
    pub hash: u64,
    /// A task has taken it on.
    pub is_kept: bool,
    added: Time,
}

/// Whether the address has a name to look up.
pub(super) fn is_name(address: &Address) -> bool {
    address.transport() != Some(Transport::Shm) && address.socket_addr().is_none()
}

impl Endpoint {
    pub fn new(
        id: u64,
        (address, host): (Address, Option<SocketAddr>),
        health: Health,
    ) -> Endpoint {
        let place = host.or(address.socket_addr()).map_or(address.to_string(), |it| it.to_string());
        let status = EndpointStatus {
            address,
            host,
            state: ChannelState::Idle,
            connections: 0,
            attempts: 0,
            ejections: 0,
            last_error: None,
        };
        let hash = xxhash_rust::xxh3::xxh3_64(place.as_bytes());
        Endpoint { id, status, conn: None, health, hash, is_kept: false, added: Time::now() }
    }

    pub fn holds(&self, conn: u64) -> bool {
        self.conn.as_ref().is_some_and(|own| own.id() == conn)
    }

    /// Whether it only stands in for a name that has not been looked up.
    pub fn is_unresolved(&self) -> bool {
        self.status.host.is_none() && is_name(&self.status.address)
    }

    /// Whether its first connection is likely to be there in a moment.
    pub fn is_coming(&self) -> bool {
        self.status.connections == 0
            && self.status.last_error.is_none()
            && Time::now() < self.added.after(FIRST_CONNECT)
    }

    pub fn start(&mut self) {
        (self.status.state, self.added) = (ChannelState::Connecting, Time::now());
    }

    pub fn fail(&mut self, error: Error) {
        (self.status.state, self.status.last_error) =
            (ChannelState::BackingOff, Some(error.into()));
    }
}
