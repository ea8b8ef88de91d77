//! Who the peer is, by its certificate.

use super::x509::{Certificate, Name, NameKind};
use std::net::IpAddr;

/// The certificate of a peer on TLS, which an authority of this side's has vouched for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerCertificate {
    der: Vec<u8>,
    common_name: Option<String>,
    names: Vec<String>,
}

fn text_of(name: &Name) -> Option<String> {
    match name.kind {
        NameKind::Host | NameKind::Uri | NameKind::Email => {
            String::from_utf8(name.bytes.clone()).ok()
        }
        NameKind::Ip => {
            let v4 = <[u8; 4]>::try_from(&*name.bytes).map(IpAddr::from);
            let ip = v4.or(<[u8; 16]>::try_from(&*name.bytes).map(IpAddr::from));
            ip.ok().map(|it| it.to_string())
        }
        NameKind::Other => None,
    }
}

impl PeerCertificate {
    pub(crate) fn new(der: &[u8]) -> PeerCertificate {
        let fields = Certificate::parse(der).expect("the handshake has parsed it");
        PeerCertificate {
            common_name: fields.common_name().map(Into::into),
            names: fields.extensions.alt_names.iter().filter_map(text_of).collect(),
            der: fields.der,
        }
    }

    /// The common name of its subject. Of several it is the most specific, so
    /// `/DC=example/CN=Users/CN=ann` gives `ann`. It is `None` if the subject has none, or does
    /// not show which is the most specific, as in `/CN=ann/CN=Users/DC=example`.
    pub fn common_name(&self) -> Option<&str> {
        self.common_name.as_deref()
    }

    /// The host names, IP addresses, URIs and mail addresses in its `subjectAltName`.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The whole certificate.
    pub fn der(&self) -> &[u8] {
        &self.der
    }
}
