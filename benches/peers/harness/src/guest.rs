//! Runs the verbs rows in the Soft-RoCE guest: it boots once, and a second copy of the harness runs inside.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::options::spelling;
use crate::process::Invocation;
use crate::results::{Results, RowResult};
use crate::rows::Row;
use crate::runner::Runner;
use crate::trial::Gap;

const EMULATOR: &str = "qemu-system-x86_64";

/// Gives a result for every row, including those that the guest did not reach.
pub fn run(runner: &Runner, rows: &[Row]) -> Result<Vec<RowResult>> {
    let (mut measured, gap) = if which::which(EMULATOR).is_ok() {
        boot(runner, rows)?
    } else {
        (
            Vec::new(),
            Gap::Missing(format!("no --rdma address was given, and the guest needs {EMULATOR}")),
        )
    };
    let result = |row: &Row| {
        let found = measured.extract_if(.., |result| result.id == row.id).next();
        found.unwrap_or_else(|| RowResult::unmeasured(row, &gap))
    };
    Ok(rows.iter().map(result).collect())
}

/// Gives the rows that were measured, and the reason to show for any others.
fn boot(runner: &Runner, rows: &[Row]) -> Result<(Vec<RowResult>, Gap)> {
    let Runner { options, programs, .. } = runner;
    let exchange = tempfile::tempdir()?;
    let ids: Vec<_> = rows.iter().map(|row| row.id).collect();
    let inner = (Invocation::new(&programs.harness).arg("--in-guest"))
        .flag("--only", format!("^({})$", ids.join("|")))
        .flag("--rounds", options.rounds)
        .flag("--duration", format!("{}ms", options.duration.as_millis()))
        .flag("--coverb", programs.coverb.display())
        .flag("--out", ".")
        .flag("--ucx-device", "rxe0:1")
        .flag_if("--ucx-prefix", programs.ucx_prefix().map(Path::display))
        .flag_if("--poll", options.poll.map(spelling));

    let mut shared =
        vec![programs.harness.parent(), programs.coverb.parent(), programs.ucx_prefix()];
    shared.dedup();
    // A generous bound, which only ends a guest that hangs.
    let limit_secs =
        300.0 + f64::from(options.rounds) * (120.0 + 300.0 * options.duration.as_secs_f64());
    let mut command = Command::new(std::path::absolute(&options.guest_script)?);
    command
        .current_dir(exchange.path())
        .arg("-t")
        .arg(limit_secs.ceil().to_string())
        .stdout(std::io::stderr());
    // The guest has /usr already.
    for directory in shared.into_iter().flatten().filter(|directory| !directory.starts_with("/usr"))
    {
        command.arg("-d").arg(directory);
    }
    command.arg(format!("{} --rdma $RDMA_ADDR", inner.for_shell()?));
    eprintln!("Booting the guest");
    let status = command
        .status()
        .with_context(|| format!("cannot run {}", options.guest_script.display()))?;

    let measured = Results::load(exchange.path()).map(|results| results.rows).unwrap_or_default();
    Ok((measured, Gap::Failed(format!("the guest ended before this row, with {status}"))))
}
