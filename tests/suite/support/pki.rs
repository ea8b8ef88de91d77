//! Authorities and certificates for the tests of TLS.

use coverb::Tls;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

pub struct Authority(pub CertifiedIssuer<'static, KeyPair>);

pub fn params(common_name: &str, names: &[&str]) -> CertificateParams {
    let mut params =
        CertificateParams::new(Vec::from_iter(names.iter().map(|&it| it.into()))).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

impl Authority {
    pub fn new(name: &str, parent: Option<&Authority>) -> Authority {
        let (mut params, key) = (params(name, &[]), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Authority(match parent {
            Some(parent) => CertifiedIssuer::signed_by(params, key, &parent.0).unwrap(),
            None => CertifiedIssuer::self_signed(params, key).unwrap(),
        })
    }

    /// A certificate and its key, as the text of one PEM file.
    pub fn issue(&self, params: CertificateParams) -> String {
        let key = KeyPair::generate().unwrap();
        params.signed_by(&key, &self.0).unwrap().pem() + &key.serialize_pem()
    }
}

/// The folder with `ca.pem` and `own.pem`, which all processes of the suite share.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pki");
        if !folder.exists() {
            let (draft, authority) = (
                tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
                Authority::new("suite", None),
            );
            let own = authority.issue(params("suite", &["localhost", "127.0.0.1", "::1"]));
            std::fs::write(draft.path().join("ca.pem"), authority.0.pem()).unwrap();
            std::fs::write(draft.path().join("own.pem"), own).unwrap();
            // Another process may have been quicker.
            let _ = std::fs::rename(draft.path(), &folder);
        }
        folder
    });
    &FOLDER
}

/// For both ends.
pub fn tls() -> Tls {
    static TLS: LazyLock<Tls> = LazyLock::new(|| {
        let own = folder().join("own.pem");
        Tls::new().identity(&own, &own).authority(folder().join("ca.pem")).allow_anonymous_clients()
    });
    TLS.clone()
}

/// A folder in which scripts make certificates with the functions of `pki.sh`.
pub struct Openssl(tempfile::TempDir);

impl Openssl {
    pub fn new() -> Openssl {
        Openssl(tempfile::tempdir().unwrap())
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn copy(&self) -> Openssl {
        let copy = Openssl::new();
        for file in self.0.path().read_dir().unwrap().map(Result::unwrap) {
            std::fs::copy(file.path(), copy.0.path().join(file.file_name())).unwrap();
        }
        copy
    }

    fn output(&self, script: &str) -> Output {
        let script = [include_str!("pki.sh"), script].concat();
        Command::new("sh").args(["-c", &script]).current_dir(&self.0).output().unwrap()
    }

    pub fn succeeds(&self, script: &str) -> bool {
        self.output(script).status.success()
    }

    #[track_caller]
    pub fn run(self, script: &str) -> Openssl {
        let output = self.output(script);
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        self
    }
}
