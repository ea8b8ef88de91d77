//! `coverb stats`: a server's counters, as tables, JSON or Prometheus text.

use crate::flags::Key;
use crate::output::{self, say};
use crate::table::table;
use crate::units::{self, Nanos};
use anyhow::Result;
use coverb::{Address, ConnectionStats, RpcStats, ServerStats};
use std::fmt::{Display, Write};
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
    key: Key,
}

impl Stats {
    pub fn run(self) -> Result<()> {
        let conn = self.key.impatient_client(self.timeout)?.connect(&self.address)?;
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

type Column = (&'static str, &'static str, &'static str, fn(&ConnectionStats) -> u64);

/// A connection's counters: heading, metric, type and value.
const COLUMNS: [Column; 4] = [
    ("bytes in", "received_bytes_total", "counter", |it| it.bytes_received),
    ("bytes out", "sent_bytes_total", "counter", |it| it.bytes_sent),
    ("in flight", "calls_in_flight", "gauge", |it| it.calls_in as u64),
    ("stalls", "stalls_total", "counter", |it| it.stalls),
];

fn tables(stats: &ServerStats) -> String {
    let rpcs = stats.rpcs.iter().map(|rpc| {
        let name =
            rpc.method.as_ref().map_or(rpc.id.to_string(), |it| it.escape_debug().to_string());
        let [calls, errors] = [rpc.calls, rpc.errors].map(|it| it.to_string());
        [name, calls, errors, quantile(rpc, 0.5), quantile(rpc, 0.99)]
    });
    let peers = stats.connections.iter().map(|peer| {
        let counts = COLUMNS.map(|column| column.3(&peer.stats).to_string());
        [peer.peer.escape_debug().to_string()].into_iter().chain(counts)
    });
    let threads = stats.threads.iter().enumerate().map(|(index, thread)| {
        let busy = 100.0 * thread.busy_ns as f64 / thread.uptime_ns.max(1) as f64;
        [index.to_string(), format!("{busy:.1}%"), thread.live_handlers.to_string()]
    });
    let rpcs = table(["rpc", "calls", "errors", "p50", "p99"], rpcs);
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

/// Adds a metric. Each sample is what follows the name, and a value.
fn family<V: Display>(
    text: &mut String,
    name: &str,
    kind: &str,
    samples: impl IntoIterator<Item = (String, V)>,
) {
    let _ = writeln!(text, "# TYPE coverb_{name} {kind}");
    for (labels, value) in samples {
        let _ = writeln!(text, "coverb_{name}{labels} {value}");
    }
}

/// An RPC's labels, without their braces.
fn rpc_labels(rpc: &RpcStats) -> String {
    let pairs =
        rpc.labels().into_iter().map(|(name, value)| format!("{name}=\"{}\"", label(&value)));
    pairs.collect::<Vec<_>>().join(",")
}

fn histogram(rpc: &RpcStats) -> Vec<(String, f64)> {
    let (labels, mut so_far, mut samples) = (rpc_labels(rpc), 0.0, Vec::new());
    for (bound, count) in rpc.cumulative_buckets() {
        so_far = count as f64;
        samples.push((format!("_bucket{{{labels},le=\"{bound}\"}}"), so_far));
    }
    samples.push((format!("_sum{{{labels}}}"), rpc.latency_sum_ns as f64 / 1e9));
    samples.push((format!("_count{{{labels}}}"), so_far));
    samples
}

fn prometheus(stats: &ServerStats) -> String {
    let mut text = String::new();
    let rpcs = || stats.rpcs.iter().map(|rpc| (format!("{{{}}}", rpc_labels(rpc)), rpc));
    family(&mut text, "rpc_calls_total", "counter", rpcs().map(|(at, rpc)| (at, rpc.calls)));
    family(&mut text, "rpc_errors_total", "counter", rpcs().map(|(at, rpc)| (at, rpc.errors)));
    family(&mut text, "rpc_latency_seconds", "histogram", stats.rpcs.iter().flat_map(histogram));
    for (_, name, kind, value) in COLUMNS {
        let peers = stats.connections.iter();
        let samples = peers.map(|it| {
            (format!("{{connection=\"{}\",peer=\"{}\"}}", it.id, label(&it.peer)), value(&it.stats))
        });
        family(&mut text, &format!("connection_{name}"), kind, samples);
    }
    let threads = || {
        stats.threads.iter().enumerate().map(|(index, it)| (format!("{{thread=\"{index}\"}}"), it))
    };
    family(
        &mut text,
        "thread_busy_seconds_total",
        "counter",
        threads().map(|(at, it)| (at, it.busy_ns as f64 / 1e9)),
    );
    family(
        &mut text,
        "thread_live_handlers",
        "gauge",
        threads().map(|(at, it)| (at, it.live_handlers)),
    );
    for (name, value) in [
        ("connections", stats.connections.len()),
        ("pool_used_bytes", stats.pool.used_bytes),
        ("pool_reserved_bytes", stats.pool.reserved_bytes),
    ] {
        family(&mut text, name, "gauge", [(String::new(), value)]);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_servers_text_stays_text() {
        let stats =
            serde_json::from_str(r#"{"connections": [{"id": 1, "peer": "a\"} 1\n\\\u001b"}]}"#)
                .unwrap();
        assert!(
            prometheus(&stats).contains("{connection=\"1\",peer=\"a\\\"} 1\\n\\\\\u{fffd}\"} 0\n")
        );
        assert!(tables(&stats).contains(r"1\n\\\u{1b}"));
        let stats = serde_json::from_str(r#"{"rpcs": [{"id": 1, "method": "a\"\n"}]}"#).unwrap();
        assert!(prometheus(&stats).contains(r#"calls_total{id="1",method="a\"\n"} 0"#));
        assert!(tables(&stats).contains(r#"a\"\n"#));
    }
}
