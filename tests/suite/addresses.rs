//! Socket files, and addresses that are pasted back.

use crate::support::process::Process;
use crate::support::{Net, fails};
use coverb::{ErrorKind, Transport};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;

tests![
    a_socket_file_lasts_as_long_as_its_server[Shm],
    a_dead_servers_socket_file_goes_to_one_of_many_successors[Shm],
    only_a_dead_socket_is_replaced[Shm],
    a_server_removes_no_file_but_its_own[Shm],
    a_socket_file_admits_other_users_only_if_told[Shm, Root],
    // The device model lists no addresses, and `Processes` leaves it out.
    a_wildcard_can_be_pasted_back[Tcp, Rdma, Processes],
    an_ipv6_wildcard_can_be_pasted_back[Tcp, Rdma, Guest],
    both_wildcards_share_a_port[Tcp, Rdma, Processes],
];

fn socket_in(folder: impl AsRef<Path>) -> String {
    format!("shm://{}/my socket", folder.as_ref().display())
}

fn files_in(folder: impl AsRef<Path>) -> usize {
    fs::read_dir(folder).unwrap().count()
}

fn a_socket_file_lasts_as_long_as_its_server(net: Net) {
    let folder = tempfile::tempdir().unwrap();
    let address = socket_in(&folder);
    let server = net.server().listen(&address).unwrap();
    assert_eq!(server.local_addr().to_string(), address);
    fails(net.server().listen(&address), ErrorKind::AddrInUse, "another server");
    Net::echoes(&net.connect(&server));
    drop(server);
    assert_eq!(files_in(&folder), 0);
    fails(coverb::connect(&address), ErrorKind::Unreachable, "nobody is listening");
    let missing = socket_in(folder.path().join("missing"));
    fails(net.server().listen(missing), ErrorKind::Io, "No such file or directory");
}

fn serve_until_killed(net: Net, address: &str) {
    let server = net.server().listen(address).unwrap();
    println!("listening");
    server.wait().unwrap();
}

fn a_dead_servers_socket_file_goes_to_one_of_many_successors(net: Net) {
    let folder = tempfile::tempdir().unwrap();
    let address = socket_in(&folder);
    Process::start(net, serve_until_killed, &address).line();
    assert_eq!(files_in(&folder), 2);
    fails(coverb::connect(&address), ErrorKind::Unreachable, "nobody is listening");
    let start = std::sync::Barrier::new(8);
    let servers = std::thread::scope(|scope| {
        let listen = || {
            start.wait();
            net.server().listen(&address)
        };
        [(); 8].map(|()| scope.spawn(listen)).map(|thread| thread.join().unwrap())
    });
    assert_eq!(servers.iter().flatten().count(), 1);
    Net::echoes(&coverb::connect(&address).unwrap());
}

fn only_a_dead_socket_is_replaced(net: Net) {
    let folder = tempfile::tempdir().unwrap();
    let (address, path) = (socket_in(&folder), folder.path().join("my socket"));
    fs::write(&path, "precious").unwrap();
    fails(net.server().listen(&address), ErrorKind::AddrInUse, "not a socket");
    assert_eq!((fs::read(&path).unwrap(), files_in(&folder)), (b"precious".into(), 1));

    fs::remove_file(&path).unwrap();
    let _stranger = UnixListener::bind(&path).unwrap();
    fails(net.server().listen(&address), ErrorKind::AddrInUse, "another program");
    fails(coverb::connect(&address), ErrorKind::Unreachable, "does not speak coverb");
}

fn a_server_removes_no_file_but_its_own(net: Net) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("my socket.lock"), "precious").unwrap();
    let server = net.server().listen(socket_in(&folder)).unwrap();
    fs::write(folder.path().join("new"), "precious").unwrap();
    fs::rename(folder.path().join("new"), folder.path().join("my socket")).unwrap();
    drop(server);
    assert_eq!(files_in(&folder), 2);
}

fn say_how_connecting_ends(net: Net, address: &str) {
    let conn = net.client().allow_other_users(true).connect(address);
    println!("{}", conn.inspect(Net::echoes).map_or_else(|it| it.to_string(), |_| "echoed".into()));
}

fn a_socket_file_admits_other_users_only_if_told(net: Net) {
    for (allowed, mode, said) in [(false, 0o600, "allow_other_users"), (true, 0o666, "echoed")] {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let address = socket_in(&folder);
        let _server = net.server().allow_other_users(allowed).listen(&address).unwrap();
        let file = fs::metadata(folder.path().join("my socket")).unwrap();
        assert_eq!(file.permissions().mode() & 0o777, mode);
        let mut client = Process::command(net, say_how_connecting_ends, &address);
        let line = Process::spawn(client.uid(crate::errors::NOBODY)).line();
        assert!(line.contains(said), "{line}");
    }
}

fn pastes_back(net: Net, wildcard: &str) {
    let server = net.server().listen(format!("{}://{wildcard}:0", net.0)).unwrap();
    Net::echoes(&net.client().connect(server.local_addr().to_string()).unwrap());
}

fn a_wildcard_can_be_pasted_back(net: Net) {
    let only_ipv6 = net.0 == Transport::Rdma && Net::rdma_ip().is_some_and(|ip| ip.is_ipv6());
    pastes_back(net, if only_ipv6 { "[::]" } else { "0.0.0.0" });
}

fn an_ipv6_wildcard_can_be_pasted_back(net: Net) {
    pastes_back(net, "[::]");
}

fn both_wildcards_share_a_port(net: Net) {
    for hosts in [["0.0.0.0", "[::]"], ["[::]", "0.0.0.0"]] {
        // Another test may take a free port before this one does.
        let server = (0..5).find_map(|_| {
            let port = net.serve(net.server()).local_addr().socket_addr().unwrap().port();
            net.server().listen_all(hosts.map(|host| format!("{}://{host}:{port}", net.0))).ok()
        });
        let server = server.expect("the wildcards never shared a port");
        assert_eq!(server.local_addrs().len(), 2);
        for address in server.local_addrs() {
            Net::echoes(&net.client().connect(address).unwrap());
        }
    }
}
