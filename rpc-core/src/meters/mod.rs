//! What a server or client counts, the snapshots of that, and their form as metrics.

mod counters;
#[cfg(feature = "metrics")]
mod record;
mod series;
mod snapshot;

pub(crate) use counters::RpcMeter;
pub use counters::{Meters, Served};
pub use series::{Series, SeriesKind};
pub use snapshot::{ClientStats, LatencyBucket, PeerStats, RpcStats, ServerStats, ThreadStats};
