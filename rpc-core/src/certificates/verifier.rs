//! [`Authorities`] as rustls wants them, for a client and for a server.

use super::authorities::Authorities;
use super::chain::Role;
use super::explain::Fault;
use super::x509::Certificate;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use std::fmt;
use std::sync::Arc;

pub(super) struct Verifier {
    pub authorities: Arc<Authorities>,
    pub algorithms: WebPkiSupportedAlgorithms,
    pub allows_anonymous: bool,
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verifier").finish_non_exhaustive()
    }
}

/// A signature also fails if the key is of a kind that cannot be checked.
fn blame_key(error: Error, signer: &CertificateDer<'_>) -> Error {
    Certificate::parse(signer).as_ref().and_then(Fault::of_key).map_or(error, Into::into)
}

/// The methods that both of rustls's traits have.
macro_rules! signature_checks {
    () => {
        signature_checks!(verify_tls12_signature);
        signature_checks!(verify_tls13_signature);

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
    ($verify:ident) => {
        fn $verify(
            &self,
            message: &[u8],
            signer: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            crypto::$verify(message, signer, signature, &self.algorithms)
                .map_err(|error| blame_key(error, signer))
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        peer: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.authorities.verify((peer, others), Role::Server, now, self.algorithms.all)?;
        rustls::client::verify_server_name(&peer.try_into()?, name)?;
        Ok(ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        !self.allows_anonymous
    }

    /// The names of a few hundred authorities would overflow the message that asks for a
    /// certificate, and would tell any stranger who they are. With none, a client shows what it has.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        peer: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.authorities.verify((peer, others), Role::Client, now, self.algorithms.all)?;
        Ok(ClientCertVerified::assertion())
    }

    signature_checks!();
}
