//! Decides when calls start, and keeps their times.
//!
//! In a closed loop a call starts whenever fewer than `--depth` are in flight. In an open loop calls fall
//! due at a fixed rate and are timed from when they were due, so a stall counts against every call it delays.
//! The first call, which may pay for setting up, and a warm-up after it are left out of the figures.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;

use crate::{Bench, Report};

#[derive(Clone, Copy)]
enum Phase {
    FirstCall,
    WarmUp { until: Instant },
    Measure { since: Instant, started: u64 },
    Done { elapsed: Duration },
}

/// One run's schedule and results. A driver calls [`Load::start`] until it gives `None`, and
/// [`Load::finish`] for each reply, until [`Load::is_done`].
pub struct Load {
    depth: usize,
    rate: Option<f64>,
    duration: Duration,
    size: usize,
    phase: Phase,
    in_flight: usize,
    latencies_ns: Histogram<u64>,
    /// Calls that ended while measuring and were not timed.
    untimed: u64,
    errors: u64,
}

impl Load {
    pub fn new(flags: &Bench) -> Self {
        Self {
            depth: flags.depth.get(),
            rate: flags.rate.map(|rate| rate.get() as f64),
            duration: flags.duration,
            size: flags.size,
            phase: Phase::FirstCall,
            in_flight: 0,
            latencies_ns: Histogram::new_with_max(3_600_000_000_000, 3)
                .expect("the bounds are valid"),
            untimed: 0,
            errors: 0,
        }
    }

    /// A load that times one call at a time, for a peer whose calls cost less than reading the clock.
    /// The driver keeps the rest of `--depth` in flight by itself, and tells [`Load::count_untimed`].
    pub fn sampling(flags: &Bench) -> Result<Self> {
        ensure!(flags.rate.is_none(), "this peer has no --rate");
        Ok(Self { depth: 1, ..Self::new(flags) })
    }

    /// Counts calls that ended well without having been started through [`Load::start`].
    pub fn count_untimed(&mut self, calls: u64) {
        if let Phase::Measure { .. } = self.phase {
            self.untimed += calls;
        }
    }

    /// Runs a whole load with a blocking call, which says whether its reply was right.
    pub fn run_serial(
        flags: &Bench,
        transport: &str,
        mut call: impl FnMut() -> Result<bool>,
    ) -> Result<Report> {
        ensure!(flags.depth.get() == 1, "this peer has only --depth 1");
        let mut load = Self::new(flags);
        while !load.is_done() {
            if let Some(due) = load.start(Instant::now()) {
                let correct = call()?;
                load.finish(due, Instant::now(), correct);
            }
        }
        Ok(load.report(transport))
    }

    /// If a call should start now, counts it as in flight and gives the moment to time it from.
    pub fn start(&mut self, now: Instant) -> Option<Instant> {
        let due = match &mut self.phase {
            _ if self.in_flight == self.depth => None,
            Phase::FirstCall => (self.in_flight == 0).then_some(now),
            Phase::WarmUp { until } if now < *until => Some(now),
            // A phase ends only once its calls have, so that no call is counted in the wrong one.
            Phase::WarmUp { .. } if self.in_flight > 0 => None,
            Phase::WarmUp { .. } => {
                self.phase = Phase::Measure { since: now, started: 1 };
                Some(now)
            }
            Phase::Measure { since, .. } if now >= *since + self.duration => {
                if self.in_flight == 0 {
                    self.phase = Phase::Done { elapsed: now - *since };
                }
                None
            }
            Phase::Measure { since, started } => {
                let due = self
                    .rate
                    .map_or(now, |rate| *since + Duration::from_secs_f64(*started as f64 / rate));
                *started += u64::from(due <= now);
                (due <= now).then_some(due)
            }
            Phase::Done { .. } => None,
        };
        self.in_flight += usize::from(due.is_some());
        due
    }

    /// Ends the call for which [`Load::start`] gave `due`.
    pub fn finish(&mut self, due: Instant, now: Instant, correct: bool) {
        self.in_flight -= 1;
        self.errors += u64::from(!correct);
        match self.phase {
            Phase::FirstCall => self.phase = Phase::WarmUp { until: now + self.duration / 10 },
            Phase::Measure { .. } => {
                self.latencies_ns.saturating_record((now - due).as_nanos() as u64)
            }
            Phase::WarmUp { .. } | Phase::Done { .. } => {}
        }
    }

    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done { .. })
    }

    /// # Panics
    /// If the load is not done.
    pub fn report(self, transport: &str) -> Report {
        let Phase::Done { elapsed } = self.phase else { panic!("the load is still running") };
        let ops_per_sec = (self.latencies_ns.len() + self.untimed) as f64 / elapsed.as_secs_f64();
        let quantile = |rank| self.latencies_ns.value_at_quantile(rank) as f64;
        Report {
            transport: transport.to_owned(),
            ops_per_sec,
            bytes_per_sec: ops_per_sec * self.size as f64,
            min_ns: self.latencies_ns.min() as f64,
            p50_ns: quantile(0.5),
            p99_ns: quantile(0.99),
            p999_ns: quantile(0.999),
            errors: self.errors,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use clap::Parser;

    use super::*;
    use crate::flags::Command;

    /// Runs 100 ms of load in virtual time. Calls take 10 µs, but none ends during `stall_us`.
    fn simulate(flags: &str, stall_us: std::ops::Range<u64>) -> Report {
        let words = "peer bench shm://x --duration 100ms".split(' ').chain(flags.split(' '));
        let Command::Bench(flags) = Command::parse_from(words) else { unreachable!() };
        let (mut load, origin, mut calls) = (Load::new(&flags), Instant::now(), VecDeque::new());
        for us in 0.. {
            let now = origin + Duration::from_micros(us);
            while let Some((due, _)) =
                calls.pop_front_if(|(_, end)| *end <= us && !stall_us.contains(&us))
            {
                load.finish(due, now, true);
            }
            while let Some(due) = load.start(now) {
                calls.push_back((due, us + 10));
            }
            if load.is_done() {
                break;
            }
        }
        load.report("test")
    }

    #[test]
    fn closed_loop_keeps_its_depth_in_flight() {
        let report = simulate("--depth 4", 0..0);
        assert_eq!(report.ops_per_sec.round(), 400_000.0);
        assert_eq!(report.bytes_per_sec.round(), 12_800_000.0);
        assert!((report.p50_ns - 10_000.0).abs() < 10.0);
    }

    #[test]
    fn untimed_calls_count_only_while_measuring() {
        let words = "peer bench shm://x --duration 100ms --depth 4".split(' ');
        let Command::Bench(flags) = Command::parse_from(words) else { unreachable!() };
        let (mut load, mut now) = (Load::sampling(&flags).unwrap(), Instant::now());
        while let Some(due) = load.start(now) {
            now += Duration::from_micros(10);
            load.count_untimed(3);
            load.finish(due, now, true);
        }
        assert_eq!(load.report("test").ops_per_sec.round(), 400_000.0);
    }

    #[test]
    fn slow_first_call_is_left_out() {
        assert!(simulate("--depth 1", 0..50_000).p999_ns < 10_010.0);
    }

    #[test]
    fn open_loop_charges_a_stall_to_every_call_it_delays() {
        let stall_us = 50_000..60_000;
        assert!(simulate("--depth 1", stall_us.clone()).p99_ns < 10_010.0);
        let open = simulate("--rate 10000", stall_us);
        assert_eq!(open.ops_per_sec.round(), 10_000.0);
        assert!(open.p99_ns > 8e6);
    }
}
