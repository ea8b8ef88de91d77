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

#[test]
fn a_secret_in_place_of_its_file_is_not_quoted() {
    const SECRET: &str = "c2l4dGVlbiBsZXR0ZXJzIQ";
    let pem = format!("'-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----'");
    for (flags, cause) in [
        (format!("--key-file {SECRET}"), "may be the secret itself"),
        (format!("--tls-cert {pem} --tls-key {SECRET}"), "may be the secret itself"),
        (format!("--tls-cert {pem} --tls-key {pem}"), "holds no certificate"),
    ] {
        let ended = shell(&format!("$COVERB serve tls://127.0.0.1:0 {flags}")).end();
        assert!(!ended.fails(1, cause).stderr.contains(SECRET), "{}", ended.stderr);
    }
}

#[test]
fn a_client_names_a_servers_key_that_it_cannot_use() {
    let folder = tempfile::tempdir().unwrap();
    let at = folder.path().display();
    for (key, kind) in [("rsa:1024", "RSA-1024"), ("ec -pkeyopt ec_paramgen_curve:P-521", "P-521")]
    {
        let mut server = shell(&format!(
            "cd {at} && openssl req -x509 -newkey {key} -noenc -keyout own.key -out own.pem -subj /CN=own \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE && exec openssl s_server \
             -www -accept 127.0.0.1:0 -cert own.pem -key own.key -cipher DEFAULT:@SECLEVEL=0"
        ));
        let address = server.stdout.until("ACCEPT ").replace("ACCEPT ", "tls://");
        run(&format!("call {address} 2 --tls-ca {at}/own.pem")).fails(1, kind);
    }
}
