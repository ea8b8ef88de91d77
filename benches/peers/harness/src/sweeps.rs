//! The plots: which programs each one compares, and what varies along its axis.

use crate::results::{Curve, Plot, Point};
use crate::rounds::Rounds;
use crate::trial::Program::*;
use crate::trial::{Metric, Program, Transport, Trial};
use crate::units::Unit;

/// Calls in flight that an open loop may reach before later ones queue in the client.
const OPEN_LOOP_DEPTH: u64 = 64;

#[derive(Clone, Copy, PartialEq)]
enum Axis {
    Size,
    Depth,
    Load,
}

pub struct Sweep {
    pub id: String,
    pub title: String,
    pub transport: Transport,
    axis: Axis,
}

pub fn all() -> Vec<Sweep> {
    let kinds = [
        (Axis::Size, "size", "median round trip by size"),
        (Axis::Depth, "depth", "32 B echoes per second by depth"),
        (Axis::Load, "load", "32 B round trip by offered load"),
    ];
    let sweeps_of = |transport: Transport| {
        let name = transport.name();
        kinds.map(|(axis, id, title)| Sweep {
            id: format!("plot-{name}-{id}"),
            title: format!("{name}: {title}"),
            transport,
            axis,
        })
    };
    [Transport::Shm, Transport::Tcp, Transport::Verbs].into_iter().flat_map(sweeps_of).collect()
}

impl Sweep {
    /// Point by point, so that the programs being compared run next to each other.
    pub fn trials(&self) -> Vec<Trial> {
        let programs = self.programs();
        self.steps()
            .iter()
            .flat_map(|&step| programs.iter().map(move |&(program, _)| self.trial(program, step)))
            .collect()
    }

    pub fn evaluate(&self, rounds: &Rounds) -> Plot {
        let (x_label, x_unit, metrics): (_, _, &[_]) = match self.axis {
            Axis::Size => ("payload", Unit::Bytes, &[(Metric::P50, "")]),
            Axis::Depth => ("calls in flight", Unit::Count, &[(Metric::Rate, "")]),
            Axis::Load => (
                "calls offered",
                Unit::PerSecond,
                &[(Metric::P50, ", median"), (Metric::P99, ", p99")],
            ),
        };
        let mut curves = Vec::new();
        for (program, name) in self.programs() {
            for &(metric, suffix) in metrics {
                let point =
                    |&x: &u64| Point { x, y: rounds.summary(&self.trial(program, x), metric) };
                let points = self.steps().iter().map(point).collect();
                curves.push(Curve {
                    program: name.to_owned(),
                    label: format!("{name}{suffix}"),
                    tail: metric == Metric::P99,
                    points,
                });
            }
        }
        let y_unit = metrics[0].0.unit();
        Plot {
            id: self.id.clone(),
            title: self.title.clone(),
            x_label: x_label.to_owned(),
            x_unit,
            y_unit,
            curves,
        }
    }

    fn programs(&self) -> Vec<(Program, &'static str)> {
        let mut programs = vec![(Coverb, "coverb")];
        programs.extend_from_slice(match self.transport {
            Transport::Shm => &[(Iceoryx2, "iceoryx2")],
            Transport::Tcp => &[(Tarpc, "tarpc"), (Tonic, "tonic")],
            Transport::Tls | Transport::Verbs => &[],
        });
        // UCX and perftest have no open loop, and above depth 1 they send one way only.
        let (ucx, perftest) = match self.axis {
            Axis::Size => ("UCX", "ib_send_lat, twice"),
            Axis::Depth => ("UCX, one way", "ib_send_bw, one way"),
            Axis::Load => return programs,
        };
        programs.push((Ucx, ucx));
        programs.extend((self.transport == Transport::Verbs).then_some((Perftest, perftest)));
        programs
    }

    fn steps(&self) -> &'static [u64] {
        match (self.axis, self.transport) {
            (Axis::Size, _) => &[32, 512, 4 << 10, 64 << 10, 1 << 20],
            (Axis::Depth, _) => &[2, 8, 32, 128],
            (Axis::Load, Transport::Tcp) => &[10_000, 30_000, 100_000, 300_000, 1_000_000],
            (Axis::Load, _) => &[100_000, 300_000, 1_000_000, 3_000_000, 10_000_000],
        }
    }

    fn trial(&self, program: Program, step: u64) -> Trial {
        let echo = Trial::echo(self.transport).by(program);
        match self.axis {
            Axis::Size => Trial { size: step, ..echo },
            Axis::Depth => Trial { depth: step, ..echo },
            Axis::Load => Trial { rate: Some(step), depth: OPEN_LOOP_DEPTH, ..echo },
        }
    }
}
