//! `coverb stats`: a server's counters, as tables, JSON or Prometheus text.

use crate::flags::Trust;
use crate::output::{self, say};
use crate::table::table;
use crate::units::{self, Nanos};
use anyhow::Result;
use coverb::{Address, ConnectionStats, RpcStats, ServerStats};
use coverb_core::meters::{Series, SeriesKind};
use std::fmt::Write;
use std::time::Duration;

const EXAMPLES: &str = "\
The server must opt in, with `coverb serve --stats` or the builder's `serve_stats(true)`.

Examples:
  coverb stats shm://test
  coverb stats rdma://192.0.2.1:7471 --prometheus";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Stats {
    /// The server
    #[arg(value_name = "ADDR")]
    address: Address,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    /// How long connecting, and then the answer, may each take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::time)]
    timeout: Duration,
    #[command(flatten)]
    trust: Trust,
}

impl Stats {
    pub fn run(self) -> Result<()> {
        let conn =
            self.trust.impatient_client(&self.address, self.timeout)?.connect(&self.address)?;
        let stats = conn.server_stats().wait();
        let _ = conn.close().wait();
        match (stats?, self.json, self.prometheus) {
            (stats, true, _) => say!("{}", serde_json::to_string(&stats)?),
            (stats, _, true) => output::write(prometheus(&stats).as_bytes()),
            (stats, ..) => say!("{}", tables(&stats)),
        }
    }
}

/// The bucket that holds the given share of the calls.
fn quantile(rpc: &RpcStats, share: f64) -> String {
    let wanted = share * rpc.latency_buckets.iter().map(|it| it.count as f64).sum::<f64>();
    let mut so_far = 0.0;
    let bucket = rpc.latency_buckets.iter().find(|bucket| {
        so_far += bucket.count as f64;
        so_far > 0.0 && so_far >= wanted
    });
    match bucket.map(|bucket| bucket.max_ns) {
        None => "-".into(),
        Some(None) => "over a minute".into(),
        Some(Some(max_ns)) => format!("≤ {}", Nanos(max_ns as f64)),
    }
}

type Column = (&'static str, fn(&ConnectionStats) -> u64);

/// A connection's counters, with their headings.
const COLUMNS: [Column; 6] = [
    ("bytes in", |it| it.bytes_received),
    ("bytes out", |it| it.bytes_sent),
    ("in flight", |it| it.calls_in as u64),
    ("stalls", |it| it.stalls),
    ("one-sided", |it| it.reads.saturating_add(it.writes).saturating_add(it.atomics)),
    ("immediates", |it| it.immediates),
];

fn tables(stats: &ServerStats) -> String {
    let kinds =
        stats.rpcs.iter().map(|it| ("", it)).chain(stats.streams.iter().map(|it| ("stream ", it)));
    let rpcs = kinds.map(|(kind, rpc)| {
        let name = rpc
            .method
            .as_ref()
            .map_or(format!("{kind}{}", rpc.id), |it| it.escape_debug().to_string());
        let [calls, errors] = [rpc.calls, rpc.errors].map(|it| it.to_string());
        [name, calls, errors, quantile(rpc, 0.5), quantile(rpc, 0.99), quantile(rpc, 1.0)]
    });
    let peers = stats.connections.iter().map(|peer| {
        let counts = COLUMNS.map(|column| column.1(&peer.stats).to_string());
        [peer.peer.escape_debug().to_string()].into_iter().chain(counts)
    });
    let threads = stats.threads.iter().enumerate().map(|(index, thread)| {
        let busy = 100.0 * thread.busy_ns as f64 / thread.uptime_ns.max(1) as f64;
        [index.to_string(), format!("{busy:.1}%"), thread.live_handlers.to_string()]
    });
    let rpcs = table(["rpc", "calls", "errors", "p50", "p99", "slowest"], rpcs);
    let peers = table(["peer"].into_iter().chain(COLUMNS.map(|column| column.0)), peers);
    let threads = table(["thread", "busy", "live handlers"], threads);
    let pool = stats.pool;
    format!(
        "{rpcs}\n\n{peers}\n\n{threads}\n\npool: {} bytes used, {} reserved, limit {}",
        pool.used_bytes, pool.reserved_bytes, pool.limit_bytes
    )
}

/// A label's value. The format escapes three characters, and other controls have no place in it.
fn label(value: &str) -> String {
    let escaped = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    escaped.replace(char::is_control, "\u{fffd}")
}

fn prometheus(stats: &ServerStats) -> String {
    let (mut text, mut last_family) = (String::new(), String::new());
    let all =
        stats.series(&|it| vec![("connection", it.id.to_string()), ("peer", it.peer.clone())]);
    for Series { family, kind, suffix, labels, value } in all {
        if family != last_family {
            let kind = match kind {
                SeriesKind::Counter => "counter",
                SeriesKind::Gauge => "gauge",
                SeriesKind::Histogram => "histogram",
            };
            let _ = writeln!(text, "# TYPE {family} {kind}");
        }
        let pairs: Vec<_> =
            labels.iter().map(|(name, value)| format!("{name}=\"{}\"", label(value))).collect();
        let labels =
            if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        let _ = writeln!(text, "{family}{suffix}{labels} {value}");
        last_family = family;
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_servers_text_stays_text() {
        let mut stats = ServerStats::default();
        stats.connections.push_mut(Default::default()).peer = "a\"} 1\n\\\u{1b}".into();
        stats.rpcs.push_mut(RpcStats::default()).method = Some("a\"\n".into());
        let (metrics, tables) = (prometheus(&stats), tables(&stats));
        assert!(metrics.contains("{connection=\"0\",peer=\"a\\\"} 1\\n\\\\\u{fffd}\"} 0\n"));
        assert!(metrics.contains(r#"calls_total{id="0",method="a\"\n"} 0"#));
        assert!(tables.contains(r"1\n\\\u{1b}") && tables.contains(r#"a\"\n"#));
    }
}
