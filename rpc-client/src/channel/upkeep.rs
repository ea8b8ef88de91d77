//! The tasks that keep a channel's names looked up and its servers connected and probed.

use super::endpoint::{ChannelState, is_name};
use super::endpoints::{Endpoints, Table};
use super::options::Hook;
use crate::client::Client;
use coverb_core::dispatch::look_up;
use coverb_core::event_loop::{EventLoop, sleep_until};
use coverb_core::{Address, Connection, Error, ErrorKind, Result, Time, within};
use futures_lite::future::or;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

/// Starts a task for each new name and endpoint, until the channel closes.
pub(super) async fn supervise(event_loop: Rc<EventLoop>, client: Client, all: Arc<Endpoints>) {
    let take_new = |table: &mut Table| {
        let Table { endpoints, hosts, closed, .. } = table;
        let (mut names, mut ids) = (Vec::new(), Vec::new());
        for endpoint in endpoints.iter_mut().filter(|it| !it.is_kept) {
            let address = &endpoint.status.address;
            if is_name(address) && !hosts.contains_key(address) {
                hosts.insert(address.clone(), Vec::new());
                names.push(address.clone());
            }
            ids.extend((!endpoint.is_unresolved()).then_some(endpoint.id));
            endpoint.is_kept = true;
        }
        (*closed || names.len() + ids.len() > 0).then_some((*closed, names, ids))
    };
    while let (false, names, ids) = all.until(take_new).await {
        for name in names {
            let all = all.clone();
            event_loop.spawn(async move {
                let is_gone = |table: &mut Table| {
                    (table.closed || !table.addresses.contains(&name))
                        .then(|| drop(table.hosts.remove(&name)))
                };
                or(all.until(is_gone), async { drop(follow(&all, &name).await) }).await
            });
        }
        for id in ids {
            let (client, all) = (client.clone(), all.clone());
            event_loop.spawn(async move {
                let gone = all.until(|table| table.get(id).is_none().then_some(()));
                or(gone, async { drop(keep(&client, &all, id).await) }).await
            });
        }
    }
}

async fn pause(time: Duration) -> Result<()> {
    sleep_until(Time::now().after(time), false).await
}

/// Looks `name` up now and then, and sooner while one of its servers is down.
async fn follow(all: &Endpoints, name: &Address) -> Result<()> {
    let mut backoff = all.options.backoff;
    loop {
        let (resolver, address) = (all.options.resolver.clone(), name.clone());
        match look_up(move || resolver(&address)).await {
            Ok(mut hosts) if !hosts.is_empty() => {
                hosts.sort();
                all.rearrange(|table| drop(table.hosts.insert(name.clone(), hosts)));
            }
            // The servers that are known stay.
            outcome => all.update(|table| {
                let why =
                    outcome.err().map_or("the host has no address".into(), |it| it.to_string());
                let own = table.endpoints.iter_mut().filter(|it| it.status.address == *name);
                for endpoint in own.filter(|it| it.is_unresolved() && !table.closed) {
                    endpoint.fail(Error::new(ErrorKind::Unreachable, &why));
                }
            }),
        }
        let (due, is_down) =
            (Time::now().after(all.options.resolve_interval), |table: &mut Table| {
                let mut own = table.endpoints.iter().filter(|it| it.status.address == *name);
                own.any(|it| it.conn.is_none() && it.status.last_error().is_some()).then_some(())
            });
        pause(backoff.next_pause().min(all.options.resolve_interval)).await?;
        if within(due, all.until(is_down)).await.is_err() {
            backoff = all.options.backoff;
        }
    }
}

/// Connects an endpoint, again and again.
async fn keep(client: &Client, all: &Endpoints, id: u64) -> Result<()> {
    let mut backoff = all.options.backoff;
    let start = |table: &mut Table| {
        let status = &mut table.get(id)?.status;
        status.state = ChannelState::Connecting;
        Some((status.address.clone(), status.host))
    };
    while let Some(place) = all.look(start) {
        match connect(client, all.options.on_connect.as_ref(), place).await {
            Ok(conn) => {
                backoff = all.options.backoff;
                all.update(|table| {
                    let endpoint = table.get(id)?;
                    (endpoint.conn, endpoint.health) =
                        (Some(conn.clone().into()), all.options.health);
                    endpoint.status.state = ChannelState::Ready;
                    endpoint.status.connections += 1;
                    Some(())
                });
                let lost = async {
                    let ending = conn.closed().await;
                    all.retire(conn.id(), ending.map_or_else(|it| it, |it| Error::closed(&it)));
                };
                let retired = all.until(|table| table.get(id)?.conn.is_none().then_some(()));
                or(or(lost, retired), async { drop(probe(all, id, &conn).await) }).await;
            }
            Err(error) => {
                tracing::debug!("a channel will try again: {error}");
                all.update(|table| table.get(id).map(|endpoint| endpoint.fail(error)));
            }
        }
        // Also after a connection that worked: all the clients of a server lose it at once.
        pause(backoff.next_pause()).await?;
    }
    Ok(())
}

/// Whenever the endpoint is ejected, finds out when it answers again.
async fn probe(all: &Endpoints, id: u64, conn: &Connection) -> Result<()> {
    let ejected = |table: &mut Table| {
        table.get(id).filter(|it| it.health.is_ejected()).map(|it| it.health.next_pause())
    };
    loop {
        pause(all.until(ejected).await).await?;
        if conn.with_timeout(None).ping().await.is_ok() {
            all.look(|table| table.get(id).map(|it| it.health.start_trial()));
        }
    }
}

async fn connect(
    client: &Client,
    hook: Option<&Hook>,
    (address, host): (Address, Option<SocketAddr>),
) -> Result<Connection> {
    let conn = client.0.connect(address, host).await?;
    if let Some(hook) = hook
        && let Err(error) = run_hook(hook.clone(), conn.clone()).await
    {
        // The hook may have kept a handle, or a region that has one.
        drop(conn.close());
        return Err(error.context("the channel's connect hook failed"));
    }
    Ok(conn)
}

/// The hook waits, which a task on a loop must not, so it gets a thread.
async fn run_hook(hook: Hook, conn: Connection) -> Result<()> {
    let (sender, receiver) = async_channel::bounded(1);
    coverb_core::spawn_thread("hook", move || sender.try_send(hook(&conn)).is_ok())?;
    receiver.recv().await.map_err(|_| Error::new(ErrorKind::Handler, "it panicked"))?
}
