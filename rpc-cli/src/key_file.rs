//! The file of `--key-file`.

use anyhow::{Context, Result, ensure};
use coverb_core::secret::{SHARED_KEY_BYTES, quote_path, visible_text};
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Room for the longest key in UTF-16, and for white space around it.
const MAX_FILE_BYTES: u64 = 4096;

/// The file's bytes, for `shared_key`, if they hold a key of a length that is allowed.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let (mut saved, name) = (Vec::new(), quote_path(path));
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut saved))
        .with_context(|| format!("cannot read the key file {name}"))?;
    let (least, most) = SHARED_KEY_BYTES.into_inner();
    let rule = format!("the key file {name} must hold {least} to {most} bytes");
    ensure!(saved.len() as u64 <= MAX_FILE_BYTES, "{rule}, and holds more");
    let len = visible_text(&saved).map_or(saved.len(), |key| key.len());
    let trimmed =
        if len == saved.len() { "" } else { " without line endings and surrounding spaces" };
    ensure!(SHARED_KEY_BYTES.contains(&len), "{rule}, and holds {len}{trimmed}");
    Ok(saved)
}
