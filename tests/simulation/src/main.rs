//! Runs the seeded workload on the unchanged library, one thread at a time and on virtual time.
//!
//! The simulation stands in for the kernel's scheduler and clock, by replacing functions of the C
//! library. So all above them is real: coverb with its transports, the standard library, tokio and the
//! device model. A seed fixes the whole run. `scripts/simulate` builds and runs this program.
#![allow(unsafe_code)]

mod calls;
mod heap;
mod process;
mod scheduler;
mod sockets;
#[cfg(test)]
mod tests;
mod wire;
mod world;

use clap::Parser;
use process::Run;
use scheduler::Summary;
use std::process::ExitCode;
use std::sync::Arc;
use world::{Simulated, Transport};

/// Runs the seeded workload on virtual time. With RUST_BACKTRACE=1, a run that hangs shows where each
/// thread is.
#[derive(Parser)]
struct Options {
    transport: Transport,
    /// The first seed.
    first: u64,
    /// How many seeds to run.
    #[arg(default_value_t = 1)]
    count: u64,
    /// Run one seed in this many a second time, and fail unless every step is the same.
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u64).range(1..))]
    repeat_every: u64,
    /// Stop after this many failures.
    #[arg(long, default_value_t = 5)]
    most_failures: usize,
}

fn run_seed(seed: u64, transport: Transport) -> Run {
    process::run(seed, || {
        // SAFETY: the process has one thread so far.
        unsafe { std::env::set_var("COVERB_MODEL_SEED", seed.to_string()) };
        tracing_subscriber::fmt().with_writer(std::io::stderr).without_time().init();
        let real = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        if scheduler::with(|turn| turn.summary().steps) == Some(0) {
            return Err(format!("rustix read the real clock, {real:?}; use scripts/simulate"));
        }
        coverb_workload::run(Arc::new(Simulated(transport)), seed).map_err(|it| it.to_string())
    })
}

fn main() -> ExitCode {
    let Options { transport, first, count, repeat_every, most_failures } = Options::parse();
    let (mut total, mut passed, mut failed) = (Summary::default(), 0, Vec::new());
    for seed in (first..).take(count as usize) {
        let Run { outcome, log } = run_seed(seed, transport);
        match outcome {
            Ok(summary)
                if seed % repeat_every != 0 || run_seed(seed, transport).outcome == outcome =>
            {
                passed += 1;
                total.steps += summary.steps;
                total.time += summary.time;
                total.digest = total.digest.rotate_left(1) ^ summary.digest;
                continue;
            }
            Ok(_) => println!("seed {seed} ran differently the second time"),
            Err(status) => println!("seed {seed} failed ({status}):\n{log}"),
        }
        failed.push(seed);
        if failed.len() == most_failures {
            break;
        }
    }
    let Summary { steps, time, digest } = total;
    println!(
        "{transport:?}: {passed} seeds passed, in {steps} steps and {time:.0?} of virtual time, \
         with the digest {digest:016x}"
    );
    if !failed.is_empty() {
        println!("these seeds failed: {failed:?}");
    }
    ExitCode::from(u8::from(!failed.is_empty()))
}
