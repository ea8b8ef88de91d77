//! A peer that breaks the protocol loses its connection and harms no other.

use crate::support::{Events, Gate, Net, eventually, fails, noise};
use coverb::{CloseReason, ErrorKind, Pool};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

tests![
    another_protocol_or_version_is_told_so[Tcp],
    each_lie_ends_the_connection_with_its_reason[Tcp],
    announcing_huge_messages_allocates_no_more_than_the_budget[Tcp],
    client_survives_a_server_that_talks_nonsense[Tcp],
    scribbled_ring_ends_the_connection[Shm],
    foreign_rdma_client_is_rejected[Rdma, Guest],
];

fn frame(kind: u8, flags: u8, slot: u16, [a, b]: [u32; 2], c: u64, payload: &[u8]) -> Vec<u8> {
    let len = payload.len() as u32;
    [
        &[kind, flags][..],
        &slot.to_le_bytes(),
        &len.to_le_bytes(),
        &a.to_le_bytes(),
        &b.to_le_bytes(),
        &c.to_le_bytes(),
        payload,
    ]
    .concat()
}

fn hello(version: u32) -> Vec<u8> {
    let limits = [7, 8192, 1 << 26, 600_000, 16, 0].map(u32::to_le_bytes).concat();
    frame(
        1,
        0,
        0,
        [version, 0],
        u64::from_le_bytes(*b"coverb\r\n"),
        &[&limits[..], &[0; 18]].concat(),
    )
}

fn open(server: &coverb::Server) -> TcpStream {
    TcpStream::connect(server.local_addr().socket_addr().unwrap()).unwrap()
}

fn admitted(server: &coverb::Server) -> TcpStream {
    let (mut socket, mut welcome) = (open(server), [0; 24 + 56]);
    socket.write_all(&hello(1)).unwrap();
    socket.read_exact(&mut welcome).unwrap();
    assert_eq!(welcome[0], 4);
    socket
}

/// Sends `bytes` and returns all that comes back before the server hangs up.
fn last_words(mut socket: TcpStream, bytes: &[u8]) -> String {
    let mut answer = Vec::new();
    socket.write_all(bytes).unwrap();
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    let _ = socket.read_to_end(&mut answer);
    String::from_utf8_lossy(&answer).into_owned()
}

fn another_protocol_or_version_is_told_so(net: Net) {
    let (server, conn) = net.pair(net.server());
    for (bytes, answer) in [
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(), "not a coverb frame"),
        (hello(7), "protocol version 7 is not the supported version 1"),
        (frame(7, 0, 0, [Net::ECHO, 0], 0, b"before admission"), "out of place in the handshake"),
        (frame(13, 0, 0, [1, 0], 0, b"before admission"), "out of place in the handshake"),
    ] {
        assert!(last_words(open(&server), &bytes).contains(answer), "{answer}");
    }
    Net::echoes(&conn);
}

fn each_lie_ends_the_connection_with_its_reason(net: Net) {
    let (reasons, gate) = (Events::new(), Gate::new());
    let own = reasons.clone();
    let server =
        net.server().max_calls_per_connection(2).register_rpc_func(1, move |_| gate.pass());
    let (server, conn) =
        net.pair(server.on_disconnect(move |_, reason| own.send(reason.to_string())));
    let request = |slot| frame(7, 0, slot, [1, 0], 0, &[]);
    let mut huge = request(0);
    huge[4..8].fill(0xff);
    for (bytes, reason) in [
        (huge, "claims 4294967295 bytes"),
        (request(2), "slot 2 is not among the 2 granted"),
        ([request(0), request(0)].concat(), "which is busy"),
        (frame(7, 8, 0, [1, u32::MAX], 0, &[]), "4294967295 bytes were announced"),
        (
            [frame(7, 8, 0, [1, 10], 0, &[]), frame(11, 0, 0, [0, 0], 0, &[0; 11])].concat(),
            "more data came",
        ),
        (frame(7, 4, 0, [1, 0], 0, &[9, 0]), "lent buffers are cut short"),
        (frame(8, 0, 0, [0, 0], 0, &[]), "which is idle"),
        (frame(16, 0, 0, [5, 0], 0, &[]), "was not asked"),
        (frame(19, 0, 0, [5, 0], 0, &[]).repeat(3), "more immediates"),
        (frame(14, 0, 0, [1, 8], 0, &[]), "no such region"),
        (frame(200, 0, 0, [0, 0], 0, &[]), "not a coverb frame"),
        (hello(1), "after the handshake"),
        (frame(5, 0, 0, [4, 0], 0, b"line\nbreak"), r"line\nbreak"),
    ] {
        let mut socket = admitted(&server);
        socket.write_all(&bytes).unwrap();
        assert!(socket.read(&mut [0; 1024]).is_ok());
        drop(socket);
        let logged = reasons.next();
        assert!(logged.contains(reason), "{logged}");
    }
    Net::echoes(&conn);
}

fn announcing_huge_messages_allocates_no_more_than_the_budget(net: Net) {
    let pool = Pool::new(1 << 40);
    let (server, conn) = net.pair(net.server().pool(pool.clone()).message_budget(4 << 20));
    let mut liars: Vec<_> = (0..8).map(|_| admitted(&server)).collect();
    for liar in &mut liars {
        (0..100).for_each(|slot| {
            liar.write_all(&frame(7, 8, slot, [Net::ECHO, 1 << 20], 0, &[])).unwrap()
        });
    }
    let announced =
        || server.handle().connections().iter().map(|it| it.stats().large_messages).sum::<usize>();
    eventually("all are announced", || announced() == 800);
    Net::echoes(&conn);
    assert!(pool.stats().used_bytes <= 4 << 20);
    drop(liars);
    assert_eq!(conn.call(Net::ECHO, vec![0; 1 << 20]).wait().unwrap().len(), 1 << 20);
}

fn client_survives_a_server_that_talks_nonsense(net: Net) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect =
        net.client().build().unwrap().connect(format!("tcp://{}", listener.local_addr().unwrap()));
    let mut socket = listener.accept().unwrap().0;
    socket.write_all(b"SSH-2.0-a server of another kind\r\n").unwrap();
    fails(connect.wait(), ErrorKind::Unreachable, "not a coverb frame");
}

fn scribbled_ring_ends_the_connection(net: Net) {
    use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage};
    let reasons = Events::new();
    let own = reasons.clone();
    let (server, conn) =
        net.pair(net.server().on_disconnect(move |_, reason| own.send(reason.clone())));
    let name = server.local_addr().to_string().replace("shm://", "coverb/");
    for seed in 0..20 {
        let socket = net::socket_with(
            net::AddressFamily::UNIX,
            net::SocketType::SEQPACKET,
            net::SocketFlags::CLOEXEC,
            None,
        )
        .unwrap();
        net::connect(&socket, &net::SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
            .unwrap();
        let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            &socket,
            &mut [std::io::IoSliceMut::new(&mut [0; 64])],
            &mut control,
            net::RecvFlags::CMSG_CLOEXEC,
        )
        .unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut passed)) = control.drain().next() else {
            panic!("no rings")
        };
        let rings = passed.next().unwrap();
        assert!(rustix::fs::ftruncate(&rings, 0).is_err());
        let publish = |at: u64, claimed: usize, bytes: &[u8]| {
            rustix::io::pwrite(&rings, bytes, 4096 + at + 8).unwrap();
            rustix::io::pwrite(&rings, &(1 << 32 | claimed as u64).to_ne_bytes(), 4096 + at)
                .unwrap();
            let _ = net::send(&socket, &[0], net::SendFlags::NOSIGNAL);
        };
        publish(0, hello(1).len(), &hello(1));
        eventually("the scribbler is admitted", || server.handle().connections().len() == 2);
        publish(128, [u32::MAX as usize, 3, 25, 4000][seed % 4], &noise(seed as u64, 4000));
        assert!(matches!(reasons.next(), CloseReason::Protocol(_)), "seed {seed}");
        Net::echoes(&conn);
    }
}

fn foreign_rdma_client_is_rejected(net: Net) {
    let (server, conn) = net.pair(net.server());
    let address = server.local_addr().socket_addr().unwrap();
    let arguments =
        ["-c", "-C", "1", "-a", &address.ip().to_string(), "-p", &address.port().to_string()];
    let output = std::process::Command::new("rping").args(arguments).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("REJECTED"), "{output:?}");
    Net::echoes(&conn);
}
