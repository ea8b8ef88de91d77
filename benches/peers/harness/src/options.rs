//! The command line.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use peer_common::Poll;
use regex_lite::Regex;

/// Fewer rounds than this are too few to quote.
pub const FULL_ROUNDS: u32 = 15;

/// Runs coverb beside its peers, and writes results.md, results.json and SVG plots.
#[derive(Parser)]
#[command(name = "compare", args_override_self = true)]
pub struct Options {
    /// Rounds for each row. Each point of a plot gets a fifth as many.
    #[arg(long, default_value_t = FULL_ROUNDS, value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// How long one side is measured in one round. Verbs rows take a multiple of it.
    #[arg(long, default_value = "100ms", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    /// Runs only the rows and plots whose names match this regular expression.
    #[arg(long, value_name = "PATTERN")]
    pub only: Option<Regex>,
    /// Lists the rows and plots, and runs nothing.
    #[arg(long)]
    pub list: bool,
    /// Prints the packages that the chosen rows and plots need, and `ucx` or `engines` if they need those.
    #[arg(long, hide = true)]
    pub needs: bool,
    /// The coverb command to measure.
    #[arg(long, value_name = "PATH", default_value = "coverb")]
    pub coverb: PathBuf,
    /// coverb's polling mode, instead of its default. The idle-server rows keep the default.
    #[arg(long)]
    pub poll: Option<Poll>,
    /// Where the results go.
    #[arg(long, value_name = "DIR", default_value = "target/compare")]
    pub out: PathBuf,
    /// The server's core [default: the first allowed].
    #[arg(long, value_name = "CORE")]
    pub server_core: Option<usize>,
    /// The client's core [default: the next allowed that is not a sibling thread of the server's].
    #[arg(long, value_name = "CORE")]
    pub client_core: Option<usize>,
    /// The server's IP address on an RDMA device. Without it, verbs rows run in the Soft-RoCE guest.
    #[arg(long, value_name = "ADDR")]
    pub rdma: Option<IpAddr>,
    /// Starts the servers of verbs rows through this command, such as 'ssh host'.
    /// That host needs the programs at the same paths.
    #[arg(long, value_name = "COMMAND", requires = "rdma")]
    pub server_via: Option<String>,
    /// Where UCX is installed, if ucx_perftest is not on PATH.
    #[arg(long, value_name = "DIR", env = "UCX_PREFIX")]
    pub ucx_prefix: Option<PathBuf>,
    /// The device and port for UCX in verbs rows, such as mlx5_0:1 [default: UCX's own choice].
    #[arg(long, value_name = "DEVICE")]
    pub ucx_device: Option<String>,
    /// The script that boots the guest.
    #[arg(long, default_value = "scripts/rdma-guest", hide = true)]
    pub guest_script: PathBuf,
    /// Marks the copy of this program that runs inside the guest.
    #[arg(long, hide = true)]
    pub in_guest: bool,
}

impl Options {
    pub fn selects(&self, name: &str) -> bool {
        self.only.as_ref().is_none_or(|pattern| pattern.is_match(name))
    }

    pub fn plot_rounds(&self) -> u32 {
        self.rounds.div_ceil(5)
    }
}

/// How a command line spells one of an enum's values.
pub fn spelling(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}
