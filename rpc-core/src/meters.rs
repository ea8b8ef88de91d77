//! What a thread counts about its handlers, and the snapshots of that.
//!
//! The receiver thread is the only writer of the per-call counters, so they need no locked
//! instruction. Latency is sampled, because a clock read costs a tenth of a call.

use crate::memory::PoolStats;
use crate::session::ConnectionStats;
use crate::time::{Time, nanos};
use crate::wire::Rpc;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Every call is timed at first, and then one in this many. It is prime, so that it does not fall
/// in step with a pattern in the calls.
const SAMPLE_EVERY: u64 = 127;
/// The buckets end at 2⁷ ns, 2⁸ ns and so on to a minute, and one more takes the rest.
const FIRST_BUCKET_LOG: u32 = 7;
const BUCKETS: usize = 31;

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct RpcMeter {
    calls: AtomicU64,
    /// The count after which the next call is timed.
    untimed_to: AtomicU64,
    errors: AtomicU64,
    method: Option<&'static str>,
    latency_sum_ns: AtomicU64,
    latency: [AtomicU64; BUCKETS],
}

/// The counters of one thread.
#[repr(align(128))]
pub struct Meters {
    /// By position in the service's table.
    rpcs: Vec<(Rpc, Arc<RpcMeter>)>,
    pub(crate) running: AtomicUsize,
}

/// A timed call. It is recorded when this is dropped.
pub(crate) struct Sample {
    meter: Arc<RpcMeter>,
    start: Time,
    /// The calls that it stands for.
    weight: u64,
}

impl Drop for Sample {
    fn drop(&mut self) {
        let took_ns = nanos(Time::now().since(self.start)).max(1);
        let bucket = took_ns.next_power_of_two().ilog2().saturating_sub(FIRST_BUCKET_LOG) as usize;
        self.meter.latency[bucket.min(BUCKETS - 1)].fetch_add(self.weight, Relaxed);
        self.meter.latency_sum_ns.fetch_add(took_ns.wrapping_mul(self.weight), Relaxed);
    }
}

impl RpcMeter {
    #[inline(always)]
    pub fn count_call(self: &Arc<Self>) -> Option<Box<Sample>> {
        let calls = self.calls.load(Relaxed) + 1;
        self.calls.store(calls, Relaxed);
        (calls > self.untimed_to.load(Relaxed)).then(|| self.sample(calls))
    }

    #[cold]
    fn sample(self: &Arc<Self>, calls: u64) -> Box<Sample> {
        let gap = |calls| if calls < SAMPLE_EVERY { 1 } else { SAMPLE_EVERY };
        self.untimed_to.store(calls + gap(calls) - 1, Relaxed);
        Box::new(Sample { meter: self.clone(), start: Time::now(), weight: gap(calls - 1) })
    }
}

impl Meters {
    /// For these ids, each with the name of its typed method.
    pub(crate) fn new(rpcs: impl Iterator<Item = (Rpc, Option<&'static str>)>) -> Meters {
        let meter = |method| Arc::new(RpcMeter { method, ..Default::default() });
        Meters {
            rpcs: rpcs.map(|(rpc, method)| (rpc, meter(method))).collect(),
            running: AtomicUsize::new(0),
        }
    }

    /// Each handler's own counters, by position in the service's table.
    pub(crate) fn of_handlers(&self) -> impl Iterator<Item = Arc<RpcMeter>> {
        self.rpcs.iter().map(|(_, meter)| meter.clone())
    }

    pub(crate) fn count_error(&self, rpc: Rpc) {
        self.rpcs
            .iter()
            .filter(|it| it.0 == rpc)
            .for_each(|it| _ = it.1.errors.fetch_add(1, Relaxed));
    }
}

/// A snapshot of a server's counters. Counts run from its start, so take the difference of two
/// snapshots for a rate.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ServerStats {
    /// One for each id that has a handler of calls, in order.
    pub rpcs: Vec<RpcStats>,
    /// One for each open connection, oldest first.
    pub connections: Vec<PeerStats>,
    /// One for each receiver thread.
    pub threads: Vec<ThreadStats>,
    /// The server's pool.
    pub pool: PoolStats,
}

/// The calls to one id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RpcStats {
    /// The id.
    pub id: u32,
    /// `Service.method`, if the id is a typed method's.
    pub method: Option<String>,
    /// Calls and notifications that were given to the handler or its executor.
    pub calls: u64,
    /// Those that it failed.
    pub errors: u64,
    /// The time that finished handlers took together, in nanoseconds, as sampled.
    pub latency_sum_ns: u64,
    /// The time in the handler, shortest first. After the first 127 calls on a thread, one call in
    /// 127 is timed and stands for them all.
    pub latency_buckets: Vec<LatencyBucket>,
}

/// The handlers that took longer than those of the bucket before.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LatencyBucket {
    /// The most that they took, in nanoseconds. The last bucket has no bound.
    pub max_ns: Option<u64>,
    /// How many there were.
    pub count: u64,
}

impl RpcStats {
    /// The latency buckets as Prometheus has them: each `le` label, with the count up to there.
    #[doc(hidden)]
    pub fn cumulative_buckets(&self) -> impl Iterator<Item = (String, u64)> {
        self.latency_buckets.iter().scan(0u64, |so_far, bucket| {
            *so_far = so_far.saturating_add(bucket.count);
            let seconds = bucket.max_ns.map(|max_ns| (max_ns as f64 / 1e9).to_string());
            Some((seconds.unwrap_or("+Inf".into()), *so_far))
        })
    }

    /// The labels of its metrics.
    #[doc(hidden)]
    pub fn labels(&self) -> Vec<(&'static str, String)> {
        let method = self.method.clone().map(|name| ("method", name));
        [("id", self.id.to_string())].into_iter().chain(method).collect()
    }
}

/// One connection of a server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerStats {
    /// The connection's id.
    pub id: u64,
    /// The peer's address, as text, so that a snapshot from a later version can be read.
    pub peer: String,
    /// Its counters.
    pub stats: ConnectionStats,
}

/// One receiver thread.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ThreadStats {
    /// The nanoseconds since it started.
    pub uptime_ns: u64,
    /// Those in which it did work, as opposed to spinning or sleeping.
    pub busy_ns: u64,
    /// Its handlers and hooks that have not finished.
    pub live_handlers: usize,
}

/// Sums up a server. Each thread comes with its uptime and busy time in nanoseconds.
pub fn snapshot<'a>(
    threads: impl Iterator<Item = (&'a Meters, (u64, u64))>,
    connections: impl Iterator<Item = (u64, String, ConnectionStats)>,
    pool: PoolStats,
) -> ServerStats {
    let empty = |bucket| {
        let max_ns = (bucket < BUCKETS - 1).then(|| 1 << (bucket as u32 + FIRST_BUCKET_LOG));
        LatencyBucket { max_ns, count: 0 }
    };
    let mut rpcs = BTreeMap::new();
    let sum_up = |(meters, (uptime_ns, busy_ns)): (&Meters, _)| {
        for (rpc, meter) in &meters.rpcs {
            let &Rpc::App(id) = rpc else { continue };
            let sum = rpcs.entry(id).or_insert_with(|| RpcStats {
                id,
                latency_buckets: (0..BUCKETS).map(empty).collect(),
                method: meter.method.map(Into::into),
                ..Default::default()
            });
            sum.calls += meter.calls.load(Relaxed);
            sum.errors += meter.errors.load(Relaxed);
            sum.latency_sum_ns =
                sum.latency_sum_ns.wrapping_add(meter.latency_sum_ns.load(Relaxed));
            sum.latency_buckets
                .iter_mut()
                .zip(&meter.latency)
                .for_each(|(sum, it)| sum.count += it.load(Relaxed));
        }
        ThreadStats { uptime_ns, busy_ns, live_handlers: meters.running.load(Relaxed) }
    };
    let threads = threads.map(sum_up).collect();
    let connections = connections.map(|(id, peer, stats)| PeerStats { id, peer, stats }).collect();
    ServerStats { rpcs: rpcs.into_values().collect(), connections, threads, pool }
}

#[cfg(feature = "metrics")]
impl ServerStats {
    /// Passes the snapshot to the `metrics` crate's recorder, under the names that
    /// `coverb stats --prometheus` prints. Call it as often as the values should be refreshed.
    /// Connections are summed, since a recorder never forgets a label.
    pub fn record(&self) {
        use metrics::{counter, gauge};
        for rpc in &self.rpcs {
            let labels = rpc.labels();
            counter!("coverb_rpc_calls_total", &labels).absolute(rpc.calls);
            counter!("coverb_rpc_errors_total", &labels).absolute(rpc.errors);
            for (le, so_far) in rpc.cumulative_buckets() {
                let labels = [&labels[..], &[("le", le)]].concat();
                counter!("coverb_rpc_latency_seconds_bucket", &labels).absolute(so_far);
            }
        }
        for (index, thread) in self.threads.iter().enumerate() {
            gauge!("coverb_thread_busy_seconds_total", "thread" => index.to_string())
                .set(thread.busy_ns as f64 / 1e9);
            gauge!("coverb_thread_live_handlers", "thread" => index.to_string())
                .set(thread.live_handlers as f64);
        }
        gauge!("coverb_connections").set(self.connections.len() as f64);
        gauge!("coverb_connection_calls_in_flight")
            .set(self.connections.iter().map(|it| it.stats.calls_in as f64).sum::<f64>());
        gauge!("coverb_pool_used_bytes").set(self.pool.used_bytes as f64);
        gauge!("coverb_pool_reserved_bytes").set(self.pool.reserved_bytes as f64);
    }
}
