//! Full budgets and slow peers: limits hold, serve in turn, and touch one call only.

use crate::raw::{Peer, frame};
use crate::support::{Counter, Events, Gate, Net, Relay, eventually, fails, noise, settles};
use coverb::{Access, ErrorKind, Memory, Op, Pool, Server};
use std::io::Write;
use std::time::Duration;

tests![
    requests_of_every_size_count_against_the_budget,
    large_request_is_not_passed_by_later_ones,
    small_call_passes_large_replies_that_are_not_taken,
    small_call_passes_a_thousand_busy_streams,
    handlers_that_have_waited_reply_in_turn,
    reply_past_the_whole_budget_is_still_delivered,
    request_that_is_announced_and_not_sent_fails_alone[Tcp],
    frame_that_takes_longer_than_the_silence_limit_arrives[Tcp],
    connect_hook_that_waits_for_its_client_fails_at_once,
    pool_serves_its_waiters_in_turn[Shm],
    lending_call_of_any_size_keeps_its_request_and_its_descriptors,
    reply_with_an_unknown_extension_is_taken_without_it[Tcp],
];

const MIB: usize = 1 << 20;
const REPLY: u8 = 8;

/// A request that a raw peer sends in `slot`.
fn request(slot: u16, id: u32) -> Vec<u8> {
    frame(7, 0, slot, [id, 0], 0, &[])
}

fn large_messages(server: &Server) -> usize {
    server.handle().connections().iter().map(|it| it.stats().large_messages).sum()
}

fn requests_of_every_size_count_against_the_budget(net: Net) {
    // Whole echoes could fill the budget for replies.
    fn digest(bytes: &[u8]) -> [u8; 8] {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes).to_le_bytes()
    }
    for bytes in [8 << 10, 32 << 10, 64 << 10, 128 << 10] {
        let gate = Gate::new();
        let own = gate.clone();
        let server =
            net.serve(net.server().message_budget(MIB).register_rpc_func(1, move |call| {
                own.pass().and_then(|()| call.reply(&digest(call.request())))
            }));
        let (conns, fit) = ([net.connect(&server), net.connect(&server)], MIB / bytes);
        let calls: Vec<_> = (0..2 * fit)
            .map(|index| conns[index % 2].call(1, noise(index as u64, bytes)))
            .collect();
        gate.arrived.reaches(fit);
        eventually("the rest wait", || large_messages(&server) == fit);
        conns.iter().for_each(Net::echoes);
        assert_eq!(gate.arrived.get(), fit, "{bytes} bytes");
        gate.open();
        for (index, call) in calls.into_iter().enumerate() {
            assert_eq!(call.wait().unwrap(), digest(&noise(index as u64, bytes)));
        }
        conns.iter().for_each(settles);
    }
}

fn large_request_is_not_passed_by_later_ones(net: Net) {
    let (gate, sizes) = (Gate::new(), Events::new());
    let (own_gate, own_sizes) = (gate.clone(), sizes.clone());
    let server = net.serve(net.server().message_budget(MIB).register_rpc_func(1, move |call| {
        own_sizes.send(call.request().len());
        own_gate.pass().and_then(|()| call.reply(&[]))
    }));
    let (order, mut calls) = ([100_000, MIB, 100_001], Vec::new());
    for (index, bytes) in order.into_iter().enumerate() {
        let conn = net.connect(&server);
        calls.push(conn.call(1, vec![0; bytes]));
        gate.arrived.reaches(1);
        Net::echoes(&conn);
        eventually("it waits", || large_messages(&server) == index);
    }
    gate.open();
    assert_eq!([(); 3].map(|()| sizes.next()), order);
    calls.into_iter().for_each(|call| drop(call.wait().unwrap()));
}

fn small_call_passes_large_replies_that_are_not_taken(net: Net) {
    let page = Memory::from(vec![0; 40 * MIB]);
    let server = net.serve(net.server().register_rpc_func(1, move |call| call.reply(page.clone())));
    let mut peer = Peer::open(&server).admitted();
    peer.wire.send(&[request(0, 1), request(1, 1)].concat());
    (0..2).for_each(|_| drop(peer.next_of(REPLY).unwrap()));
    peer.wire.send(&frame(7, 0, 2, [Net::ECHO, 0], 0, b"small"));
    assert_eq!(peer.next_of(REPLY).unwrap(), b"small");
}

fn small_call_passes_a_thousand_busy_streams(net: Net) {
    let (count, gate) = (Net::scale(1024, 128), Gate::new());
    let own = gate.clone();
    let server = net.server().register_stream_func(1, move |_stream| own.pass());
    let (_server, conn) = net.pair(server.register_rpc_func(1, |call| {
        call.reply(&call.conn().stats().bytes_received.to_le_bytes())
    }));
    let opening: Vec<_> = (0..count).map(|_| conn.open_stream(1)).collect();
    let streams: Vec<_> = opening.into_iter().map(|it| it.wait().unwrap()).collect();
    let bytes = Memory::from(vec![0; 128 << 10]);
    let _writes: Vec<_> = streams.iter().map(|it| it.post_write(bytes.clone())).collect();
    let call = conn.call(1, &[]);
    let sent = conn.stats().bytes_sent;
    let received = u64::from_le_bytes(call.wait().unwrap()[..].try_into().unwrap());
    // The server reads on a little before it starts the handler.
    assert!(received < sent + 9 * MIB as u64, "{} bytes passed the call", received - sent);
}

fn handlers_that_have_waited_reply_in_turn(net: Net) {
    const BYTES: usize = 512 << 10;
    let (pool, gate, replied) = (Pool::default(), Gate::new(), Counter::default());
    let (own_gate, own_replied, async_gate, async_replied) =
        (gate.clone(), replied.clone(), gate.clone(), replied.clone());
    let server = net.server().pool(pool.clone()).message_budget(4 * MIB);
    let server = server.register_rpc_func(1, move |call| {
        own_gate.pass().and_then(|()| call.yield_now())?;
        call.reply_with(BYTES, |_| {}).map(|()| _ = own_replied.add())
    });
    let (server, conn) = net.pair(server.register_async_rpc_func(2, async move |call| {
        async_gate.arrived.add();
        async_gate.opened().await;
        call.reply_with(BYTES, |_| {}).map(|()| _ = async_replied.add())
    }));
    let mut deaf = Peer::open(&server).admitted();
    deaf.wire
        .send(&(0..24).flat_map(|slot| request(slot, 1 + u32::from(slot % 2))).collect::<Vec<_>>());
    let calls: Vec<_> = (0..24).map(|index| conn.call(1 + index % 2, &[])).collect();
    gate.arrived.reaches(48);
    gate.open();
    calls.into_iter().for_each(|call| assert_eq!(call.wait().unwrap().len(), BYTES));
    replied.reaches(24 + 3);
    settles(&conn);
    eventually("a quarter of the budget and one reply are held", || {
        pool.stats().used_bytes == 3 * BYTES
    });
    assert_eq!(replied.get(), 24 + 3);
}

fn reply_past_the_whole_budget_is_still_delivered(net: Net) {
    let responders = Events::new();
    let own = responders.clone();
    let server = net.server().message_budget(4 * MIB);
    let (server, conn) =
        net.pair(server.register_rpc_func(1, move |call| call.responder().map(|it| own.send(it))));
    let mut deaf = Peer::open(&server).admitted();
    deaf.wire.send(&(0..6).flat_map(|slot| request(slot, 1)).collect::<Vec<_>>());
    let [held @ .., small] = [(); 6].map(|()| responders.next());
    held.into_iter().for_each(|it| it.reply(vec![0; MIB]).unwrap());
    small.reply("small").unwrap();
    let replies = [(); 6].map(|()| deaf.next_of(REPLY).unwrap());
    assert_eq!(replies.iter().filter(|it| *it == b"small").count(), 1);
    assert!(!replies.iter().any(|it| String::from_utf8_lossy(it).contains("message_budget")));
    drop(deaf);
    assert_eq!(conn.call(Net::ECHO, vec![0; MIB]).wait().unwrap().len(), MIB);
}

fn request_that_is_announced_and_not_sent_fails_alone(net: Net) {
    let server = net.serve(net.server().silence_limit(Duration::from_secs(1)));
    let mut idler = Peer::open(&server).admitted();
    idler.wire.send(&frame(7, 8, 0, [Net::ECHO, MIB as u32], 0, &[]));
    let refusal = loop {
        match idler.next_frame().unwrap() {
            (REPLY, text) => break text,
            _ => idler.wire.send(&frame(6, 0, 0, [0, 0], 0, &[])),
        }
    };
    assert_eq!(refusal, b"the request was announced and not sent");
    idler.wire.send(&frame(7, 0, 0, [Net::ECHO, 0], 0, b"alive"));
    assert_eq!(idler.next_of(REPLY).unwrap(), b"alive");
}

fn frame_that_takes_longer_than_the_silence_limit_arrives(net: Net) {
    let server = net.server().silence_limit(Duration::from_secs(1));
    let server = net.serve(server.register_rpc_func(1, |call| call.reply(&[])));
    let conn = net.client().connect(Relay::slow(&server, 40_000.0).address).unwrap();
    conn.call(1, vec![0; 128 << 10]).wait().unwrap();
}

fn connect_hook_that_waits_for_its_client_fails_at_once(net: Net) {
    let (errors, greeted) = (Events::new(), Counter::default());
    let (own_errors, own_greeted) = (errors.clone(), greeted.clone());
    let server = net.serve(net.server().on_connect(move |conn| {
        own_errors.send(conn.notify(1, "waited for").wait());
        own_errors.send(conn.call(1, "waited for").wait().map(drop));
        own_errors.send(conn.open_stream(1).wait().map(drop));
        conn.notify(1, "detached").detach()
    }));
    let client = net.client().register_rpc_func(1, move |call| {
        assert_eq!(call.request(), b"detached");
        own_greeted.add();
        Ok(())
    });
    let _conn = client.connect(server.local_addr()).unwrap();
    (0..3).for_each(|_| drop(fails(errors.next(), ErrorKind::WouldDeadlock, "a connect hook")));
    greeted.reaches(1);
}

fn pool_serves_its_waiters_in_turn(net: Net) {
    let (server, pool) = (net.serve(net.server()), Pool::new(MIB));
    let conn = net.client().pool(pool.clone()).connect(server.local_addr()).unwrap();
    let held = pool.try_alloc(MIB / 2).unwrap();
    let [mut large, mut dropped, mut small] = [MIB, MIB, 64].map(|bytes| {
        let mut waiter = conn.buffer(bytes);
        assert!(!waiter.has_ended());
        waiter
    });
    drop(held);
    assert!(!small.has_ended() && !dropped.has_ended() && large.has_ended());
    drop((large, dropped));
    assert_eq!(small.wait().unwrap().len(), 64);
    assert_eq!(pool.stats().used_bytes, 0);
}

fn lending_call_of_any_size_keeps_its_request_and_its_descriptors(net: Net) {
    let server = net.serve(net.server().register_rpc_func(1, |call| {
        assert!(call.lent().iter().enumerate().all(|(index, it)| it.len() == index + 1));
        call.reply(
            [call.lent().len() as u32, crc32fast::hash(call.request())]
                .map(u32::to_le_bytes)
                .concat(),
        )
    }));
    let pool = Pool::default();
    let conn = net.client().pool(pool.clone()).connect(server.local_addr()).unwrap();
    let memory = Memory::from(vec![0; 300]);
    for (count, bytes) in
        [(1, 0), (1, 8150), (1, 8151), (300, 0), (2, 65_536), (2, MIB), (300, MIB)]
    {
        let lent = (1..=count).map(|len| (memory.slice(0..len).unwrap(), Access::READ));
        let request = noise(1, bytes);
        let expected = [count as u32, crc32fast::hash(&request)].map(u32::to_le_bytes).concat();
        assert_eq!(
            conn.call_lending(1, Memory::from(request), lent).wait().unwrap().reply,
            expected
        );
    }
    assert_eq!(pool.stats().reserved_bytes, 0);
}

fn reply_with_an_unknown_extension_is_taken_without_it(net: Net) {
    let calls = Events::<Op<_>>::new();
    let own = calls.clone();
    let server = net.serve(net.server().on_connect(move |conn| {
        own.send(conn.call(1, &[]));
        Ok(())
    }));
    let socket = std::net::TcpStream::connect(server.local_addr().socket_addr().unwrap()).unwrap();
    let mut peer = Peer::over(Box::new(socket)).admitted();
    peer.next_of(7).unwrap();
    let reply = frame(REPLY, 4, 0, [0, 0], 0, b"body\x63\0\x02\0\0\0hi\x08\0\0\0");
    peer.wire.write_all(&reply).unwrap();
    assert_eq!(calls.next().wait().unwrap(), b"body");
}
