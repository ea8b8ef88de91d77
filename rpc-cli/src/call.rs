//! `coverb call`: one call, with its raw reply on standard output.

use crate::flags::{MessageLimit, Trust, Usage};
use crate::output;
use crate::units::{self, Size};
use anyhow::{Context, Result, ensure};
use coverb::{Address, Metadata};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  coverb call shm://test 2 --data hello --meta trace=7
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
    /// A pair of metadata to send; the reply's pairs go to standard error in the same form
    #[arg(long, value_name = "KEY=VALUE")]
    meta: Vec<OsString>,
    /// How long connecting, and then the call, may each take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::time)]
    timeout: Duration,
    #[command(flatten)]
    limit: MessageLimit,
    #[command(flatten)]
    trust: Trust,
}

fn rpc_id(text: &str) -> Result<u32, String> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
    u32::from_str_radix(digits, radix)
        .map_err(|_| format!("an id is a number from 0 to {}", u32::MAX))
}

fn metadata(pairs: &[OsString]) -> Result<Metadata> {
    let mut all = Metadata::new();
    for pair in pairs {
        let mut parts = pair.as_encoded_bytes().splitn(2, |&byte| byte == b'=');
        let (key, value) =
            parts.next().zip(parts.next()).with_context(|| format!("{pair:?} is not KEY=VALUE"))?;
        let key = String::from_utf8_lossy(key);
        ensure!(all.get(&key).is_none(), "the key {key:?} is given twice");
        all.insert(&key, value)?;
    }
    Ok(all)
}

/// A peer's bytes as one line of text.
fn printable(value: &[u8]) -> String {
    let plain = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    let part = |it: std::str::Utf8Chunk| {
        it.valid().chars().map(plain).collect::<String>() + &it.invalid().escape_ascii().to_string()
    };
    value.utf8_chunks().map(part).collect()
}

impl Call {
    pub fn run(self) -> Result<()> {
        let metadata = metadata(&self.meta).map_err(|fault| Usage(format!("--meta: {fault}")))?;
        let request = match &self.data_file {
            Some(path) => read_request(path, self.limit.bytes)?,
            None => self.data.unwrap_or_default().into_vec(),
        };
        let conn = (self.trust.impatient_client(&self.address, self.timeout)?)
            .max_message_size(self.limit.bytes)
            .connect(&self.address)?;
        let reply = conn.with_metadata(metadata).call(self.id, request).wait();
        for (key, value) in
            reply.as_ref().map_or_else(|it| it.metadata(), |it| it.metadata()).iter()
        {
            let _ = writeln!(io::stderr(), "{key}={}", printable(value));
        }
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
