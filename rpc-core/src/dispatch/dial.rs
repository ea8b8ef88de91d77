//! Opening a connection, as a task on the loop that will be its home.

use super::driver::{AdmissionPermit, attach};
use super::{Service, Worker};
use crate::address::Address;
use crate::connection::{Connection, ConnectionInner, Op, within};
use crate::error::{CloseReason, Error, ErrorKind, Result, check_range};
use crate::event_loop::{Background, EventLoop, Handle, interruptible};
use crate::memory::Budget;
use crate::session::{Milestone, Side};
use crate::settings::Settings;
use crate::time::Time;
use crate::transport::{Endpoint, Established, SetupStep};
use futures_lite::future::or;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What the connections of one client have in common.
#[derive(Clone)]
pub struct Dialer {
    settings: Arc<Settings>,
    service: Arc<Service>,
    budget: Budget,
    threads: Arc<OwnThreads>,
}

/// A client's own background threads, if it has any. Its connections keep them running.
struct OwnThreads {
    loops: Vec<Background>,
    next: AtomicUsize,
}

impl AdmissionPermit for Arc<OwnThreads> {
    fn claim(&self, _: &Connection) -> Result<(), CloseReason> {
        Ok(())
    }
}

impl Dialer {
    /// Checks the settings and the handlers.
    pub fn new(settings: Settings, service: Service) -> Result<Dialer> {
        settings.check().and(service.check())?;
        let cores = settings.background_cores.as_deref();
        cores.map_or(Ok(()), crate::check_cores)?;
        let count = settings.background_threads.or(cores.map(<[_]>::len));
        count.map_or(Ok(()), |count| check_range("background_threads", count, 1..=1024))?;
        // A handler that blocks must hold up no other client.
        let count = count.unwrap_or((!service.is_empty()).into());
        let loops = (0..count).map(|index| Background::new(cores.map(|it| it[index % it.len()])));
        Ok(Dialer {
            threads: Arc::new(OwnThreads { loops: loops.collect(), next: 0.into() }),
            budget: Budget::new(settings.message_budget_bytes),
            settings: settings.into(),
            service: service.into(),
        })
    }

    /// The settings of its connections.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    fn next_home(&self) -> Result<Handle> {
        let OwnThreads { loops, next } = &*self.threads;
        match EventLoop::current().filter(|here| !here.handle().is_background()) {
            Some(here) => Ok(here.handle().clone()),
            None if loops.is_empty() => Handle::background(),
            None => loops[next.fetch_add(1, Relaxed) % loops.len()].handle(),
        }
    }

    /// Starts to connect. From a receiver thread, the connection joins that thread's loop.
    pub fn connect(&self, address: Address) -> Op<Connection> {
        let home = match self.next_home() {
            Ok(home) => home,
            Err(error) => return Op::ready(Err(error)),
        };

        let (dialer, (sender, receiver)) = (self.clone(), async_channel::bounded(1));
        home.run(move |event_loop| {
            let own = event_loop.clone();
            event_loop.spawn(async move {
                let connect = async {
                    let outcome = dialer.establish(&own, &address).await;
                    let _ = sender.try_send(
                        outcome
                            .map_err(|it| it.context(format_args!("cannot connect to {address}"))),
                    );
                };
                or(connect, sender.closed()).await;
            });
        });
        Op::from_future(async move {
            let gone = |_| Error::new(ErrorKind::Cancelled, "the server has shut down");
            interruptible(receiver.recv()).await?.map_err(gone)?
        })
    }

    async fn establish(self, event_loop: &Rc<EventLoop>, address: &Address) -> Result<Connection> {
        let limit = self.settings.handshake_timeout;
        let deadline = Time::now().after(limit);
        let silent = |error: Error| match error.kind() {
            ErrorKind::DeadlineExceeded => {
                Error::new(ErrorKind::Unreachable, format!("no answer within {limit:?}"))
            }
            _ => error,
        };
        let endpoints = within(deadline, resolve(address)).await.flatten().map_err(silent)?;
        let mut failures = Vec::new();
        for (index, endpoint) in endpoints.iter().enumerate() {
            // Each gets its share of the time, so that one that never answers leaves some for the rest.
            let share = deadline.since(Time::now()) / (endpoints.len() - index) as u32;
            match within(Time::now().after(share), self.dial(event_loop, endpoint))
                .await
                .flatten()
                .map_err(|error| silent(error).in_step(SetupStep::Connect))
            {
                Ok(mut link) => {
                    let rdma = failures.iter().find(|(it, _)| matches!(it, &&Endpoint::Rdma(_)));
                    link.route.fallback = rdma
                        .filter(|_| matches!(endpoint, Endpoint::Tcp(_)))
                        .map(|(_, why): &(_, Error)| why.to_string());
                    return within(deadline, self.shake_hands(event_loop, link))
                        .await
                        .flatten()
                        .map_err(|error| silent(error).in_step(SetupStep::Handshake));
                }
                Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Cancelled) => {
                    return Err(error);
                }
                Err(error) => failures.push((endpoint, error)),
            }
        }
        let last = failures.pop().map_or_else(
            || Error::new(ErrorKind::Unreachable, "the host has no address"),
            |it| it.1,
        );
        Err(match failures.first() {
            Some((Endpoint::Rdma(_), first)) if address.transport().is_none() => {
                last.context(format_args!("over RDMA: {first}; over TCP"))
            }
            _ => last,
        })
    }

    async fn dial(&self, event_loop: &Rc<EventLoop>, endpoint: &Endpoint) -> Result<Established> {
        let mut dial = endpoint.dial(&self.settings)?;
        let mut watch = event_loop.watch();
        loop {
            match dial.advance()? {
                Some(link) => return Ok(link),
                None => watch.ready(dial.interest()).await?,
            }
        }
    }

    async fn shake_hands(
        &self,
        event_loop: &Rc<EventLoop>,
        link: Established,
    ) -> Result<Connection> {
        let worker = Worker::of_client(
            event_loop,
            &self.service,
            &self.settings,
            self.threads.loops.len().max(1),
        );
        let (settings, budget) = (self.settings.clone(), self.budget.clone());
        let inner = ConnectionInner::new(Side::Client, link, settings, budget, worker.home());
        let lifecycle = attach(worker, inner, Box::new(self.threads.clone()));
        let conn = lifecycle.conn().owning();
        conn.until(Milestone::Open).await.map_err(|error| match error.close_reason() {
            Some(reason @ CloseReason::Refused(_)) => {
                Error::new(ErrorKind::Refused, reason.to_string())
            }
            Some(reason @ CloseReason::Overloaded) => {
                Error::new(ErrorKind::Overloaded, reason.to_string())
            }
            Some(reason) => Error::new(ErrorKind::Unreachable, reason.to_string()),
            None => error,
        })?;
        lifecycle.admit();
        Ok(conn)
    }
}

/// Looking a name up blocks, so it gets a thread.
async fn resolve(address: &Address) -> Result<Vec<Endpoint>> {
    if address.socket_addr().is_some() || address.transport() == Some(crate::Transport::Shm) {
        return Endpoint::all(address);
    }
    let (address, (sender, receiver)) = (address.clone(), async_channel::bounded(1));
    crate::spawn_thread("resolve", move || sender.try_send(Endpoint::all(&address)).is_ok())?;
    receiver.recv().await.map_err(|_| Error::new(ErrorKind::Unreachable, "the resolver failed"))?
}
