//! Order statistics. Rounds on a shared machine have outliers, so nothing here is a mean.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub min: f64,
    pub lower_quartile: f64,
    pub median: f64,
    pub upper_quartile: f64,
    pub max: f64,
    /// Each round's value, in the order they ran.
    pub rounds: Vec<f64>,
}

impl Summary {
    /// # Panics
    /// If there are no rounds.
    pub fn of(rounds: Vec<f64>) -> Self {
        let mut sorted = rounds.clone();
        sorted.sort_by(f64::total_cmp);
        let quantile = |rank: f64| {
            let place = rank * (sorted.len() - 1) as f64;
            let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
            below + (above - below) * place.fract()
        };
        let [min, lower_quartile, median, upper_quartile, max] =
            [0.0, 0.25, 0.5, 0.75, 1.0].map(quantile);
        Self { min, lower_quartile, median, upper_quartile, max, rounds }
    }

    /// Combines two sides round by round, so that what slows both in one round cancels out.
    pub fn paired(&self, other: &Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self::of(
            self.rounds
                .iter()
                .zip(&other.rounds)
                .map(|(&ours, &theirs)| combine(ours, theirs))
                .collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn five(summary: &Summary) -> [f64; 5] {
        [summary.min, summary.lower_quartile, summary.median, summary.upper_quartile, summary.max]
    }

    #[test]
    fn quantiles_interpolate_and_resist_an_outlier() {
        assert_eq!(
            five(&Summary::of(vec![900.0, 2.0, 1.0, 4.0, 3.0])),
            [1.0, 2.0, 3.0, 4.0, 900.0]
        );
        assert_eq!(five(&Summary::of(vec![4.0, 1.0, 3.0, 2.0])), [1.0, 1.75, 2.5, 3.25, 4.0]);
        assert_eq!(five(&Summary::of(vec![7.0])), [7.0; 5]);
    }

    #[test]
    fn ratios_are_taken_within_rounds() {
        let (ours, theirs) = (Summary::of(vec![1.0, 4.0, 5.0]), Summary::of(vec![2.0, 8.0, 1.0]));
        assert_eq!(ours.median / theirs.median, 2.0);
        assert_eq!(ours.paired(&theirs, |ours, theirs| ours / theirs).median, 0.5);
    }
}
