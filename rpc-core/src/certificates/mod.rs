//! Certificates for TLS: where they are, how they are read, and what is wrong with them.

mod explain;
mod peer;
mod pem;

pub(crate) use explain::explain;
pub use peer::PeerCertificate;

use crate::error::{Error, Result};
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

/// The files behind `tls://` addresses, for a server's or a client's builder.
///
/// They are read when the builder finishes, and again for the first connection after one has
/// changed, so they can be replaced without a restart. While the new ones do not load or do not fit
/// together, that is logged and the old ones serve.
#[derive(Clone, Default)]
#[must_use]
pub struct Tls {
    identity: Option<(PathBuf, PathBuf)>,
    authority: Option<PathBuf>,
    allows_anonymous: bool,
    server_name: Option<String>,
    server: Arc<Loaded<ServerConfig>>,
    client: Arc<Loaded<ClientConfig>>,
}

/// What tells one state of a file from the next.
type Stamp = Option<(u64, u64, i64, i64)>;

/// A configuration, and the stamps of its files when they were last tried.
struct Loaded<T>(Mutex<Option<(Arc<T>, Vec<Stamp>)>>);

impl<T> Default for Loaded<T> {
    fn default() -> Self {
        Loaded(Mutex::new(None))
    }
}

/// The process's own cryptography, if the application has installed any.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default()
        .cloned()
        .unwrap_or_else(|| rustls::crypto::ring::default_provider().into())
}

impl Tls {
    /// No certificate of this side's. A client trusts the system's authorities, and a server asks
    /// for no certificate.
    pub fn new() -> Tls {
        Tls::default()
    }

    fn changed(self) -> Tls {
        Tls { server: Arc::default(), client: Arc::default(), ..self }
    }

    /// This side's certificate, followed by its chain, and its private key, as PEM files. They may
    /// be one file. A server needs them.
    pub fn identity(self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Tls {
        Tls { identity: Some((certificate.into(), key.into())), ..self.changed() }
    }

    /// A PEM file with the only authorities that the peer's certificate may come from. With it, a
    /// server demands a certificate of each client.
    pub fn authority(self, certificates: impl Into<PathBuf>) -> Tls {
        Tls { authority: Some(certificates.into()), ..self.changed() }
    }

    /// Has a server with an authority also admit clients that show no certificate.
    pub fn allow_anonymous_clients(self) -> Tls {
        Tls { allows_anonymous: true, ..self.changed() }
    }

    /// The name that a server's certificate must have. Default: the host in its address.
    pub fn server_name(self, name: impl Into<String>) -> Tls {
        Tls { server_name: Some(name.into()), ..self }
    }

    pub(crate) fn expected_name(&self) -> Option<&str> {
        self.server_name.as_deref()
    }

    fn current<T>(&self, loaded: &Loaded<T>, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let files = self.identity.iter().flat_map(|it| [&it.0, &it.1]).chain(&self.authority);
        let stamp = |it: std::fs::Metadata| (it.ino(), it.size(), it.ctime(), it.ctime_nsec());
        let stamps: Vec<_> = files.map(|file| file.metadata().ok().map(stamp)).collect();
        let mut loaded = loaded.0.lock();
        let Some((config, tried)) = &mut *loaded else {
            return Ok(loaded.insert((load()?.into(), stamps)).0.clone());
        };
        if std::mem::replace(tried, stamps) != *tried {
            match load() {
                Ok(new) => *config = new.into(),
                Err(error) => tracing::warn!("the old certificates stay in use: {error}"),
            }
        }
        Ok(config.clone())
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        let Some(file) = &self.authority else {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            return Ok(roots);
        };
        for certificate in pem::certificates(file)? {
            roots
                .add(certificate)
                .map_err(|it| Error::invalid(format!("{file:?}: {}", explain(&it))))?;
        }
        Ok(roots)
    }

    fn unfit(&self, fault: rustls::Error) -> Error {
        let files =
            self.identity.iter().map(|(certificate, key)| format!("{certificate:?} and {key:?}: "));
        Error::invalid(files.collect::<String>() + &explain(&fault))
    }

    pub(crate) fn server_config(&self) -> Result<Arc<ServerConfig>> {
        self.current(&self.server, || {
            let (certificate, key) = self.identity.as_ref().ok_or_else(|| {
                Error::invalid(
                    "a server needs a certificate and its key: see Tls::identity, or --tls-cert",
                )
            })?;
            let provider = provider();
            let verifier = match &self.authority {
                None => WebPkiClientVerifier::no_client_auth(),
                Some(_) => {
                    let strict = WebPkiClientVerifier::builder_with_provider(
                        self.roots()?.into(),
                        provider.clone(),
                    );
                    let verifier =
                        if self.allows_anonymous { strict.allow_unauthenticated() } else { strict };
                    verifier.build().map_err(|it| Error::invalid(it.to_string()))?
                }
            };
            let (chain, key) = (pem::certificates(certificate)?, pem::key(key)?);
            let config = ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()
                .and_then(|it| it.with_client_cert_verifier(verifier).with_single_cert(chain, key));
            let mut config = config.map_err(|fault| self.unfit(fault))?;
            // A resumed session would skip the check of a certificate that has expired since.
            config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            Ok(config)
        })
    }

    pub(crate) fn client_config(&self) -> Result<Arc<ClientConfig>> {
        self.current(&self.client, || {
            let provider = provider();
            let builder =
                ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
            let builder =
                builder.map_err(|it| self.unfit(it))?.with_root_certificates(self.roots()?);
            match &self.identity {
                None => Ok(builder.with_no_client_auth()),
                Some((certificate, key)) => builder
                    .with_client_auth_cert(pem::certificates(certificate)?, pem::key(key)?)
                    .map_err(|fault| self.unfit(fault)),
            }
        })
    }

    pub(crate) fn check_for_client(&self) -> Result<()> {
        self.client_config().map(drop)
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Tls");
        fields
            .field("identity", &self.identity)
            .field("authority", &self.authority)
            .finish_non_exhaustive()
    }
}
