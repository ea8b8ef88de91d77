//! Who the peer is, by its certificate.

use std::net::IpAddr;
use x509_cert::der::Decode;
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");

/// The certificate of a peer on TLS, which an authority of this side's has vouched for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerCertificate {
    der: Vec<u8>,
    common_name: Option<String>,
    names: Vec<String>,
}

fn text_of(name: GeneralName) -> Option<String> {
    match name {
        GeneralName::DnsName(text)
        | GeneralName::UniformResourceIdentifier(text)
        | GeneralName::Rfc822Name(text) => Some(text.to_string()),
        GeneralName::IpAddress(ip) => {
            let v4 = <[u8; 4]>::try_from(ip.as_bytes()).map(IpAddr::from);
            v4.or(<[u8; 16]>::try_from(ip.as_bytes()).map(IpAddr::from))
                .ok()
                .map(|it| it.to_string())
        }
        _ => None,
    }
}

impl PeerCertificate {
    pub(crate) fn new(der: &[u8]) -> PeerCertificate {
        let fields = x509_cert::Certificate::from_der(der).ok().map(|it| it.tbs_certificate);
        let mut subject = fields.iter().flat_map(|it| &it.subject.0).flat_map(|it| it.0.iter());
        let common_name = subject.find(|it| it.oid == COMMON_NAME);
        let common_name =
            common_name.and_then(|it| String::from_utf8(it.value.value().into()).ok());
        let names = fields.as_ref().and_then(|it| it.get::<SubjectAltName>().ok()?);
        let names = names.into_iter().flat_map(|it| it.1.0).filter_map(text_of).collect();
        PeerCertificate { der: der.into(), common_name, names }
    }

    /// The common name of its subject.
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
