//! Listening and accepting. A listener outlasts its device, and listens again once one is there.

use super::cm::{Event, Id, ReadDepths};
use super::inventory::{addresses_not_iwarp, addresses_note, source_on_device};
use super::link::VerbsLink;
use super::setup::{PORT_ATTEMPTS, check_device, establish, read_depths};
use super::shared::SharedQueues;
use super::ticker::Ticker;
use super::{library, redirect, sys};
use crate::address::{Address, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::link::Interest;
use crate::settings::Settings;
use crate::transport::{Established, Listener, SetupStep, Stopwatch};
use crate::wire::QueueSetup;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How often a listener without a device looks for one.
const RETRY: Duration = Duration::from_secs(2);

struct Acceptor {
    /// Empty while there is no device.
    ids: Vec<Id>,
    local: SocketAddr,
    ipv6_only: bool,
    /// Beside a TCP listener: the port to which that sends iWARP clients, or 0.
    other_port: Option<Arc<AtomicU16>>,
    ticker: Ticker,
    settings: Arc<Settings>,
}

fn bind(local: SocketAddr, ipv6_only: bool, settings: &Settings) -> Result<Id> {
    let mut id = Id::new()?;
    id.set_traffic_class(settings)?;
    if ipv6_only {
        id.set_ipv6_only()?;
    }
    let no_device = || {
        let fault = format!("no RDMA device has the address {}; {}", local.ip(), addresses_note());
        Error::new(ErrorKind::Unsupported, fault)
    };
    id.bind(local).map_err(|error| match error.kind() {
        ErrorKind::Unreachable => no_device(),
        _ => error,
    })?;
    if local.ip().is_unspecified() {
        source_on_device(local.ip(), settings)?;
    } else if id.context().is_none() {
        // A loopback address binds to no device, and then no client can reach it.
        return Err(no_device());
    } else {
        check_device(&id, settings)?;
    }
    Ok(id)
}

impl Acceptor {
    fn new(local: SocketAddr, ipv6_only: bool, settings: &Arc<Settings>) -> Result<Acceptor> {
        let (ticker, settings) = (Ticker::stopped()?, settings.clone());
        Ok(Acceptor { ids: Vec::new(), local, ipv6_only, other_port: None, ticker, settings })
    }

    fn listen(&mut self) -> Result<()> {
        let mut id = bind(self.local, self.ipv6_only, &self.settings)?;
        let (mut outcome, may_move) =
            (id.listen(), self.local.port() == 0 || self.other_port.is_some());
        // A port that binds but cannot listen is iWARP's, and some TCP socket has it.
        for _ in 0..PORT_ATTEMPTS {
            if may_move && outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::AddrInUse) {
                let mut any_port = self.local;
                any_port.set_port(0);
                id = bind(any_port, self.ipv6_only, &self.settings)?;
                outcome = id.listen();
            }
        }
        outcome?;
        self.ticker.include(id.interest())?;
        self.ticker.tick_every(Duration::ZERO);
        match (&self.other_port, id.local_addr()) {
            (None, local) => self.local = local,
            (Some(other), local) if local.port() != self.local.port() => {
                other.store(local.port(), Relaxed);
                self.keep_port_where_free();
            }
            (Some(_), _) => {}
        }
        self.ids.push(id);
        Ok(())
    }

    /// One iWARP device moves a wildcard to another port, and only its clients can be sent there.
    fn keep_port_where_free(&mut self) {
        let wildcard = self.local.ip();
        let is_covered = |ip: &IpAddr| match (wildcard.is_ipv6(), ip.is_ipv6()) {
            (true, false) => !self.ipv6_only,
            (own, other) => own == other,
        };
        let others = if wildcard.is_unspecified() { addresses_not_iwarp() } else { Vec::new() };
        for local in others.into_iter().filter(is_covered).map(|ip| (ip, self.local.port()).into())
        {
            let listening = bind(local, false, &self.settings).and_then(|mut id| {
                id.listen().and_then(|()| self.ticker.include(id.interest())).map(|()| id)
            });
            match listening {
                Ok(id) => self.ids.push(id),
                Err(error) => tracing::info!(address = %local, "not listening on RDMA: {error}"),
            }
        }
    }

    fn listen_again(&mut self) {
        match self.listen() {
            Ok(()) => tracing::info!(address = %self.address(), "listening on RDMA"),
            Err(error) => tracing::debug!(address = %self.address(), "no RDMA yet: {error}"),
        }
    }

    fn wait_for_device(&mut self) {
        self.ids.clear();
        self.other_port.iter().for_each(|port| port.store(0, Relaxed));
        self.ticker.tick_every(RETRY);
    }

    fn answer(
        &self,
        mut id: Id,
        event: &Event,
        queues: Option<&SharedQueues>,
    ) -> Result<Established, (Option<Id>, Error)> {
        let (settings, mut stopwatch) = (&*self.settings, Stopwatch::start());
        let peer = QueueSetup::decode(&event.private_data)
            .map_err(|fault| Error::new(ErrorKind::Refused, fault.0));
        let checked = peer.and_then(|peer| {
            check_device(&id, settings).and_then(|()| id.leave_listener()).map(|()| peer)
        });
        let peer = match checked {
            Ok(peer) => peer,
            Err(error) => return Err((Some(id), error)),
        };
        let mut link = VerbsLink::new(id, settings, queues)?;
        stopwatch.lap(SetupStep::CreateQp);
        link.meet(peer, &event.private_data);
        let data = link.private_data();
        let wanted = ReadDepths {
            initiator: event.read_depths.initiator.min(settings.read_depth),
            responder: event.read_depths.responder.min(settings.read_depth),
        };
        let reads = read_depths(&link.queue.device, wanted);
        // Data can come before ESTABLISHED does, so the link is in use from here.
        link.queue.id.accept(&data, reads, settings).map_err(|error| (None, error))?;
        Ok(establish(link, stopwatch))
    }
}

impl Listener for Acceptor {
    fn accept(&mut self, queues: Option<&SharedQueues>) -> Result<Option<Established>> {
        if self.ids.is_empty() && self.ticker.take_tick() {
            self.listen_again();
        }
        while let Some(mut event) = self.ids.iter_mut().find_map(Id::next_event) {
            if let Some(id) = event.request.take() {
                self.ids.rotate_left(1);
                // The request is used up, so the next need not wait, whatever went wrong.
                return self.answer(id, &event, queues).map(Some).map_err(|(id, error)| {
                    id.into_iter().for_each(|mut id| id.reject(&error.to_string()));
                    Error::new(ErrorKind::Refused, error.to_string())
                });
            }
            let is_removal = event.kind == sys::RDMA_CM_EVENT_DEVICE_REMOVAL;
            if self.ids.iter().any(|id| id.key() == event.subject)
                && (is_removal || event.kind == sys::RDMA_CM_EVENT_ADDR_CHANGE)
            {
                tracing::warn!(address = %self.address(), "waiting for an RDMA device after {}", event.describe());
                self.wait_for_device();
                // A bond has failed over, and its clients are connecting again right now.
                if !is_removal {
                    self.listen_again();
                }
            }
        }
        Ok(None)
    }

    fn interest(&self) -> Interest {
        self.ticker.interest()
    }

    fn address(&self) -> Address {
        Address::inet(Transport::Rdma, self.local)
    }
}

pub(in crate::transport) fn listen(
    local: SocketAddr,
    ipv6_only: bool,
    settings: &Arc<Settings>,
) -> Result<Box<dyn Listener>> {
    let mut acceptor = Acceptor::new(local, ipv6_only, settings)?;
    acceptor.listen()?;
    Ok(Box::new(acceptor))
}

/// The TCP listener of a bare address.
struct BesideRdma {
    tcp: Box<dyn Listener>,
    other_port: Arc<AtomicU16>,
    /// One that had no device at the start, and so has no place among the server's addresses.
    late: Option<Acceptor>,
    /// Takes turns with TCP.
    late_first: bool,
    redirects: bool,
}

impl BesideRdma {
    /// Where iWARP clients are sent, or 0.
    fn redirect_port(&mut self) -> u16 {
        let port = self.other_port.load(Relaxed);
        if port != 0 && !std::mem::replace(&mut self.redirects, true) {
            redirect::accept_with_first_bytes(self.tcp.interest());
        }
        port
    }

    fn accept_tcp(&mut self) -> Result<Option<Established>> {
        let port = self.redirect_port();
        // An answered client leaves the listener ready if more wait, so nothing is missed.
        let accepted = self.tcp.accept(None)?;
        Ok(accepted.filter(|it| port == 0 || !redirect::answer(it.link.interests()[0], port)))
    }
}

impl Listener for BesideRdma {
    fn accept(&mut self, queues: Option<&SharedQueues>) -> Result<Option<Established>> {
        self.late_first = !self.late_first;
        for late in [self.late_first, !self.late_first] {
            let accepted = match &mut self.late {
                Some(acceptor) if late => acceptor.accept(queues)?,
                None if late => None,
                _ => self.accept_tcp()?,
            };
            if accepted.is_some() {
                return Ok(accepted);
            }
        }
        Ok(None)
    }

    fn interest(&self) -> Interest {
        self.late.as_ref().map_or_else(|| self.tcp.interest(), Acceptor::interest)
    }

    fn address(&self) -> Address {
        self.tcp.address()
    }
}

/// The listeners of a bare address: RDMA on the port of `tcp`, now or once it can be, and `tcp`.
pub(in crate::transport) fn listen_beside(
    tcp: Box<dyn Listener>,
    ipv6_only: bool,
    settings: &Arc<Settings>,
) -> Result<Vec<Box<dyn Listener>>> {
    let local = tcp.address().socket_addr().expect("TCP has a socket address");
    let other_port = Arc::<AtomicU16>::default();
    let mut rdma = Acceptor {
        other_port: Some(other_port.clone()),
        ..Acceptor::new(local, ipv6_only, settings)?
    };
    let mut tcp = BesideRdma { tcp, other_port, late: None, late_first: false, redirects: false };
    match rdma.listen() {
        Ok(()) => {
            tcp.redirect_port();
            return Ok(vec![Box::new(rdma), Box::new(tcp)]);
        }
        // Clients would try RDMA first and reach whoever holds the port.
        Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(error),
        Err(error) => tracing::info!(address = %local, "listening on TCP only: {error}"),
    }
    if library::load().is_ok() && !local.ip().is_loopback() {
        rdma.wait_for_device();
        rdma.ticker.include(tcp.tcp.interest())?;
        tcp.late = Some(rdma);
    }
    Ok(vec![Box::new(tcp)])
}
