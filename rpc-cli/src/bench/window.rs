//! One thread's loop: wait for the oldest operation in flight, and start another.
//!
//! The loop must cost next to nothing beside a round trip of 250 ns. So it allocates nothing, and
//! when operations are fast it reads the clock for only one in `stride` of them.

use super::tally::{Clock, Tally};
use super::work::Work;
use anyhow::anyhow;
use coverb::{Connection, ErrorKind, Op};
use std::time::Duration;

/// A sleep may run over by this much, so the end of a pause is spent awake.
const OVERSLEEP_NS: u64 = 200_000;
/// In a pause shorter than this, even yielding the core would make the next operation late.
const YIELD_NS: u64 = 20_000;

/// A thread's work on one connection.
pub struct Lane<'a, W> {
    conn: &'a Connection,
    work: W,
    next_serial: u64,
}

impl<'a, W> Lane<'a, W> {
    pub fn new(conn: &'a Connection, work: W) -> Self {
        Lane { conn, work, next_serial: 0 }
    }
}

/// When and how a thread runs.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub start_ns: u64,
    /// Nothing starts after this, except that the first operation always does.
    pub end_ns: u64,
    /// One operation in so many is timed.
    pub stride: u64,
    /// In an open loop: how long after the start the first operation is due, and then each next.
    pub pace_ns: Option<(f64, f64)>,
}

struct Flight<T> {
    op: Op<T>,
    lane: usize,
    serial: u64,
    /// If it is timed, from when.
    since_ns: Option<u64>,
}

pub struct Window<'a, W: Work> {
    /// Operations go to these in turn.
    lanes: Vec<Lane<'a, W>>,
    next_lane: usize,
    /// A ring. A queue that can grow would copy each flight twice, which stalls the processor.
    flights: Box<[Option<Flight<W::Output>>]>,
    oldest: usize,
    in_flight: usize,
    clock: &'a Clock,
    /// The latest reading of the clock.
    now_ns: u64,
    /// Operations to start before the next timed one.
    untimed: u64,
    /// A connection has ended or stopped answering, so going on would measure nothing.
    broken: bool,
}

impl<'a, W: Work> Window<'a, W> {
    pub fn new(lanes: Vec<Lane<'a, W>>, depth: usize, clock: &'a Clock) -> Self {
        let flights = (0..depth).map(|_| None).collect();
        let (next_lane, oldest, in_flight, now_ns, untimed, broken) = Default::default();
        Window { lanes, next_lane, flights, oldest, in_flight, clock, now_ns, untimed, broken }
    }

    /// Runs until the schedule and all that it started have ended.
    pub fn run(&mut self, schedule: Schedule, mut tally: Tally) -> Tally {
        self.untimed = 0;
        match schedule.pace_ns {
            None => self.closed_loop(schedule, &mut tally),
            Some(pace_ns) => self.open_loop(schedule, pace_ns, &mut tally),
        }
        while self.in_flight > 0 {
            self.finish_oldest(&mut tally);
        }
        tally.elapsed_ns = self.read_clock().saturating_sub(schedule.start_ns);
        tally
    }

    fn closed_loop(&mut self, schedule: Schedule, tally: &mut Tally) {
        loop {
            let since_ns = self.is_timed(schedule.stride).then(|| self.read_clock());
            if self.flights.len() == 1 {
                let flight = self.start(since_ns);
                self.finish(flight, tally);
            } else {
                self.start_another(since_ns);
                if self.in_flight == self.flights.len() {
                    self.finish_oldest(tally);
                }
            }
            if self.now_ns >= schedule.end_ns || self.broken {
                return;
            }
        }
    }

    /// Operations fall due whether or not earlier ones have ended, and are timed from then. So a
    /// stall counts against every operation that it delays.
    fn open_loop(&mut self, schedule: Schedule, (first_ns, gap_ns): (f64, f64), tally: &mut Tally) {
        let origin_ns = self.read_clock();
        for started in 0u64.. {
            let due_ns = origin_ns + (first_ns + started as f64 * gap_ns) as u64;
            let is_owed = started == 0 && first_ns == 0.0;
            if self.broken || (due_ns.max(self.now_ns) >= schedule.end_ns && !is_owed) {
                break;
            }
            if self.in_flight == self.flights.len() {
                self.finish_oldest(tally);
            }
            self.pass_time(due_ns, tally);
            let since_ns = self.is_timed(schedule.stride).then_some(due_ns);
            self.start_another(since_ns);
        }
        self.pass_time(schedule.end_ns, tally);
    }

    /// Finishes what is in flight and then pauses, for as long as `until_ns` has not come.
    #[inline]
    fn pass_time(&mut self, until_ns: u64, tally: &mut Tally) {
        while self.now_ns < until_ns && !self.broken {
            match until_ns.saturating_sub(self.read_clock()) {
                0 => {}
                _ if self.in_flight > 0 => self.finish_oldest(tally),
                1..YIELD_NS => std::hint::spin_loop(),
                YIELD_NS..=OVERSLEEP_NS => std::thread::yield_now(),
                left_ns => std::thread::sleep(Duration::from_nanos(left_ns - OVERSLEEP_NS)),
            }
        }
    }

    #[inline]
    fn read_clock(&mut self) -> u64 {
        self.now_ns = self.clock.now_ns();
        self.now_ns
    }

    #[inline]
    fn is_timed(&mut self, stride: u64) -> bool {
        let timed = self.untimed == 0;
        self.untimed = if timed { stride } else { self.untimed } - 1;
        timed
    }

    #[inline(always)]
    fn start(&mut self, since_ns: Option<u64>) -> Flight<W::Output> {
        let index = self.next_lane;
        self.next_lane = if index + 1 == self.lanes.len() { 0 } else { index + 1 };
        let lane = &mut self.lanes[index];
        let serial = lane.next_serial;
        lane.next_serial += 1;
        Flight { op: lane.work.start(lane.conn, serial), lane: index, serial, since_ns }
    }

    #[inline(always)]
    fn start_another(&mut self, since_ns: Option<u64>) {
        let (at, depth) = (self.oldest + self.in_flight, self.flights.len());
        let at = if at < depth { at } else { at - depth };
        self.in_flight += 1;
        assert!(self.flights[at].is_none());
        let flight = self.start(since_ns);
        std::mem::forget(self.flights[at].replace(flight));
    }

    #[inline(always)]
    fn finish_oldest(&mut self, tally: &mut Tally) {
        let (at, next) = (self.oldest, self.oldest + 1);
        self.oldest = if next == self.flights.len() { 0 } else { next };
        self.in_flight -= 1;
        let flight = self.flights[at].take().expect("one is in flight");
        self.finish(flight, tally);
    }

    #[inline(always)]
    fn finish(&mut self, flight: Flight<W::Output>, tally: &mut Tally) {
        let ending = flight.op.wait();
        // The check of the result is no part of its latency.
        let span_ns = flight.since_ns.map(|since_ns| (since_ns, self.read_clock()));
        match self.lanes[flight.lane].work.check(flight.serial, ending) {
            Ok(true) => tally.done += 1,
            Ok(false) => return tally.fail(anyhow!("the result is wrong")),
            Err(error) => return self.fail(error, tally),
        }
        if let Some((since_ns, now_ns)) = span_ns {
            tally.time(since_ns, now_ns);
        }
    }

    #[cold]
    fn fail(&mut self, error: coverb::Error, tally: &mut Tally) {
        self.read_clock();
        self.broken |= matches!(error.kind(), ErrorKind::Closed | ErrorKind::DeadlineExceeded);
        tally.fail(error);
    }
}
