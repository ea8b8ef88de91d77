//! Connecting and accepting.

use super::cm::{Event, Id, ReadDepths};
use super::inventory::{addresses_note, source_on_device};
use super::link::VerbsLink;
use super::registry::OpenDevice;
use super::sys;
use crate::address::{Address, Transport};
use crate::error::{Error, ErrorKind, Result, escape};
use crate::link::Interest;
use crate::settings::Settings;
use crate::transport::{
    Dial, Established, Listener, Route, SetupStep, Stopwatch, nobody_listens, unreachable,
};
use crate::wire::QueueSetup;
use std::net::SocketAddr;
use std::sync::Arc;

/// The reject reason of InfiniBand and RoCE when nothing listens on the port.
const NO_SUCH_SERVICE: i32 = 8;

pub(super) fn read_depths(device: &OpenDevice, wanted: ReadDepths) -> ReadDepths {
    let device = &device.context.limits.attributes;
    ReadDepths {
        initiator: i32::from(wanted.initiator).min(device.max_qp_init_rd_atom) as u8,
        responder: i32::from(wanted.responder).min(device.max_qp_rd_atom) as u8,
    }
}

fn establish(link: VerbsLink, mut stopwatch: Stopwatch) -> Established {
    stopwatch.lap(SetupStep::Connect);
    let (id, device) = (&link.queue.id, Some(link.queue.device.context.limits.name.clone()));
    let route = Route { device, ..Route::inet(Transport::Rdma, id.local_addr(), id.peer_addr()) };
    Established { link: Box::new(link), route, stopwatch }
}

fn check_device(id: &Id, settings: &Settings) -> Result<()> {
    let device = OpenDevice::of(id)?;
    let (name, port) = (&device.context.limits.name, id.port());
    if settings.device.as_ref().is_some_and(|it| it != name)
        || settings.device_port.is_some_and(|it| it != port)
    {
        return Err(Error::invalid(format!(
            "that is on {name} port {port}, not on the chosen device"
        )));
    }
    Ok(())
}

enum Stage {
    Resolving(Id),
    Connecting(Box<VerbsLink>),
}

struct VerbsDial {
    stage: Option<Stage>,
    interest: Interest,
    settings: Arc<Settings>,
    stopwatch: Stopwatch,
}

fn no_route(step: SetupStep, cause: impl std::fmt::Display) -> Error {
    unreachable(format_args!("no RDMA device leads there ({step}: {cause}); {}", addresses_note()))
        .in_step(step)
}

pub(in crate::transport) fn dial(
    peer: SocketAddr,
    settings: &Arc<Settings>,
) -> Result<Box<dyn Dial>> {
    let mut stopwatch = Stopwatch::start();
    let mut id = Id::new().map_err(|error| error.in_step(SetupStep::CreateId))?;
    id.set_traffic_class(settings)?;
    stopwatch.lap(SetupStep::CreateId);
    let source =
        settings.source.map_or_else(|| source_on_device(peer.ip(), settings), |it| Ok(Some(it)))?;
    if let Some(source) = source {
        id.bind(SocketAddr::new(source, 0))
            .map_err(|cause| no_route(SetupStep::BindAddr, cause))?;
        stopwatch.lap(SetupStep::BindAddr);
    }
    id.resolve_addr(peer, settings.resolve_timeout)
        .map_err(|cause| no_route(SetupStep::ResolveAddr, cause))?;
    let (interest, settings) = (id.interest(), settings.clone());
    Ok(Box::new(VerbsDial { stage: Some(Stage::Resolving(id)), interest, settings, stopwatch }))
}

impl VerbsDial {
    fn connect(&mut self, id: Id) -> Result<Stage> {
        self.stopwatch.lap(SetupStep::ResolveRoute);
        check_device(&id, &self.settings)?;
        let mut link = VerbsLink::new(id, &self.settings)
            .map_err(|(_, error)| error.in_step(SetupStep::CreateQp))?;
        self.stopwatch.lap(SetupStep::CreateQp);
        let depth = self.settings.read_depth;
        let reads =
            read_depths(&link.queue.device, ReadDepths { initiator: depth, responder: depth });
        link.queue.id.join(false, &link.own.encode(), reads, &self.settings)?;
        Ok(Stage::Connecting(Box::new(link)))
    }
}

/// The error that `event` means for a connect, unless it can be ignored.
pub(super) fn connect_failure(event: &Event) -> Option<Error> {
    let text = event.private_data.split(|&byte| byte == 0).next().unwrap_or_default();
    Some(match event.kind {
        sys::RDMA_CM_EVENT_ADDR_ERROR => no_route(SetupStep::ResolveAddr, event.describe()),
        sys::RDMA_CM_EVENT_ROUTE_ERROR => no_route(SetupStep::ResolveRoute, event.describe()),
        sys::RDMA_CM_EVENT_REJECTED if event.status == NO_SUCH_SERVICE => nobody_listens(),
        sys::RDMA_CM_EVENT_REJECTED if !text.is_empty() => {
            Error::new(ErrorKind::Refused, format!("refused: {}", escape(text)))
        }
        sys::RDMA_CM_EVENT_REJECTED if event.status == -libc::ECONNREFUSED => nobody_listens(),
        sys::RDMA_CM_EVENT_REJECTED
        | sys::RDMA_CM_EVENT_UNREACHABLE
        | sys::RDMA_CM_EVENT_CONNECT_ERROR
        | sys::RDMA_CM_EVENT_DISCONNECTED
        | sys::RDMA_CM_EVENT_DEVICE_REMOVAL => unreachable(event.describe()),
        _ => return None,
    })
}

impl Dial for VerbsDial {
    fn advance(&mut self) -> Result<Option<Established>> {
        let mut stage = self.stage.take().expect("a dial is not advanced after its end");
        loop {
            let id = match &mut stage {
                Stage::Resolving(id) => id,
                Stage::Connecting(link) => &mut link.queue.id,
            };
            let Some(event) = id.next_event() else {
                self.stage = Some(stage);
                return Ok(None);
            };
            stage = match (event.kind, stage) {
                (sys::RDMA_CM_EVENT_ADDR_RESOLVED, Stage::Resolving(mut id)) => {
                    self.stopwatch.lap(SetupStep::ResolveAddr);
                    id.resolve_route(self.settings.resolve_timeout)
                        .map_err(|cause| no_route(SetupStep::ResolveRoute, cause))?;
                    Stage::Resolving(id)
                }
                (sys::RDMA_CM_EVENT_ROUTE_RESOLVED, Stage::Resolving(id)) => self.connect(id)?,
                (sys::RDMA_CM_EVENT_ESTABLISHED, Stage::Connecting(mut link)) => {
                    link.meet(
                        QueueSetup::decode(&event.private_data)
                            .map_err(|fault| unreachable(fault.0))?,
                    );
                    link.nudge_until_heard()?;
                    return Ok(Some(establish(*link, self.stopwatch.clone())));
                }
                (_, stage) => connect_failure(&event).map_or(Ok(stage), Err)?,
            };
        }
    }

    fn interest(&self) -> Interest {
        self.interest
    }
}

struct Acceptor {
    id: Id,
    settings: Arc<Settings>,
}

pub(in crate::transport) fn listen(
    local: SocketAddr,
    settings: &Arc<Settings>,
) -> Result<Box<dyn Listener>> {
    let mut id = Id::new()?;
    id.set_traffic_class(settings)?;
    let no_device = || {
        let fault = format!("no RDMA device has the address {}; {}", local.ip(), addresses_note());
        Error::new(ErrorKind::Unsupported, fault)
    };
    id.bind(local)
        .map_err(|error| if error.kind() == ErrorKind::AddrInUse { error } else { no_device() })?;
    if local.ip().is_unspecified() {
        source_on_device(local.ip(), settings)?;
    } else if id.context().is_none() {
        // A loopback address binds to no device, and then no client can reach it.
        return Err(no_device());
    } else {
        check_device(&id, settings)?;
    }
    id.listen()?;
    Ok(Box::new(Acceptor { id, settings: settings.clone() }))
}

impl Acceptor {
    fn answer(&self, mut id: Id, event: &Event) -> Result<Established, (Option<Id>, Error)> {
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
        let mut link = VerbsLink::new(id, settings)?;
        stopwatch.lap(SetupStep::CreateQp);
        link.meet(peer);
        let wanted = ReadDepths {
            initiator: event.read_depths.initiator.min(settings.read_depth),
            responder: event.read_depths.responder.min(settings.read_depth),
        };
        let reads = read_depths(&link.queue.device, wanted);
        // Data can come before ESTABLISHED does, so the link is in use from here.
        link.queue
            .id
            .join(true, &link.own.encode(), reads, settings)
            .map_err(|error| (None, error))?;
        Ok(establish(link, stopwatch))
    }
}

impl Listener for Acceptor {
    fn accept(&mut self) -> Result<Option<Established>> {
        while let Some(mut event) = self.id.next_event() {
            if let Some(id) = event.request.take() {
                return self.answer(id, &event).map(Some).map_err(|(id, error)| {
                    id.into_iter().for_each(|mut id| id.reject(&error.to_string()));
                    error
                });
            }
            if event.kind == sys::RDMA_CM_EVENT_DEVICE_REMOVAL {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    "the listener's RDMA device was removed",
                ));
            }
        }
        Ok(None)
    }

    fn interest(&self) -> Interest {
        self.id.interest()
    }

    fn address(&self) -> Address {
        Address::inet(Transport::Rdma, self.id.local_addr())
    }
}
