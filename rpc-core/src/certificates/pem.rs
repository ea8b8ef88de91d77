//! PEM, as openssl and editors save it. No error quotes the text, which may hold a private key.

use crate::error::{Error, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};

/// A system's whole bundle of authorities takes a quarter of a MiB.
pub(super) const MAX_BYTES: usize = 4 << 20;

#[derive(PartialEq, Eq)]
pub(super) struct Pem {
    /// What messages call it.
    pub label: String,
    /// Its lines, without a byte-order mark or the space around them.
    text: String,
    /// What it has in DER form among those lines.
    binary: Vec<Vec<u8>>,
}

/// The size of the signed object in DER form that `bytes` start with. That is a sequence of 128 bytes
/// or more which starts with another, and no UTF-8 text looks like it.
fn der_size(bytes: &[u8]) -> Option<usize> {
    let [0x30, form @ 0x81..=0x83, rest @ ..] = bytes else { return None };
    let (length, content) = rest.split_at_checked(usize::from(form - 0x80))?;
    let content_size = length.iter().fold(0, |size, &byte| size << 8 | usize::from(byte));
    (content.first() == Some(&0x30)).then_some(2 + length.len() + content_size)
}

/// The text of a file, and the objects in DER form that it has. The last one may be cut short.
fn split_binary(mut bytes: &[u8]) -> (Vec<u8>, Vec<Vec<u8>>) {
    let (mut text, mut binary) = (Vec::new(), Vec::new());
    while !bytes.is_empty() {
        let size = der_size(bytes);
        let (part, rest) = bytes.split_at(size.unwrap_or(1).min(bytes.len()));
        match size {
            Some(_) => binary.push(part.to_vec()),
            None => text.extend(part),
        }
        bytes = rest;
    }
    (text, binary)
}

impl Pem {
    pub fn new(label: String, bytes: &[u8]) -> Result<Pem> {
        if bytes.len() > MAX_BYTES {
            return Err(Error::invalid(format!("{label} is over the limit of {MAX_BYTES} bytes")));
        }
        let (text, binary) = split_binary(bytes);
        // Files that were joined by `cat` can have a mark in the middle, and lack a line break.
        let text = encoding_rs::UTF_8
            .decode(&text)
            .0
            .replace('\u{feff}', "")
            .replace("----------", "-----\n-----");
        let text = text.split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]).collect();
        Ok(Pem { label, text, binary })
    }

    pub fn fault(&self, fault: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{} {fault}", self.label))
    }

    fn lacks(&self, what: &str) -> Error {
        self.fault(format_args!("holds no {what} in PEM form; openssl converts other forms"))
    }

    fn sections<T: PemObject>(&self) -> Result<Vec<T>> {
        let all: Result<_, _> = T::pem_slice_iter(self.text.as_bytes()).collect();
        // The parser's own words could quote a key.
        all.map_err(|_| {
            self.fault(
                "is damaged: a PEM section is cut short, has lost its line breaks, or is not base64",
            )
        })
    }

    /// There is at least one.
    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let all = self.sections()?;
        if all.is_empty() { Err(self.lacks("certificate")) } else { Ok(all) }
    }

    /// Authorities publish these in DER form, and to pass one over would admit whom it revokes.
    pub fn revocation_lists(&self) -> Result<Vec<CertificateRevocationListDer<'static>>> {
        let mut lists = self.sections()?;
        lists.extend(self.binary.iter().cloned().map(CertificateRevocationListDer::from));
        Ok(lists)
    }

    pub fn key(&self) -> Result<PrivateKeyDer<'static>> {
        let marks = ["BEGIN ENCRYPTED PRIVATE KEY", "Proc-Type: 4,ENCRYPTED"];
        if marks.iter().any(|mark| self.text.contains(mark)) {
            return Err(
                self.fault("holds a key with a passphrase; remove that with `openssl pkey`")
            );
        }
        self.sections()?.into_iter().next().ok_or_else(|| self.lacks("private key"))
    }
}
