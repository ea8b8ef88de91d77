//! `tls://` with files that openssl has made, and with openssl as the peer.

use crate::support::{run, serve, shell};

/// The commands that make a key, in each of the usual forms.
const KEYS: [&str; 4] = [
    "genpkey -algorithm RSA",
    "genrsa -traditional",
    "ecparam -name prime256v1 -genkey",
    "genpkey -algorithm ed25519",
];

#[test]
fn openssls_files_serve_and_its_client_completes_the_handshake() {
    let folder = tempfile::tempdir().unwrap();
    let at = folder.path().display();
    let openssl = |line: &str| shell(&format!("cd {at} && openssl {line}")).end().ok();
    openssl(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout ca.key -out ca.pem -subj /CN=ca",
    );
    for key in KEYS {
        openssl(&format!("{key} -out own.key"));
        openssl(
            "req -x509 -key own.key -CA ca.pem -CAkey ca.key -out own.pem -subj /CN=own \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        );
        let identity = format!("--tls-cert {at}/own.pem --tls-key {at}/own.key");
        let (_server, address) =
            serve(&format!("tls://127.0.0.1:0 {identity} --tls-client-ca {at}/ca.pem --stats"));
        let trust = format!("--tls-ca {at}/ca.pem");
        assert_eq!(run(&format!("call {address} 2 --data hi {trust} {identity}")).ok(), "hi");
        run(&format!("stats {address} {trust} {identity}")).ok();
        run(&format!("call {address} 2 {trust}")).fails(1, "demands a client certificate");
        run(&format!("call {} 2 {trust}", address.replace("tls", "tcp"))).fails(2, "tls://");
        let peer = "-CAfile ca.pem -cert own.pem -key own.key -verify_return_error </dev/null";
        assert!(
            openssl(&format!("s_client -connect {} {peer}", &address[6..]))
                .contains("Verification: OK")
        );
    }
}
