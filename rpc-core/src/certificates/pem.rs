//! PEM files, as openssl and editors save them.

use crate::error::{Error, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// A system's whole bundle of authorities takes a quarter of a MiB.
const MAX_FILE_BYTES: u64 = 4 << 20;

fn bad(file: &Path, fault: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{file:?} {fault}"))
}

/// The file's lines, without a byte-order mark or the space around them.
fn text(file: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|it| it.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::os(format_args!("cannot read {file:?}"), cause))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(bad(file, format_args!("is over the limit of {MAX_FILE_BYTES} bytes")));
    }
    // Files that were joined by `cat` can have a mark in the middle, and lack a line break.
    let text = encoding_rs::UTF_8
        .decode(&bytes)
        .0
        .replace('\u{feff}', "")
        .replace("----------", "-----\n-----");
    Ok(text.split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]).collect())
}

fn lacks(file: &Path, what: &str) -> Error {
    bad(file, format_args!("holds no {what} in PEM form; openssl converts other forms"))
}

pub(super) fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text(file)?.as_bytes()).collect();
    let all = all.map_err(|_| damaged(file))?;
    if all.is_empty() { Err(lacks(file, "certificate")) } else { Ok(all) }
}

pub(super) fn key(file: &Path) -> Result<PrivateKeyDer<'static>> {
    let text = text(file)?;
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(bad(file, "holds a key with a passphrase; remove that with `openssl pkey`"));
    }
    let first = PrivateKeyDer::pem_slice_iter(text.as_bytes()).next();
    first.ok_or_else(|| lacks(file, "private key"))?.map_err(|_| damaged(file))
}

/// The parser's own words could quote a key.
fn damaged(file: &Path) -> Error {
    bad(file, "is damaged: a PEM section is cut short, or is not base64")
}
