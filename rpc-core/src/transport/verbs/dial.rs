//! Connecting.

use super::cm::{Event, Id, ReadDepths};
use super::inventory::{addresses_note, source_on_device};
use super::link::VerbsLink;
use super::setup::{PORT_ATTEMPTS, check_device, establish, read_depths};
use super::shared::SharedQueues;
use super::{redirect, sys};
use crate::address::{Address, Transport};
use crate::error::{Error, ErrorKind, Result, escape};
use crate::link::Interest;
use crate::settings::Settings;
use crate::transport::{Dial, Established, SetupStep, Stopwatch, nobody_listens, unreachable};
use crate::wire::QueueSetup;
use rustix::io::Errno;
use std::io::{PipeReader, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

/// The reject reason of InfiniBand and RoCE when nothing listens on the port.
const NO_SUCH_SERVICE: i32 = 8;

type Called = (Box<VerbsLink>, Result<(), Errno>);

enum Stage {
    Resolving(Id),
    /// A thread is in `rdma_connect`, and writes to the pipe when that has returned.
    Calling(PipeReader, Receiver<Called>),
    Connecting(Box<VerbsLink>),
}

struct VerbsDial {
    stage: Option<Stage>,
    interest: Interest,
    peer: SocketAddr,
    /// Where the server has sent us instead.
    other_port: Option<u16>,
    attempts_left: u8,
    settings: Arc<Settings>,
    queues: Option<Arc<SharedQueues>>,
    stopwatch: Stopwatch,
}

fn no_route(step: SetupStep, cause: impl std::fmt::Display) -> Error {
    unreachable(format_args!("no RDMA device leads there ({step}: {cause}); {}", addresses_note()))
        .in_step(step)
}

pub(in crate::transport) fn dial(
    peer: SocketAddr,
    settings: &Arc<Settings>,
    queues: Option<Arc<SharedQueues>>,
) -> Result<Box<dyn Dial>> {
    let stopwatch = Stopwatch::start();
    let id = Id::new().map_err(|error| error.in_step(SetupStep::CreateId))?;
    let mut dial = VerbsDial {
        stage: None,
        interest: id.interest(),
        peer,
        other_port: None,
        attempts_left: PORT_ATTEMPTS,
        settings: settings.clone(),
        queues,
        stopwatch,
    };
    dial.stage = Some(dial.resolve(id)?);
    Ok(Box::new(dial))
}

impl VerbsDial {
    fn resolve(&mut self, mut id: Id) -> Result<Stage> {
        let (settings, mut peer) = (&*self.settings, self.peer);
        peer.set_port(self.other_port.unwrap_or(peer.port()));
        id.set_traffic_class(settings)?;
        self.stopwatch.lap(SetupStep::CreateId);
        let source = settings
            .source
            .map_or_else(|| source_on_device(peer.ip(), settings), |it| Ok(Some(it)))?;
        if let Some(source) = source {
            id.bind(SocketAddr::new(source, 0))
                .map_err(|cause| no_route(SetupStep::BindAddr, cause))?;
            self.stopwatch.lap(SetupStep::BindAddr);
        }
        id.resolve_addr(peer, settings.resolve_timeout)
            .map_err(|cause| no_route(SetupStep::ResolveAddr, cause))?;
        Ok(Stage::Resolving(id))
    }

    /// Starts over on the same channel. Destroying the old id takes its events off that.
    fn start_over(&mut self, old: &Id) -> Result<Stage> {
        self.stopwatch.steps.clear();
        self.resolve(old.sibling()?)
    }

    fn connect(&mut self, id: Id) -> Result<Stage> {
        self.stopwatch.lap(SetupStep::ResolveRoute);
        check_device(&id, &self.settings)?;
        let mut link = VerbsLink::new(id, &self.settings, self.queues.as_deref())
            .map(Box::new)
            .map_err(|(_, error)| error.in_step(SetupStep::CreateQp))?;
        self.stopwatch.lap(SetupStep::CreateQp);
        let depth = self.settings.read_depth;
        let reads =
            read_depths(&link.queue.device, ReadDepths { initiator: depth, responder: depth });
        let (data, settings) = (link.private_data(), self.settings.clone());
        let blocks = link.queue.device.context.limits.is_soft_iwarp();
        let call = move || {
            let outcome = link.queue.id.connect(&data, reads, &settings);
            (link, outcome)
        };
        if !blocks {
            return self.called(call());
        }
        // Soft-iWARP makes its TCP connection inside the call, which takes minutes if nobody answers.
        let (ready, mut bell) = std::io::pipe().map_err(|cause| Error::os("pipe", cause))?;
        let (sender, receiver) = channel();
        // With a reader of its own, the thread's write cannot raise SIGPIPE.
        let reader = ready.try_clone().map_err(|cause| Error::os("dup", cause))?;
        crate::spawn_thread("connect", move || {
            let _ = (sender.send(call()), bell.write(&[0]));
            drop(reader);
        })?;
        Ok(Stage::Calling(ready, receiver))
    }

    fn called(&mut self, (link, outcome): Called) -> Result<Stage> {
        let Err(errno) = outcome else { return Ok(Stage::Connecting(link)) };
        match errno {
            Errno::ADDRINUSE | Errno::ADDRNOTAVAIL if self.attempts_left > 0 => {
                self.attempts_left -= 1;
                self.start_over(&link.queue.id)
            }
            _ => Err(connect_error(errno)),
        }
    }
}

/// The error for a connect request that could not be sent.
pub(super) fn connect_error(errno: Errno) -> Error {
    match errno {
        Errno::CONNREFUSED => nobody_listens(),
        _ => unreachable(format_args!("rdma_connect: {errno}")),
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
            let event = match &mut stage {
                Stage::Resolving(id) => id.next_event(),
                Stage::Calling(_, outcome) if let Ok(called) = outcome.try_recv() => {
                    stage = self.called(called)?;
                    continue;
                }
                Stage::Calling(..) => None,
                Stage::Connecting(link) => link.queue.id.next_event(),
            };
            let Some(event) = event else {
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
                        &event.private_data,
                    );
                    link.nudge_until_heard()?;
                    let mut established = establish(*link, self.stopwatch.clone());
                    established.route.peer = Address::inet(Transport::Rdma, self.peer);
                    return Ok(Some(established));
                }
                // A Soft-iWARP server has taken the TCP connection by now, so it is only busy.
                (sys::RDMA_CM_EVENT_UNREACHABLE, Stage::Connecting(link))
                    if link.queue.device.context.limits.is_soft_iwarp()
                        && self.attempts_left > 0 =>
                {
                    self.attempts_left -= 1;
                    self.start_over(&link.queue.id)?
                }
                (sys::RDMA_CM_EVENT_REJECTED, Stage::Connecting(link))
                    if self.other_port.is_none()
                        && let Some(port) = redirect::named_port(&event.private_data) =>
                {
                    self.other_port = Some(port);
                    self.start_over(&link.queue.id)?
                }
                (_, stage) => connect_failure(&event).map_or(Ok(stage), Err)?,
            };
        }
    }

    fn interest(&self) -> Interest {
        match &self.stage {
            Some(Stage::Calling(ready, _)) => Interest::readable(ready.as_raw_fd()),
            _ => self.interest,
        }
    }
}
