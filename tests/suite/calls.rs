//! Calls: replies, failures, order, deadlines and cancellation.

use crate::support::{Counter, Events, Gate, Net, eventually, fails, noise, settles};
use coverb::{CloseReason, Error, ErrorKind, Payload, PollMode, Status};
use std::time::{Duration, Instant};

tests![
    echo_returns_every_small_size,
    reply_is_built_in_place_at_a_size_of_the_handlers_choosing,
    every_kind_of_payload_arrives_alike,
    status_reaches_the_caller_as_text,
    unknown_id_fails_that_call_alone,
    panic_before_or_after_a_yield_fails_that_call_alone,
    handler_that_does_not_reply_fails_the_call,
    second_reply_is_refused,
    error_of_a_nested_kind_is_not_mistaken_for_the_callers_own,
    sleeping_handlers_overlap_and_sleep_no_less_than_asked,
    slow_call_holds_up_no_other,
    calls_start_in_order_even_past_the_slot_limit,
    notifications_run_in_order_and_survive_a_close,
    threads_share_one_connection,
    every_polling_mode_serves,
    deadline_ends_the_call_and_its_handler,
    call_that_never_left_says_so,
    dropping_cancels_and_detaching_does_not,
    detached_operations_are_bounded,
    calls_cancelled_in_the_queue_do_not_run,
    close_fails_calls_in_flight_and_later_ones,
    operation_keeps_its_connection_open,
    waiting_for_the_end_does_not_keep_a_connection_open,
];

fn echo_returns_every_small_size(net: Net) {
    let (_server, conn) = net.pair(net.server());
    for len in (0..200).chain([1000, 4096]) {
        let request = noise(len as u64, len);
        assert_eq!(conn.call(Net::ECHO, &request).wait().unwrap(), request);
    }
    assert_eq!(conn.transport(), net.0);
    settles(&conn);
}

fn reply_is_built_in_place_at_a_size_of_the_handlers_choosing(net: Net) {
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, |call| {
        let len = 10usize.pow(call.request()[0].into());
        call.reply_with(len, |reply| reply[len / 2..].fill(7))
    }));
    for power in 0..6u8 {
        let len = 10usize.pow(power.into());
        let expected = [vec![0; len / 2], vec![7; len - len / 2]].concat();
        assert_eq!(conn.call(1, &[power]).wait().unwrap(), expected);
    }
}

fn every_kind_of_payload_arrives_alike(net: Net) {
    let (_server, conn) = net.pair(net.server());
    for len in [10, 20_000, 300_000] {
        let bytes = noise(1, len);
        let parts = [&bytes[..3], &[], &bytes[3..]];
        let payloads: [Payload<'_>; 7] = [
            Payload::gather(&parts),
            bytes.clone().into(),
            bytes::Bytes::from(bytes.clone()).into(),
            conn.buffer_from(&bytes).unwrap().into(),
            conn.buffer_from(&bytes).unwrap().freeze().into(),
            coverb::Memory::from(bytes.clone()).into(),
            conn.call(Net::ECHO, &bytes).wait().unwrap().into(),
        ];
        for payload in payloads {
            assert_eq!(conn.call(Net::ECHO, payload).wait().unwrap(), bytes);
        }
    }
}

fn status_reaches_the_caller_as_text(net: Net) {
    let (_server, conn) = net.pair(
        net.server()
            .register_rpc_func(1, |_| Err(Status::new(u32::MAX, "no\nsuch key").into()))
            .register_rpc_func(2, |_| Err(Status::new(1, "é".repeat(5000)).into())),
    );
    let error = fails(conn.call(1, &[]).wait(), ErrorKind::Application, r"no\nsuch key");
    assert_eq!(error.status(), Some(&Status::new(u32::MAX, "no\nsuch key")));
    assert!(error.may_have_run());
    assert_eq!(conn.call(2, &[]).wait().unwrap_err().status().unwrap().message(), "é".repeat(450));
}

fn unknown_id_fails_that_call_alone(net: Net) {
    let (_server, conn) = net.pair(net.server());
    for len in [0, 300_000] {
        let error = fails(conn.call(77, vec![0; len]).wait(), ErrorKind::UnknownRpc, "RPC 77");
        assert!(!error.may_have_run());
    }
    fails(conn.notify(77, &[]).wait(), ErrorKind::UnknownRpc, "RPC 77");
    Net::echoes(&conn);
    settles(&conn);
}

fn panic_before_or_after_a_yield_fails_that_call_alone(net: Net) {
    let server = net
        .server()
        .register_rpc_func(1, |_| panic!("on purpose, before"))
        .register_rpc_func(2, |call| {
            call.yield_now()?;
            panic!("on purpose, after {}", call.id())
        });
    let (_server, conn) = net.pair(server);
    for _ in 0..3 {
        assert!(
            fails(conn.call(1, &[]).wait(), ErrorKind::Handler, "RPC 1 panicked;").may_have_run()
        );
        fails(conn.call(2, &[]).wait(), ErrorKind::Handler, "RPC 2 panicked;");
        Net::echoes(&conn);
    }
}

fn handler_that_does_not_reply_fails_the_call(net: Net) {
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, |_| Ok(())));
    fails(conn.call(1, &[]).wait(), ErrorKind::Handler, "RPC 1 returned without replying");
    Net::echoes(&conn);
}

fn second_reply_is_refused(net: Net) {
    let second = Events::new();
    let sent = second.clone();
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
        call.reply("first")?;
        sent.send(call.reply("second"));
        Ok(())
    }));
    assert_eq!(conn.call(1, &[]).wait().unwrap(), "first");
    fails(second.next(), ErrorKind::InvalidInput, "answered already");
    Net::echoes(&conn);
}

fn error_of_a_nested_kind_is_not_mistaken_for_the_callers_own(net: Net) {
    let (_server, conn) = net
        .pair(net.server().register_rpc_func(1, |call| call.conn().call(5, &[]).wait().map(drop)));
    assert!(fails(conn.call(1, &[]).wait(), ErrorKind::Handler, "RPC 1 failed;").may_have_run());
}

fn sleeping_handlers_overlap_and_sleep_no_less_than_asked(net: Net) {
    let (asleep, all) = (Counter::default(), 200);
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
        asleep.add();
        let thread = std::thread::current().id();
        while asleep.get() < all {
            let start = Instant::now();
            call.sleep(Duration::from_micros(2500))?;
            assert!(start.elapsed() >= Duration::from_micros(2500));
        }
        assert_eq!(std::thread::current().id(), thread);
        call.reply(call.request())
    }));
    let calls: Vec<_> = (0..all).map(|index| conn.call(1, &index.to_le_bytes())).collect();
    for (index, call) in calls.into_iter().enumerate() {
        assert_eq!(call.wait().unwrap(), index.to_le_bytes());
    }
}

/// A server whose RPC 1 waits at the gate, and reports how that ended.
fn gated(net: Net) -> (coverb::ServerBuilder, Gate, Events<Result<(), Error>>) {
    let (gate, endings) = (Gate::new(), Events::new());
    let (own_gate, own_endings) = (gate.clone(), endings.clone());
    let server = net.server().register_rpc_func(1, move |call| {
        let ending = own_gate.pass();
        assert_eq!(call.is_cancelled(), ending.is_err());
        let outcome = ending.as_ref().map_err(|it| Error::new(it.kind(), it.to_string())).copied();
        own_endings.send(ending);
        outcome.and_then(|()| call.reply("late"))
    });
    (server, gate, endings)
}

fn slow_call_holds_up_no_other(net: Net) {
    let (server, gate, _) = gated(net);
    let (_server, conn) = net.pair(server);
    let slow = conn.call(1, &[]);
    (0..100).for_each(|_| Net::echoes(&conn));
    gate.open();
    assert_eq!(slow.wait().unwrap(), "late");
}

fn calls_start_in_order_even_past_the_slot_limit(net: Net) {
    let started = Counter::default();
    let (_server, conn) =
        net.pair(net.server().max_calls_per_connection(3).register_rpc_func(1, move |call| {
            let turn = started.add();
            call.yield_now()?;
            call.reply(&turn.to_le_bytes())
        }));
    let calls: Vec<_> = (0..500).map(|index| conn.call(1, noise(0, index % 7 * 100))).collect();
    assert!(conn.stats().calls_out <= 3);
    for (index, call) in calls.into_iter().enumerate().rev() {
        assert_eq!(call.wait().unwrap(), index.to_le_bytes());
    }
}

fn notifications_run_in_order_and_survive_a_close(net: Net) {
    let seen = Events::new();
    let sent = seen.clone();
    let (_server, conn) =
        net.pair(net.server().max_calls_per_connection(8).register_rpc_func(1, move |call| {
            sent.send(call.request().to_vec());
            call.yield_now()
        }));
    (0..300u32).for_each(|index| conn.notify(1, &index.to_le_bytes()).detach().unwrap());
    conn.notify(1, noise(1, 300_000)).detach().unwrap();
    conn.close().wait().unwrap();
    let (large, small): (Vec<_>, Vec<_>) =
        (0..301).map(|_| seen.next()).partition(|request| request.len() > 4);
    assert!(small.into_iter().eq((0..300u32).map(u32::to_le_bytes)));
    assert!(large == [noise(1, 300_000)]);
}

fn threads_share_one_connection(net: Net) {
    for mode in [PollMode::Adaptive, PollMode::Sleep] {
        let server = net.serve(net.server());
        let conn = net.client().poll_mode(mode).connect(server.local_addr()).unwrap();
        std::thread::scope(|scope| {
            for thread in 0..8 {
                let conn = &conn;
                scope.spawn(move || {
                    for round in 0..Net::scale(1000, 60) as u64 {
                        let request = noise(thread << 32 | round, 40);
                        let call = conn.call(Net::ECHO, &request);
                        let reply = if thread % 4 == 0 {
                            futures_lite::future::block_on(call)
                        } else {
                            call.wait()
                        };
                        assert_eq!(reply.unwrap(), request);
                    }
                });
            }
        });
        settles(&conn);
    }
}

fn every_polling_mode_serves(net: Net) {
    for mode in [PollMode::Adaptive, PollMode::Spin, PollMode::Sleep] {
        let server = net.serve(net.server().poll_mode(mode).register_rpc_func(1, |call| {
            call.sleep(Duration::from_millis(3))?;
            call.reply(&[1])
        }));
        let conn = net.client().poll_mode(mode).connect(server.local_addr()).unwrap();
        for _ in 0..5 {
            assert_eq!(conn.call(1, &[]).wait().unwrap(), [1]);
            Net::echoes(&conn);
        }
    }
}

fn deadline_ends_the_call_and_its_handler(net: Net) {
    let (server, gate, endings) = gated(net);
    let (_server, conn) = net.pair(server);
    // On a slow machine a call can expire before its handler starts.
    for timeout in (0..).map(|attempt| Duration::from_millis(50 << attempt)) {
        let start = Instant::now();
        let error = fails(
            conn.with_timeout(timeout).call(1, &[]).wait(),
            ErrorKind::DeadlineExceeded,
            "deadline",
        );
        assert!(start.elapsed() >= timeout);
        settles(&conn);
        if gate.arrived.get() > 0 {
            assert!(error.may_have_run());
            break;
        }
    }
    assert!(matches!(
        endings.next().unwrap_err().kind(),
        ErrorKind::DeadlineExceeded | ErrorKind::Cancelled
    ));
    Net::echoes(&conn.with_timeout(None));
}

fn call_that_never_left_says_so(net: Net) {
    let (server, gate, _) = gated(net);
    let (_server, conn) = net.pair(server.max_calls_per_connection(1));
    let holder = conn.call(1, &[]);
    for timeout in [Duration::ZERO, Duration::from_millis(20)] {
        let error = fails(
            conn.with_timeout(timeout).call(1, &[]).wait(),
            ErrorKind::DeadlineExceeded,
            "deadline",
        );
        assert!(!error.may_have_run());
    }
    gate.open();
    holder.wait().unwrap();
    Net::echoes(&conn);
    assert_eq!(gate.arrived.get(), 1);
}

fn dropping_cancels_and_detaching_does_not(net: Net) {
    let (server, gate, endings) = gated(net);
    let (_server, conn) = net.pair(server);
    let (dropped, mut cancelled) = (conn.call(1, &[]), conn.call(1, &[]));
    conn.call(1, &[]).detach().unwrap();
    gate.arrived.reaches(3);
    drop(dropped);
    cancelled.cancel();
    assert!(fails(cancelled.wait(), ErrorKind::Cancelled, "cancelled").may_have_run());
    (0..2).for_each(|_| drop(fails(endings.next(), ErrorKind::Cancelled, "the caller's call")));
    gate.open();
    endings.next().unwrap();
    settles(&conn);
}

fn detached_operations_are_bounded(net: Net) {
    let (server, gate, _) = gated(net);
    let (_server, conn) = net.pair(server.max_calls_per_connection(1));
    (0..4096).for_each(|_| conn.call(1, &[]).detach().unwrap());
    assert!(
        !fails(conn.call(1, &[]).detach(), ErrorKind::Overloaded, "4096 detached").may_have_run()
    );
    gate.arrived.reaches(1);
}

fn calls_cancelled_in_the_queue_do_not_run(net: Net) {
    let (gate, ran) = (Gate::new(), Counter::default());
    let (own_gate, own_ran) = (gate.clone(), ran.clone());
    let server = net.server().receive_queue_depth(14).register_rpc_func(1, move |call| {
        own_gate.hog();
        call.reply(&[])
    });
    let server =
        net.serve(server.register_rpc_func(2, move |call| call.reply(&[own_ran.add() as u8])));
    let conn = net.connect(&server);
    // Both arrive together, and the second expires behind the first.
    let (hog, late) = conn.batch(|batch| {
        (batch.call(1, &[]), batch.with_timeout(Duration::from_millis(30)).call(2, &[]))
    });
    fails(late.wait(), ErrorKind::DeadlineExceeded, "deadline");
    gate.arrived.reaches(1);
    let expired = Instant::now() + Duration::from_millis(60);
    eventually("the server's own deadline has passed", || Instant::now() > expired);
    gate.open();
    hog.wait().unwrap();
    settles(&conn);
    assert_eq!(ran.get(), 0);
}

fn close_fails_calls_in_flight_and_later_ones(net: Net) {
    let (server, gate, endings) = gated(net);
    let (_server, conn) = net.pair(server);
    let call = conn.call(1, &[]);
    gate.arrived.reaches(1);
    conn.clone().close().wait().unwrap();
    assert!(fails(call.wait(), ErrorKind::Closed, "closed by this side").may_have_run());
    let error = fails(conn.call(1, &[]).wait(), ErrorKind::Closed, "closed by this side");
    assert!(!error.may_have_run() && error.close_reason() == Some(&CloseReason::Local));
    fails(endings.next(), ErrorKind::Cancelled, "cancelled");
    conn.close().wait().unwrap();
    assert_eq!(conn.closed().wait().unwrap(), CloseReason::Local);
}

fn operation_keeps_its_connection_open(net: Net) {
    let (server, gate, _) = gated(net);
    let server = net.serve(server);
    let call = net.connect(&server).call(1, &[]);
    gate.arrived.reaches(1);
    let other_end = server.handle().connections().remove(0);
    gate.open();
    assert_eq!(call.wait().unwrap(), "late");
    assert_eq!(other_end.closed().wait().unwrap(), CloseReason::Peer);
}

fn waiting_for_the_end_does_not_keep_a_connection_open(net: Net) {
    let server = net.serve(net.server());
    let closed = net.connect(&server).closed();
    assert_eq!(closed.wait().unwrap(), CloseReason::Local);
}
