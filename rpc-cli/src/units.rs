//! Sizes, times and counts, as people type and read them.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::time::Duration;

pub const KIB: usize = 1 << 10;
pub const GIB: usize = 1 << 30;

/// A parser for clap of sizes in `range`. `k`, `M` and `G` are powers of 1,024, with or without
/// `iB` or `B`.
pub fn size(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let bytes = scaled(without_bytes(text), 1024)
            .ok_or("expected a size such as 32, 4k, 4KiB or 1.5M")?;
        within(bytes, &range, |bytes| Size(bytes as f64).to_string())
    }
}

/// A parser for clap of counts in `range`. `k`, `M` and `G` are powers of 1,000.
pub fn count(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let count = scaled(text, 1000).filter(|count| count.fract() == 0.0);
        within(count.ok_or("expected a whole number such as 16 or 10k")?, &range, |it| {
            it.to_string()
        })
    }
}

/// Parses a time from 1 µs to a day.
pub fn time(text: &str) -> Result<Duration, String> {
    let zero = if text.starts_with('.') { "0" } else { "" };
    let time = humantime::parse_duration(&format!("{zero}{text}").replace(['µ', 'μ'], "u"))
        .map_err(|_| "expected a time with a unit, such as 500us, 20ms, 1.5s or 2min")?;
    let range = Duration::from_micros(1)..=Duration::from_secs(86_400);
    range.contains(&time).then_some(time).ok_or("it must be from 1us to 24h".into())
}

/// A parser for clap like [`time`], for flags whose namesakes in other tools take a bare number.
pub fn time_in(unit: &'static str) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| match text.ends_with(|c: char| c.is_ascii_digit()) {
        true => time(&format!("{text}{unit}")),
        false => time(text),
    }
}

fn without_bytes(text: &str) -> &str {
    let Some(rest) = text.strip_suffix(['b', 'B']) else { return text.trim_end_matches('i') };
    rest.strip_suffix(['i', 'I']).unwrap_or(rest)
}

/// A decimal number, times the power of `base` that its last letter names.
fn scaled(text: &str, base: u32) -> Option<f64> {
    let split = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, prefix) = text.split_at(split);
    let power =
        ["", "k", "m", "g", "t"].iter().position(|it| prefix.trim().eq_ignore_ascii_case(it))?;
    // Parsing the exponent with the digits keeps `1.1k` exact.
    let value: f64 = match base {
        1000 => format!("{number}e{}", 3 * power).parse().ok()?,
        _ => number.parse::<f64>().ok()? * f64::from(base).powi(power as i32),
    };
    (power > 0 || value.fract() == 0.0).then_some(value)
}

fn within(
    value: f64,
    range: &RangeInclusive<usize>,
    show: impl Fn(usize) -> String,
) -> Result<usize, String> {
    Some(value as usize).filter(|value| range.contains(value)).ok_or_else(|| {
        format!("it must be from {} to {}", show(*range.start()), show(*range.end()))
    })
}

/// Shows a number of bytes.
pub struct Size(pub f64);
/// Shows a number of nanoseconds.
pub struct Nanos(pub f64);
/// Shows a count or a rate.
pub struct Count(pub f64);

impl From<Duration> for Nanos {
    fn from(time: Duration) -> Nanos {
        Nanos(time.as_nanos() as f64)
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(f, self.0, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB"])
    }
}

impl Display for Nanos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(f, self.0, 1000.0, &[" ns", " µs", " ms", " s"])
    }
}

impl Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(f, self.0, 1000.0, &["", " k", " M", " G"])
    }
}

/// Three significant digits, or the whole number if it is one, in the largest unit that fits.
fn show(f: &mut fmt::Formatter<'_>, mut value: f64, base: f64, units: &[&str]) -> fmt::Result {
    let mut unit = 0;
    while value.round() >= base && unit + 1 < units.len() {
        (value, unit) = (value / base, unit + 1);
    }
    let decimals = match value {
        _ if value.fract() == 0.0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    f.pad(&format!("{value:.decimals$}{}", units[unit]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let parse = size(0..=2 * GIB);
        for text in ["4096", "4096B", "4k", "4K", "4kb", "4KB", "4KiB", "4Ki", "4 KiB"] {
            assert_eq!(parse(text), Ok(4096), "{text}");
        }
        assert_eq!(parse("1.5M"), Ok(1536 * KIB));
        for text in ["", "k", "-1", "1.5", "4x", "1e3", "4kk", "1.2.3k", "NaN", "４"] {
            assert!(parse(text).unwrap_err().starts_with("expected a size"), "{text}");
        }
        for text in ["3G", "99999999999999999999999T"] {
            assert_eq!(parse(text).unwrap_err(), "it must be from 0 B to 2 GiB");
        }
    }

    #[test]
    fn counts_are_decimal_and_whole() {
        let parse = count(1..=10_000_000);
        assert_eq!((parse("1.1k"), parse("2M")), (Ok(1100), Ok(2_000_000)));
        assert!(parse("1.0001k").is_err() && parse("0").is_err());
    }

    #[test]
    fn times_need_a_unit_and_lie_in_range() {
        assert_eq!(time("500us"), Ok(Duration::from_micros(500)));
        assert_eq!(time("500µs"), time(".5ms"));
        for text in ["5", "0s", "-1s", "2days", "99999999999999999999s"] {
            assert!(time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn figures_show_three_digits_in_the_unit_that_fits() {
        assert_eq!(Size(4096.0).to_string(), "4 KiB");
        assert_eq!(Nanos(12_345.0).to_string(), "12.3 µs");
        assert_eq!(Count(999_999.0).to_string(), "1.00 M");
    }
}
