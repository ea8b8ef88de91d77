//! Sizes, times and counts, as people type and read them.

use parse_size::{ByteSuffix, Config};
use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::time::Duration;
use unit_prefix::{NumberPrefix, Prefix};

pub const KIB: usize = 1 << 10;
pub const GIB: usize = 1 << 30;
const UNIT_PREFIXES: [char; 8] = ['k', 'K', 'm', 'M', 'g', 'G', 't', 'T'];
const MAX_LISTED_CORES: usize = 8192;

/// The numbers in one value of a flag. Under this name, clap does not take them for several values.
pub type List = Vec<usize>;

/// A parser for clap of sizes in `range`. `k`, `M` and `G` are powers of 1,024, with or without
/// `iB` or `B`.
pub fn size(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let bytes = scaled(text, Config::new().with_binary())
            .ok_or("expected a size such as 32, 4k, 4KiB or 1.5M")?;
        within(bytes, &range, |bytes| Size(bytes as f64).to_string())
    }
}

/// A parser for clap of counts in `range`. `k`, `M` and `G` are powers of 1,000.
pub fn count(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let count = scaled(text, Config::new().with_byte_suffix(ByteSuffix::Deny))
            .ok_or("expected a whole number such as 16 or 10k")?;
        within(count, &range, |it| it.to_string())
    }
}

/// A parser for clap of numbers between commas. It tells those from commas between thousands, and
/// from decimal commas.
pub fn list(
    number: impl Fn(&str) -> Result<usize, String> + Clone,
) -> impl Fn(&str) -> Result<List, String> + Clone {
    move |text| {
        // Nobody writes a number in a list as `024`.
        let zero_led =
            text.split(',').skip(1).any(|it| matches!(it.as_bytes(), [b'0', b'0'..=b'9', ..]));
        // Such a sweep is common, and no number that people type has only such groups.
        let is_sweep = text.split(',').all(|it| number(it).is_ok_and(usize::is_power_of_two));
        match ungrouped(text) {
            Some(one) if zero_led => Ok(vec![number(&one)?]),
            Some(one) if !is_sweep && number(&one).is_ok() => Err(format!(
                "this could be one number or a list; write {one}, or a list as '{}'",
                text.replace(',', ", ")
            )),
            _ if let Some((whole, rest)) = decimal_comma(text) => Err(format!(
                "{whole},{rest} could be one number or a list; write {whole}.{rest}, or a list as \
                 '{whole}, {rest}'"
            )),
            None if zero_led => Err("commas separate a list; write 1024, not 1,024".into()),
            _ => text.split(',').map(&number).collect(),
        }
    }
}

/// Two neighbours in a list that may be one number with a decimal comma, such as `0,5M`.
fn decimal_comma(list: &str) -> Option<(&str, &str)> {
    let items = list.split(',');
    items.clone().map(str::trim_start).zip(items.skip(1)).find(|(whole, rest)| {
        // A fraction needs a unit, as there are no parts of a byte.
        let fraction = rest.trim_end_matches(|c: char| c.is_ascii_alphabetic() || c == ' ');
        let has_unit = rest[fraction.len()..].contains(UNIT_PREFIXES);
        let (Ok(whole), Ok(_), true) = (whole.parse::<u64>(), fraction.parse::<u64>(), has_unit)
        else {
            return false;
        };
        // Sweeps such as `64,4k` and `100,1k` are common, and nobody means 64.4k.
        let starts_a_sweep = whole >= 100 || whole >= 8 && whole.is_power_of_two();
        fraction.ends_with('5') || !starts_a_sweep
    })
}

/// Parses cores as `taskset -c` does: `3`, `0-7` or, for every second one, `0-7:2`, between commas.
pub fn cores(text: &str) -> Result<List, String> {
    let parse = |item: &str| {
        let (range, step) = item.split_once(':').unwrap_or((item, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last, step] = [first, last, step].map(|it| it.trim().parse::<usize>().ok());
        (first? <= last? && step? > 0).then_some(())?;
        Some((first?..=last?).step_by(step?))
    };
    let ranges: Option<Vec<_>> = text.split(',').map(parse).collect();
    let ranges = ranges.ok_or("expected cores such as 3, 0,2, 0-7 or 0-7:2")?;
    let cores: List = ranges.into_iter().flatten().take(MAX_LISTED_CORES + 1).collect();
    match cores.len() {
        ..=MAX_LISTED_CORES => Ok(cores),
        _ => Err(format!("it must list at most {MAX_LISTED_CORES} cores")),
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

/// `text` without its commas, if they stand between thousands as in `1,048,576` or `1,024k`.
fn ungrouped(text: &str) -> Option<String> {
    let number = text.trim().trim_end_matches(|c: char| c.is_ascii_alphabetic() || c == ' ');
    let (first, others) = number.split_once(',')?;
    let grouped = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && others.split(',').all(|group| group.len() == 3)
        && number.bytes().all(|c| c == b',' || c.is_ascii_digit());
    grouped.then(|| text.trim().replace(',', ""))
}

fn scaled(text: &str, units: Config) -> Option<u64> {
    let text = ungrouped(text).unwrap_or_else(|| text.trim().to_owned());
    // Rounding would turn `1.024`, as much of the world writes 1024, into 1.
    if !text.contains(UNIT_PREFIXES) && text.contains('.') {
        return None;
    }
    let zero = if text.starts_with('.') { "0" } else { "" };
    match units.parse_size(format!("{zero}{text}")) {
        Err(parse_size::Error::PosOverflow) => Some(u64::MAX),
        outcome => outcome.ok(),
    }
}

fn within(
    value: u64,
    range: &RangeInclusive<usize>,
    show: impl Fn(usize) -> String,
) -> Result<usize, String> {
    usize::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| {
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
        match NumberPrefix::binary(self.0) {
            NumberPrefix::Standalone(value) => show(f, value, " B"),
            NumberPrefix::Prefixed(prefix, value) => show(f, value, format_args!(" {prefix}B")),
        }
    }
}

impl Display for Nanos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NumberPrefix::decimal(self.0) {
            NumberPrefix::Standalone(value) => show(f, value, " ns"),
            NumberPrefix::Prefixed(Prefix::Kilo, value) => show(f, value, " µs"),
            NumberPrefix::Prefixed(Prefix::Mega, value) => show(f, value, " ms"),
            NumberPrefix::Prefixed(..) => show(f, self.0 / 1e9, " s"),
        }
    }
}

impl Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NumberPrefix::decimal(self.0) {
            NumberPrefix::Standalone(value) => show(f, value, ""),
            NumberPrefix::Prefixed(prefix, value) => show(f, value, format_args!(" {prefix}")),
        }
    }
}

/// Three significant digits, or the whole number if it is one.
fn show(f: &mut fmt::Formatter<'_>, value: f64, unit: impl Display) -> fmt::Result {
    let decimals = match value {
        _ if value.fract() == 0.0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    f.pad(&format!("{value:.decimals$}{unit}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let parse = size(0..=2 * GIB);
        for text in
            ["4096", "4096B", "4k", "4K", "4kb", "4KB", "4KiB", "4Ki", "4 KiB", "4,096", "4_096"]
        {
            assert_eq!(parse(text), Ok(4096), "{text}");
        }
        assert_eq!(parse("1.5M"), Ok(1536 * KIB));
        for text in ["", "k", "-1", "1.5", "1.024", "1,5M", "4x", "4kk", "1.2.3k", "NaN", "４"] {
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
        assert_eq!((parse("100,000"), parse(".5k")), (Ok(100_000), Ok(500)));
        assert!(parse("1.5").is_err() && parse("0").is_err() && parse("1kB").is_err());
    }

    #[test]
    fn commas_between_thousands_do_not_make_a_list() {
        let parse = list(size(0..=2 * GIB));
        for (text, sizes) in [
            ("1,024", &[1024][..]),
            ("1,048,576", &[1 << 20]),
            ("1,024 KiB", &[1 << 20]),
            ("64,128,256", &[64, 128, 256]),
            ("64,512", &[64, 512]),
            ("8,0,0.5k", &[8, 0, 512]),
            ("65, 536", &[65, 536]),
        ] {
            assert_eq!(parse(text).unwrap(), sizes, "{text}");
        }
        assert!(parse("65,536").unwrap_err().contains("write 65536, or a list as '65, 536'"));
        for text in ["1,500", "1,472", "8,192", "100,200"] {
            assert!(parse(text).unwrap_err().contains("one number or a list"), "{text}");
        }
        assert_eq!(list(count(1..=65_535))("100,200,500").unwrap(), [100, 200, 500]);
        assert!(parse("32,1,024").unwrap_err().contains("write 1024"));
    }

    #[test]
    fn decimal_comma_does_not_make_a_list() {
        let (sizes, counts) = (list(size(0..=2 * GIB)), list(count(1..=65_535)));
        assert!(sizes("0,5M").unwrap_err().contains("write 0.5M, or a list as '0, 5M'"));
        for text in ["1,5k", "1,2M", "0,05M", "0,25 MiB", "1,125G", "16,5k", "64, 2,5M", "4k,1,5M"]
        {
            assert!(sizes(text).unwrap_err().contains("one number or a list"), "{text}");
        }
        assert!(counts("1,5k").unwrap_err().contains("write 1.5k"));
        assert_eq!(sizes("0, 5M").unwrap(), [0, 5 << 20]);
        assert_eq!(sizes("64,4k,1M").unwrap(), [64, 4096, 1 << 20]);
        assert_eq!(sizes("1k,5k,1,5B").unwrap(), [1024, 5120, 1, 5]);
        assert_eq!(counts("1,10,100,1k").unwrap(), [1, 10, 100, 1000]);
        assert!(time("0,5s").is_err() && time_in("s")("0,5").is_err());
    }

    #[test]
    fn cores_are_listed_as_for_taskset() {
        assert_eq!(cores("9, 0-2,4-8:2"), Ok(vec![9, 0, 1, 2, 4, 6, 8]));
        for text in ["", "1,", "-1", "2-1", "0-", "0-3:0", "0-1-2", "0x3"] {
            assert!(cores(text).unwrap_err().starts_with("expected cores"), "{text}");
        }
        assert_eq!(cores("1-8192").unwrap().len(), 8192);
        for text in ["0-8192", "0-18446744073709551615"] {
            assert!(cores(text).unwrap_err().contains("at most 8192"));
        }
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
        assert_eq!(Count(1_234_567.0).to_string(), "1.23 M");
    }
}
