//! Times the steps of bare rdma_cm connections, as rdma-core's `cmtime` does.
//!
//! All connections share one event channel and one thread, and go through each step together.

use super::has_ended;
use coverb::{Error, ErrorKind, Result};
use coverb_core::transport::verbs::bare::{BareId, EventKind};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

/// The kernel reports its own timeouts as events. This much later, none is coming.
const GRACE: Duration = Duration::from_secs(2);

/// What [`time_connections`] does.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Where either `cmtime` listens.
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

struct Node {
    id: BareId,
    /// It has passed every step so far.
    alive: bool,
    /// When the step that it waits for began.
    since: Option<Instant>,
    retries_left: u8,
}

/// The client's connections, by [`BareId::key`].
struct Fleet {
    nodes: HashMap<usize, Node>,
    /// It only holds the channel.
    anchor: BareId,
    plan: Plan,
    steps: Vec<StepTimes>,
}

/// Makes the connections, ends them, and gives the times of each step in order. A connection that
/// fails is counted there and takes no further step but the last.
pub fn time_connections(plan: Plan) -> Result<Vec<StepTimes>> {
    let Plan { server, timeout, .. } = plan;
    let anchor = BareId::new(plan.retries)?;
    let mut fleet = Fleet { nodes: HashMap::new(), anchor, plan, steps: Vec::new() };
    fleet.step("create id", Fleet::create_ids);
    if let Some(source) = plan.source {
        fleet.each("bind addr", None, |id| id.bind(SocketAddr::new(source, 0)));
    }
    fleet
        .each("resolve addr", Some(EventKind::AddrResolved), |id| id.resolve_addr(server, timeout));
    fleet.each("resolve route", Some(EventKind::RouteResolved), |id| id.resolve_route(timeout));
    fleet.step("create qp", Fleet::create_queue_pairs);
    fleet.each("connect", Some(EventKind::Established), BareId::connect);
    fleet.each("disconnect", Some(EventKind::Disconnected), |id| {
        id.disconnect();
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
                Ok(mut id) => {
                    times.passed.push(since.elapsed());
                    self.nodes
                        .insert(id.key(), Node { id, alive: true, since: None, retries_left: 0 });
                }
                Err(error) => times.fail(|| error),
            }
        }
    }

    fn create_queue_pairs(&mut self, times: &mut StepTimes) {
        for (key, mut node) in std::mem::take(&mut self.nodes) {
            if node.alive {
                let since = Instant::now();
                let (id, outcome) = node.id.create_queue_pair();
                (node.id, node.alive) = (id, outcome.is_ok());
                match outcome {
                    Ok(()) => times.passed.push(since.elapsed()),
                    Err(error) => times.fail(|| error),
                }
            }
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
        done: Option<EventKind>,
        start: impl Fn(&mut BareId) -> Result<()>,
    ) {
        self.step(name, |fleet, times| {
            let (keys, mut waiting) = (Vec::from_iter(fleet.nodes.keys().copied()), 0);
            for key in keys {
                let Some(node) = fleet.nodes.get_mut(&key).filter(|node| node.alive) else {
                    continue;
                };
                let since = Instant::now();
                match (start(&mut node.id), done) {
                    (Ok(()), None) => times.passed.push(since.elapsed()),
                    (Ok(()), Some(done)) => {
                        (node.since, node.retries_left) = (Some(since), fleet.plan.retries);
                        // Looking now keeps the later starts out of this connection's time.
                        waiting = waiting + 1 - fleet.take_events(done, &start, times);
                    }
                    (Err(error), _) => {
                        node.alive = false;
                        times.fail(|| error);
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
        done: EventKind,
        start: &impl Fn(&mut BareId) -> Result<()>,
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
                let fault = format!("no answer within {patience:?}");
                times.fail(|| Error::new(ErrorKind::Unreachable, fault));
            }
        }
    }

    /// Handles the events that have come, and says for how many connections the wait is over.
    fn take_events(
        &mut self,
        done: EventKind,
        start: &impl Fn(&mut BareId) -> Result<()>,
        times: &mut StepTimes,
    ) -> usize {
        let mut ended = 0;
        while let Some(event) = self.anchor.next_event() {
            let Some(node) = self.nodes.get_mut(&event.subject()).filter(|node| node.alive) else {
                continue;
            };
            let unresolved = event.kind() == EventKind::Unresolved;
            if unresolved && node.retries_left > 0 && start(&mut node.id).is_ok() {
                node.retries_left -= 1;
            } else if let Some(since) = node.since.take_if(|_| event.kind() == done) {
                times.passed.push(since.elapsed());
                ended += 1;
            } else if unresolved || has_ended(&event) {
                node.alive = false;
                ended += usize::from(node.since.take().is_some());
                times.fail(|| event.error());
            }
        }
        ended
    }
}
