//! The flags that several subcommands share, and the settings they stand for.

use crate::key_file;
use crate::units::{self, GIB, KIB, List};
use anyhow::Result;
use clap::{Args, ValueEnum};
use coverb::{Client, ClientBuilder, PollMode, ServerBuilder};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

/// The library's default for `--max-message-size`.
pub const DEFAULT_MESSAGE_BYTES: &str = "64MiB";
pub const MAX_MESSAGE_BYTES: usize = 2 * GIB;

/// Flags that are each valid and do not go together.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

#[derive(Args)]
pub struct Key {
    /// A file with a secret of 16 to 1,024 bytes that both ends must hold, as text or binary
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
}

impl Key {
    fn read(&self) -> Result<Option<Vec<u8>>> {
        self.key_file.as_deref().map(key_file::read).transpose()
    }

    pub fn client(&self) -> Result<ClientBuilder> {
        Ok(self.read()?.into_iter().fold(Client::builder(), ClientBuilder::shared_key))
    }

    /// A client for which connecting, and then each operation, may take `timeout`.
    pub fn impatient_client(&self, timeout: Duration) -> Result<ClientBuilder> {
        Ok(self.client()?.handshake_timeout(timeout.max(Duration::from_millis(1))).timeout(timeout))
    }

    pub fn server(&self) -> Result<ServerBuilder> {
        Ok(self.read()?.into_iter().fold(coverb::Server::builder(), ServerBuilder::shared_key))
    }
}

#[derive(Args)]
pub struct MessageLimit {
    /// The largest request or reply, 1 KiB to 2 GiB; the smaller of the two ends' limits holds
    #[arg(long = "max-message-size", value_name = "SIZE", default_value = DEFAULT_MESSAGE_BYTES)]
    #[arg(value_parser = units::size(KIB..=MAX_MESSAGE_BYTES))]
    pub bytes: usize,
}

#[derive(Args)]
pub struct Placement {
    /// Pin the threads to these cores, in turn; a list as for taskset -c
    #[arg(long, value_name = "0,2-5", value_parser = units::cores)]
    cores: Vec<List>,
    /// What a thread does while it has nothing to do
    #[arg(long, value_name = "MODE", default_value = "adaptive")]
    poll: Poll,
}

#[derive(Clone, Copy, ValueEnum)]
enum Poll {
    /// Spin briefly, then sleep
    Adaptive,
    /// Never sleep
    Spin,
    /// Sleep at once
    Sleep,
}

impl Placement {
    pub fn cores(&self) -> Vec<usize> {
        self.cores.concat()
    }

    pub fn poll_mode(&self) -> PollMode {
        match self.poll {
            Poll::Adaptive => PollMode::Adaptive,
            Poll::Spin => PollMode::Spin,
            Poll::Sleep => PollMode::Sleep,
        }
    }
}
