//! Certificates: who is let in, what each fault is called, and their files.

use crate::raw::{Peer, VERSION, encrypted, hello};
use crate::support::pki::{Authority, Openssl, params};
use crate::support::process::Process;
use crate::support::{Events, Net, PATIENCE, Relay, eventually, fails};
use coverb::{Channel, Client, Connection, ErrorKind, Result, Server, Tls, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

tests![
    each_fault_of_a_certificate_has_its_own_error[Tls],
    peer_in_the_clear_is_told_so[Tls],
    client_certificate_is_demanded_and_names_the_peer[Tls],
    nothing_crosses_the_wire_in_the_clear[Tls],
    certificates_are_replaced_without_a_restart[Tls],
    files_are_read_as_editors_save_them[Tls],
    bad_files_and_addresses_name_their_fault[Tls],
    client_with_tls_connects_to_no_other_scheme[Tls],
    server_that_demands_certificates_listens_on_no_other_scheme[Tls],
    pem_text_serves_as_a_file_does[Tls],
    no_secret_reaches_an_error_or_a_debug_form[Tls],
    revocation_takes_effect_without_a_restart[Tls],
    renewal_outlasts_a_shortage_of_descriptors_and_a_change_of_directory[Tls],
    any_of_many_authorities_admits_its_clients[Tls],
    close_notify_ends_the_connection_and_is_answered[Tls],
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
        (good.clone() + &certificate.repeat(400), "chain that is over the limit"),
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

fn client_with_tls_connects_to_no_other_scheme(net: Net) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (place, shm) = (listener.local_addr().unwrap(), Net(Transport::Shm));
    let neighbour = shm.serve(shm.server());
    let client = net.client().credential("a token").build().unwrap();
    let addresses = ["", "tcp://", "rdma://"].map(|scheme| format!("{scheme}{place}"));
    for address in addresses.into_iter().chain([neighbour.local_addr().to_string()]) {
        fails(client.connect(&address).wait(), ErrorKind::InvalidInput, "would not be encrypted");
        // Each rail is a channel.
        eventually("a channel names the cause", || {
            let channel = Channel::builder(&client, [&address]).build();
            let channel = channel.map(|it| it.with_timeout(Duration::from_millis(50)));
            let error = channel.and_then(|it| it.call(Net::ECHO, b"private").wait()).unwrap_err();
            error.to_string().contains("would not be encrypted")
        });
    }
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

fn server_that_demands_certificates_listens_on_no_other_scheme(net: Net) {
    let files = Files::new();
    let open = files.identity(files.good("server"));
    let strict = files.trusting(open.clone());
    let listen = |tls: &Tls, other: &str| {
        net.server().tls(tls.clone()).listen_all([net.address().as_str(), other])
    };
    for other in ["127.0.0.1:0", "rdma://127.0.0.1:0"] {
        fails(listen(&strict, other), ErrorKind::InvalidInput, "could show no certificate");
    }
    for other in [Transport::Tcp, Transport::Shm].map(Net) {
        fails(
            listen(&strict, &other.address()),
            ErrorKind::InvalidInput,
            "which this server demands",
        );
        for lenient in [&open, &strict.clone().allow_anonymous_clients()] {
            let server = listen(lenient, &other.address()).unwrap();
            Net::echoes(&other.client().connect(&server.local_addrs()[1]).unwrap());
        }
    }
    fails(listen(&open, "127.0.0.1:0"), ErrorKind::InvalidInput, "name another scheme");
}

fn pem_text_serves_as_a_file_does(net: Net) {
    let files = Files::new();
    let (pem, authority) = (files.good("both"), files.authority.0.pem());
    let (certificate, key) = pem.split_at(pem.find("-----BEGIN PRIVATE").unwrap());
    // A shell's `<(command)` is a pipe, which gives its text only once.
    let (pipe, mut input) = std::io::pipe().unwrap();
    input.write_all(key.as_bytes()).map(|()| drop(input)).unwrap();
    for tls in [
        Tls::new().identity(certificate, key),
        Tls::new().identity(files.save(certificate), format!("\n  {}", key.replace('\n', "\r\n"))),
        Tls::new().identity(&pem, &pem),
        Tls::new().identity(certificate, format!("/proc/self/fd/{}", pipe.as_raw_fd())),
    ] {
        let tls = tls.authority(&authority);
        let server = net.serve(net.server().tls(tls.clone()));
        Net::echoes(&net.client().tls(tls).connect(server.local_addr()).unwrap());
    }
}

fn no_secret_reaches_an_error_or_a_debug_form(net: Net) {
    let (files, pair) = (Files::new(), rcgen::KeyPair::generate().unwrap());
    let (good, key) = (files.save(files.good("server")), pair.serialize_pem());
    let body: String = key.lines().filter(|it| !it.starts_with('-')).collect();
    let binary =
        <std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(pair.serialize_der());
    let mistakes = [
        key.clone(),
        key.replace('\n', " "),
        key.replace('\n', "\\n"),
        key.replace("-----BEGIN PRIVATE KEY-----", ""),
        key.replace("-----END", "?\n-----END"),
        key[..150].into(),
        body.clone(),
    ];
    for mistake in mistakes.map(PathBuf::from).into_iter().chain([binary.into()]) {
        for tls in [
            Tls::new().identity(&good, &mistake),
            Tls::new().identity(&mistake, &good),
            Tls::new().identity(&good, &good).authority(&mistake),
        ] {
            let (server, client) = (net.server().tls(tls.clone()), net.client().tls(tls.clone()));
            let mut shown = format!("{tls:?} {server:?} {client:?}");
            for error in [server.listen(net.address()).unwrap_err(), client.build().unwrap_err()] {
                shown += &format!("{error} {error:?}");
            }
            let mut pieces = (0..body.len() - 12).map(|at| &body[at..at + 12]);
            assert!(!pieces.any(|it| shown.contains(it)) && !shown.contains("\\x"), "{shown}");
        }
    }

    let (secret, seen) = ("hunter2 hunter2 hunter2", Events::new());
    let report = seen.clone();
    let builder = net.server().shared_key(secret).on_connect(move |conn| {
        report.send(format!("{conn:?}"));
        Ok(())
    });
    let client = net.client().shared_key(secret).credential(secret);
    let mut shown = format!("{builder:?} {client:?}");
    let server = net.serve(builder);
    let conn = client.clone().connect(server.local_addr()).unwrap();
    shown += &format!("{server:?} {conn:?} {} {:?}", seen.next(), server.handle().stats());
    for wrong in [
        client.clone().shared_key("hunter2"),
        client.clone().shared_key(secret.repeat(2)),
        client.credential(secret.repeat(100)),
    ] {
        shown += &format!("{:?}", wrong.connect(server.local_addr()).unwrap_err());
    }
    assert!(!shown.contains("hunter2") && !shown.contains("104, 117, 110"), "{shown}");
}

fn revocation_takes_effect_without_a_restart(net: Net) {
    let folder = Openssl::new().run(
        r#"issue root root $CA; for it in server ann bob; do issue $it root "$PEER"; done
           cp root.pem trusted.pem"#,
    );
    let tls = |name: &str| {
        let [certificate, key] = ["pem", "key"].map(|it| folder.file(&format!("{name}.{it}")));
        Tls::new().identity(certificate, key).authority(folder.file("trusted.pem"))
    };
    let server = net.serve(net.server().tls(tls("server")));
    let [ann, bob] = ["ann", "bob"].map(|name| net.client().tls(tls(name)).build().unwrap());
    let connect = |client: &Client| client.connect(server.local_addr()).wait();
    Net::echoes(&connect(&ann).unwrap());
    // The server's own renewal is stuck halfway, which must not hold the revocation up.
    let folder = folder.run(
        "cp bob.key server.key; revoke ann root; list root; cat root.pem lists.pem > trusted.pem",
    );
    fails(connect(&ann), ErrorKind::Refused, "our certificate, or an authority");
    Net::echoes(&connect(&bob).unwrap());
    let _folder = folder.run("revoke server root; list root; cat root.pem lists.pem > trusted.pem");
    fails(connect(&bob), ErrorKind::Refused, "peer's certificate, or an authority");
}

fn renewal_outlasts_a_shortage_of_descriptors_and_a_change_of_directory(net: Net) {
    fn short_of_descriptors(net: Net, _: &str) {
        let files = Files::new();
        std::env::set_current_dir(&files.folder).unwrap();
        std::fs::write("own.pem", files.good("old")).unwrap();
        let tls = files.trusting(Tls::new().identity("own.pem", "own.pem"));
        let server = net.serve(net.server().tls(tls.clone()));
        std::fs::write("own.pem", files.good("new")).unwrap();
        std::env::set_current_dir("/").unwrap();

        // Building a client reads the files that it shares with the server, as a connection does.
        let (limit, system) = (getrlimit(Resource::Nofile), Tls::new());
        setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
        assert!(File::open("/dev/null").is_err());
        net.client().tls(tls.clone()).build().unwrap();
        let starved = net.client().tls(system.clone()).build();
        setrlimit(Resource::Nofile, limit).unwrap();
        fails(starved, ErrorKind::Io, "the system's authorities");

        let conn = net.client().tls(tls).connect(server.local_addr()).unwrap();
        let other = net.serve(net.server());
        Net::echoes(&net.client().tls(system).connect(other.local_addr()).unwrap());
        println!("{}", conn.peer_certificate().unwrap().common_name().unwrap());
    }
    let mut command = Process::command(net, short_of_descriptors, "");
    command.env("SSL_CERT_FILE", crate::support::pki::folder().join("ca.pem"));
    assert_eq!(Process::spawn(&mut command).line(), "new");
}

fn any_of_many_authorities_admits_its_clients(net: Net) {
    let files = Files::new();
    let long_name = "the issuing authority of a tenant ".repeat(4);
    let tenants = Vec::from_iter((0..600).map(|_| Authority::new(&long_name, None)));
    let all: String = tenants.iter().map(|it| it.0.pem()).collect();
    let server = net.serve(net.server().tls(files.identity(files.good("server")).authority(all)));
    for tenant in [&tenants[0], &tenants[599]] {
        let mut own = params("client", HERE);
        own.use_authority_key_identifier_extension = true;
        let client = net.client().tls(files.trusting(files.identity(tenant.issue(own))));
        Net::echoes(&client.connect(server.local_addr()).unwrap());
    }
}

fn close_notify_ends_the_connection_and_is_answered(net: Net) {
    let ended = Events::new();
    let report = ended.clone();
    let server = net.server().silence_limit(10 * PATIENCE);
    let server = net.serve(server.on_disconnect(move |_, why| report.send(why.to_string())));
    let mut peer = Peer::over(Box::new(encrypted(server.local_addr().socket_addr().unwrap())));
    peer.wire.write_all(&hello(VERSION)).unwrap();
    peer.next_frame().unwrap();
    peer.wire.conn.send_close_notify();
    peer.wire.flush().unwrap();
    assert!(ended.next().contains("has closed the TLS session"));
    // Without the server's own close_notify this is an unexpected end of file.
    peer.wire.read_to_end(&mut Vec::new()).unwrap();
}
