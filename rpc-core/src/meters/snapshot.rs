//! Snapshots of the counters.

use crate::memory::PoolStats;
use crate::session::ConnectionStats;
use serde::{Deserialize, Serialize};

/// A snapshot of a server's counters. Counts run from its start, so take the difference of two
/// snapshots for a rate.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ServerStats {
    /// The builder's `name`, or else the first address.
    pub name: String,
    /// One for each id that has a handler of calls, in order.
    pub rpcs: Vec<RpcStats>,
    /// The same for streams, each of which counts as a call that lasts as long as its handler.
    pub streams: Vec<RpcStats>,
    /// One for each open connection, oldest first.
    pub connections: Vec<PeerStats>,
    /// The sums over all connections, those that have ended included.
    pub totals: ConnectionStats,
    /// One for each receiver thread.
    pub threads: Vec<ThreadStats>,
    /// The server's pool.
    pub pool: PoolStats,
}

/// A snapshot of a client's counters, which run from its start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClientStats {
    /// The builder's `name`, or else a number that no other client of this process has.
    pub name: String,
    /// One for each open connection, oldest first.
    pub connections: Vec<PeerStats>,
    /// The sums over all connections, those that have ended included.
    pub totals: ConnectionStats,
    /// The client's pool.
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
    /// Calls and notifications that have come for the handler.
    pub calls: u64,
    /// Those that failed, were refused, or got a typed method's own error.
    pub errors: u64,
    /// The time that answered calls took together, in nanoseconds, as sampled.
    pub latency_sum_ns: u64,
    /// The time from the handler's start to its answer, shortest first. Every call that waits or takes
    /// 10 ms is timed. Of the others, one in 127 stands for them all, after a thread's first 127.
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

/// One connection.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerStats {
    /// The connection's id.
    pub id: u64,
    /// The peer's address.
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
    /// The share of about the last half second in which it did work, from 0 to 100.
    pub busy_percent: u8,
    /// Its handlers and hooks that have not finished.
    pub live_handlers: usize,
}
