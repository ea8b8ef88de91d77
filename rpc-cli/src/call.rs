//! `coverb call`: one call, with its raw reply on standard output.

use crate::flags::{Key, MessageLimit};
use crate::output;
use crate::units::{self, Size};
use anyhow::{Context, Result, ensure};
use coverb::Address;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  coverb call shm://test 2 --data hello
  coverb call tcp://127.0.0.1:7471 2 --data-file in.bin --timeout 5s > out.bin";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Call {
    /// The server
    #[arg(value_name = "ADDR")]
    address: Address,
    /// The function's id, in decimal or as 0x and hexadecimal
    #[arg(value_parser = rpc_id)]
    id: u32,
    /// The request [default: empty]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    data: Option<OsString>,
    /// A file that holds the request, or - for standard input
    #[arg(long, value_name = "FILE", conflicts_with = "data")]
    data_file: Option<PathBuf>,
    /// How long connecting, and then the call, may each take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::time)]
    timeout: Duration,
    #[command(flatten)]
    limit: MessageLimit,
    #[command(flatten)]
    key: Key,
}

fn rpc_id(text: &str) -> Result<u32, String> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
    u32::from_str_radix(digits, radix)
        .map_err(|_| format!("an id is a number from 0 to {}", u32::MAX))
}

impl Call {
    pub fn run(self) -> Result<()> {
        let request = match &self.data_file {
            Some(path) => read_request(path, self.limit.bytes)?,
            None => self.data.unwrap_or_default().into_vec(),
        };
        let conn = (self.key.impatient_client(self.timeout)?)
            .max_message_size(self.limit.bytes)
            .connect(&self.address)?;
        let reply = conn.call(self.id, request).wait();
        let printed = reply.context("the call failed").and_then(|it| output::write(&it));
        // Without a goodbye, the server would log this client as lost.
        let _ = conn.close().wait();
        printed
    }
}

/// Stops just past the limit, since a pipe or a device may never end.
fn read_request(path: &Path, limit_bytes: usize) -> Result<Vec<u8>> {
    let mut request = Vec::new();
    let mut read =
        |from: &mut dyn Read| from.take(limit_bytes as u64 + 1).read_to_end(&mut request);
    match path.to_str() {
        Some("-") => read(&mut io::stdin()),
        _ => File::open(path).and_then(|mut file| read(&mut file)),
    }
    .with_context(|| format!("cannot read {path:?}"))?;
    if request.len() > limit_bytes {
        let size = path.metadata().map_or(0, |file| file.len());
        let limit = Size(limit_bytes as f64);
        ensure!(
            size == 0,
            "{path:?} holds {size} bytes, over the limit of {limit}; see --max-message-size"
        );
        anyhow::bail!("{path:?} holds more than the limit of {limit}; see --max-message-size");
    }
    Ok(request)
}
