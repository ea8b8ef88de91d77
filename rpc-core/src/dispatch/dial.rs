//! Opening a connection, as a task on the reactor that will be its home.

use super::attendant::attend;
use super::{Service, Worker};
use crate::address::Address;
use crate::connection::{Connection, Core, Op, within};
use crate::error::{CloseReason, Error, ErrorKind, Result};
use crate::memory::Budget;
use crate::reactor::{Handle, Reactor, Watch, interruptible};
use crate::session::{Milestone, Side};
use crate::settings::Settings;
use crate::time::Time;
use crate::transport::{Endpoint, Established, SetupStep};
use futures_lite::future::or;
use std::rc::Rc;
use std::sync::Arc;

/// What the connections of one client have in common.
#[derive(Clone)]
pub struct Dialer {
    settings: Arc<Settings>,
    service: Arc<Service>,
    budget: Budget,
}

impl Dialer {
    /// Checks the settings and the handlers.
    pub fn new(settings: Settings, service: Service) -> Result<Dialer> {
        settings.check().and(service.check())?;
        Ok(Dialer {
            budget: Budget::new(settings.message_budget_bytes),
            settings: settings.into(),
            service: service.into(),
        })
    }

    /// The settings of its connections.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Starts to connect. From a receiver thread, the connection joins that thread's reactor.
    pub fn connect(&self, address: Address) -> Op<Connection> {
        let home = match Handle::nearest() {
            Ok(home) => home,
            Err(error) => return Op::ready(Err(error)),
        };

        let (dialer, (sender, receiver)) = (self.clone(), async_channel::bounded(1));
        home.run(move |reactor| {
            let own = reactor.clone();
            reactor.spawn(async move {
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

    async fn establish(self, reactor: &Rc<Reactor>, address: &Address) -> Result<Connection> {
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
            match within(Time::now().after(share), self.dial(reactor, endpoint))
                .await
                .flatten()
                .map_err(|error| silent(error).in_step(SetupStep::Connect))
            {
                Ok(mut link) => {
                    let rdma = failures.iter().find(|(it, _)| matches!(it, &&Endpoint::Rdma(_)));
                    link.route.fallback = rdma
                        .filter(|_| matches!(endpoint, Endpoint::Tcp(_)))
                        .map(|(_, why): &(_, Error)| why.to_string());
                    return within(deadline, self.shake_hands(reactor, link))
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

    async fn dial(&self, reactor: &Rc<Reactor>, endpoint: &Endpoint) -> Result<Established> {
        let mut dial = endpoint.dial(&self.settings)?;
        let mut watch = Watch::new(reactor);
        loop {
            match dial.advance()? {
                Some(link) => return Ok(link),
                None => watch.ready(dial.interest()).await?,
            }
        }
    }

    async fn shake_hands(&self, reactor: &Rc<Reactor>, link: Established) -> Result<Connection> {
        let worker = Worker::new(reactor, self.service.clone(), &self.settings, 1);
        let (settings, budget) = (self.settings.clone(), self.budget.clone());
        let core = Core::new(Side::Client, link, settings, budget, worker.home());
        let stay = attend(worker, core, None);
        let conn = stay.conn().owning();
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
        stay.admit();
        Ok(conn)
    }
}

/// Looking a name up blocks, so it gets a thread.
async fn resolve(address: &Address) -> Result<Vec<Endpoint>> {
    if address.socket_addr().is_some() || address.transport() == Some(crate::Transport::Shm) {
        return Endpoint::all(address);
    }
    let (address, (sender, receiver)) = (address.clone(), async_channel::bounded(1));
    std::thread::Builder::new()
        .name("coverb-resolve".into())
        .spawn(move || sender.try_send(Endpoint::all(&address)).is_ok())?;
    receiver.recv().await.map_err(|_| Error::new(ErrorKind::Unreachable, "the resolver failed"))?
}
