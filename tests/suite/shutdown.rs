//! Stopping a server, and dropping things in any order.

use crate::support::{Events, Gate, Net, eventually, fails, noise};
use coverb::{Access, CloseReason, ErrorKind, Memory};
use std::any::Any;
use std::io::{Read, Write};
use std::time::Duration;

tests![
    shutdown_drains_calls_and_turns_new_ones_away,
    shutdown_drains_streams_and_turns_new_ones_away,
    shutdown_does_not_wait_for_a_kept_stream_that_both_ends_have_finished,
    shutdown_ends_a_stream_that_outlasts_the_drain_in_an_error,
    shutdown_cancels_what_outlasts_the_drain,
    shutdown_works_from_a_handler_twice_and_from_two_threads,
    things_drop_in_any_order_with_calls_in_flight,
    spawning_a_child_during_traffic_leaks_no_descriptor[Processes],
];

fn shutdown_drains_calls_and_turns_new_ones_away(net: Net) {
    let gate = Gate::new();
    let own = gate.clone();
    let server = net.server().drain_timeout(Duration::from_secs(600));
    let (server, conn) = net.pair(
        server.register_rpc_func(1, move |call| own.pass().and(call.reply(vec![1; 300_000]))),
    );
    let call = conn.call(1, &[]);
    gate.arrived.reaches(1);
    server.handle().shutdown();
    eventually("calls are turned away", || conn.call(Net::ECHO, &[]).wait().is_err());
    assert!(
        !fails(conn.call(1, &[]).wait(), ErrorKind::ShuttingDown, "shutting down").may_have_run()
    );
    net.client().connect(server.local_addr()).unwrap_err();
    gate.open();
    assert_eq!(call.wait().unwrap().len(), 300_000);
    server.wait().unwrap();
    assert_eq!(conn.closed().wait().unwrap(), CloseReason::Shutdown);
}

/// Answers a stream, once it has ended, with its own bytes.
fn repeat_stream(mut stream: coverb::Stream) -> coverb::Result<()> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    stream.write_all(&bytes)?;
    stream.close().wait()
}

fn shutdown_drains_streams_and_turns_new_ones_away(net: Net) {
    let server = net.server().drain_timeout(Duration::from_secs(600));
    let (server, conn) = net.pair(server.register_stream_func(1, repeat_stream));
    let mut stream = conn.open_stream(1).wait().unwrap();
    server.handle().shutdown();
    eventually("calls are turned away", || conn.call(Net::ECHO, &[]).wait().is_err());
    fails(conn.open_stream(1).wait(), ErrorKind::ShuttingDown, "shutting down");
    let (sent, mut received) = (noise(1, 600_000), Vec::new());
    stream.write_all(&sent).unwrap();
    stream.finish().wait().unwrap();
    stream.read_to_end(&mut received).unwrap();
    assert!(received == sent);
    server.wait().unwrap();
}

fn shutdown_does_not_wait_for_a_kept_stream_that_both_ends_have_finished(net: Net) {
    let kept = Events::new();
    let own = kept.clone();
    let server = net.server().drain_timeout(Duration::from_secs(600));
    let (server, conn) =
        net.pair(server.register_stream_func(1, move |stream| {
            stream.finish().wait().map(|()| own.send(stream))
        }));
    let mut near = conn.open_stream(1).wait().unwrap();
    near.write_all(b"unread").unwrap();
    near.finish().wait().unwrap();
    let (mut far, mut text) = (kept.next(), String::new());
    drop(server);
    far.read_to_string(&mut text).unwrap();
    assert_eq!(text, "unread");
}

fn shutdown_ends_a_stream_that_outlasts_the_drain_in_an_error(net: Net) {
    let server = net.server().drain_timeout(Duration::from_millis(10));
    let (server, conn) = net.pair(server.register_stream_func(1, repeat_stream));
    let mut stream = conn.open_stream(1).wait().unwrap();
    drop(server);
    fails(stream.read(&mut [0]).map_err(coverb::Error::from), ErrorKind::Closed, "");
}

fn shutdown_cancels_what_outlasts_the_drain(net: Net) {
    let (gate, endings) = (Gate::new(), Events::new());
    let (own_gate, own_endings) = (gate.clone(), endings.clone());
    let server = net.server().drain_timeout(Duration::from_millis(10));
    let server = server.register_async_rpc_func(2, async |_| std::future::pending().await);
    let (server, conn) = net.pair(server.register_rpc_func(1, move |_| {
        own_endings.send(own_gate.pass());
        Ok(())
    }));
    let calls = [conn.call(2, &[]), conn.call(1, &[])];
    conn.notify(1, &[]).wait().unwrap();
    gate.arrived.reaches(2);
    drop(server);
    for call in calls {
        assert!(fails(call.wait(), ErrorKind::Closed, "shut down").may_have_run());
        assert!(!endings.is_empty());
        fails(endings.next(), ErrorKind::Cancelled, "");
    }
}

fn shutdown_works_from_a_handler_twice_and_from_two_threads(net: Net) {
    let server = net.server().recv_threads(2);
    let handle = server.handle();
    let (server, conn) = net.pair(server.register_rpc_func(1, move |call| {
        (0..2).for_each(|_| handle.shutdown());
        call.yield_now()?;
        call.reply("bye")
    }));
    assert_eq!(conn.call(1, &[]).wait().unwrap(), "bye");
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                server.handle().shutdown();
                server.handle().stopped().wait().unwrap();
            });
        }
    });
    assert!(server.handle().connections().is_empty());
}

fn things_drop_in_any_order_with_calls_in_flight(net: Net) {
    for seed in 0..Net::scale(40, 8) as u64 {
        let (gate, pool) = (Gate::new(), coverb::Pool::default());
        let server = net.server().pool(pool.clone()).drain_timeout(Duration::ZERO);
        let server = net.serve(server.register_rpc_func(1, move |_| gate.pass()));
        server
            .handle()
            .publish(1, Memory::alloc(1 << 20).unwrap(), Access::READ | Access::WRITE)
            .unwrap();
        let conn = net.client().pool(pool.clone()).connect(server.local_addr()).unwrap();
        let (remote, buffer) =
            (conn.open_region(1).wait().unwrap(), || pool.try_alloc(200_000).unwrap());
        let mut things: Vec<Box<dyn Any>> = vec![
            Box::new(conn.call(1, &[])),
            Box::new(conn.call(Net::ECHO, buffer())),
            Box::new(conn.read(buffer(), remote.at(0))),
            Box::new(conn.write(buffer(), remote.at(0))),
            Box::new(conn.expose(buffer(), Access::WRITE).unwrap()),
            Box::new(conn.call_lending(1, &[], [(buffer(), Access::WRITE)])),
            Box::new(server.handle().connections()),
            Box::new(conn),
            Box::new(server),
        ];
        fastrand::Rng::with_seed(seed).shuffle(&mut things);
        drop(things);
        eventually("the pool is unused", || pool.stats().used_bytes == 0);
    }
}

fn spawning_a_child_during_traffic_leaks_no_descriptor(net: Net) {
    let (server, conn) = net.pair(net.server());
    server.handle().publish(1, Memory::alloc(4096).unwrap(), Access::READ).unwrap();
    conn.open_region(1).wait().unwrap();
    let bytes = noise(1, 300_000);
    for _ in 0..5 {
        let call = conn.call(Net::ECHO, &bytes);
        let listing =
            std::process::Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap();
        let listing = String::from_utf8(listing.stdout).unwrap();
        let inherited = listing.lines().filter(|line| {
            ["socket:", "anon_inode", "memfd", "infiniband"].iter().any(|it| line.contains(it))
        });
        assert_eq!(inherited.collect::<Vec<_>>(), [""; 0]);
        assert!(listing.contains("2 ->") && call.wait().unwrap() == bytes);
    }
}
