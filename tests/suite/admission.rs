//! The shared key and the limits on connections and handshakes.

use crate::raw::Peer;
use crate::support::{Counter, Gate, Net, eventually, fails};
use coverb::ErrorKind;
use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

tests![
    shared_key_admits_only_its_holders,
    shared_key_never_crosses_the_wire[Tcp],
    connection_limit_turns_clients_away_until_one_leaves,
    stalled_handshake_times_out_and_frees_its_place,
    client_gives_up_on_a_server_that_never_admits_it,
];

const KEY: &str = "a key of sixteen or more";

fn shared_key_admits_only_its_holders(net: Net) {
    let hooked = Counter::default();
    let own = hooked.clone();
    let server = net.serve(net.server().shared_key(KEY).on_connect(move |_| {
        own.add();
        Ok(())
    }));
    fails(net.client().connect(server.local_addr()), ErrorKind::Refused, "demands a shared key");
    fails(
        net.client().shared_key([7; 24]).connect(server.local_addr()),
        ErrorKind::Refused,
        "keys differ",
    );
    assert_eq!(hooked.get(), 0);
    Net::echoes(&net.client().shared_key(KEY).connect(server.local_addr()).unwrap());
    let open = net.serve(net.server());
    fails(
        net.client().shared_key(KEY).connect(open.local_addr()),
        ErrorKind::Refused,
        "has no shared key",
    );
}

/// Copies `from` to `to`, and returns what passed.
fn relay(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let (mut passed, mut chunk) = (Vec::new(), [0; 4096]);
    while let Ok(len @ 1..) = from.read(&mut chunk) {
        passed.extend(&chunk[..len]);
        let _ = std::io::Write::write_all(&mut to, &chunk[..len]);
    }
    let _ = to.shutdown(std::net::Shutdown::Both);
    passed
}

fn shared_key_never_crosses_the_wire(net: Net) {
    let (server, tap) =
        (net.serve(net.server().shared_key(KEY)), TcpListener::bind("127.0.0.1:0").unwrap());
    let target = server.local_addr().socket_addr().unwrap();
    let connect = net
        .client()
        .shared_key(KEY)
        .build()
        .unwrap()
        .connect(format!("tcp://{}", tap.local_addr().unwrap()));
    let (near, far) = (tap.accept().unwrap().0, TcpStream::connect(target).unwrap());
    let [up, down] = std::thread::scope(|scope| {
        let relays = [scope.spawn(|| relay(&near, &far)), scope.spawn(|| relay(&far, &near))];
        let conn = connect.wait().unwrap();
        Net::echoes(&conn);
        conn.close().wait().unwrap();
        relays.map(|relay| relay.join().unwrap())
    });
    let holds =
        |bytes: &[u8], text: &str| bytes.windows(text.len()).any(|it| it == text.as_bytes());
    assert!(holds(&up, "still there") && !holds(&up, KEY) && !holds(&down, KEY));

    let mut replay = TcpStream::connect(target).unwrap();
    std::io::Write::write_all(&mut replay, &up).unwrap();
    let mut answer = Vec::new();
    let _ = replay.read_to_end(&mut answer);
    assert!(holds(&answer, "keys differ") && !holds(&answer, "still there"));
}

fn connection_limit_turns_clients_away_until_one_leaves(net: Net) {
    let (server, first) = net.pair(net.server().max_connections(2));
    let second = net.connect(&server);
    fails(net.client().connect(server.local_addr()), ErrorKind::Overloaded, "limit of connections");
    drop(first);
    eventually("a place is free", || net.client().connect(server.local_addr()).is_ok());
    Net::echoes(&second);
}

fn stalled_handshake_times_out_and_frees_its_place(net: Net) {
    let limit = Duration::from_secs(if Net::is_guest() { 3 } else { 1 });
    let server = net.serve(net.server().max_handshakes(1).handshake_timeout(limit));
    let (start, mut silent) = (Instant::now(), Peer::open(&server));
    let conn = net.connect(&server);
    assert!(start.elapsed() >= limit, "the real client did not wait for the silent one's place");
    assert_eq!(silent.next_frame(), None);
    Net::echoes(&conn);
}

fn client_gives_up_on_a_server_that_never_admits_it(net: Net) {
    let gate = Gate::new();
    let own = gate.clone();
    let server = net.serve(net.server().on_connect(move |_| own.pass()));
    let client = net.client().handshake_timeout(Duration::from_millis(300));
    fails(client.connect(server.local_addr()), ErrorKind::Unreachable, "300ms");
    gate.open();
    Net::echoes(&net.connect(&server));
}
