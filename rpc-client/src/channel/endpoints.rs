//! The servers of a channel: which have a connection, whose turn it is, and who waits for one.
//!
//! No connection is used or dropped under the lock, since either may wake a task that comes here.

use super::balance::{Balance, next_from, owner_of};
use super::budget::RetryBudget;
use super::endpoint::{ChannelState, Endpoint, EndpointStatus, FIRST_CONNECT};
use super::options::Options;
use coverb_core::{Address, Connection, Error, ErrorKind, Result, Time, within};
use event_listener::Event;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The IP addresses of one name beyond these are left out.
const MAX_HOSTS: usize = 256;

pub(super) struct Table {
    pub endpoints: Vec<Endpoint>,
    pub addresses: Vec<Address>,
    /// The names that a task looks up, with what it has found.
    pub hosts: HashMap<Address, Vec<SocketAddr>>,
    pub closed: bool,
    started: bool,
    last_id: u64,
    next_turn: usize,
    budget: RetryBudget,
}

impl Table {
    pub fn get(&mut self, id: u64) -> Option<&mut Endpoint> {
        self.endpoints.iter_mut().find(|it| it.id == id).filter(|_| !self.closed)
    }

    fn holder(&mut self, conn: u64) -> Option<&mut Endpoint> {
        self.endpoints.iter_mut().find(|it| it.holds(conn))
    }
}

/// Where an attempt may go.
#[derive(Clone, Copy, Default)]
pub(super) struct Wish<'a> {
    /// The hash of the call's key.
    pub key: Option<u64>,
    /// The ids of connections that will not do.
    pub tried: &'a [u64],
    /// An ejected server will not do either, and the retry budget must pay.
    pub is_hedge: bool,
    /// It is a call's first, which adds to that budget.
    pub is_first: bool,
}

pub(super) struct Choice {
    pub conn: Arc<Connection>,
    /// A success there need not be reported.
    pub is_spotless: bool,
}

pub(super) struct Endpoints {
    pub options: Options,
    table: Mutex<Table>,
    changed: Event,
    waiting: AtomicUsize,
}

impl Endpoints {
    pub fn new(addresses: Vec<Address>, options: Options) -> Endpoints {
        // Clients that were given the same list should not all start at its top.
        let (next_turn, budget) = (fastrand::usize(..addresses.len()), options.budget);
        let (endpoints, hosts, closed, started, last_id) = Default::default();
        let table =
            Table { endpoints, addresses, hosts, closed, started, last_id, next_turn, budget };
        let all =
            Endpoints { options, table: table.into(), changed: Event::new(), waiting: 0.into() };
        all.rearrange(|_| ());
        all
    }

    /// Looks at the table, or changes what nobody waits for.
    pub fn look<R>(&self, look: impl FnOnce(&mut Table) -> R) -> R {
        look(&mut self.table.lock())
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut Table) -> R) -> R {
        let result = self.look(change);
        self.changed.notify(usize::MAX);
        result
    }

    pub async fn until<R>(&self, mut happened: impl FnMut(&mut Table) -> Option<R>) -> R {
        loop {
            let changed = self.changed.listen();
            match self.look(&mut happened) {
                Some(result) => return result,
                None => changed.await,
            }
        }
    }

    /// Changes the addresses or their hosts. Endpoints that are still wanted stay as they are.
    pub fn rearrange(&self, change: impl FnOnce(&mut Table)) {
        let unwanted = self.update(|table| {
            change(table);
            let mut old: HashMap<_, Vec<_>> = HashMap::new();
            for it in std::mem::take(&mut table.endpoints).into_iter().rev() {
                old.entry((it.status.address.clone(), it.status.host)).or_default().push(it);
            }
            for address in &table.addresses {
                let hosts =
                    table.hosts.get(address).map_or(&[][..], |it| &it[..it.len().min(MAX_HOSTS)]);
                for host in hosts.iter().copied().map(Some).chain(hosts.is_empty().then_some(None))
                {
                    let place = (address.clone(), host);
                    let kept = old.get_mut(&place).and_then(Vec::pop);
                    table.endpoints.push(kept.unwrap_or_else(|| {
                        table.last_id += 1;
                        let mut new = Endpoint::new(table.last_id, place, self.options.health);
                        match (table.closed, table.started) {
                            (true, _) => new.status.state = ChannelState::Closed,
                            (_, true) => new.start(),
                            _ => {}
                        }
                        new
                    }));
                }
            }
            old
        });
        drop(unwanted);
    }

    pub fn state(&self) -> ChannelState {
        use ChannelState::{BackingOff, Closed, Connecting, Ejected, Idle, Ready};
        let table = self.table.lock();
        let any_is = |state: &_| table.endpoints.iter().any(|it| it.status.state == *state);
        [Ready, Ejected, Connecting, BackingOff, Idle].into_iter().find(any_is).unwrap_or(Closed)
    }

    pub fn statuses(&self) -> Vec<EndpointStatus> {
        self.table.lock().endpoints.iter().map(|it| it.status.clone()).collect()
    }

    /// Leaves the idle state.
    pub fn start(&self) {
        self.look(|table| {
            table.started = true;
            table.endpoints.iter_mut().filter(|_| !table.closed).for_each(Endpoint::start);
        });
    }

    /// Returns the connections that were ready.
    pub fn close(&self) -> Vec<Arc<Connection>> {
        self.update(|table| {
            table.closed = true;
            table.endpoints.iter_mut().for_each(|it| it.status.state = ChannelState::Closed);
            table.endpoints.iter_mut().filter_map(|it| it.conn.take()).collect()
        })
    }

    /// Sends no more calls to `conn`. Those in flight there go on.
    pub fn retire(&self, conn: u64, why: Error) {
        let text = why.to_string();
        let retired = self.update(|table| {
            let endpoint = table.holder(conn)?;
            endpoint.fail(why);
            endpoint.conn.take()
        });
        retired.inspect(
            |it| tracing::debug!(peer = %it.peer_addr(), "a channel lost a connection: {text}"),
        );
    }

    /// Takes the outcome of an attempt on `conn`: whether the server did its part.
    pub fn report(&self, conn: u64, served: bool) {
        let ejected = self.look(|table| {
            let has_others = table.endpoints.len() > 1;
            let Endpoint { health, status, .. } = table.holder(conn)?;
            let ejected = match served {
                true => {
                    health.note_success();
                    false
                }
                false => has_others && health.note_failure(),
            };
            status.ejections += u64::from(ejected);
            status.state =
                if health.is_serving() { ChannelState::Ready } else { ChannelState::Ejected };
            ejected.then(|| status.address.clone())
        });
        if let Some(peer) = ejected {
            tracing::warn!(%peer, "a channel has ejected a server that fails or is slow");
            self.changed.notify(usize::MAX);
        }
    }

    /// Retires `conn` if it is known to turn new calls away.
    pub fn check(&self, conn: u64) {
        let held = self.look(|table| table.holder(conn)?.conn.clone());
        held.and_then(|it| it.load().err()).into_iter().for_each(|why| self.retire(conn, why));
    }

    /// Pays for one more attempt, if the budget can.
    pub fn may_add_load(&self) -> bool {
        self.table.lock().budget.spend()
    }

    /// Whether a server that has had no attempt will soon take one.
    pub fn expects_more(&self) -> bool {
        self.table.lock().endpoints.iter().any(Endpoint::is_coming)
    }

    /// The open connection that fits `wish` best.
    pub fn pick(&self, wish: Wish<'_>) -> Result<Option<Choice>> {
        loop {
            let Some((mut best, rival)) = self.candidates(wish)? else { return Ok(None) };
            // Its task learns of the end only once the link is gone.
            let load = match best.load() {
                Ok(load) => load,
                Err(why) => {
                    self.retire(best.id(), why);
                    continue;
                }
            };
            best = rival.filter(|it| it.load().is_ok_and(|other| other < load)).unwrap_or(best);
            let mut table = self.table.lock();
            if wish.is_hedge && !table.budget.spend() {
                return Ok(None);
            } else if wish.is_first {
                table.budget.earn();
            }
            let Some(endpoint) = table.holder(best.id()) else { continue };
            endpoint.health.note_call();
            endpoint.status.attempts += 1;
            return Ok(Some(Choice { conn: best, is_spotless: endpoint.health.is_spotless() }));
        }
    }

    #[allow(clippy::type_complexity)]
    fn candidates(
        &self,
        wish: Wish<'_>,
    ) -> Result<Option<(Arc<Connection>, Option<Arc<Connection>>)>> {
        let Table { endpoints, next_turn, closed, .. } = &mut *self.table.lock();
        if *closed {
            return Err(Error::new(ErrorKind::Closed, "the channel is closed"));
        }
        let is_open =
            |it: &Endpoint| it.conn.as_ref().is_some_and(|it| !wish.tried.contains(&it.id()));
        let is_well = |it: &Endpoint| is_open(it) && it.health.takes_calls();
        let find = |fits: &dyn Fn(&Endpoint) -> bool| match wish.key {
            None => next_from(endpoints, *next_turn, fits),
            // Until then, keys would go to whichever server is connected first.
            Some(_) if endpoints.iter().any(|it| it.is_coming() && it.is_unresolved()) => None,
            Some(key) => owner_of(endpoints, key, |it| fits(it) || it.is_coming()),
        };
        let Some(best) = find(&is_well).or_else(|| find(&is_open).filter(|_| !wish.is_hedge))
        else {
            return Ok(None);
        };
        *next_turn = best + 1;
        let weighs = self.options.balance == Balance::LeastLoad && wish.key.is_none();
        let is_rival = |it: &Endpoint| it.id != endpoints[best].id && is_well(it);
        let rival =
            weighs.then(|| next_from(endpoints, fastrand::usize(..endpoints.len()), is_rival));
        let rival = rival.flatten().and_then(|index| endpoints[index].conn.clone());
        Ok(endpoints[best].conn.clone().map(|best| (best, rival)))
    }

    /// Waits until a connection fits `wish`, or `gives_up`.
    pub async fn wait_for(
        &self,
        wish: Wish<'_>,
        deadline: Time,
        gives_up: impl Fn() -> bool,
    ) -> Result<Option<Choice>> {
        if let choice @ Some(_) = self.pick(wish)? {
            return Ok(choice);
        }
        let _place = Waiting::join(self)?;
        let wait = async {
            loop {
                let changed = self.changed.listen();
                match self.pick(wish)? {
                    None if !gives_up() => {}
                    choice => return Ok(choice),
                }
                // Nothing announces that a server is no longer expected.
                let again = if self.expects_more() {
                    Time::now().after(FIRST_CONNECT / 8)
                } else {
                    Time::NEVER
                };
                match within(again, changed).await {
                    Err(error) if Time::now() < again => return Err(error),
                    _ => {}
                }
            }
        };
        within(deadline, wait).await.flatten().map_err(|error| match error.kind() {
            ErrorKind::Closed => error,
            _ => error.context(format_args!("waiting for a connection ({})", self.excuses())),
        })
    }

    /// What keeps the first few addresses down, for an error message.
    fn excuses(&self) -> String {
        let excuse = |Endpoint { status, .. }: &Endpoint| match status.last_error() {
            Some(error) => format!("{}: {error}", status.address),
            None => format!("{}: no answer yet", status.address),
        };
        self.table.lock().endpoints.iter().take(3).map(excuse).collect::<Vec<_>>().join("; ")
    }
}

/// Counts as one waiting call for as long as it lives.
struct Waiting<'a>(&'a AtomicUsize);

impl Waiting<'_> {
    fn join(endpoints: &Endpoints) -> Result<Waiting<'_>> {
        let one_more = |count| (count < endpoints.options.max_waiting_calls).then_some(count + 1);
        match endpoints.waiting.fetch_update(Relaxed, Relaxed, one_more) {
            Ok(_) => Ok(Waiting(&endpoints.waiting)),
            Err(count) => {
                let fault = format!("{count} calls wait for a connection already");
                Err(Error::new(ErrorKind::Overloaded, fault))
            }
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
