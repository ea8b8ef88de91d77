//! The servers of a channel: which have a connection, whose turn it is, and who waits for one.
//!
//! No connection is used or dropped under the lock, since either may wake a task that comes here.

use super::balance::{Balance, next_from, owner_of};
use super::choice::{Choice, Connected};
use super::endpoint::{ChannelState, Endpoint, EndpointStatus, FIRST_CONNECT};
use super::names::Host;
use super::options::Options;
use super::table::Table;
use coverb_core::{Address, Connection, Error, ErrorKind, Result, Time, within};
use event_listener::{Event, EventListener};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What a connection is picked for.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Purpose {
    /// A call's first attempt, which adds to the retry budget.
    First,
    #[default]
    Retry,
    /// An ejected server will not do, and the retry budget must pay.
    Hedge,
    /// The application wants the connection itself.
    Connection,
}

/// Where an attempt may go.
#[derive(Clone, Copy, Default)]
pub(super) struct PickRequest<'a> {
    /// The hash of the call's key.
    pub key: Option<u64>,
    /// The ids of connections that will not do.
    pub tried: &'a [u64],
    pub purpose: Purpose,
}

pub(super) struct Endpoints {
    pub options: Options,
    table: Mutex<Table>,
    /// A call that waits for a connection may now find one, or give up.
    changed: Event,
    /// The list has changed, or the channel has closed.
    rearranged: Event,
    waiting: AtomicUsize,
}

impl Endpoints {
    pub fn new(addresses: Vec<Address>, options: Options) -> Endpoints {
        let table = Table::new(addresses, options.budget).into();
        let (changed, rearranged) = (Event::new(), Event::new());
        let all = Endpoints { options, table, changed, rearranged, waiting: 0.into() };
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

    /// Ends at the next change of any endpoint.
    pub fn next_change(&self) -> EventListener {
        self.changed.listen()
    }

    /// Asks `happened` now and after each change of the list, until it has a result.
    pub async fn after_rearranging<R>(
        &self,
        mut happened: impl FnMut(&mut Table) -> Option<R>,
    ) -> R {
        loop {
            let rearranged = self.rearranged.listen();
            match self.look(&mut happened) {
                Some(result) => return result,
                None => rearranged.await,
            }
        }
    }

    /// Changes the addresses or their hosts.
    pub fn rearrange(&self, change: impl FnOnce(&mut Table)) {
        let removed = self.update(|table| {
            change(table);
            table.rearrange(self.options.ejection)
        });
        self.rearranged.notify(usize::MAX);
        drop(removed);
    }

    /// Takes the result of a lookup, which is usually no news.
    pub fn set_hosts(&self, name: &Address, hosts: Vec<Host>) {
        if self.look(|table| table.names.get(name).is_some_and(|it| it.hosts != hosts)) {
            self.rearrange(|table| _ = table.names.get_mut(name).map(|it| it.hosts = hosts));
        }
    }

    /// Marks `name` as down, unless servers of it are known.
    pub fn fail_lookup(&self, name: &Address, why: &Error) {
        let ids: Vec<_> = self.look(|table| {
            let own = table.endpoints.iter().filter(|it| it.status.address == *name);
            own.filter(|it| it.is_unresolved()).map(|it| it.id).collect()
        });
        let error = || Error::new(ErrorKind::Unreachable, why.to_string());
        ids.into_iter().for_each(|id| self.fail(id, error()));
    }

    /// Marks an endpoint as down.
    pub fn fail(&self, id: u64, error: Error) {
        if self.look(|table| table.fail(id, error)) {
            self.changed.notify(usize::MAX);
        }
    }

    pub fn state(&self) -> ChannelState {
        use ChannelState::{BackingOff, Closed, Connecting, Ejected, Idle, Ready};
        let table = self.table.lock();
        let any_is = |state: &_| table.endpoints.iter().any(|it| it.state() == *state);
        [Ready, Ejected, Connecting, BackingOff, Idle].into_iter().find(any_is).unwrap_or(Closed)
    }

    pub fn statuses(&self) -> Vec<EndpointStatus> {
        self.table.lock().endpoints.iter().map(Endpoint::snapshot).collect()
    }

    /// Leaves the idle state.
    pub fn start(&self) {
        self.look(|table| {
            table.started = true;
            table.endpoints.iter_mut().filter(|_| !table.closed).for_each(Endpoint::start);
        });
    }

    /// Ends the tasks and lets go of the connections. Returns all those that are still open.
    pub fn close(&self) -> Vec<Connection> {
        let (held, open): (Vec<_>, _) = self.update(|table| {
            table.closed = true;
            table.names.clear();
            let release = |it: &mut Endpoint| {
                (it.status.state, it.task) = (ChannelState::Closed, None);
                it.server.take()
            };
            let held = table.endpoints.iter_mut().filter_map(release).collect();
            (held, table.open.values().cloned().collect())
        });
        self.rearranged.notify(usize::MAX);
        drop(held);
        open
    }

    /// Sends no more calls to `conn`. Those in flight there go on.
    pub fn retire(&self, conn: u64, why: Error) {
        let text = why.to_string();
        let retired = self.look(|table| {
            let endpoint = table.holder(conn)?;
            let (id, server, _) = (endpoint.id, endpoint.server.take(), endpoint.in_use.take());
            table.fail(id, why);
            server
        });
        retired.inspect(|it| {
            tracing::debug!(peer = %it.conn.peer_addr(), "a channel lost a connection: {text}")
        });
    }

    /// Retires `conn` if it is known to turn new calls away.
    pub fn check(&self, conn: &Connection) {
        conn.load().err().into_iter().for_each(|why| self.retire(conn.id(), why));
    }

    /// Pays for one more attempt, if the budget can.
    pub fn may_add_load(&self) -> bool {
        self.table.lock().budget.spend()
    }

    /// Whether a server that has had no attempt will soon take one.
    pub fn expects_more(&self) -> bool {
        self.table.lock().endpoints.iter().any(Endpoint::is_coming)
    }

    /// The open connection that fits `request` best.
    pub fn pick(&self, request: PickRequest<'_>) -> Result<Option<Choice>> {
        loop {
            let Some((mut best, rival)) = self.candidates(request)? else { return Ok(None) };
            // Its task learns of the end only once the link is gone.
            let load = match best.conn.load() {
                Ok(load) => load,
                Err(why) => {
                    self.retire(best.conn.id(), why);
                    continue;
                }
            };
            best =
                rival.filter(|it| it.conn.load().is_ok_and(|other| other < load)).unwrap_or(best);
            if request.purpose == Purpose::Hedge && !self.may_add_load() {
                return Ok(None);
            } else if request.purpose == Purpose::First {
                self.table.lock().budget.earn();
            }
            return Ok(Some(match request.purpose {
                Purpose::Connection => Choice::without_attempt(best),
                _ => Choice::new(best),
            }));
        }
    }

    #[allow(clippy::type_complexity)]
    fn candidates(
        &self,
        request: PickRequest<'_>,
    ) -> Result<Option<(Arc<Connected>, Option<Arc<Connected>>)>> {
        let Table { endpoints, call_turn, connection_turn, closed, .. } = &mut *self.table.lock();
        if *closed {
            return Err(crate::closing::closed());
        }
        // Only what takes turns moves its turn on. Any other pick that did could fall in step with
        // the calls, and send them all to one server.
        let next_turn = match (request.key, request.purpose) {
            (None, Purpose::First) => call_turn,
            (None, Purpose::Connection) => connection_turn,
            _ => &mut fastrand::usize(..endpoints.len()),
        };
        let is_open = |it: &Endpoint| it.conn().is_some_and(|it| !request.tried.contains(&it.id()));
        let is_well = |it: &Endpoint| is_open(it) && it.health.takes_calls();
        let find = |fits: &dyn Fn(&Endpoint) -> bool| match request.key {
            None => next_from(endpoints, *next_turn, fits),
            // Until then, keys would go to whichever server is connected first.
            Some(_) if endpoints.iter().any(|it| it.is_coming() && it.is_unresolved()) => None,
            Some(key) => owner_of(endpoints, key, |it| fits(it) || it.is_coming()),
        };
        let Some(best) =
            find(&is_well).or_else(|| find(&is_open).filter(|_| request.purpose != Purpose::Hedge))
        else {
            return Ok(None);
        };
        *next_turn = best + 1;
        let weighs = self.options.balance == Balance::LeastLoad && request.key.is_none();
        let is_rival = |it: &Endpoint| it.id != endpoints[best].id && is_well(it);
        let rival =
            weighs.then(|| next_from(endpoints, fastrand::usize(..endpoints.len()), is_rival));
        let rival = rival.flatten().and_then(|index| endpoints[index].server.clone());
        Ok(endpoints[best].server.clone().map(|best| (best, rival)))
    }

    /// Waits until a connection fits `request`, or `gives_up`.
    pub async fn wait_for(
        &self,
        request: PickRequest<'_>,
        deadline: Time,
        gives_up: impl Fn() -> bool,
    ) -> Result<Option<Choice>> {
        if let choice @ Some(_) = self.pick(request)? {
            return Ok(choice);
        }
        let _place = Waiting::join(self)?;
        let wait = async {
            loop {
                let changed = self.changed.listen();
                // Nothing announces that a server is no longer expected. This is asked first,
                // because that may happen just after the pick has counted on the server.
                let again = if self.expects_more() {
                    Time::now().after(FIRST_CONNECT / 8)
                } else {
                    Time::NEVER
                };
                match self.pick(request)? {
                    None if !gives_up() => {}
                    choice => return Ok(choice),
                }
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

#[cfg(test)]
mod tests {
    use super::{FIRST_CONNECT, PickRequest, Time};
    use crate::{Channel, Client};
    use futures_lite::future::{block_on, or, poll_once};
    use std::time::Duration;

    #[test]
    fn waiter_looks_again_if_a_server_stops_being_expected_while_it_looks() {
        // The channel is not started, so its server is expected for a while and never comes.
        let channel = Channel::builder(&Client::default(), ["tcp://127.0.0.1:1"]).build().unwrap();
        let all = &channel.owner.all;
        let gives_up = || all.expects_more().then(|| std::thread::sleep(FIRST_CONNECT)).is_none();
        let deadline = Time::now().after(Duration::from_secs(60));
        let wait = all.wait_for(PickRequest::default(), deadline, gives_up);
        assert!(block_on(wait).unwrap().is_none());
        assert!(Time::now() < deadline);
    }

    /// Were every task and waiting call woken by each failure, a long list that is down would cost
    /// the square of its length.
    #[test]
    fn server_that_stays_down_wakes_nobody_else() {
        let (sender, lookups) = std::sync::mpsc::sync_channel(0);
        let pause = Duration::from_millis(1);
        let builder = Channel::builder(&Client::default(), ["tcp://down.invalid:1"]);
        let builder = builder.backoff(pause, pause).resolver(move |_| {
            sender.send(()).ok();
            Ok(Vec::new())
        });
        let channel = builder.build().unwrap();
        let all = channel.owner.endpoints();
        let await_lookups =
            || (0..5).for_each(|_| lookups.recv_timeout(Duration::from_secs(60)).unwrap());
        await_lookups();
        let woken = or(all.changed.listen(), all.rearranged.listen());
        await_lookups();
        assert!(block_on(poll_once(woken)).is_none());
    }
}
