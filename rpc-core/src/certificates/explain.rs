//! What a failure of TLS means, and what to do about it.

use super::x509::Certificate;
use crate::error::escape;
use rustls::AlertDescription as Alert;
use rustls::Error::{AlertReceived, InconsistentKeys, InvalidCertificate, NoCertificatesPresented};
use rustls::{CertificateError, OtherError, PeerIncompatible};
use std::fmt;
use std::sync::Arc;
use webpki::Error as Webpki;

pub(super) const USABLE_KEYS: &str = "use RSA of 2,048 to 4,096 bits, P-256, P-384 or Ed25519";

/// Why a peer's chain is refused.
#[derive(Debug)]
pub(super) enum Fault {
    Webpki(Webpki),
    Revoked,
    Other(String),
}

impl Fault {
    /// The fault of a certificate whose signatures cannot be checked, if this is one.
    pub fn of_key(signer: &Certificate) -> Option<Fault> {
        let kind = signer.unusable_key()?;
        let text = format!("{signer} has a key that is not supported ({kind}); {USABLE_KEYS}");
        Some(Fault::Other(text))
    }

    /// webpki takes a signature by a short RSA key for a wrong one, so the keys are looked at.
    pub fn of_chain<'a>(
        error: Webpki,
        mut issuers: impl Iterator<Item = &'a Certificate>,
    ) -> Fault {
        let is_of_signature = matches!(
            error,
            Webpki::InvalidSignatureForPublicKey
                | Webpki::UnsupportedSignatureAlgorithmContext(_)
                | Webpki::UnsupportedSignatureAlgorithmForPublicKeyContext(_)
        );
        let of_key = is_of_signature.then(|| issuers.find_map(Fault::of_key));
        of_key.flatten().unwrap_or(Fault::Webpki(error))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let error = match self {
            Fault::Webpki(error) => error,
            Fault::Revoked => return f.write_str(REVOKED),
            Fault::Other(text) => return f.write_str(text),
        };
        let meaning = match error {
            Webpki::CaUsedAsEndEntity => {
                "the peer's certificate is an authority's; make it with basicConstraints=CA:FALSE"
            }
            Webpki::EndEntityUsedAsCa => {
                "a certificate in the peer's chain is no authority's, so it cannot issue others"
            }
            Webpki::PathLenConstraintViolated => {
                "an authority in the peer's chain has more below it than its path length allows"
            }
            Webpki::NameConstraintViolation => {
                "an authority in the peer's chain has name constraints that forbid a name below it"
            }
            Webpki::RequiredEkuNotFoundContext(_) | Webpki::EmptyEkuExtension => {
                "a certificate in the peer's chain is for another purpose, by its extendedKeyUsage"
            }
            Webpki::UnsupportedCriticalExtension => UNKNOWN_EXTENSION,
            Webpki::UnsupportedSignatureAlgorithmContext(_)
            | Webpki::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
                return f.write_str(
                    "a certificate in the peer's chain has a signature that is not supported, \
                     such as one by SHA-1; sign it with SHA-256",
                );
            }
            Webpki::UnsupportedCertVersion => VERSION_1,
            _ => "the peer's chain of certificates is not valid",
        };
        write!(f, "{meaning} ({error})")
    }
}

impl std::error::Error for Fault {}

/// rustls picks the alert for the peer by the variant.
impl From<Fault> for rustls::Error {
    fn from(fault: Fault) -> rustls::Error {
        InvalidCertificate(match fault {
            Fault::Revoked => CertificateError::Revoked,
            Fault::Webpki(Webpki::UnknownIssuer) => CertificateError::UnknownIssuer,
            Fault::Webpki(Webpki::InvalidSignatureForPublicKey) => CertificateError::BadSignature,
            Fault::Webpki(Webpki::CertExpired { time, not_after }) => {
                CertificateError::ExpiredContext { time, not_after }
            }
            Fault::Webpki(Webpki::CertNotValidYet { time, not_before }) => {
                CertificateError::NotValidYetContext { time, not_before }
            }
            other => CertificateError::Other(OtherError(Arc::new(other))),
        })
    }
}

const REVOKED: &str = "the peer's certificate, or an authority in its chain, has been revoked";
const UNKNOWN_EXTENSION: &str = "a certificate has an extension that is not supported";
const VERSION_1: &str =
    "a certificate is of version 1; give it an extension, such as subjectAltName";

pub(crate) fn explain(fault: &rustls::Error) -> String {
    use CertificateError::*;
    let details = escape(fault.to_string().as_bytes());
    let meaning = match fault {
        InvalidCertificate(Other(OtherError(own))) if own.is::<Fault>() => return own.to_string(),
        InvalidCertificate(ExpiredContext { .. }) => "the peer's certificate has expired",
        InvalidCertificate(NotValidYetContext { .. }) => {
            "the peer's certificate is not valid yet; check both clocks"
        }
        InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            "the peer's certificate is for another name; only its subjectAltName counts"
        }
        InvalidCertificate(UnknownIssuer | BadSignature) => {
            "the peer's certificate is from an unknown authority, or its chain is incomplete"
        }
        InvalidCertificate(Revoked) => REVOKED,
        // These two can be about this end's own certificate.
        _ if details.contains("UnsupportedCertVersion") => VERSION_1,
        _ if details.contains("UnsupportedCriticalExtension") => UNKNOWN_EXTENSION,
        NoCertificatesPresented => "the client showed no certificate",
        InconsistentKeys(_) => "the key is not that of the first certificate",
        AlertReceived(Alert::CertificateRequired) => "the server demands a client certificate",
        AlertReceived(Alert::CertificateExpired) => {
            "the peer finds that our certificate has expired"
        }
        AlertReceived(Alert::CertificateRevoked) => {
            "the peer finds that our certificate, or an authority in its chain, has been revoked"
        }
        AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
            "the peer finds that our certificate is from an unknown authority"
        }
        AlertReceived(
            Alert::BadCertificate | Alert::CertificateUnknown | Alert::UnsupportedCertificate,
        ) => "the peer does not accept our certificate",
        AlertReceived(Alert::HandshakeFailure)
        | rustls::Error::PeerIncompatible(PeerIncompatible::NoSignatureSchemesInCommon) => {
            "the two ends have no kind of key or cipher in common; a P-521 key is not supported"
        }
        _ => "TLS failed",
    };
    format!("{meaning} ({details})")
}
