//! Runs trials in turn, round after round. Every other round goes backwards, so that no trial always
//! follows the same one. A trial that once gives no sample gives no figure at all, and is not run again.

use crate::stats::Summary;
use crate::trial::{Gap, Metric, Sample, Trial};

/// Whatever can run a trial once. `previous` is the trial's sample from the round before.
pub trait Measure {
    fn measure(&self, trial: &Trial, previous: Option<&Sample>) -> Result<Sample, Gap>;
}

pub struct Rounds(Vec<(Trial, Result<Vec<Sample>, Gap>)>);

impl Rounds {
    /// A trial that is listed twice still runs once per round.
    pub fn run(trials: &[Trial], count: u32, runner: &impl Measure) -> Self {
        let mut entries: Vec<(Trial, Result<Vec<Sample>, Gap>)> = Vec::new();
        for trial in trials {
            if entries.iter().all(|(known, _)| known != trial) {
                entries.push((*trial, Ok(Vec::new())));
            }
        }
        for _ in 0..count {
            for (trial, outcome) in &mut entries {
                let Ok(samples) = outcome else { continue };
                match runner.measure(trial, samples.last()) {
                    Ok(sample) => samples.push(sample),
                    Err(gap) => {
                        eprintln!("  {:?} {gap}", trial.program);
                        *outcome = Err(gap);
                    }
                }
            }
            entries.reverse();
        }
        Self(entries)
    }

    pub fn summary(&self, trial: &Trial, metric: Metric) -> Result<Summary, Gap> {
        let values: Option<Vec<_>> =
            self.samples(trial)?.iter().map(|sample| metric.read(trial, sample)).collect();
        values
            .map(Summary::of)
            .ok_or_else(|| Gap::Failed(format!("a round gave no {metric:?} figure")))
    }

    /// The fastest single call of any round, if the program reports it.
    pub fn fastest_call_ns(&self, trial: &Trial) -> Option<f64> {
        self.samples(trial).ok()?.iter().filter_map(|sample| sample.min_ns).min_by(f64::total_cmp)
    }

    fn samples(&self, trial: &Trial) -> Result<&[Sample], Gap> {
        let (_, outcome) =
            self.0.iter().find(|(known, _)| known == trial).expect("the trial was run");
        outcome.as_deref().map_err(Gap::clone)
    }
}

/// Lets tests script a runner.
#[cfg(test)]
impl<F: Fn(&Trial) -> Result<Sample, Gap>> Measure for F {
    fn measure(&self, trial: &Trial, _: Option<&Sample>) -> Result<Sample, Gap> {
        self(trial)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::trial::Program::*;
    use crate::trial::Transport;

    #[test]
    fn order_alternates_and_a_late_failure_voids_the_trial() {
        let [coverb, ucx] = [Coverb, Ucx].map(|program| Trial::echo(Transport::Shm).by(program));
        let order = RefCell::new(Vec::new());
        let rounds = Rounds::run(&[coverb, ucx, coverb], 4, &|trial: &Trial| {
            order.borrow_mut().push(trial.program);
            match order.borrow().len() {
                6 => Err(Gap::Failed("crashed".into())),
                _ => Ok(Sample { p50_ns: Some(5.0), ..Sample::default() }),
            }
        });
        assert_eq!(*order.borrow(), [Coverb, Ucx, Ucx, Coverb, Coverb, Ucx, Coverb]);
        assert_eq!(rounds.summary(&coverb, Metric::P50).unwrap().rounds, [5.0; 4]);
        assert_eq!(rounds.summary(&ucx, Metric::P50), Err(Gap::Failed("crashed".into())));
    }
}
