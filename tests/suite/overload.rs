//! More work than the server will take.

use crate::support::{Counter, Gate, Net, eventually, fails};
use coverb::{ErrorKind, Pool};
use std::time::Duration;

tests![
    calls_past_the_handler_limit_fail_at_once_and_notifications_wait,
    flood_of_parked_calls_is_bounded_and_all_end,
    greedy_client_does_not_starve_another,
    pipeline_of_hogs_gives_way_between_them,
    client_that_takes_no_replies_is_made_to_wait,
];

fn parking(net: Net) -> (coverb::ServerBuilder, Gate) {
    let gate = Gate::new();
    let own = gate.clone();
    (net.server().register_rpc_func(1, move |call| own.pass().and(call.reply(&[]))), gate)
}

fn calls_past_the_handler_limit_fail_at_once_and_notifications_wait(net: Net) {
    let (server, gate) = parking(net);
    let (server, conn) = net.pair(server.max_handlers(3));
    let parked = [(); 3].map(|()| conn.call(1, &[]));
    assert!(
        !fails(conn.call(1, &[]).wait(), ErrorKind::Overloaded, "limit of handlers").may_have_run()
    );
    fails(net.connect(&server).call(1, &[]).wait(), ErrorKind::Overloaded, "limit of handlers");
    let waiting = conn.notify(1, &[]);
    fails(net.connect(&server).call(1, &[]).wait(), ErrorKind::Overloaded, "limit of handlers");
    assert_eq!(gate.arrived.get(), 3);
    gate.open();
    waiting.wait().unwrap();
    parked.into_iter().for_each(|call| drop(call.wait().unwrap()));
    gate.arrived.reaches(4);
}

fn flood_of_parked_calls_is_bounded_and_all_end(net: Net) {
    let ((server, gate), limit) = (parking(net), Net::scale(16_384, 200));
    let server = if Net::is_guest() { server.max_handlers(limit) } else { server };
    let server = net.serve(server.max_calls_per_connection(65_535));
    let conn = net.connect(&server).with_timeout(None);
    let mut calls: Vec<_> = (0..Net::scale(100_000, 2000)).map(|_| conn.call(1, &[])).collect();
    for call in calls.split_off(limit) {
        assert_eq!(call.wait().unwrap_err().kind(), ErrorKind::Overloaded);
    }
    assert_eq!(gate.arrived.get(), limit);
    gate.open();
    calls.into_iter().for_each(|call| drop(call.wait().unwrap()));
    Net::echoes(&conn);
}

fn greedy_client_does_not_starve_another(net: Net) {
    let (server, gate) = parking(net);
    let (server, greedy) = net.pair(server.max_calls_per_connection(50).max_handlers(60));
    let _flood: Vec<_> = (0..5000).map(|_| greedy.call(1, &[])).collect();
    gate.arrived.reaches(50);
    let modest = net.connect(&server);
    (0..20).for_each(|_| Net::echoes(&modest));
    assert_eq!(gate.arrived.get(), 50);
}

fn client_that_takes_no_replies_is_made_to_wait(net: Net) {
    let (pool, served, gate) = (Pool::default(), Counter::default(), Gate::new());
    let (own_served, own_gate, deaf) = (served.clone(), gate.clone(), Gate::new());
    let own_deaf = deaf.clone();
    let server = net
        .server()
        .pool(pool.clone())
        .message_budget(4 << 20)
        .silence_limit(Duration::from_secs(600));
    let server = net.serve(server.register_rpc_func(1, move |call| {
        own_deaf.hog();
        own_served.add();
        call.reply_with(256 << 10, |_| {})
    }));
    // The client lives on a receiver thread, which then stops reading anything.
    let (client, address) = (net.client(), server.local_addr().clone());
    let (_host, trigger) = net.pair(net.server().register_rpc_func(1, move |call| {
        let conn = client.clone().connect(&address)?;
        let calls: Vec<_> = conn.batch(|batch| (0..30).map(|_| batch.call(1, &[])).collect());
        // With a small queue, the batch may leave only at a later poll.
        while deaf.arrived.get() == 0 {
            call.yield_now()?;
        }
        deaf.open();
        own_gate.hog();
        calls.into_iter().try_for_each(|call| call.wait().map(drop))?;
        call.reply(&[])
    }));
    let all = trigger.call(1, &[]);
    served.reaches(5);
    let other = net.connect(&server);
    (0..20).for_each(|_| Net::echoes(&other));
    assert!(served.get() == 5 && pool.stats().used_bytes == 5 * (256 << 10));
    gate.open();
    all.wait().unwrap();
    eventually("the pool is unused", || pool.stats().used_bytes == 0);
}

fn pipeline_of_hogs_gives_way_between_them(net: Net) {
    let (turns, hogged) = (crate::support::Events::<()>::new(), Counter::default());
    let (own_turns, own_hogged, seen) = (turns.clone(), hogged.clone(), hogged.clone());
    let server = net.server().register_rpc_func(2, move |call| call.reply(&[seen.get() as u8]));
    let (server, greedy) = net.pair(server.register_rpc_func(1, move |call| {
        own_hogged.add();
        own_turns.next();
        // Long enough to show on the kernel's coarse clock.
        std::thread::sleep(Duration::from_millis(25));
        call.reply(&[])
    }));
    let modest = net.connect(&server);
    let mut hogs: Vec<_> = greedy.batch(|batch| (0..12).map(|_| batch.call(1, &[])).collect());
    hogged.reaches(1);
    let other = modest.call(2, &[]);
    turns.send(());
    hogs.remove(0).wait().unwrap();
    (1..12).for_each(|_| turns.send(()));
    assert!(other.wait().unwrap()[0] < 12);
}
