//! One point of a sweep: an operation, a size and a depth.

use super::{fetch, handlers};
use crate::flags::Usage;
use crate::service::{ECHO, REGION_BYTES};
use crate::units::{GIB, Size};
use clap::ValueEnum;
use std::fmt;

/// Keeps a slip on the command line from taking all of a machine's memory.
const MAX_BYTES_IN_FLIGHT: usize = 4 * GIB;
const RAISE_LIMIT: &str = "raise --max-message-size here and on the server";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    /// RPC 2: the request comes back
    Echo,
    /// RPC 2, through a Channel
    Channel,
    /// The same, with a new key for each call
    Keyed,
    /// RPC 3: the server copies within its region, up to 512 KiB
    Memcpy,
    /// RPC 4: the handler sleeps 10 µs
    Sleep,
    /// RPC 10: an echo without the metadata; this and the next 11 need `serve --handlers`
    AtOnce,
    /// RPC 11: the handler yields once, and echoes
    Yield,
    /// RPC 12: the handler sleeps 10 µs, and echoes
    SleepEcho,
    /// RPC 13: the handler takes an async lock, yields, and echoes
    Lock,
    /// RPC 14: the handler fails with a Status
    Status,
    /// RPC 15: an echo on a thread pool
    OnPool,
    /// RPC 16: an echo on tokio
    OnTokio,
    /// RPC 17: the handler passes the request on to RPC 10
    Nested,
    /// RPC 18: another thread echoes, through a Responder
    Responder,
    /// RPC 19: a short request gets a reply of --size, up to 16 MiB
    Fetch,
    /// A typed method echoes bytes
    TypedBytes,
    /// A typed method echoes a list of f32
    TypedFloats,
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

impl Operation {
    /// The RPC that gets `--size` bytes as its request, if the operation is such a call.
    pub fn rpc(self) -> Option<u32> {
        Some(match self {
            Operation::Echo | Operation::Channel | Operation::Keyed => ECHO,
            Operation::AtOnce => handlers::AT_ONCE,
            Operation::Yield => handlers::YIELD,
            Operation::SleepEcho => handlers::SLEEP,
            Operation::Lock => handlers::LOCK,
            Operation::Status => handlers::STATUS,
            Operation::OnPool => handlers::POOL,
            Operation::OnTokio => handlers::TOKIO,
            Operation::Nested => handlers::NESTED,
            Operation::Responder => handlers::RESPONDER,
            _ => return None,
        })
    }

    pub fn uses_channel(self) -> bool {
        matches!(self, Operation::Channel | Operation::Keyed)
    }

    fn is_typed(self) -> bool {
        matches!(self, Operation::TypedBytes | Operation::TypedFloats)
    }

    /// Whether only a server with `--handlers` answers it.
    pub fn needs_handlers(self) -> bool {
        self == Operation::Fetch || self.is_typed() || self.rpc().is_some_and(|id| id != ECHO)
    }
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
    /// The size of the replies that flow beside the operations, or 0 if none do.
    pub beside_bytes: usize,
}

impl Case {
    /// Every combination, once. Cases that are compared with each other run one after the other.
    pub fn all(
        operations: &[Operation],
        sizes: &[usize],
        depths: &[usize],
        pieces: usize,
        beside_bytes: usize,
    ) -> Vec<Case> {
        let points = sizes.iter().flat_map(|&size| depths.iter().map(move |&depth| (size, depth)));
        distinct(points.flat_map(|(size, depth)| {
            operations
                .iter()
                .map(move |&it| Case { beside_bytes, ..Case::new(it, size, depth, pieces) })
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
        Case {
            operation,
            size_bytes,
            depth,
            pieces: if is_list { pieces } else { 1 },
            beside_bytes: 0,
        }
    }

    pub fn check(&self, threads: usize, max_message_bytes: usize) -> Result<(), Usage> {
        let Case { operation, size_bytes, depth, pieces, beside_bytes } = *self;
        if beside_bytes > 0 && operation != Operation::Echo {
            return Err(Usage("--beside goes only with --op echo".into()));
        }
        if beside_bytes > max_message_bytes {
            return Err(Usage(format!("--beside is larger than a message may be: {RAISE_LIMIT}")));
        }
        if operation == Operation::TypedFloats && !size_bytes.is_multiple_of(size_of::<f32>()) {
            return Err(Usage(format!("--size must be a multiple of 4 for --op {operation}")));
        }
        let (limit_bytes, why) = match operation {
            Operation::Fetch if max_message_bytes >= fetch::MAX_BYTES => {
                (fetch::MAX_BYTES, "the server has no more to send")
            }
            Operation::Fetch => (max_message_bytes, RAISE_LIMIT),
            _ if operation.rpc().is_some() || operation.is_typed() => {
                (max_message_bytes, RAISE_LIMIT)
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
