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
}

impl Pem {
    pub fn new(label: String, bytes: &[u8]) -> Result<Pem> {
        if bytes.len() > MAX_BYTES {
            return Err(Error::invalid(format!("{label} is over the limit of {MAX_BYTES} bytes")));
        }
        // Files that were joined by `cat` can have a mark in the middle, and lack a line break.
        let text = encoding_rs::UTF_8
            .decode(bytes)
            .0
            .replace('\u{feff}', "")
            .replace("----------", "-----\n-----");
        let text = text.split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]).collect();
        Ok(Pem { label, text })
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

    pub fn revocation_lists(&self) -> Result<Vec<CertificateRevocationListDer<'static>>> {
        self.sections()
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
