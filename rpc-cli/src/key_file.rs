//! The shared key in a file, however an editor or a shell has saved it.

use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Room for the longest key in UTF-16, and for white space around it.
const MAX_FILE_BYTES: u64 = 4096;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut saved = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut saved))
        .with_context(|| format!("cannot read the key file {path:?}"))?;
    let rule = format!("the key file {path:?} must hold 16 to 1024 bytes");
    ensure!(saved.len() as u64 <= MAX_FILE_BYTES, "{rule}, and holds more");
    let key = key_in(&saved);
    let trimmed = if key == saved { "" } else { " without line endings and surrounding spaces" };
    ensure!((16..=1024).contains(&key.len()), "{rule}, and holds {}{trimmed}", key.len());
    Ok(key)
}

/// Text loses what people cannot see in it. Every byte of any other file is part of the key.
fn key_in(saved: &[u8]) -> Vec<u8> {
    // A byte order mark overrides the encoding.
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(saved);
    let has_controls = text.contains(|c: char| c.is_control() && !c.is_ascii_whitespace());
    // Most random bytes are valid UTF-16, so only ASCII counts as text there.
    if malformed || has_controls || (encoding != encoding_rs::UTF_8 && !text.is_ascii()) {
        return saved.to_vec();
    }
    let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty());
    lines.collect::<Vec<_>>().join("\n").into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_the_same_key_however_it_was_saved() {
        let utf16 = "\u{feff}one two\r\n3\r\n".encode_utf16().flat_map(u16::to_le_bytes);
        assert_eq!(key_in(&utf16.collect::<Vec<_>>()), b"one two\n3");
        for saved in
            ["one two\n3", "one two\n3\n", "\u{feff}one two\r\n3\r\n", "\n one two \r3\t\n\n"]
        {
            assert_eq!(key_in(saved.as_bytes()), b"one two\n3", "{saved:?}");
        }
    }

    #[test]
    fn a_binary_key_keeps_every_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        for start in [&b" "[..], b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"] {
            for _ in 0..1000 {
                let noise: Vec<u8> = (0..16).map(|_| random.u8(..)).collect();
                let saved = [start, &noise, b"\r\n"].concat();
                assert_eq!(key_in(&saved), saved);
            }
        }
    }
}
