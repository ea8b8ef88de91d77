//! Reads what other tools print. Anything unexpected is an error, never a figure.

use anyhow::{Context, Result, bail, ensure};

use crate::trial::Sample;

/// `ucx_perftest -f -v`. A ping-pong's figures count each direction as one message.
pub fn ucx(output: &str, ping_pong: bool) -> Result<Sample> {
    let table =
        Table::find(output, "iterations,", |line| line.split(',').map(str::trim).collect())?;
    let messages_per_sec = table.get("overall_mr")?;
    Ok(match ping_pong {
        true => Sample {
            ops_per_sec: Some(messages_per_sec / 2.0),
            p50_ns: Some(table.get("50.0_percentile_lat")? * 2e3),
            ..Sample::default()
        },
        false => Sample { ops_per_sec: Some(messages_per_sec), ..Sample::default() },
    })
}

/// `ucx_info -v`.
pub fn ucx_version(output: &str) -> Option<&str> {
    let (_, rest) = output.lines().next()?.split_once("version")?;
    rest.trim_start_matches([':', '=']).split_whitespace().next()
}

/// `ib_*_lat`. Reads print a whole round trip, for a `factor` of 1; sends and writes print half of one.
pub fn perftest_latency(output: &str, factor: f64) -> Result<Sample> {
    let table = Table::find(output, "#bytes", perftest_cells)?;
    let ns = |column| table.get(column).map(|microseconds| microseconds * 1e3 * factor);
    Ok(Sample {
        ops_per_sec: Some(1e9 / ns("t_avg[usec]")?),
        min_ns: Some(ns("t_min[usec]")?),
        p50_ns: Some(ns("t_typical[usec]")?),
        ..Sample::default()
    })
}

/// `ib_*_bw`. Its "MB" are MiB, and later versions say so.
pub fn perftest_rate(output: &str) -> Result<Sample> {
    let table = Table::find(output, "#bytes", perftest_cells)?;
    let size = table.get("#bytes")?;
    // The rate is printed in steps of 1/s and the bandwidth in steps of 0.01 MiB/s: take the finer one.
    let ops_per_sec = if size < 0.01 * f64::from(1 << 20) {
        table.get("MsgRate[Mpps]")? * 1e6
    } else {
        table.get("average[MB/sec]").or_else(|_| table.get("average[MiB/sec]"))?
            * f64::from(1 << 20)
            / size
    };
    Ok(Sample { ops_per_sec: Some(ops_per_sec), ..Sample::default() })
}

/// Drops the first words of the two-word headings, so that headings and values line up.
fn perftest_cells(line: &str) -> Vec<&str> {
    line.split_whitespace().filter(|word| *word != "BW" && !word.ends_with('%')).collect()
}

/// `cmtime`: connections per second over its steps up to and including "connect".
pub fn cmtime(output: &str, connections: u64) -> Result<Sample> {
    // It prints its table and exits with 0 even when connections fail.
    if let Some(line) =
        output.lines().find(|line| line.contains("error") || line.contains("failure"))
    {
        bail!("cmtime reported {line:?}");
    }
    let mut lines = output.lines().skip_while(|line| !line.starts_with("step"));
    let heading = lines.next().context("cmtime printed no table")?;
    ensure!(
        heading.split_whitespace().take(3).eq(["step", "total", "ms"]),
        "unknown cmtime table: {heading:?}"
    );
    let mut total_ms = 0.0;
    for (step, figures) in lines.filter_map(|line| line.split_once(':')) {
        let first = figures.split_whitespace().next().and_then(|word| word.parse::<f64>().ok());
        total_ms += first.with_context(|| format!("cannot read cmtime's {step:?}: {figures:?}"))?;
        if step.trim() == "connect" {
            return Ok(Sample {
                ops_per_sec: Some(connections as f64 / total_ms * 1e3),
                ..Sample::default()
            });
        }
    }
    bail!("cmtime printed no connect step")
}

/// `/proc/PID/status`.
pub fn peak_resident_bytes(status: &str) -> Option<u64> {
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? * 1024)
}

/// A line of headings and the line of values under it.
struct Table<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Table<'a> {
    fn find(output: &'a str, first_heading: &str, cells: fn(&str) -> Vec<&str>) -> Result<Self> {
        let mut lines =
            output.lines().skip_while(|line| !line.trim_start().starts_with(first_heading));
        let headings =
            cells(lines.next().with_context(|| format!("no table in {:?}", output.trim()))?);
        // Warnings can come between the two lines.
        let is_row =
            |values: &Vec<&str>| values.len() == headings.len() && values[0].parse::<u64>().is_ok();
        let values = lines.map(cells).find(is_row).context("the table has no figures")?;
        Ok(Self(headings.into_iter().zip(values).collect()))
    }

    fn get(&self, heading: &str) -> Result<f64> {
        let (_, value) = self
            .0
            .iter()
            .find(|(name, _)| *name == heading)
            .with_context(|| format!("no column {heading}"))?;
        value.parse().with_context(|| format!("{heading} is {value:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UCX: &str =
        "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr
 500,105.500,240.387,240.387,0.13,0.13,4160,4160
";
    const LATENCY: &str = " Mtu             : 4096[B]
 #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   \
99% percentile[usec]   99.9% percentile[usec] 
 32      300          54.25          2284.87      108.50   \t       170.68      \t317.05 \t\t2176.98 \t\t2284.87
";
    const RATE: &str =
        " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n";
    const CMTIME: &str = "connecting
disconnecting
step              total ms     max ms     min us  us / conn
create id    :        2.00       0.18       7.00      20.00
resolve addr :       13.00       8.11    6308.00     130.00
resolve route:        5.00       2.08      48.00      50.00
create qp    :       30.00       4.22     188.00     300.00
connect      :      350.00     303.38   30626.00    3500.00
disconnect   :      153.95      44.86    1060.00    1539.53
";

    #[test]
    fn ucx_ping_pong_is_doubled_and_its_stream_is_not() {
        let sample = ucx(UCX, true).unwrap();
        assert_eq!((sample.p50_ns, sample.ops_per_sec), (Some(211_000.0), Some(2080.0)));
        assert_eq!(
            ucx(UCX, false).unwrap(),
            Sample { ops_per_sec: Some(4160.0), ..Sample::default() }
        );
    }

    #[test]
    fn warning_inside_a_table_is_skipped() {
        assert_eq!(
            ucx(&UCX.replacen('\n', "\n[17.1] UCX WARN slow\n", 1), true).unwrap(),
            ucx(UCX, true).unwrap()
        );
    }

    #[test]
    fn ucx_version_has_two_spellings() {
        assert_eq!(ucx_version("# Library version: 1.22.0\n# Library path"), Some("1.22.0"));
        assert_eq!(ucx_version("# UCT version=1.12.1 revision dc92435"), Some("1.12.1"));
    }

    #[test]
    fn perftest_latency_is_scaled_to_a_round_trip() {
        let sample = perftest_latency(LATENCY, 2.0).unwrap();
        assert_eq!((sample.min_ns, sample.p50_ns), (Some(108_500.0), Some(217_000.0)));
        assert_eq!(perftest_latency(LATENCY, 1.0).unwrap().p50_ns, Some(108_500.0));
    }

    #[test]
    fn perftest_rate_comes_from_the_finer_column() {
        let rate = |headings: &str, row| {
            perftest_rate(&format!("{headings}{row}")).unwrap().ops_per_sec.unwrap()
        };
        assert_eq!(rate(RATE, " 32  2000  0.00  0.49 \t\t 0.016148").round(), 16_148.0);
        assert_eq!(rate(RATE, " 1048576  10  0.00  30.31 \t\t 0.000030"), 30.31);
        assert_eq!(rate(&RATE.replace("MB", "MiB"), " 1048576  10  0.00  30.31  0.000030"), 30.31);
    }

    #[test]
    fn cmtime_sums_its_steps_up_to_connect() {
        assert_eq!(cmtime(CMTIME, 100).unwrap().ops_per_sec, Some(250.0));
    }

    #[test]
    fn cmtime_with_a_failed_connection_gives_no_figure() {
        assert!(
            cmtime(&format!("event: RDMA_CM_EVENT_REJECTED, error: 8\n{CMTIME}"), 100).is_err()
        );
        assert!(cmtime(&CMTIME.replace("total ms", "us/conn"), 100).is_err());
    }

    #[test]
    fn output_that_is_cut_short_gives_no_figure() {
        assert!(ucx(&UCX[..100], true).is_err());
        assert!(perftest_rate(RATE).is_err());
        assert!(perftest_latency("", 2.0).is_err());
        assert!(cmtime(&CMTIME[..200], 100).is_err());
    }

    #[test]
    fn peak_memory_is_in_bytes() {
        assert_eq!(
            peak_resident_bytes("VmPeak:\t 9000 kB\nVmHWM:\t    1800 kB\n"),
            Some(1800 * 1024)
        );
        assert_eq!(peak_resident_bytes("State:\tZ (zombie)\n"), None);
    }
}
