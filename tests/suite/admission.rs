//! The shared key and the limits on connections and handshakes.

use crate::raw::Peer;
use crate::support::{Counter, Events, Gate, Net, Relay, eventually, fails};
use coverb::ErrorKind;
use std::time::{Duration, Instant};

tests![
    shared_key_admits_only_its_holders,
    key_file_gives_one_key_however_it_was_saved[Tcp],
    shared_key_and_credential_never_cross_the_wire[Tcp],
    connection_limit_turns_clients_away_until_one_leaves,
    stalled_handshake_times_out_and_frees_its_place,
    silent_peers_keep_no_client_out,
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

fn key_file_gives_one_key_however_it_was_saved(net: Net) {
    let server = net.serve(net.server().shared_key(format!("{KEY}\n")));
    let connect = |key: String| net.client().shared_key(key).connect(server.local_addr());
    for saved in [KEY.into(), format!("{KEY}\n"), format!("\u{feff} {KEY}\r\n\r\n")] {
        Net::echoes(&connect(saved).unwrap());
    }
    fails(connect(KEY.replace(' ', "")), ErrorKind::Refused, "keys differ");
}

fn shared_key_and_credential_never_cross_the_wire(net: Net) {
    const CREDENTIAL: &str = "a bearer token";
    let seen = Events::new();
    let report = seen.clone();
    let server = net.serve(net.server().shared_key(KEY).on_connect(move |conn| {
        report.send(conn.credential());
        Ok(())
    }));
    let [first, second, impostor] = [KEY, KEY, "some other key, just as long"].map(|key| {
        let (relay, client) = (Relay::new(&server), net.client().shared_key(key));
        match client.credential(CREDENTIAL).connect(&relay.address) {
            Ok(conn) => Net::echoes(&conn),
            refused => drop(fails(refused, ErrorKind::Refused, "keys differ")),
        }
        relay.passed().concat()
    });
    let holds = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).any(|it| it == part);
    assert!(holds(&first, b"still there"));
    for (bytes, secret) in [(&first, KEY), (&first, CREDENTIAL), (&impostor, CREDENTIAL)] {
        assert!(!holds(bytes, secret.as_bytes()), "{secret}");
    }
    // A pad that was used twice would seal it alike.
    let proof = [3, 0, 0, 0, 32 + CREDENTIAL.len() as u8, 0, 0, 0];
    let sealed = &first[first.windows(8).position(|it| it == proof).unwrap() + 24 + 32..];
    assert!(!holds(&second, &sealed[..CREDENTIAL.len()]));
    assert!([seen.next(), seen.next()] == [CREDENTIAL.as_bytes(); 2] && seen.is_empty());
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
    assert_eq!(silent.next_frame(), None);
    assert!(start.elapsed() >= limit);
    Net::echoes(&net.connect(&server));
}

fn silent_peers_keep_no_client_out(net: Net) {
    let server = net.server().max_handshakes(2).handshake_timeout(Duration::from_secs(3600));
    let server = net.serve(server);
    let _silent = [(); 4].map(|()| Peer::open(&server));
    Net::echoes(&net.connect(&server));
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
