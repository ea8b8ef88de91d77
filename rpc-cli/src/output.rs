//! Standard output and standard error. Unlike `println!`, nothing here panics on a closed pipe.

use anyhow::{Context, Result};
use std::fmt::{self, Display};
use std::io::{self, Write};

/// Whoever read standard output has gone, so the command ends quietly.
#[derive(Debug)]
pub struct ClosedPipe;

impl Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for ClosedPipe {}

/// Writes `bytes` to standard output, at once.
pub fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// Writes a line to standard output.
macro_rules! say {
    ($($format:tt)*) => {
        $crate::output::write((format!($($format)*) + "\n").as_bytes())
    };
}

pub(crate) use say;

/// Writes a line to standard error, if that is still possible.
pub fn note(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}
