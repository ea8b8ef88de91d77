//! Which addresses of a channel have a connection, whose turn it is, and who waits for one.
//!
//! An endpoint holds a connection exactly while it is `Ready`, and `Closed` is final. No
//! connection is used or dropped under the lock, since either may wake a task that comes here.

use coverb_core::{Address, Connection, Error, ErrorKind, Result, Time, within};
use event_listener::Event;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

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
    /// Connecting failed or the connection was lost. Another try follows after a pause.
    BackingOff,
    /// The channel has been closed.
    Closed,
}

/// How one address of a [`Channel`](crate::Channel) stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointStatus {
    /// The address.
    pub address: Address,
    /// What the channel is doing about it.
    pub state: ChannelState,
    /// The connections to it that have become ready so far.
    pub connections: u64,
    last_error: Option<Arc<Error>>,
}

impl EndpointStatus {
    /// Why it last failed or was lost, even if it has recovered since.
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_deref()
    }
}

struct Endpoint {
    status: EndpointStatus,
    /// Shared, since cloning a connection counts twice.
    conn: Option<Arc<Connection>>,
}

impl Endpoint {
    fn holds(&self, conn: u64) -> bool {
        self.conn.as_ref().is_some_and(|own| own.id() == conn)
    }
}

struct Table {
    endpoints: Vec<Endpoint>,
    next_turn: usize,
    closed: bool,
}

pub(super) struct Endpoints {
    table: Mutex<Table>,
    /// A connection has become ready, or the channel has closed.
    arrived: Event,
    /// A connection has been retired, or the channel has closed.
    departed: Event,
    waiting: AtomicUsize,
    max_waiting: usize,
}

impl Endpoints {
    pub fn new(addresses: Vec<Address>, max_waiting: usize) -> Endpoints {
        // Clients that were given the same list should not all start at its top.
        let next_turn = fastrand::usize(..addresses.len());
        let endpoint = |address| {
            let state = ChannelState::Idle;
            let status = EndpointStatus { address, state, connections: 0, last_error: None };
            Endpoint { status, conn: None }
        };
        let endpoints = addresses.into_iter().map(endpoint).collect();
        Endpoints {
            table: Mutex::new(Table { endpoints, next_turn, closed: false }),
            arrived: Event::new(),
            departed: Event::new(),
            waiting: AtomicUsize::new(0),
            max_waiting,
        }
    }

    pub fn state(&self) -> ChannelState {
        use ChannelState::{BackingOff, Closed, Connecting, Idle, Ready};
        let table = self.table.lock();
        let any_is = |state: &_| table.endpoints.iter().any(|it| it.status.state == *state);
        [Ready, Connecting, BackingOff, Idle].into_iter().find(any_is).unwrap_or(Closed)
    }

    pub fn statuses(&self) -> Vec<EndpointStatus> {
        self.table.lock().endpoints.iter().map(|it| it.status.clone()).collect()
    }

    /// Leaves the idle state, and returns the number of endpoints that need a task.
    pub fn start(&self) -> usize {
        let mut table = self.table.lock();
        if table.closed {
            return 0;
        }
        table.endpoints.iter_mut().for_each(|it| it.status.state = ChannelState::Connecting);
        table.endpoints.len()
    }

    /// Returns the connections that were ready.
    pub fn close(&self) -> Vec<Arc<Connection>> {
        let mut table = self.table.lock();
        table.closed = true;
        table.endpoints.iter_mut().for_each(|it| it.status.state = ChannelState::Closed);
        let conns = table.endpoints.iter_mut().filter_map(|it| it.conn.take()).collect();
        drop(table);
        self.arrived.notify(usize::MAX);
        self.departed.notify(usize::MAX);
        conns
    }

    fn update<R>(&self, index: usize, change: impl FnOnce(&mut Endpoint) -> R) -> Option<R> {
        let mut table = self.table.lock();
        (!table.closed).then(|| change(&mut table.endpoints[index]))
    }

    /// Returns the address to connect to, unless the channel has closed.
    pub fn mark_connecting(&self, index: usize) -> Option<Address> {
        self.update(index, |endpoint| {
            endpoint.status.state = ChannelState::Connecting;
            endpoint.status.address.clone()
        })
    }

    pub fn mark_ready(&self, index: usize, conn: &Connection) {
        self.update(index, |endpoint| {
            endpoint.conn = Some(conn.clone().into());
            endpoint.status.state = ChannelState::Ready;
            endpoint.status.connections += 1;
        });
        self.arrived.notify(usize::MAX);
    }

    pub fn mark_failed(&self, index: usize, error: Error) {
        self.update(index, |endpoint| {
            endpoint.status.state = ChannelState::BackingOff;
            endpoint.status.last_error = Some(error.into());
        });
    }

    /// Sends no more calls to `conn`. Those in flight there go on.
    pub fn retire(&self, conn: u64, why: Error) {
        let mut table = self.table.lock();
        let Some(endpoint) = table.endpoints.iter_mut().find(|it| it.holds(conn)) else { return };
        let (retired, peer) = (endpoint.conn.take(), endpoint.status.address.clone());
        endpoint.status.state = ChannelState::BackingOff;
        let why = endpoint.status.last_error.insert(why.into()).clone();
        drop((table, retired));
        tracing::debug!(%peer, "a channel lost a connection: {why}");
        self.departed.notify(usize::MAX);
    }

    /// Retires `conn` if it is known to turn new calls away.
    pub fn check(&self, conn: u64) {
        let held = self
            .table
            .lock()
            .endpoints
            .iter()
            .find(|it| it.holds(conn))
            .and_then(|it| it.conn.clone());
        held.and_then(|it| it.refusal()).into_iter().for_each(|why| self.retire(conn, why));
    }

    async fn departure(&self, has_happened: impl Fn(&Table) -> bool) {
        loop {
            let departed = self.departed.listen();
            if has_happened(&self.table.lock()) {
                return;
            }
            departed.await;
        }
    }

    pub async fn retired(&self, index: usize) {
        self.departure(|table| table.endpoints[index].conn.is_none()).await;
    }

    pub async fn closed(&self) {
        self.departure(|table| table.closed).await;
    }

    /// The open connection whose turn it is, other than `except`.
    pub fn pick(&self, except: Option<u64>) -> Result<Option<Arc<Connection>>> {
        loop {
            let Some(conn) = self.take_turn(except)? else { return Ok(None) };
            // Its task learns of the end only once the link is gone.
            match conn.refusal() {
                Some(why) => self.retire(conn.id(), why),
                None => return Ok(Some(conn)),
            }
        }
    }

    fn take_turn(&self, except: Option<u64>) -> Result<Option<Arc<Connection>>> {
        let Table { endpoints, next_turn, closed } = &mut *self.table.lock();
        if *closed {
            return Err(Error::new(ErrorKind::Closed, "the channel is closed"));
        }
        let mut turns = (*next_turn..endpoints.len()).chain(0..*next_turn);
        Ok(turns.find_map(|index| {
            let conn = endpoints[index].conn.as_ref();
            let conn = conn.filter(|conn| except != Some(conn.id()))?;
            *next_turn = index + 1;
            Some(conn.clone())
        }))
    }

    /// A connection, or else a place among those who wait for one.
    pub fn pick_or_queue(self: &Arc<Self>) -> Result<Pick> {
        if let Some(conn) = self.pick(None)? {
            return Ok(Pick::Ready(conn));
        }
        let one_more = |count| (count < self.max_waiting).then_some(count + 1);
        match self.waiting.fetch_update(Relaxed, Relaxed, one_more) {
            Ok(_) => Ok(Pick::Queued(Waiting(self.clone()))),
            Err(count) => {
                let fault = format!("{count} calls wait for a connection already");
                Err(Error::new(ErrorKind::Overloaded, fault))
            }
        }
    }

    /// What keeps the first few addresses down, for an error message.
    fn excuses(&self) -> String {
        let excuse = |endpoint: &Endpoint| {
            let EndpointStatus { address, last_error, .. } = &endpoint.status;
            match last_error {
                Some(error) => format!("{address}: {error}"),
                None => format!("{address}: no answer yet"),
            }
        };
        self.table.lock().endpoints.iter().take(3).map(excuse).collect::<Vec<_>>().join("; ")
    }
}

pub(super) enum Pick {
    Ready(Arc<Connection>),
    Queued(Waiting),
}

impl Pick {
    pub async fn connection(self, deadline: Time) -> Result<Arc<Connection>> {
        match self {
            Pick::Ready(conn) => Ok(conn),
            Pick::Queued(place) => within(deadline, place.served()).await.map_err(|error| {
                error.context(format_args!("waiting for a connection ({})", place.0.excuses()))
            })?,
        }
    }
}

/// Counts as one waiting call for as long as it lives.
pub(super) struct Waiting(Arc<Endpoints>);

impl Waiting {
    async fn served(&self) -> Result<Arc<Connection>> {
        loop {
            let arrived = self.0.arrived.listen();
            match self.0.pick(None)? {
                Some(conn) => return Ok(conn),
                None => arrived.await,
            }
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}
