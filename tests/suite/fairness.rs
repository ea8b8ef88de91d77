//! A limit delays the one who meets it, and a call whose caller has gone holds no place.

use crate::raw::{Peer, frame};
use crate::support::process::Process;
use crate::support::{Counter, Events, Gate, Net, eventually, fails};
use bytes::Bytes;
use coverb::{Access, ErrorKind, Executor, Memory, Op, Result, ServerBuilder};
use std::time::Duration;

tests![
    kept_responders_of_expired_calls_hold_no_slot,
    expired_calls_hold_no_place_in_a_pools_queue,
    wait_for_a_region_that_wants_no_reply_is_malformed[Tcp],
    replies_of_an_executor_wait_for_the_budget,
    replies_behind_a_waiting_interceptor_wait_for_the_budget,
    medium_reply_passes_large_ones_that_wait_for_the_budget,
    client_that_fills_its_threads_share_of_handlers_fails_no_other,
    idle_connections_give_their_buffers_back[Tcp, Tls],
    hook_of_an_immediate_starts_after_the_calls_before_it,
];

const MIB: usize = 1 << 20;
/// The calls that a connection can have under way.
const SLOTS: usize = 1024;

fn all_expire<T: std::fmt::Debug>(calls: Vec<Op<T>>) {
    calls.into_iter().for_each(|call| drop(fails(call.wait(), ErrorKind::DeadlineExceeded, "")));
}

fn short_timeout() -> Duration {
    Duration::from_millis(Net::scale(500, 3000) as u64)
}

fn kept_responders_of_expired_calls_hold_no_slot(net: Net) {
    let kept = Events::new();
    let own = kept.clone();
    let server =
        net.server().register_rpc_func(1, move |call| call.responder().map(|it| own.send(it)));
    let (_server, conn) = net.pair(server);
    all_expire((0..SLOTS).map(|_| conn.with_timeout(short_timeout()).call(1, &[])).collect());
    Net::echoes(&conn);
    let responder = kept.next();
    responder.cancelled().wait().unwrap();
    assert!(responder.is_cancelled());
}

fn expired_calls_hold_no_place_in_a_pools_queue(net: Net) {
    let (gate, pool) = (Gate::new(), Executor::thread_pool(1, SLOTS).unwrap());
    let own = gate.clone();
    let (server, conn) = net.pair(net.server().register_rpc_func_on(&pool, 1, move |call| {
        own.hog();
        call.reply(&[])
    }));
    let other = net.connect(&server);
    let running = other.call(1, &[]);
    gate.arrived.reaches(1);
    all_expire((0..SLOTS).map(|_| conn.with_timeout(short_timeout()).call(1, &[])).collect());
    Net::echoes(&conn);
    let queued = other.call(1, &[]);
    Net::echoes(&other);
    gate.open();
    running.wait().and(queued.wait()).unwrap();
    assert_eq!(gate.arrived.get(), 2);
}

fn wait_for_a_region_that_wants_no_reply_is_malformed(net: Net) {
    const ONE_WAY_TO_THE_SYSTEM: u8 = 1 | 2;
    let (server, conn) = net.pair(net.server());
    let mut peer = Peer::open(&server).admitted();
    peer.wire.send(&frame(7, ONE_WAY_TO_THE_SYSTEM, 0, [1, 0], 0, &[1, 1, b'x']));
    let goodbye = peer.goodbye();
    assert!(goodbye.contains("flags 0x03"), "{goodbye}");
    Net::echoes(&conn);
    eventually("no handler is left", || {
        server.handle().stats().threads.iter().all(|it| it.live_handlers == 0)
    });
}

/// Asks at once for replies that are many times the server's budget. RPC 1 must give [`MIB`] bytes.
fn fetch_past_the_budget(net: Net, server: ServerBuilder) {
    let (_server, conn) = net.pair(server.message_budget(4 * MIB));
    let calls = Vec::from_iter((0..Net::scale(100, 20)).map(|_| conn.call(1, &[])));
    calls.into_iter().for_each(|call| assert_eq!(call.wait().unwrap().len(), MIB));
}

fn replies_of_an_executor_wait_for_the_budget(net: Net) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    let (executor, block) =
        (Executor::tokio(runtime.handle(), SLOTS).unwrap(), Bytes::from(vec![7; MIB]));
    let shared =
        net.server().register_rpc_func_on(&executor, 1, move |call| call.reply(block.clone()));
    fetch_past_the_budget(net, shared);
    let own = net.server().register_rpc_func_on(&executor, 1, |call| call.reply(vec![7; MIB]));
    fetch_past_the_budget(net, own);
}

fn replies_behind_a_waiting_interceptor_wait_for_the_budget(net: Net) {
    let server = net.server().intercept(|call| async {
        coverb::sleep(Duration::from_millis(20)).await?;
        Ok(call.proceed().await)
    });
    fetch_past_the_budget(net, server.register_rpc_func(1, |call| call.reply(vec![7; MIB])));
}

fn medium_reply_passes_large_ones_that_wait_for_the_budget(net: Net) {
    const LARGE_CALLS: usize = 512;
    let block = Bytes::from(vec![7; MIB]);
    let server = net.server().message_budget(16 * MIB).register_rpc_func(1, move |call| {
        call.reply(block.slice(..if call.request().is_empty() { MIB } else { 32 << 10 }))
    });
    let server = net.serve(server);
    let conn = net.client().message_budget(16 * MIB).connect(server.local_addr()).unwrap();
    let (mut large, medium) = conn.batch(|conn| {
        (Vec::from_iter((0..LARGE_CALLS).map(|_| conn.call(1, &[]))), conn.call(1, "medium"))
    });
    medium.wait().unwrap();
    // In the order of submission, all but the last few would have come first.
    assert!(!large[LARGE_CALLS - 64].has_ended());
}

fn client_that_fills_its_threads_share_of_handlers_fails_no_other(net: Net) {
    let gate = Gate::new();
    let own = gate.clone();
    let server = net.server().recv_threads(4).max_handlers(64);
    let server = net
        .serve(server.register_rpc_func(1, move |call| own.pass().and_then(|()| call.reply(&[]))));
    let all = Vec::from_iter((0..8).map(|_| net.connect(&server)));
    let slow = Vec::from_iter((0..16).map(|_| all[0].call(1, &[])));
    gate.arrived.reaches(16);
    all.iter().for_each(Net::echoes);
    gate.open();
    slow.into_iter().for_each(|call| drop(call.wait().unwrap()));
}

fn idle_connections_give_their_buffers_back(net: Net) {
    const CONNECTIONS: usize = 100;
    #[allow(unsafe_code)]
    fn heap_bytes() -> usize {
        // SAFETY: it only reads the allocator's counters.
        let counters = unsafe { libc::mallinfo2() };
        counters.uordblks + counters.hblkhd
    }
    fn measure(net: Net, _: &str) {
        let server = net.serve(net.server().silence_limit(Duration::from_secs(5)));
        let (client, request) = (net.client().build().unwrap(), vec![7; MIB]);
        let connect = |_| client.connect(server.local_addr()).wait();
        let all: Vec<_> = (0..CONNECTIONS).map(connect).collect::<Result<_>>().unwrap();
        let fresh = heap_bytes();
        all.iter().for_each(|conn| drop(conn.call(Net::ECHO, &request).wait().unwrap()));
        eventually("an end keeps under 64 KiB more", || {
            heap_bytes() < fresh + 2 * CONNECTIONS * (64 << 10)
        });
        assert!(all.iter().all(|conn| conn.close_reason().is_none()));
    }
    Process::start(net, measure, "").succeeds();
}

fn hook_of_an_immediate_starts_after_the_calls_before_it(net: Net) {
    let (records, seen) = (Counter::default(), Events::new());
    let (counted, hooked, own_seen) = (records.clone(), records.clone(), seen.clone());
    let server = net.server().on_write_imm(move |_, _| own_seen.send(hooked.get()));
    let (server, conn) = net.pair(server.register_rpc_func(1, move |_| {
        counted.add();
        Ok(())
    }));
    server.handle().publish(1, Memory::alloc(8).unwrap(), Access::READ | Access::WRITE).unwrap();
    let end = conn.open_region(1).wait().unwrap();
    let sent = Vec::from_iter((0..3 * SLOTS).map(|_| conn.notify(1, "record")));
    conn.write_with_imm(Memory::from(vec![1; 8]), end.at(0), 0).wait().unwrap();
    assert_eq!(seen.next(), sent.len());
}
