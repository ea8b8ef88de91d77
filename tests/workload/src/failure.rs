//! What a seed reports when it fails.

use crate::ledger::cut;
use crate::scene::Scene;
use serde::{Deserialize, Serialize};
use std::fmt::{self, Write};

/// The promise that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FaultKind {
    /// An operation ran more than once, and was not idempotent.
    RanTwice,
    /// An error said that an operation had not run, and it had.
    FalseDidNotRun,
    /// Work was not done, and nobody was told.
    SilentLoss,
    /// A loss was reported that had no cause, or was reported twice.
    FalseLoss,
    /// An operation was ended by a timer that is not its own deadline.
    ForeignTimer,
    /// An operation failed in a way that nothing in the plan explains.
    UnexplainedError,
    /// Bytes or an answer differed from those that were sent.
    WrongResult,
    /// Handlers started in another order than their calls.
    OutOfOrder,
    /// A thread worked while all only waited.
    Busy,
    /// Something did not end, though nothing held it up.
    Hang,
    /// A slot, a byte or a connection was held at the end.
    Leak,
    /// A caller panicked.
    Panic,
}

/// One broken promise.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    /// Which promise.
    pub kind: FaultKind,
    /// How it showed.
    pub text: String,
}

impl FaultKind {
    pub(crate) fn fault(self, text: impl ToString) -> Fault {
        Fault { kind: self, text: cut(text) }
    }
}

/// A seed that failed. It displays as its faults, and its steps with what became of each.
#[derive(Debug)]
pub struct Failure {
    /// The seed.
    pub seed: u64,
    /// At least one.
    pub faults: Vec<Fault>,
    steps: String,
}

impl Failure {
    pub(crate) fn new(seed: u64, faults: Vec<Fault>, scene: &Scene) -> Failure {
        let mut steps = String::new();
        describe(&mut steps, scene).expect("a string takes all");
        Failure { seed, faults, steps }
    }
}

fn describe(out: &mut String, Scene { plan, ledger, .. }: &Scene) -> fmt::Result {
    writeln!(out, "{:?}", plan.setup)?;
    for (id, (group, record)) in plan.groups.iter().zip(&ledger.groups).enumerate() {
        let ends = [&record.close, &record.runtime, &record.exit].map(|it| it.get());
        writeln!(out, "group {id}: {group:?}; close, runtime and exit said {ends:?}")?;
        for id in group.scripts.clone() {
            let (script, passed) = (&plan.scripts[id], ledger.batches[id].get());
            writeln!(out, "  caller {id}: {:?}, got through {passed} batches", script.caller)?;
            for batch in &script.batches {
                writeln!(out, "    batch: delay {:?}, waiting {:?}", batch.delay, batch.waiting)?;
                for (it, record) in
                    batch.steps.clone().map(|id| (&plan.steps[id], &ledger.steps[id]))
                {
                    let choices = (it.operation, it.wrapper, it.handler, it.hold, it.answer);
                    let (runs, finishes) = (record.runs.get(), record.finishes.get());
                    write!(
                        out,
                        "      step {}: {choices:?} {}/{} B",
                        it.id, it.bytes, it.reply_bytes
                    )?;
                    write!(out, ", {:?}, deadline {:?}", it.ending, it.deadline)?;
                    writeln!(
                        out,
                        " => ran {runs}, finished {finishes}, {:?}",
                        record.outcome.get()
                    )?;
                }
            }
        }
    }
    Ok(())
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Fault { kind, text } in &self.faults {
            writeln!(f, "seed {}: {kind:?}: {text}", self.seed)?;
        }
        f.write_str(&self.steps)
    }
}

impl std::error::Error for Failure {}
