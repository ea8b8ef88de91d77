//! One transfer over the rails.
//!
//! A write that was on a lost connection may still land there, long after another rail has repeated
//! it and the pages have been given out again. So the job ends only once the server has fenced
//! that connection off.
//!
//! Pages that are taken back and given out again must get no later chunk either. So each rail watches
//! the whole list, and one that may have missed such news is not used.

use super::Rail;
use super::chunks::chunks;
use coverb_core::event_loop::shield;
use coverb_core::{
    Connection, Error, ErrorKind, FenceToken, Memory, Op, RegionName, RemoteRegion, Result,
    TransferList, sleep,
};
use futures_lite::FutureExt;
use futures_lite::future::{Boxed, yield_now};
use std::collections::VecDeque;
use std::iter::Peekable;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

/// One is leaving while the end of the other is reported.
const CHUNKS_IN_FLIGHT: usize = 2;

pub(super) type Start =
    fn(&Connection, Memory, RemoteRegion, &TransferList, Option<u32>) -> Op<Memory>;

pub(super) struct Plan {
    pub start: Start,
    pub local: Memory,
    pub name: RegionName,
    pub list: TransferList,
    /// Until it has been sent.
    pub immediate: Option<u32>,
}

struct Joined {
    conn: Connection,
    token: FenceToken,
    region: RemoteRegion,
    version: u64,
    watch: Op<()>,
    /// Its connection has turned the watch or a chunk away, so it gets no more.
    is_cut: bool,
}

struct Flight {
    chunk: TransferList,
    immediate: Option<u32>,
    op: Op<Memory>,
}

/// The connection that a fence was sent on, and its operation.
type Fence = (Connection, Op<()>);

enum Lane {
    Joining(Boxed<Result<Joined>>),
    Working(Box<Joined>, VecDeque<Flight>),
    /// It is of no more use to this job.
    Out,
}

pub(super) struct Job {
    rails: Arc<[Rail]>,
    lanes: Vec<Lane>,
    plan: Plan,
    fresh: Peekable<Box<dyn Iterator<Item = TransferList> + Send>>,
    again: Vec<TransferList>,
    /// Of the first rail that joined.
    first: Option<(FenceToken, u64)>,
    /// Lost connections on which bytes may still land, each with the fence that is on its way.
    unfenced: Vec<(FenceToken, Option<Fence>)>,
    /// Until it has passed, or the transfer is cancelled.
    deadline: Option<Op<()>>,
    failure: Option<Error>,
    has_started: bool,
    /// A fence has failed.
    may_land: bool,
    /// A chunk or the immediate has failed for good.
    has_gap: bool,
}

fn is_cut(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Closed | ErrorKind::ShuttingDown)
}

/// An interceptor can fail a call with the error of another connection, which is no cut of this one.
fn has_stopped_calls(conn: &Connection) -> bool {
    conn.load().is_err()
}

fn join(rail: &Rail, plan: &Plan) -> Lane {
    let (channel, name, list) = (rail.channel.clone(), plan.name.clone(), plan.list.clone());
    Lane::Joining(Box::pin(async move {
        loop {
            let conn = channel.connection().await?;
            let (token, region) = (conn.fence_token(), conn.open_region_with_version(name.clone()));
            match futures_lite::future::try_zip(token, region).await {
                Ok((token, (region, version))) => {
                    return Ok(Joined {
                        watch: conn.watch_list(region, &list),
                        conn,
                        token,
                        region,
                        version,
                        is_cut: false,
                    });
                }
                Err(error) if is_cut(&error) && has_stopped_calls(&conn) => yield_now().await,
                Err(error) => return Err(error),
            }
        }
    }))
}

impl Job {
    pub fn new(rails: Arc<[Rail]>, plan: Plan, timeout: Option<Duration>) -> Job {
        let fresh: Box<dyn Iterator<Item = _> + Send> = Box::new(chunks(&plan.list, rails.len()));
        Job {
            lanes: rails.iter().map(|rail| join(rail, &plan)).collect(),
            rails,
            plan,
            fresh: fresh.peekable(),
            again: Vec::new(),
            first: None,
            unfenced: Vec::new(),
            deadline: Some(sleep(timeout.unwrap_or(Duration::MAX))),
            failure: None,
            has_started: false,
            may_land: false,
            has_gap: false,
        }
    }

    /// Aborts what is in flight. The first `error` is the job's result, unless all lands anyway.
    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        // The sleep fails if the transfer is cancelled, while fences must go on.
        if let Some(Poll::Ready(slept)) = self.deadline.as_mut().map(|it| it.poll(context)) {
            self.deadline = None;
            self.fail(slept.err().unwrap_or_else(|| self.timed_out()));
        }
        let had_failed = self.failure.is_some();
        let poll = shield(|| self.step(context));
        if self.failure.is_some() && !had_failed {
            context.waker().wake_by_ref();
        }
        poll
    }

    fn step(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        for index in 0..self.lanes.len() {
            let lane = std::mem::replace(&mut self.lanes[index], Lane::Out);
            self.lanes[index] = self.advance(index, lane, context);
        }
        self.fence(context);
        if self.lanes.iter().all(|it| matches!(it, Lane::Out)) {
            let fault =
                "the region was replaced, or a part of it taken back, while the rails were down";
            self.fail(Error::new(ErrorKind::BadAccess, fault));
        }
        let is_moving = self
            .lanes
            .iter()
            .any(|it| matches!(it, Lane::Working(_, flights) if !flights.is_empty()));
        if is_moving || self.unfenced.iter().any(|it| it.1.is_some()) {
            return Poll::Pending;
        }
        let has_stopped = self.unfenced.is_empty() && !self.may_land;
        let has_landed = has_stopped
            && self.first.is_some()
            && !self.has_gap
            && self.again.is_empty()
            && self.fresh.peek().is_none();
        if has_landed && self.has_started && self.plan.immediate.is_none() {
            return Poll::Ready(Ok(()));
        }
        if let Some(error) = self.failure.take() {
            return Poll::Ready(Err(error.having_run(self.has_started).stopped(has_stopped)));
        }
        if !has_landed {
            return Poll::Pending;
        }
        let Some(immediate) = self.plan.immediate else { return Poll::Ready(Ok(())) };
        if let Some(Lane::Working(joined, flights)) =
            self.lanes.iter_mut().find(|it| matches!(it, Lane::Working(..)))
        {
            flights.push_back(self.plan.start(joined, TransferList::default(), Some(immediate)));
            (self.plan.immediate, self.has_started) = (None, true);
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn timed_out(&self) -> Error {
        let is_down = |lane: &&Lane| !matches!(lane, Lane::Working(..));
        let (down, all) = (self.lanes.iter().filter(is_down).count(), self.lanes.len());
        Error::new(
            ErrorKind::DeadlineExceeded,
            format!("the deadline passed, with {down} of {all} rails down"),
        )
    }

    fn advance(&mut self, index: usize, lane: Lane, context: &mut Context<'_>) -> Lane {
        let (mut joined, mut flights) = match lane {
            Lane::Working(joined, flights) => (joined, flights),
            Lane::Joining(mut joining) => match joining.poll(context).map(|it| self.admit(it?)) {
                Poll::Pending => return Lane::Joining(joining),
                Poll::Ready(Ok(Some(joined))) => (Box::new(joined), VecDeque::new()),
                Poll::Ready(Ok(None)) => return Lane::Out,
                Poll::Ready(Err(error)) => {
                    self.fail(error);
                    return Lane::Out;
                }
            },
            Lane::Out => return Lane::Out,
        };
        joined.is_cut |= joined.conn.close_reason().is_some();
        if let Poll::Ready(Err(error)) = joined.watch.poll(context) {
            joined.is_cut |= is_cut(&error);
            if !is_cut(&error) {
                self.fail(error);
            }
            joined.watch = Op::new(std::future::pending());
        }
        while !joined.is_cut && self.failure.is_none() && flights.len() < CHUNKS_IN_FLIGHT {
            let Some(chunk) = self.again.pop().or_else(|| self.fresh.next()) else { break };
            flights.push_back(self.plan.start(&mut joined, chunk, None));
            self.has_started = true;
        }
        if self.failure.is_some() {
            // The hook may take the region away, which is no reason to doubt that it has run.
            let is_given_up = |it: &&mut Flight| it.immediate.is_none() || self.deadline.is_none();
            flights.iter_mut().filter(is_given_up).for_each(|it| it.op.cancel());
        }
        if let Some(Poll::Ready(result)) = flights.front_mut().map(|it| it.op.poll(context)) {
            let flight = flights.pop_front().expect("it has just been polled");
            joined.is_cut |= result.as_ref().is_err_and(is_cut);
            self.end(index, joined.token, flight, result);
            // The other rails get their turn first.
            context.waker().wake_by_ref();
        }
        // This must come before the step's end, which would give the immediate to an idle lane again.
        if joined.is_cut && flights.is_empty() {
            context.waker().wake_by_ref();
            return join(&self.rails[index], &self.plan);
        }
        Lane::Working(joined, flights)
    }

    fn admit(&mut self, joined: Joined) -> Result<Option<Joined>> {
        let (token, version) = *self.first.get_or_insert((joined.token, joined.version));
        if !token.has_server_of(&joined.token) {
            let fault = "the rails lead to different servers, or their server has restarted";
            return Err(Error::new(ErrorKind::InvalidInput, fault));
        }
        self.plan.list.check(self.plan.local.len(), joined.region.len())?;
        Ok(Some(joined).filter(|it| it.version == version))
    }

    fn end(&mut self, index: usize, token: FenceToken, flight: Flight, result: Result<Memory>) {
        let Err(error) = result else {
            self.rails[index].bytes.fetch_add(flight.chunk.bytes(), Relaxed);
            return;
        };
        if !error.has_stopped() && self.unfenced.iter().all(|it| it.0 != token) {
            self.unfenced.push((token, None));
        }
        match flight.immediate {
            None if is_cut(&error) => self.again.push(flight.chunk),
            // A hook that may have run must not run again.
            Some(_) if is_cut(&error) && !error.may_have_run() => {
                self.plan.immediate = flight.immediate
            }
            _ => {
                self.has_gap = true;
                self.fail(error.without_piece())
            }
        }
    }

    fn fence(&mut self, context: &mut Context<'_>) {
        // One that has just been cut fails the fence at once, which brings about another round.
        let working = self.lanes.iter().filter_map(|lane| match lane {
            Lane::Working(joined, _) => Some(&joined.conn),
            _ => None,
        });
        let (mut failure, mut working) = (None, working.cycle());
        self.unfenced.retain_mut(|(token, fence)| {
            if fence.is_none() {
                *fence = working.next().map(|conn| (conn.clone(), conn.fence(*token)));
            }
            match fence.as_mut().map(|(conn, op)| (op.poll(context), conn)) {
                Some((Poll::Ready(Err(error)), conn))
                    if is_cut(&error) && has_stopped_calls(conn) =>
                {
                    *fence = None;
                    context.waker().wake_by_ref();
                    true
                }
                Some((Poll::Ready(outcome), _)) => {
                    failure = failure.take().or(outcome.err());
                    false
                }
                _ => true,
            }
        });
        if let Some(error) = failure {
            self.may_land = true;
            self.fail(error.context("fencing off a rail that was cut"));
        }
    }
}

impl Plan {
    fn start(&self, joined: &mut Joined, chunk: TransferList, immediate: Option<u32>) -> Flight {
        // In a batch nothing leaves yet, and from here on a take-back fails the chunk itself.
        let op = joined.conn.batch(|conn| {
            let op = (self.start)(conn, self.local.clone(), joined.region, &chunk, immediate);
            match joined.watch.has_ended() {
                true => Op::ready(Err(Error::new(ErrorKind::Closed, "the rail has stopped"))),
                false => op,
            }
        });
        Flight { chunk, immediate, op }
    }
}
