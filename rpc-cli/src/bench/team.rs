//! The threads of one case: which connections and cores each gets, and when they run.

use super::Bench;
use super::case::Case;
use super::pattern::Pattern;
use super::tally::{Clock, Tally};
use super::tasks::{Runtime, Tasks};
use super::window::{Lane, Schedule, Window};
use super::work::{Kit, Work};
use crate::units::GIB;
use anyhow::{Context, Result};
use coverb::{Channel, Connection, Pool};
use std::thread;

const MAX_WARM_UP_NS: u64 = 200_000_000;
/// About one operation in this much time is timed, which costs well under 1% of it.
const SAMPLE_GAP_NS: u64 = 10_000;
/// Primes, so that the sample does not fall in step with the depth or with a ring's size.
const STRIDES: [u64; 6] = [1, 3, 7, 17, 37, 101];

/// Tries every core, and leaves this thread on the first.
pub fn check_cores(cores: &[usize]) -> Result<()> {
    Ok(cores.iter().rev().try_for_each(|&core| coverb::pin_this_thread(core))?)
}

pub struct Team<'a> {
    pub bench: &'a Bench,
    pub case: Case,
    pub connections: &'a [Connection],
    /// One for each connection, or none if the case does not measure them.
    pub channels: &'a [Channel],
    pub clock: &'a Clock,
}

impl<'a> Team<'a> {
    pub fn measure<W: Work>(&self) -> Result<Tally> {
        // It grows on demand, and `Case::check` bounds the demand.
        let pool = Pool::new(64 * GIB);
        let pattern = Pattern::new(&pool, self.case.size_bytes)?;
        let Bench { threads, runtime, .. } = *self.bench;
        if runtime == Runtime::Threads {
            let windows = (0..threads).map(|thread| self.window(thread, &pattern, &pool));
            let mut windows: Vec<Window<'a, W>> = windows.collect::<Result<_>>()?;
            return self
                .after_warm_up(|duration_ns, stride| self.run(&mut windows, duration_ns, stride));
        }
        let work = (0..threads * self.case.depth)
            .map(|task| self.prepare::<W>(task % self.connections.len(), task, 1, &pattern, &pool));
        let cores = self.bench.placement.cores();
        let mut tasks =
            Tasks::new(work.collect::<Result<_>>()?, (runtime, threads), &cores, self.clock)?;
        self.after_warm_up(|duration_ns, stride| tasks.run(duration_ns, stride))
    }

    /// `run` takes a time and a stride. The warm-up's rate decides the stride of the real run.
    fn after_warm_up(&self, mut run: impl FnMut(u64, u64) -> Result<Tally>) -> Result<Tally> {
        let duration_ns = self.bench.duration.as_nanos() as u64;
        let warm_up = run(MAX_WARM_UP_NS.min(duration_ns / 10), 1)?;
        if warm_up.errors > 0 {
            return Ok(warm_up);
        }
        let running = self.bench.threads.min(self.cores()) as u64;
        let per_sample = SAMPLE_GAP_NS * warm_up.done / (warm_up.elapsed_ns * running).max(1);
        let stride = STRIDES.into_iter().rfind(|&stride| stride <= per_sample).unwrap_or(1);
        run(duration_ns, stride)
    }

    fn cores(&self) -> usize {
        match self.bench.placement.cores().len() {
            0 => thread::available_parallelism().map_or(1, usize::from),
            pinned => pinned,
        }
    }

    /// The work of one thread or task on connection number `index`.
    fn prepare<W: Work>(
        &self,
        index: usize,
        thread: usize,
        depth: usize,
        pattern: &Pattern,
        pool: &Pool,
    ) -> Result<(&'a Connection, W)> {
        let (conn, channel) = (&self.connections[index], self.channels.get(index));
        Ok((
            conn,
            W::prepare(&Kit { conn, channel, pattern, pool, thread, case: self.case, depth })?,
        ))
    }

    /// The connections are dealt out to the threads, and shared only if there are too few.
    fn window<W: Work>(
        &self,
        thread: usize,
        pattern: &Pattern,
        pool: &Pool,
    ) -> Result<Window<'a, W>> {
        let count = self.connections.len();
        let own = (thread % count..count).step_by(self.bench.threads);
        let depth = self.case.depth.div_ceil(own.len());
        let lanes = own.map(|index| {
            self.prepare(index, thread, depth, pattern, pool)
                .map(|(conn, work)| Lane::new(conn, work))
        });
        Ok(Window::new(lanes.collect::<Result<_>>()?, self.case.depth, self.clock))
    }

    /// Runs the first window on this thread, and each other on one of its own.
    fn run<W: Work>(
        &self,
        windows: &mut [Window<'a, W>],
        duration_ns: u64,
        stride: u64,
    ) -> Result<Tally> {
        // Made before the clock starts, so that allocating them is no part of the run.
        let own_tally = Tally::new();
        let tallies: Vec<_> = windows[1..].iter().map(|_| Tally::new()).collect();
        let start_ns = self.clock.now_ns();
        let threads = windows.len() as f64;
        // In an open loop the threads take turns, so that together they offer an even rate.
        let gap_ns = self.bench.rate.map(|rate| 1e9 / rate as f64);
        let schedule = |thread: usize| Schedule {
            start_ns,
            end_ns: start_ns + duration_ns,
            stride,
            pace_ns: gap_ns.map(|gap_ns| (gap_ns * thread as f64, gap_ns * threads)),
        };
        let (first, others) = windows.split_first_mut().expect("there is at least one thread");
        thread::scope(|scope| {
            let mut running = Vec::new();
            for ((thread, window), tally) in (1..).zip(others).zip(tallies) {
                let core = self.bench.placement.cores().into_iter().cycle().nth(thread);
                let schedule = schedule(thread);
                let run = move || {
                    core.map_or(Ok(()), coverb::pin_this_thread)?;
                    anyhow::Ok(window.run(schedule, tally))
                };
                running.push(
                    thread::Builder::new()
                        .spawn_scoped(scope, run)
                        .context("cannot start a thread")?,
                );
            }
            running.into_iter().try_fold(first.run(schedule(0), own_tally), |all, thread| {
                Ok(all.merge(thread.join().expect("a thread of the benchmark panicked")?))
            })
        })
    }
}
