//! What a run found, as `results.json` holds it, and how a row's rounds become its verdict.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::machine::Machine;
use crate::options::{Options, spelling};
use crate::rounds::Rounds;
use crate::rows::{Row, Target};
use crate::stats::Summary;
use crate::trial::{Gap, Metric, Trial};
use crate::units::Unit;

/// The name of the layout check, for `--only`.
pub const LAYOUTS: &str = "verbs-layouts";
const FILE: &str = "results.json";

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub machine: Machine,
    pub rounds: u32,
    pub plot_rounds: u32,
    pub coverb_poll: Option<String>,
    /// What the check of the verbs struct layouts said. It runs only where `--only` selects it.
    pub layouts: Option<Result<String, Gap>>,
    pub rows: Vec<RowResult>,
    pub plots: Vec<Plot>,
}

#[derive(Serialize, Deserialize)]
pub struct RowResult {
    pub id: String,
    pub work: String,
    /// The unit of both sides' figures.
    pub unit: Unit,
    pub coverb: Result<Side, Gap>,
    pub reference: Option<Reference>,
    /// What the target applies to: usually the ratio of the two sides.
    pub value: Result<Summary, Gap>,
    pub value_unit: Unit,
    pub target: Option<Target>,
    /// Absent without a target or without a value.
    pub met: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub struct Reference {
    pub name: String,
    pub side: Result<Side, Gap>,
}

#[derive(Serialize, Deserialize)]
pub struct Side {
    pub summary: Summary,
    pub fastest_call_ns: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Plot {
    pub id: String,
    pub title: String,
    pub x_label: String,
    pub x_unit: Unit,
    pub y_unit: Unit,
    pub curves: Vec<Curve>,
}

#[derive(Serialize, Deserialize)]
pub struct Curve {
    pub program: String,
    pub label: String,
    /// Whether it shows a high percentile.
    pub tail: bool,
    pub points: Vec<Point>,
}

#[derive(Serialize, Deserialize)]
pub struct Point {
    pub x: u64,
    pub y: Result<Summary, Gap>,
}

impl Results {
    pub fn new(options: &Options, machine: Machine, layouts: Option<Result<String, Gap>>) -> Self {
        let (rounds, plot_rounds, coverb_poll) =
            (options.rounds, options.plot_rounds(), options.poll.map(spelling));
        Self {
            machine,
            rounds,
            plot_rounds,
            coverb_poll,
            layouts,
            rows: Vec::new(),
            plots: Vec::new(),
        }
    }

    pub fn save(&self, directory: &Path) -> Result<()> {
        Ok(fs::write(directory.join(FILE), serde_json::to_string_pretty(self)?)?)
    }

    pub fn load(directory: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(directory.join(FILE))?)?)
    }

    pub fn any_failed(&self) -> bool {
        let rows = self.rows.iter().map(|row| row.value.as_ref().err());
        let points = self.plots.iter().flat_map(|plot| &plot.curves).map(Curve::gap);
        let layouts = self.layouts.iter().map(|layouts| layouts.as_ref().err());
        rows.chain(points).chain(layouts).any(|gap| matches!(gap, Some(Gap::Failed(_))))
    }
}

impl Curve {
    /// Why a point is absent, if one is.
    pub fn gap(&self) -> Option<&Gap> {
        self.points.iter().find_map(|point| point.y.as_ref().err())
    }
}

impl RowResult {
    pub fn evaluate(row: &Row, rounds: &Rounds) -> Self {
        Self::from_sides(row, |trial, metric| {
            let fastest_call_ns = rounds.fastest_call_ns(trial).filter(|_| metric == Metric::P50);
            Ok(Side { summary: rounds.summary(trial, metric)?, fastest_call_ns })
        })
    }

    /// A row of which neither side ran.
    pub fn unmeasured(row: &Row, gap: &Gap) -> Self {
        Self::from_sides(row, |_, _| Err(gap.clone()))
    }

    fn from_sides(row: &Row, side: impl Fn(&Trial, Metric) -> Result<Side, Gap>) -> Self {
        let coverb = side(&row.trial, row.metric);
        let reference = row
            .reference
            .map(|of| Reference { name: of.name.to_owned(), side: side(&of.trial, of.metric) });
        let difference_per = row.reference.and_then(|reference| reference.difference_per);
        let value = match (&coverb, reference.as_ref().map(|reference| &reference.side)) {
            (Err(gap), _) | (_, Some(Err(gap))) => Err(gap.clone()),
            (Ok(ours), None) => Ok(ours.summary.clone()),
            (Ok(ours), Some(Ok(theirs))) => {
                Ok(ours.summary.paired(&theirs.summary, |ours, theirs| {
                    difference_per.map_or(ours / theirs, |count| (ours - theirs) / count as f64)
                }))
            }
        };
        let met = value.as_ref().ok().zip(row.target).map(|(value, target)| match target {
            Target::AtMost(limit) => value.median <= limit,
            Target::AtLeast(limit) => value.median >= limit,
        });
        let unit = row.metric.unit();
        let value_unit =
            if reference.is_some() && difference_per.is_none() { Unit::Ratio } else { unit };
        let (id, work) = (row.id.to_owned(), row.work.to_owned());
        Self { id, work, unit, coverb, reference, value, value_unit, target: row.target, met }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trial::{Program, Sample, Transport};

    const ECHO: Trial = Trial::echo(Transport::Shm);

    fn evaluate(row: Row, runner: impl Fn(&Trial) -> Result<Sample, Gap>) -> RowResult {
        RowResult::evaluate(&row, &Rounds::run(&row.trials().collect::<Vec<_>>(), 3, &runner))
    }

    fn against_ucx() -> Row {
        Row::new("id", "work", ECHO, Metric::P50).against("UCX", ECHO.by(Program::Ucx))
    }

    fn median(ns: f64) -> Result<Sample, Gap> {
        Ok(Sample { p50_ns: Some(ns), ..Sample::default() })
    }

    #[test]
    fn target_applies_to_coverb_over_its_peer() {
        let runner =
            |trial: &Trial| median(if trial.program == Program::Coverb { 100.0 } else { 400.0 });
        assert_eq!(evaluate(against_ucx().at_most(0.25), runner).met, Some(true));
        assert_eq!(evaluate(against_ucx().at_most(0.24), runner).met, Some(false));
        assert_eq!(evaluate(against_ucx().at_least(0.3), runner).met, Some(false));
    }

    #[test]
    fn missing_peer_gives_no_ratio_and_no_verdict() {
        let missing = Gap::Missing("ucx_perftest".into());
        let runner = |trial: &Trial| {
            if trial.program == Program::Ucx { Err(missing.clone()) } else { median(1.0) }
        };
        let result = evaluate(against_ucx().at_most(1.0), runner);
        assert_eq!((result.value, result.met), (Err(missing), None));
    }

    #[test]
    fn run_that_timed_nothing_fails() {
        let result =
            evaluate(Row::new("id", "work", ECHO, Metric::P50).at_most(1.0), |_| median(0.0));
        assert!(matches!(result.value, Err(Gap::Failed(_))));
    }

    #[test]
    fn memory_per_connection_leaves_out_the_baseline() {
        let row =
            Row::new("id", "work", Trial { idle_connections: 10, ..ECHO }, Metric::ServerMemory);
        let result = evaluate(row.per_idle_connection(), |trial| {
            Ok(Sample {
                server_peak_bytes: Some(5000.0 + 30.0 * trial.idle_connections as f64),
                ..Sample::default()
            })
        });
        assert_eq!((result.value.unwrap().median, result.value_unit), (30.0, Unit::Bytes));
    }
}
