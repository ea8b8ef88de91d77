//! The JSON object that `coverb bench` and every peer program print.

use serde::{Deserialize, Serialize};

/// The result of one run. Latencies are whole round trips.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub transport: String,
    pub ops_per_sec: f64,
    pub bytes_per_sec: f64,
    pub min_ns: f64,
    pub p50_ns: f64,
    pub p99_ns: f64,
    pub p999_ns: f64,
    pub errors: u64,
}
