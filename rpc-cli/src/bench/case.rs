//! One point of a sweep: an operation, a size and a depth.

use crate::flags::Usage;
use crate::service::REGION_BYTES;
use crate::units::{GIB, Size};
use clap::ValueEnum;
use std::fmt;

/// Keeps a slip on the command line from taking all of a machine's memory.
const MAX_BYTES_IN_FLIGHT: usize = 4 * GIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    /// RPC 2: the request comes back
    Echo,
    /// RPC 2, through a Channel
    Channel,
    /// RPC 3: the server copies within its region, up to 512 KiB
    Memcpy,
    /// RPC 4: the handler sleeps 10 µs
    Sleep,
    /// One-sided write, up to 1 MiB
    Write,
    /// One-sided read, up to 1 MiB
    Read,
    /// One-sided write that runs the server's hook, up to 1 MiB
    WriteImm,
    /// One-sided write of scattered --pieces, to a server with --publish
    WriteList,
    /// One-sided read of the same
    ReadList,
    /// Fetch-add
    Faa,
    /// Compare-swap
    Cas,
    /// Open --connections connections at once, over and over
    Connect,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no variant is skipped").get_name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub operation: Operation,
    pub size_bytes: usize,
    pub depth: usize,
    pub pieces: usize,
}

impl Case {
    /// Every combination, once. Cases that are compared with each other run one after the other.
    pub fn all(
        operations: &[Operation],
        sizes: &[usize],
        depths: &[usize],
        pieces: usize,
    ) -> Vec<Case> {
        let points = sizes.iter().flat_map(|&size| depths.iter().map(move |&depth| (size, depth)));
        distinct(points.flat_map(|(size, depth)| {
            operations.iter().map(move |&it| Case::new(it, size, depth, pieces))
        }))
    }

    fn new(operation: Operation, size_bytes: usize, depth: usize, pieces: usize) -> Case {
        let (size_bytes, depth) = match operation {
            Operation::Connect => (0, 1),
            Operation::Sleep => (0, depth),
            Operation::Faa | Operation::Cas => (8, depth),
            _ => (size_bytes, depth),
        };
        let is_list = matches!(operation, Operation::WriteList | Operation::ReadList);
        Case { operation, size_bytes, depth, pieces: if is_list { pieces } else { 1 } }
    }

    pub fn check(&self, threads: usize, max_message_bytes: usize) -> Result<(), Usage> {
        let Case { operation, size_bytes, depth, pieces } = *self;
        let (limit_bytes, why) = match operation {
            Operation::Echo | Operation::Channel => {
                (max_message_bytes, "raise --max-message-size here and on the server")
            }
            Operation::WriteList | Operation::ReadList => {
                (MAX_BYTES_IN_FLIGHT / pieces, "lower --pieces")
            }
            Operation::Memcpy => (REGION_BYTES / 2, "that is half of the server's region"),
            _ => (REGION_BYTES, "that is the size of the server's region"),
        };
        if size_bytes > limit_bytes {
            let limit = Size(limit_bytes as f64);
            return Err(Usage(format!(
                "--size is {size_bytes} bytes, and --op {operation} takes at most {limit}: {why}"
            )));
        }
        let in_flight = size_bytes * pieces * depth * threads;
        if in_flight > MAX_BYTES_IN_FLIGHT {
            let [asked, limit] = [in_flight, MAX_BYTES_IN_FLIGHT].map(|it| Size(it as f64));
            return Err(Usage(format!(
                "--size times --depth times --threads is {asked}; it must be at most {limit}"
            )));
        }
        Ok(())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.operation {
            Operation::Connect => self.operation.fmt(f),
            operation => {
                write!(f, "{operation} of {} at depth {}", Size(self.size_bytes as f64), self.depth)
            }
        }
    }
}

/// The first of each value, in order.
pub fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for value in values {
        if !seen.contains(&value) {
            seen.push(value);
        }
    }
    seen
}
