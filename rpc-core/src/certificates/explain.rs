//! What a failure of TLS means, and what to do about it.

use crate::error::escape;
use rustls::AlertDescription as Alert;
use rustls::CertificateError as Certificate;
use rustls::Error::{AlertReceived, InconsistentKeys, InvalidCertificate, NoCertificatesPresented};

pub(crate) fn explain(fault: &rustls::Error) -> String {
    let details = escape(fault.to_string().as_bytes());
    let meaning = match fault {
        InvalidCertificate(Certificate::Expired | Certificate::ExpiredContext { .. }) => {
            "the peer's certificate has expired"
        }
        InvalidCertificate(Certificate::NotValidYet | Certificate::NotValidYetContext { .. }) => {
            "the peer's certificate is not valid yet; check both clocks"
        }
        InvalidCertificate(
            Certificate::NotValidForName | Certificate::NotValidForNameContext { .. },
        ) => "the peer's certificate is for another name; only its subjectAltName counts",
        InvalidCertificate(Certificate::UnknownIssuer | Certificate::BadSignature) => {
            "the peer's certificate is from an unknown authority, or its chain is incomplete"
        }
        InvalidCertificate(_) if details.contains("CaUsedAsEndEntity") => {
            "the peer's certificate is an authority's; make it with basicConstraints=CA:FALSE"
        }
        _ if details.contains("UnsupportedCertVersion") => {
            "a certificate is of version 1; give it an extension, such as subjectAltName"
        }
        NoCertificatesPresented => "the client showed no certificate",
        InconsistentKeys(_) => "the key is not that of the first certificate",
        AlertReceived(Alert::CertificateRequired) => "the server demands a client certificate",
        AlertReceived(Alert::CertificateExpired) => {
            "the peer finds that our certificate has expired"
        }
        AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
            "the peer finds that our certificate is from an unknown authority"
        }
        AlertReceived(
            Alert::BadCertificate | Alert::CertificateUnknown | Alert::UnsupportedCertificate,
        ) => "the peer does not accept our certificate",
        _ => "TLS failed",
    };
    format!("{meaning} ({details})")
}
