//! What is reported as sent arrives, and a close says when something may not have.

use crate::executors::may_executor;
use crate::support::process::Process;
use crate::support::{Counter, Events, Gate, Net, Relay, eventually, fails, noise};
use coverb::{Access, Connection, ErrorKind, Executor, Memory, Stream};
use std::io::Write;
use std::time::Duration;

tests![
    close_delivers_everything_over_a_slow_link[Tcp],
    shutdown_delivers_a_reply_over_a_slow_link[Tcp],
    close_that_cannot_deliver_says_so[Tcp],
    close_waits_for_the_answers_to_detached_calls,
    ends_that_close_together_do_not_wait_for_each_other,
    close_frees_a_handler_that_holds_up_its_notification,
    close_reports_what_was_detached_and_turned_away,
    notification_that_is_turned_away_fails,
    what_was_waited_for_survives_the_senders_exit[Processes],
    notifications_wait_for_a_full_executor,
];

const SILENCE_LIMIT: Duration = Duration::from_millis(500);
/// With [`SLOW`], it takes longer than the silence limit and than a goodbye waits.
const LEN: usize = 600_000;
const SLOW: f64 = 400_000.0;

fn close_delivers_everything_over_a_slow_link(net: Net) {
    let (arrivals, memory) = (Events::new(), Memory::alloc(LEN / 3).unwrap());
    let (notified, streamed) = (arrivals.clone(), arrivals.clone());
    let server = net
        .server()
        .register_rpc_func(1, move |call| {
            notified.send(call.request().len());
            Ok(())
        })
        .register_stream_func(1, move |mut stream| {
            streamed.send(std::io::copy(&mut stream, &mut std::io::sink())? as usize);
            Ok(())
        });
    server.handle().publish(1, memory.clone(), Access::WRITE).unwrap();
    let server = net.serve(server);
    let relay = Relay::slow(&server, SLOW);
    let conn = net.client().silence_limit(2 * SILENCE_LIMIT).connect(&relay.address).unwrap();
    let (remote, mut stream) = (conn.open_region(1).wait().unwrap(), open(&conn));
    let bytes = noise(1, LEN / 3);
    stream.write_all(&bytes).unwrap();
    drop(stream.finish());
    bytes.chunks(8000).for_each(|it| conn.notify(1, it).detach().unwrap());
    conn.write(Memory::from(bytes.clone()), remote.at(0)).detach().unwrap();
    conn.close().wait().unwrap();
    assert!(memory.to_vec() == bytes);
    let count = 1 + bytes.chunks(8000).len();
    assert_eq!((0..count).map(|_| arrivals.next()).sum::<usize>(), 2 * bytes.len());
}

fn open(conn: &Connection) -> Stream {
    conn.open_stream(1).wait().unwrap()
}

fn shutdown_delivers_a_reply_over_a_slow_link(net: Net) {
    let server = net.server().drain_timeout(crate::support::PATIENCE);
    let handle = server.handle();
    let server =
        net.serve(server.register_rpc_func(1, move |call| {
            call.reply(noise(1, LEN)).map(|()| handle.shutdown())
        }));
    let conn = net.client().connect(&Relay::slow(&server, SLOW).address).unwrap();
    assert!(conn.call(1, &[]).wait().unwrap() == noise(1, LEN));
}

fn close_that_cannot_deliver_says_so(net: Net) {
    let server =
        net.serve(net.server().register_stream_func(1, |it| it.post_read(1).wait().map(drop)));
    server.handle().publish(1, Memory::alloc(8).unwrap(), Access::WRITE).unwrap();
    type Send = fn(&Connection, coverb::RemoteAddr, &mut Stream);
    let sends: [Send; _] = [
        |conn, _, _| conn.notify(Net::ECHO, "lost").detach().unwrap(),
        |conn, _, _| drop(conn.notify(Net::ECHO, "lost")),
        |conn, _, _| conn.call(Net::ECHO, "lost").detach().unwrap(),
        |conn, to, _| conn.write(Memory::from(vec![1]), to).detach().unwrap(),
        |_, _, stream| stream.write_all(b"lost").unwrap(),
    ];
    let closes = sends.map(|send| {
        let relay = Relay::new(&server);
        let conn = net.client().silence_limit(SILENCE_LIMIT).connect(&relay.address).unwrap();
        let (remote, mut stream) = (conn.open_region(1).wait().unwrap(), open(&conn));
        relay.swallow_requests();
        send(&conn, remote.at(0), &mut stream);
        (conn.close(), stream)
    });
    for (close, _stream) in closes {
        assert!(fails(close.wait(), ErrorKind::Closed, "did not confirm").may_have_run());
    }
}

fn close_waits_for_the_answers_to_detached_calls(net: Net) {
    let (gate, finished) = (Gate::new(), Counter::default());
    let (held, count) = (gate.clone(), finished.clone());
    let server = net.server().max_calls_per_connection(4).register_rpc_func(1, move |call| {
        held.pass()?;
        call.sleep(Duration::from_millis(1))?;
        count.add();
        Ok(())
    });
    let (_server, conn) = net.pair(server);
    (0..20).for_each(|_| conn.call(1, &[]).detach().unwrap());
    let closing = conn.close();
    gate.arrived.reaches(4);
    gate.open();
    closing.wait().unwrap();
    assert_eq!(finished.get(), 20);
}

fn ends_that_close_together_do_not_wait_for_each_other(net: Net) {
    let (gate, for_ever) = (Gate::new(), Duration::from_secs(86_400));
    let (at_server, at_client) = (gate.clone(), gate.clone());
    let server = net.server().silence_limit(for_ever).timeout(for_ever);
    let server = net.serve(server.register_rpc_func(1, move |_| at_server.pass()));
    let client = net.client().silence_limit(for_ever).timeout(for_ever);
    let client = client.register_rpc_func(1, move |_| at_client.pass());
    let ends =
        [client.connect(server.local_addr()).unwrap(), server.handle().connections()[0].clone()];
    ends.iter().for_each(|end| end.call(1, &[]).detach().unwrap());
    gate.arrived.reaches(2);
    for mut closing in ends.each_ref().map(Connection::close) {
        eventually("it has closed", || closing.has_ended());
        fails(closing.wait(), ErrorKind::Closed, "");
    }
}

fn close_frees_a_handler_that_holds_up_its_notification(net: Net) {
    let gate = Gate::new();
    let held = gate.clone();
    let server = net.server().max_handlers(1);
    let server =
        net.serve(server.register_rpc_func(1, |call| call.conn().call(1, &[]).wait().map(drop)));
    let client = net.client().register_rpc_func(1, move |_| held.pass());
    let conn = client.connect(server.local_addr()).unwrap();
    conn.notify(1, &[]).wait().unwrap();
    gate.arrived.reaches(1);
    conn.notify(Net::ECHO, &[]).detach().unwrap();
    conn.close().wait().unwrap();
}

fn close_reports_what_was_detached_and_turned_away(net: Net) {
    let refuse = net.server().register_rpc_func(1, |_| Err(coverb::Status::new(1, "no").into()));
    let (server, conn) = net.pair(refuse);
    // In a batch it cannot fail before it is detached.
    conn.batch(|batch| batch.notify(404, &[]).detach()).unwrap();
    fails(conn.close().wait(), ErrorKind::Closed, "no handler for RPC 404");
    let conn = net.connect(&server);
    conn.batch(|batch| batch.call(404, &[]).detach()).unwrap();
    fails(conn.close().wait(), ErrorKind::Closed, "no handler for RPC 404");
    let conn = net.connect(&server);
    conn.batch(|batch| batch.call(1, &[]).detach()).unwrap();
    conn.close().wait().unwrap();
}

fn notification_that_is_turned_away_fails(net: Net) {
    let gate = Gate::new();
    let held = gate.clone();
    let (server, conn) = net.pair(net.server().register_rpc_func(1, move |_| held.pass()));
    assert!(!fails(conn.notify(404, &[]).wait(), ErrorKind::UnknownRpc, "404").may_have_run());
    conn.notify(1, &[]).wait().unwrap();
    server.handle().shutdown();
    eventually("the server drains", || conn.call(Net::ECHO, &[]).wait().is_err());
    let late = conn.notify(Net::ECHO, &[]).wait();
    assert!(!fails(late, ErrorKind::ShuttingDown, "shutting down").may_have_run());
    gate.open();
}

fn what_was_waited_for_survives_the_senders_exit(net: Net) {
    const COUNT: u32 = 20;
    fn sender(net: Net, argument: &str) {
        let (way, address) = argument.split_once(' ').unwrap();
        let conn = net.client().connect(address).unwrap();
        let remote = conn.open_region(1).wait().unwrap();
        let from = Memory::from(vec![7; 8]);
        for value in 0..COUNT {
            match way {
                "small" => conn.notify(1, &[0; 100]).wait(),
                "large" => conn.notify(1, vec![0; 100_000]).wait(),
                _ => conn.write_with_imm(from.clone(), remote.at(0), value).wait().map(drop),
            }
            .unwrap();
        }
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
            .unwrap();
    }
    for way in ["small", "large", "immediate"] {
        let (ran, gone) = (Counter::default(), Events::new());
        let (notified, hooked, report) = (ran.clone(), ran.clone(), gone.clone());
        let slowly = |counter: &Counter| {
            std::thread::sleep(Duration::from_millis(1));
            counter.add();
        };
        let server = net
            .server()
            .register_rpc_func(1, move |call| {
                slowly(&notified);
                call.reply(&[])
            })
            .on_write_imm(move |_, _| slowly(&hooked))
            .on_disconnect(move |_, _| report.send(()));
        server
            .handle()
            .publish(1, Memory::alloc(8).unwrap(), Access::READ | Access::WRITE)
            .unwrap();
        let server = net.serve(server);
        let _sender = Process::start(net, sender, &format!("{way} {}", server.local_addr()));
        gone.next();
        drop(server);
        assert_eq!(ran.get(), COUNT as usize, "{way}");
    }
}

fn notifications_wait_for_a_full_executor(net: Net) {
    for executor in [Executor::thread_pool(1, 1).unwrap(), may_executor(1)] {
        let gate = Gate::new();
        let held = gate.clone();
        let server = net.server().max_calls_per_connection(8);
        let (_server, conn) =
            net.pair(server.register_rpc_func_on(&executor, 1, move |_| held.pass()));
        (0..7).for_each(|_| conn.notify(1, &[]).wait().unwrap());
        fails(conn.call(1, &[]).wait(), ErrorKind::Overloaded, "executor is full");
        let rest: Vec<_> = (7..100).map(|_| conn.notify(1, &[])).collect();
        assert!(conn.stats().operations >= 92);
        gate.open();
        rest.into_iter().for_each(|it| it.wait().unwrap());
        conn.close().wait().unwrap();
        gate.arrived.reaches(100);
    }
}
