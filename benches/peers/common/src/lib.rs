//! What the peer programs share, so that they take the flags of `coverb serve` and `coverb bench`, load
//! their transport in the same way, and print the same JSON.

mod flags;
mod load;
mod payload;
mod report;
#[cfg(feature = "tokio")]
pub mod runtime;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rustix::thread::{CpuSet, sched_setaffinity};

use flags::Command;
pub use flags::{Bench, Common, Op, Poll};
pub use load::Load;
pub use payload::Payload;
pub use report::Report;

/// What a server prints, followed by its address, once clients may connect.
pub const READY: &str = "listening on ";

/// The whole of a peer's `main`: parses the command line, pins the process and runs one of the two sides.
pub fn main(serve: fn(&Common) -> Result<()>, bench: fn(&Bench) -> Result<Report>) -> Result<()> {
    match Command::parse() {
        Command::Serve(flags) => {
            pin(flags.cores)?;
            serve(&flags)
        }
        Command::Bench(flags) => {
            pin(flags.common.cores)?;
            let report = bench(&flags)?;
            println!(
                "{}",
                if flags.json { serde_json::to_string(&report)? } else { format!("{report:#?}") }
            );
            Ok(())
        }
    }
}

/// Tells whoever started this server where it listens.
pub fn announce(scheme: &str, place: impl std::fmt::Display) {
    println!("{READY}{scheme}://{place}");
}

/// A flag that SIGINT and SIGTERM set, for servers that must remove their shared memory before they end.
pub fn stop_flag() -> Result<Arc<AtomicBool>> {
    let flag = Arc::default();
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
    }
    Ok(flag)
}

fn pin(core: Option<usize>) -> Result<()> {
    let Some(core) = core else { return Ok(()) };
    ensure!(core < CpuSet::MAX_CPU, "there is no core {core}");
    let mut set = CpuSet::new();
    set.set(core);
    sched_setaffinity(None, &set).with_context(|| format!("cannot run on core {core}"))
}
