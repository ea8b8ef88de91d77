//! Runs the workload on each real transport.
//!
//! | variable | meaning |
//! |---|---|
//! | `COVERB_WORKLOAD_SEEDS` | the seeds to run, as `7` or `0..1000`, with no limit on the time |
//! | `COVERB_WORKLOAD_PATIENCE` | the seconds after which a wait counts as a hang; 60 by default |
//! | `COVERB_TEST_RDMA` | the local address of the RDMA device; without it, that test is ignored |

mod host;
mod relay;

use coverb::Transport;
use host::Host;
use libtest_mimic::{Arguments, Failed, Trial};
use std::ops::Range;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// Unless seeds are named, a transport runs these, and starts none after the time.
const USUAL_SEEDS: Range<u64> = 0..400;
const USUAL_TIME: Duration = Duration::from_secs(8);
/// The guest's CPUs are emulated.
const GUEST_TIME: Duration = Duration::from_secs(30);

/// coverb contains the panics of its threads and of handlers, so they would go unnoticed.
static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

fn named_seeds() -> Option<Range<u64>> {
    let text = std::env::var("COVERB_WORKLOAD_SEEDS").ok()?;
    let number = |it: &str| it.parse::<u64>().expect("COVERB_WORKLOAD_SEEDS is like 7 or 0..1000");
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

fn run_seeds(transport: Transport) -> Result<(), Failed> {
    let (host, start, named) = (Arc::new(Host::new(transport)), Instant::now(), named_seeds());
    let time = std::env::var_os("RDMA_GUEST").map_or(USUAL_TIME, |_| GUEST_TIME);
    let is_in_time = |_: &u64| named.is_some() || start.elapsed() < time;
    let mut count = 0;
    // It stops at the first failure, since what a hung seed leaves behind could fail the next.
    for seed in named.clone().unwrap_or(USUAL_SEEDS).take_while(is_in_time) {
        let again = format!("COVERB_WORKLOAD_SEEDS={seed} runs it again");
        coverb_workload::run(host.clone(), seed).map_err(|failure| format!("{failure}{again}"))?;
        if HAS_PANICKED.swap(false, SeqCst) {
            return Err(format!("seed {seed}: a thread panicked, as shown above\n{again}").into());
        }
        count += 1;
    }
    print!("{count} seeds in {:.1?} ", start.elapsed());
    Ok(())
}

fn main() -> ExitCode {
    if host::play_role() {
        return ExitCode::SUCCESS;
    }
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.store(true, SeqCst);
        report(panic);
    }));
    let trial = |transport| {
        Trial::test(format!("{transport}::workload"), move || run_seeds(transport))
            .with_ignored_flag(transport == Transport::Rdma && host::rdma_ip().is_none())
    };
    // A seed looks at the work of the whole process, so only one runs at a time.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, host::TRANSPORTS.map(trial).into()).exit_code()
}
