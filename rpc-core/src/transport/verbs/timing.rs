//! Times the steps of bare rdma_cm connections, as rdma-core's `cmtime` does and against it.
//!
//! The connections carry no private data and no messages. All of them share one event channel and
//! one thread, and go through each step together. Unlike the transport, this blocks.

use super::cm::{Event, Id, ReadDepths};
use super::dial::{connect_error, connect_failure};
use super::inventory::addresses_note;
use super::queue::Queue;
use super::registry::OpenDevice;
use super::setup::read_depths;
use super::sys;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Pool;
use crate::settings::Settings;
use crate::transport::unreachable;
use rustc_hash::FxHashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

/// The kernel reports its own timeouts as events. This much later, none is coming.
const GRACE: Duration = Duration::from_secs(2);

/// What [`time_connections`] does.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Where a [`Host`] or `cmtime` listens.
    pub server: SocketAddr,
    /// The address to bind to. Without one there is no such step.
    pub source: Option<IpAddr>,
    /// How many connections to make.
    pub connections: usize,
    /// How often to resolve again, and the NIC's retry count. At most 7.
    pub retries: u8,
    /// For each attempt to resolve.
    pub timeout: Duration,
}

/// How one step went, over all the connections that came so far.
#[derive(Debug)]
pub struct StepTimes {
    /// As `cmtime` spells it.
    pub name: &'static str,
    /// From the first connection's start to the last one's end.
    pub total: Duration,
    /// For each connection that passed, from its own start to its own end.
    pub passed: Vec<Duration>,
    /// The connections that failed here.
    pub failures: usize,
    /// Why the first of those did.
    pub first_error: Option<Error>,
}

impl StepTimes {
    /// Errors can be slow to explain, so only the first is made.
    fn fail(&mut self, error: impl FnOnce() -> Error) {
        self.failures += 1;
        self.first_error.get_or_insert_with(error);
    }
}

// Most ends become paired, and a box would add an allocation to the step that is timed.
#[allow(clippy::large_enum_variant)]
enum End {
    Bare(Id),
    Paired(Queue),
}

impl End {
    fn id(&mut self) -> &mut Id {
        match self {
            End::Bare(id) => id,
            End::Paired(queue) => &mut queue.id,
        }
    }
}

fn pair(id: Id) -> Result<Queue, (Id, Error)> {
    match OpenDevice::of(&id) {
        Ok(device) => Queue::create(id, (device.shared_domain.clone(), device), None, (1, 1)),
        Err(error) => Err((id, error)),
    }
}

struct Node {
    end: End,
    /// It has passed every step so far.
    alive: bool,
    /// When the step that it waits for began.
    since: Option<Instant>,
    retries_left: u8,
}

/// The client's connections, by [`Id::key`].
struct Fleet {
    nodes: FxHashMap<usize, Node>,
    /// It only holds the channel.
    anchor: Id,
    plan: Plan,
    steps: Vec<StepTimes>,
}

/// Makes the connections, ends them, and gives the times of each step in order. A connection that
/// fails is counted there and takes no further step but the last.
pub fn time_connections(plan: Plan) -> Result<Vec<StepTimes>> {
    let Plan { server, timeout, .. } = plan;
    let settings = Settings { retry_count: plan.retries, ..Settings::new(Pool::default()) };
    let mut fleet =
        Fleet { nodes: FxHashMap::default(), anchor: Id::new()?, plan, steps: Vec::new() };
    fleet.step("create id", Fleet::create_ids);
    if let Some(source) = plan.source {
        fleet.each("bind addr", None, |end| end.id().bind(SocketAddr::new(source, 0)));
    }
    fleet.each("resolve addr", Some(sys::RDMA_CM_EVENT_ADDR_RESOLVED), |end| {
        end.id().resolve_addr(server, timeout)
    });
    fleet.each("resolve route", Some(sys::RDMA_CM_EVENT_ROUTE_RESOLVED), |end| {
        end.id().resolve_route(timeout)
    });
    fleet.step("create qp", Fleet::create_queue_pairs);
    fleet.each("connect", Some(sys::RDMA_CM_EVENT_ESTABLISHED), |end| {
        let reads =
            read_depths(&*OpenDevice::of(end.id())?, ReadDepths { initiator: 1, responder: 1 });
        end.id().connect(&[], reads, &settings).map_err(connect_error)
    });
    fleet.each("disconnect", Some(sys::RDMA_CM_EVENT_DISCONNECTED), |end| {
        end.id().disconnect();
        Ok(())
    });
    fleet.step("destroy", Fleet::destroy);
    Ok(fleet.steps)
}

impl Fleet {
    fn step(&mut self, name: &'static str, run: impl FnOnce(&mut Fleet, &mut StepTimes)) {
        let passed = Vec::with_capacity(self.plan.connections);
        let mut times =
            StepTimes { name, total: Duration::ZERO, passed, failures: 0, first_error: None };
        let started = Instant::now();
        run(self, &mut times);
        self.steps.push(StepTimes { total: started.elapsed(), ..times });
    }

    fn create_ids(&mut self, times: &mut StepTimes) {
        for _ in 0..self.plan.connections {
            let since = Instant::now();
            match self.anchor.sibling() {
                Ok(id) => {
                    times.passed.push(since.elapsed());
                    let (key, end) = (id.key(), End::Bare(id));
                    self.nodes.insert(key, Node { end, alive: true, since: None, retries_left: 0 });
                }
                Err(error) => times.fail(|| error),
            }
        }
    }

    fn create_queue_pairs(&mut self, times: &mut StepTimes) {
        for (key, mut node) in std::mem::take(&mut self.nodes) {
            let since = Instant::now();
            node.end = match node.end {
                End::Bare(id) if node.alive => match pair(id) {
                    Ok(queue) => {
                        times.passed.push(since.elapsed());
                        End::Paired(queue)
                    }
                    Err((id, error)) => {
                        times.fail(|| error);
                        node.alive = false;
                        End::Bare(id)
                    }
                },
                end => end,
            };
            self.nodes.insert(key, node);
        }
    }

    fn destroy(&mut self, times: &mut StepTimes) {
        for (_, node) in self.nodes.drain() {
            let since = Instant::now();
            drop(node);
            times.passed.push(since.elapsed());
        }
    }

    /// A step that `start` begins for each live connection, and that `done` ends if there is one.
    fn each(
        &mut self,
        name: &'static str,
        done: Option<sys::rdma_cm_event_type>,
        start: impl Fn(&mut End) -> Result<()>,
    ) {
        self.step(name, |fleet, times| {
            let (keys, mut waiting) = (Vec::from_iter(fleet.nodes.keys().copied()), 0);
            for key in keys {
                let Some(node) = fleet.nodes.get_mut(&key).filter(|node| node.alive) else {
                    continue;
                };
                let since = Instant::now();
                match (start(&mut node.end), done) {
                    (Ok(()), None) => times.passed.push(since.elapsed()),
                    (Ok(()), Some(done)) => {
                        (node.since, node.retries_left) = (Some(since), fleet.plan.retries);
                        // Looking now keeps the later starts out of this connection's time.
                        waiting = waiting + 1 - fleet.take_events(done, &start, times);
                    }
                    (Err(error), _) => {
                        node.alive = false;
                        times.fail(|| match error.kind() {
                            ErrorKind::Unreachable if done.is_some() => error,
                            _ => unreachable(format_args!("{error}; {}", addresses_note())),
                        });
                    }
                }
            }
            if let Some(done) = done {
                fleet.await_events(waiting, done, &start, times);
            }
        });
    }

    fn await_events(
        &mut self,
        mut waiting: usize,
        done: sys::rdma_cm_event_type,
        start: &impl Fn(&mut End) -> Result<()>,
        times: &mut StepTimes,
    ) {
        let patience = self.plan.timeout * (u32::from(self.plan.retries) + 1) + GRACE;
        let mut last_end = Instant::now();
        while let Some(left) = patience.checked_sub(last_end.elapsed()).filter(|_| waiting > 0) {
            self.anchor.block(None, Some(left));
            if let ended @ 1.. = self.take_events(done, start, times) {
                (waiting, last_end) = (waiting - ended, Instant::now());
            }
        }
        for node in self.nodes.values_mut() {
            if node.since.take().is_some() {
                node.alive = false;
                times.fail(|| unreachable(format_args!("no answer within {patience:?}")));
            }
        }
    }

    /// Handles the events that have come, and says for how many connections the wait is over.
    fn take_events(
        &mut self,
        done: sys::rdma_cm_event_type,
        start: &impl Fn(&mut End) -> Result<()>,
        times: &mut StepTimes,
    ) -> usize {
        let mut ended = 0;
        while let Some(event) = self.anchor.next_event() {
            let Some(node) = self.nodes.get_mut(&event.subject).filter(|node| node.alive) else {
                continue;
            };
            let unresolved = [sys::RDMA_CM_EVENT_ADDR_ERROR, sys::RDMA_CM_EVENT_ROUTE_ERROR]
                .contains(&event.kind);
            if unresolved && node.retries_left > 0 && start(&mut node.end).is_ok() {
                node.retries_left -= 1;
            } else if let Some(since) = node.since.take_if(|_| event.kind == done) {
                times.passed.push(since.elapsed());
                ended += 1;
            } else if unresolved || is_final(&event) {
                node.alive = false;
                ended += usize::from(node.since.take().is_some());
                times.fail(|| {
                    connect_failure(&event).unwrap_or_else(|| unreachable(event.describe()))
                });
            }
        }
        ended
    }
}

/// Whether the connection is over, or will never be.
fn is_final(event: &Event) -> bool {
    matches!(
        event.kind,
        sys::RDMA_CM_EVENT_REJECTED
            | sys::RDMA_CM_EVENT_UNREACHABLE
            | sys::RDMA_CM_EVENT_CONNECT_ERROR
            | sys::RDMA_CM_EVENT_DISCONNECTED
            | sys::RDMA_CM_EVENT_DEVICE_REMOVAL
    )
}

/// The server's side: it accepts every request, and holds the connection until the client ends it.
pub struct Host {
    /// By [`Id::key`]. Their events come on the listener's channel.
    connections: FxHashMap<usize, Queue>,
    listener: Id,
    settings: Settings,
}

impl Host {
    /// Listens on `local`, which may be a wildcard.
    pub fn listen(local: SocketAddr) -> Result<Host> {
        let mut listener = Id::new()?;
        match listener.bind(local) {
            Err(error) if error.kind() != ErrorKind::Unreachable => return Err(error),
            // A loopback address binds to no device, and then no client can reach it.
            Ok(()) if local.ip().is_unspecified() || listener.context().is_some() => {
                listener.listen()?
            }
            _ => {
                let fault = format!("no RDMA device has that address; {}", addresses_note());
                return Err(Error::new(ErrorKind::Unsupported, fault));
            }
        }
        let settings = Settings::new(Pool::default());
        Ok(Host { connections: FxHashMap::default(), listener, settings })
    }

    /// Where it listens, with the port that it got.
    pub fn local_addr(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    /// Serves until `stop` is readable or closed, and tells `answered` how each request went.
    pub fn serve(
        mut self,
        stop: BorrowedFd<'_>,
        mut answered: impl FnMut(Result<()>),
    ) -> Result<()> {
        while !self.listener.block(Some(stop), None) {
            while let Some(mut event) = self.listener.next_event() {
                if let Some(id) = event.request.take() {
                    answered(self.accept(id, event.read_depths));
                } else if is_final(&event) && event.subject == self.listener.key() {
                    return Err(unreachable(format_args!(
                        "the listener ended: {}",
                        event.describe()
                    )));
                } else if is_final(&event) {
                    self.connections.remove(&event.subject);
                }
            }
        }
        Ok(())
    }

    fn accept(&mut self, id: Id, wanted: ReadDepths) -> Result<()> {
        let mut queue = pair(id).map_err(|(mut id, error)| {
            id.reject(&error.to_string());
            error
        })?;
        let reads = read_depths(&queue.device, wanted);
        queue.id.accept(&[], reads, &self.settings)?;
        self.connections.insert(queue.id.key(), queue);
        Ok(())
    }
}
