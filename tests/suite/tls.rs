//! Certificates: who is let in, what each fault is called, and their files.

use crate::support::pki::{Authority, params};
use crate::support::{Net, Relay, fails};
use coverb::{Client, Connection, ErrorKind, Result, Server, Tls};
use std::path::PathBuf;

tests![
    each_fault_of_a_certificate_has_its_own_error[Tls],
    peer_in_the_clear_is_told_so[Tls],
    client_certificate_is_demanded_and_names_the_peer[Tls],
    nothing_crosses_the_wire_in_the_clear[Tls],
    certificates_are_replaced_without_a_restart[Tls],
    files_are_read_as_editors_save_them[Tls],
    bad_files_and_addresses_name_their_fault[Tls],
];

const HERE: &[&str] = &["127.0.0.1"];

struct Files {
    folder: tempfile::TempDir,
    authority: Authority,
}

impl Files {
    fn new() -> Files {
        Files { folder: tempfile::tempdir().unwrap(), authority: Authority::new("root", None) }
    }

    fn save(&self, bytes: impl AsRef<[u8]>) -> PathBuf {
        let (_, path) = tempfile::NamedTempFile::new_in(&self.folder).unwrap().keep().unwrap();
        std::fs::write(&path, bytes).map(|()| path).unwrap()
    }

    fn identity(&self, pem: impl AsRef<[u8]>) -> Tls {
        let file = self.save(pem);
        Tls::new().identity(&file, &file)
    }

    fn good(&self, name: &str) -> String {
        self.authority.issue(params(name, HERE))
    }

    fn trusting(&self, tls: Tls) -> Tls {
        tls.authority(self.save(self.authority.0.pem()))
    }

    fn connect(&self, server: &Server) -> Result<Connection> {
        Client::builder().tls(self.trusting(Tls::new())).connect(server.local_addr())
    }
}

fn each_fault_of_a_certificate_has_its_own_error(net: Net) {
    let files = Files::new();
    let mut expired = params("old", HERE);
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    for (pem, text) in [
        (files.authority.issue(expired), "has expired"),
        (files.authority.issue(params("other", &["other.invalid"])), "for another name"),
        (Authority::new("stranger", None).issue(params("server", HERE)), "unknown authority"),
    ] {
        fails(
            files.connect(&net.serve(net.server().tls(files.identity(pem)))),
            ErrorKind::Refused,
            text,
        );
    }
    let named = net.serve(
        net.server().tls(files.identity(files.authority.issue(params("", &["db.invalid"])))),
    );
    let client = net.client().tls(files.trusting(Tls::new()).server_name("db.invalid"));
    Net::echoes(&client.connect(named.local_addr()).unwrap());
    fails(coverb::connect(named.local_addr()), ErrorKind::Refused, "unknown authority");
}

fn peer_in_the_clear_is_told_so(net: Net) {
    let tcp = Net(coverb::Transport::Tcp);
    for (server, client) in [(net, tcp), (tcp, net)] {
        let server = server.serve(server.server());
        let address = format!("{}://{}", client.0, server.local_addr().socket_addr().unwrap());
        fails(client.client().connect(address), ErrorKind::Refused, "in the clear");
    }
}

fn client_certificate_is_demanded_and_names_the_peer(net: Net) {
    let files = Files::new();
    let strict = files.trusting(files.identity(files.good("server")));
    let serve = |tls| {
        net.serve(net.server().tls(tls).register_rpc_func(1, |call| {
            let peer = call.conn().peer_certificate();
            call.reply(
                peer.map(|it| format!("{:?} {:?}", it.common_name(), it.names()))
                    .unwrap_or_default(),
            )
        }))
    };
    let (server, lenient) = (serve(strict.clone()), serve(strict.allow_anonymous_clients()));
    let connect =
        |pem| net.client().tls(files.trusting(files.identity(pem))).connect(server.local_addr());
    let conn =
        connect(files.authority.issue(params("backup", &["backup.invalid", "::1"]))).unwrap();
    assert_eq!(conn.call(1, &[]).wait().unwrap(), r#"Some("backup") ["backup.invalid", "::1"]"#);
    assert_eq!(conn.peer_certificate().unwrap().common_name(), Some("server"));
    fails(
        connect(Authority::new("stranger", None).issue(params("x", HERE))),
        ErrorKind::Refused,
        "unknown authority",
    );
    fails(files.connect(&server), ErrorKind::Refused, "demands a client certificate");
    assert_eq!(files.connect(&lenient).unwrap().call(1, &[]).wait().unwrap(), "");
}

fn nothing_crosses_the_wire_in_the_clear(net: Net) {
    let server = net.serve(net.server());
    let relay = Relay::new(&server);
    Net::echoes(
        &net.client()
            .credential("still there")
            .connect(relay.address.replace("tcp", "tls"))
            .unwrap(),
    );
    let passed = relay.passed().concat();
    assert!(passed.len() > 1000 && !passed.windows(6).any(|it| it == b"still " || it == b"coverb"));
}

fn certificates_are_replaced_without_a_restart(net: Net) {
    let files = Files::new();
    let [first, second] = ["first", "second"].map(|name| files.good(name));
    let (certificate, key) = (files.save(&first), files.save(&first));
    let server = net.serve(net.server().tls(Tls::new().identity(&certificate, &key)));
    let shown = || {
        files
            .connect(&server)
            .unwrap()
            .peer_certificate()
            .unwrap()
            .common_name()
            .unwrap()
            .to_owned()
    };
    let old = files.connect(&server).unwrap();
    std::fs::rename(files.save(&second), certificate).unwrap();
    assert_eq!(shown(), "first");
    std::fs::rename(files.save(&second), key).unwrap();
    assert_eq!(shown(), "second");
    Net::echoes(&old);
}

fn files_are_read_as_editors_save_them(net: Net) {
    let files = Files::new();
    let middle = Authority::new("middle", Some(&files.authority));
    let pem = middle.issue(params("server", HERE)) + &middle.0.pem();
    let utf_16 = format!("\u{feff}{pem}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        pem.replace('\n', "\r\n"),
        pem.replace('\n', "\r"),
        format!("\u{feff}{}", pem.trim_end()),
        format!("Bag Attributes\n  subject=CN = server\n\n{}", pem.replace('\n', " \n\t")),
        pem.replace("-----\n-----", "----------"),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf_16]) {
        Net::echoes(&files.connect(&net.serve(net.server().tls(files.identity(bytes)))).unwrap());
    }
}

fn bad_files_and_addresses_name_their_fault(net: Net) {
    let files = Files::new();
    let (good, invalid) = (files.good("server"), ErrorKind::InvalidInput);
    let listen = |tls| net.server().tls(tls).listen(net.address());
    let (certificate, key) = good.split_at(good.find("-----BEGIN PRIVATE").unwrap());
    for (pem, text) in [
        (certificate.to_owned(), "no private key"),
        (key.to_owned(), "no certificate"),
        (good.replace("PRIVATE", "ENCRYPTED PRIVATE"), "passphrase"),
        (good[..100].to_owned(), "cut short"),
        (files.authority.0.pem() + &good, "not that of the first certificate"),
        ("a".repeat((4 << 20) + 1), "over the limit"),
    ] {
        fails(listen(files.identity(pem)), invalid, text);
    }
    fails(
        listen(Tls::new().identity("/missing.pem", "/missing.pem")),
        ErrorKind::Io,
        "missing.pem",
    );
    fails(Server::builder().listen(net.address()), invalid, "needs a certificate");
    fails(
        net.client().tls(Tls::new().authority(files.save(""))).build(),
        invalid,
        "no certificate",
    );
    fails(net.server().listen("tcp://127.0.0.1:0"), invalid, "nothing would be encrypted");
    fails(net.client().connect("127.0.0.1:1"), invalid, "write tls://");
}
