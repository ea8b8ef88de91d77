//! Detached work is done, or its loss is reported, on every route.

use crate::support::process::Process;
use crate::support::{Counter, Gate, Net, PATIENCE, eventually, fails, noise};
use coverb::{
    Access, CallOutcome, Channel, ErrorKind, Executor, Intercepted, Memory, Op, Rails, Result,
    Runtime, ServerBuilder, TransferList,
};
use std::io::Read;
use std::process::Stdio;
use std::time::{Duration, Instant};

tests![
    close_reports_calls_that_expired_in_a_queue,
    close_reports_a_lending_call_that_was_turned_away,
    close_of_rails_waits_for_their_transfers,
    close_waits_for_a_handler_that_outlasts_the_silence_limit,
    close_at_any_moment_waits_for_calls_that_an_interceptor_delays,
    call_that_a_handler_detaches_at_its_deadline_runs,
    runtime_reports_what_was_turned_away,
    exit_delivers_what_it_can_and_reports_the_rest[Processes],
    every_route_has_the_same_limit,
    runtime_waits_for_what_is_detached_on_it_and_reports_a_channels_loss,
    dropped_operation_still_cleans_up,
    operation_may_wait_for_the_close_that_waits_for_it,
    call_that_an_interceptor_gives_up_is_lost,
    owner_of_detached_bytes_may_use_the_connection_as_it_goes,
];

const COUNTED: u32 = 1;
const UNKNOWN: u32 = 2;
const HOLD: u32 = 3;

/// Its handler of [`COUNTED`] sleeps for `delay`, and counts the call unless that is cancelled.
fn counting(net: Net, delay: Duration) -> (ServerBuilder, Counter) {
    let ran = Counter::default();
    let own = ran.clone();
    let server = net.server().register_rpc_func(COUNTED, move |call| {
        call.sleep(delay)?;
        call.reply(own.add().to_string())
    });
    (server, ran)
}

fn close_reports_calls_that_expired_in_a_queue(net: Net) {
    let (gate, pool) = (Gate::new(), Executor::thread_pool(1, 64).unwrap());
    let own = gate.clone();
    let (server, conn) = net.pair(net.server().register_rpc_func_on(&pool, HOLD, move |call| {
        own.hog();
        call.reply(&[])
    }));
    let blocker = net.connect(&server).call(HOLD, &[]);
    gate.arrived.reaches(1);
    // On a busy machine a call can expire before it is detached, which `detach` then reports.
    let hasty = conn.with_timeout(Duration::from_millis(300));
    eventually("a call is detached", || hasty.call(HOLD, &[]).detach().is_ok());
    fails(conn.close().wait(), ErrorKind::Closed, "a detached operation failed");
    gate.open();
    blocker.wait().unwrap();
}

fn close_reports_a_lending_call_that_was_turned_away(net: Net) {
    let server = net.serve(net.server());
    let is_reported_by_close = || {
        let conn = net.connect(&server);
        let buffer = conn.buffer(64).wait().unwrap();
        let detached = conn.call_lending(UNKNOWN, &[], [(buffer, Access::READ)]).detach();
        Net::echoes(&conn);
        detached.map(|()| fails(conn.close().wait(), ErrorKind::Closed, "no handler")).is_ok()
    };
    eventually("a call is detached before its refusal comes", is_reported_by_close);
}

fn close_of_rails_waits_for_their_transfers(net: Net) {
    let len = Net::scale(16 << 20, 1 << 20);
    let server = net.server().listen_all([net.address(), net.address()]).unwrap();
    let (cache, bytes) = (Memory::alloc(len).unwrap(), noise(1, len));
    server.handle().publish(1, cache.clone(), Access::WRITE).unwrap();
    let rails = Rails::new(&net.client().build().unwrap(), server.local_addrs()).unwrap();
    let (source, whole) = (Memory::from(bytes.clone()), TransferList::new([(0, 0, len)]).unwrap());
    rails.write_list(&source, 1, &TransferList::new([(0, 0, 8)]).unwrap()).wait().unwrap();
    rails.write_list(&source, 1, &whole).detach().unwrap();
    rails.close().wait().unwrap();
    assert!(cache.to_vec() == bytes);
}

fn close_waits_for_a_handler_that_outlasts_the_silence_limit(net: Net) {
    let limit = Duration::from_millis(Net::scale(1500, 3000) as u64);
    let (server, ran) = counting(net, 2 * limit);
    let server = net.serve(server);
    let conn = net.client().silence_limit(limit).connect(server.local_addr()).unwrap();
    conn.call(COUNTED, &[]).detach().unwrap();
    conn.close().wait().unwrap();
    assert_eq!(ran.get(), 1);
}

fn close_at_any_moment_waits_for_calls_that_an_interceptor_delays(net: Net) {
    async fn paced(call: Intercepted) -> Result<CallOutcome> {
        coverb::sleep(Duration::from_micros(200)).await?;
        Ok(call.proceed().await)
    }
    let (server, ran) = counting(net, Duration::ZERO);
    let (server, client) = (net.serve(server), net.client().intercept(paced).build().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for round in 1..=Net::scale(100, 5) {
        let conn = client.connect(server.local_addr()).wait().unwrap();
        (0..40).for_each(|_| conn.call(COUNTED, &[]).detach().unwrap());
        std::thread::sleep(Duration::from_micros(random.u64(..300)));
        conn.close().wait().unwrap();
        assert_eq!(ran.get(), 40 * round);
    }
}

fn call_that_a_handler_detaches_at_its_deadline_runs(net: Net) {
    let (back, ran) = counting(net, Duration::from_micros(50));
    let ((_back, onward), detached) = (net.pair(back), Counter::default());
    let (own_onward, own_detached) = (onward.clone(), detached.clone());
    let (front, conn) = net.pair(net.server().register_rpc_func(HOLD, move |call| {
        let early = Duration::from_nanos(100 * u64::from(call.request()[0]));
        let until = call.deadline().unwrap() - early;
        while Instant::now() < until {}
        own_onward.call(COUNTED, &[]).detach()?;
        call.reply(own_detached.add().to_string())
    }));
    let hasty = conn.with_timeout(Duration::from_millis(Net::scale(1, 20) as u64));
    let mut random = fastrand::Rng::with_seed(1);
    eventually("enough calls have been detached", || {
        drop(hasty.call(HOLD, &[random.u8(..)]).wait());
        detached.get() >= Net::scale(200, 20)
    });
    drop(front);
    onward.close().wait().unwrap();
    assert_eq!(ran.get(), detached.get());
}

fn runtime_reports_what_was_turned_away(net: Net) {
    let server = net.serve(net.server());
    let address = server.local_addr().clone();
    let ended = Runtime::new().run(move || {
        let conn = net.client().connect(address)?;
        (0..100).try_for_each(|_| conn.notify(UNKNOWN, &[]).detach())
    });
    fails(ended, ErrorKind::Closed, "100 detached operations were lost");
}

fn exit_delivers_what_it_can_and_reports_the_rest(net: Net) {
    const COUNT: usize = 2000;
    fn sender(net: Net, address: &str) {
        let conn = net.client().connect(address).unwrap();
        (0..COUNT).for_each(|_| conn.notify(COUNTED, &[]).detach().unwrap());
        // It must be refused too late for `detach` to say so.
        while conn.notify(UNKNOWN, &[]).detach().is_err() {}
    }
    let (server, ran) = counting(net, Duration::from_millis(5));
    let (server, (mut errors, writer)) = (net.serve(server), std::io::pipe().unwrap());
    let mut command = Process::command(net, sender, &server.local_addr().to_string());
    Process::spawn(command.stderr(Stdio::from(writer))).succeeds();
    let mut report = String::new();
    drop(command);
    errors.read_to_string(&mut report).unwrap();
    assert!(report.starts_with("coverb: a detached operation"), "{report}");
    // If the machine has stalled the exit for long, the report counts more.
    if !report.contains("lost in all") {
        ran.reaches(COUNT);
    }
}

fn every_route_has_the_same_limit(net: Net) {
    let (server, _) = counting(net, 10 * PATIENCE);
    let server = net.serve(server.drain_timeout(Duration::ZERO));
    let client = net.client().build().unwrap();
    let channel = || {
        let channel = Channel::builder(&client, [server.local_addr()]).build().unwrap();
        channel.connection().wait().map(|_| channel).unwrap()
    };
    let (conn, plain, keyed) = (net.connect(&server), channel(), channel().with_key("tenant"));
    let intercepted = net.client().intercept(|call| async { Ok(call.proceed().await) });
    let intercepted = intercepted.connect(server.local_addr()).unwrap();
    let routes: [&dyn Fn() -> Op<_>; 4] = [
        &|| conn.call(COUNTED, &[]),
        &|| intercepted.call(COUNTED, &[]),
        &|| plain.call(COUNTED, &[]),
        &|| keyed.call(COUNTED, &[]),
    ];
    for call in routes {
        (0..4096).for_each(|_| call().detach().unwrap());
        fails(call().detach(), ErrorKind::Overloaded, "4096");
    }
    drop(server);
    for close in [conn.close(), intercepted.close(), plain.close(), keyed.close()] {
        fails(close.wait(), ErrorKind::Closed, "4096 detached operations were lost");
    }
}

fn operation_may_wait_for_the_close_that_waits_for_it(net: Net) {
    let (_server, conn) = net.pair(net.server());
    let own = conn.clone();
    let last_words = Op::new(async move {
        own.call(Net::ECHO, &[]).await?;
        own.close().await
    });
    last_words.detach().unwrap();
    eventually("the connection has ended", || conn.closed().has_ended());
}

fn call_that_an_interceptor_gives_up_is_lost(net: Net) {
    let server = net.server().register_rpc_func(HOLD, |call| call.sleep(PATIENCE));
    let server = net.serve(server);
    let client = net.client().intercept(|call| {
        futures_lite::future::or(async { Ok(call.proceed().await) }, async {
            coverb::sleep(Duration::from_millis(50)).await?;
            Err(coverb::Status::new(504, "too slow").into())
        })
    });
    let conn = client.connect(server.local_addr()).unwrap();
    let outcome = conn.call(HOLD, &[]).detach().and_then(|()| conn.close().wait());
    assert!(outcome.unwrap_err().to_string().contains("too slow"));
}

fn owner_of_detached_bytes_may_use_the_connection_as_it_goes(net: Net) {
    struct Lease(coverb::Connection, Vec<u8>);
    impl AsRef<[u8]> for Lease {
        fn as_ref(&self) -> &[u8] {
            &self.1
        }
    }
    impl Drop for Lease {
        fn drop(&mut self) {
            self.0.notify(COUNTED, &[]).detach().unwrap();
        }
    }
    let (server, released) = counting(net, Duration::ZERO);
    let (_server, conn) = net.pair(server);
    for len in [10, 100_000] {
        let request = bytes::Bytes::from_owner(Lease(conn.clone(), vec![0; len]));
        conn.call(Net::ECHO, request).detach().unwrap();
    }
    released.reaches(2);
}

fn runtime_waits_for_what_is_detached_on_it_and_reports_a_channels_loss(net: Net) {
    let (server, ran) = counting(net, Duration::from_millis(20));
    let server = net.serve(server);
    let address = server.local_addr().clone();
    let main = move || {
        let (conn, detached) = (net.client().connect(&address)?, coverb::DetachedOps::new());
        let steps = async move {
            conn.call(COUNTED, &[]).await?;
            conn.call(COUNTED, &[]).await
        };
        Op::new(async move { detached.track(steps).await }).detach()?;
        Channel::builder(&net.client().build()?, [address]).build()?.call(UNKNOWN, &[]).detach()
    };
    fails(Runtime::new().run(main), ErrorKind::Closed, "no handler");
    assert_eq!(ran.get(), 2);
}

fn dropped_operation_still_cleans_up(net: Net) {
    let (server, ran) = counting(net, Duration::from_millis(20));
    let (_server, conn) = net.pair(server);
    let mut op = Op::new(coverb::shield_async(async move {
        conn.call(COUNTED, &[]).await?;
        conn.call(COUNTED, &[]).await
    }));
    op.has_ended();
    drop(op);
    ran.reaches(2);
}
