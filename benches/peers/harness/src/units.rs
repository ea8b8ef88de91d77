//! Writes figures for people: three significant digits and a fitting prefix.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Nanoseconds,
    PerSecond,
    BytesPerSecond,
    Bytes,
    /// Of one core; 1 is all of it.
    Share,
    Ratio,
    Count,
}

impl Unit {
    pub fn format(self, value: f64) -> String {
        let (mut value, step, suffixes): (_, _, &[_]) = match self {
            Self::Nanoseconds => (value, 1e3, &[" ns", " µs", " ms", " s"]),
            Self::PerSecond => (value, 1e3, &["/s", " k/s", " M/s"]),
            Self::BytesPerSecond => (value, 1e3, &[" B/s", " kB/s", " MB/s", " GB/s"]),
            Self::Bytes => (value, 1024.0, &[" B", " KiB", " MiB", " GiB"]),
            Self::Share => (value * 100.0, 1.0, &["%"]),
            Self::Ratio => (value, 1.0, &["×"]),
            Self::Count => (value, 1.0, &[""]),
        };
        let mut index = 0;
        while value.abs() >= step && index + 1 < suffixes.len() {
            value /= step;
            index += 1;
        }
        let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize;
        let digits = format!("{value:.decimals$}");
        let digits =
            if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
        format!("{digits}{}", suffixes[index])
    }
}

#[cfg(test)]
mod tests {
    use super::Unit::*;

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(Nanoseconds.format(290.4), "290 ns");
        assert_eq!(Nanoseconds.format(12_345.0), "12.3 µs");
        assert_eq!(PerSecond.format(1e7), "10 M/s");
        assert_eq!(Bytes.format(196_608.0), "192 KiB");
        assert_eq!(Bytes.format(-2048.0), "-2 KiB");
        assert_eq!(Ratio.format(0.25), "0.25×");
        assert_eq!(Share.format(0.0), "0%");
    }
}
