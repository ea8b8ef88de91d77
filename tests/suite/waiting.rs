//! Waiting costs nothing, misses no wake-up and starves nothing.
//!
//! No deadline or heartbeat falls into these tests, so no timer covers up a lost wake-up.

use crate::support::process::Process;
use crate::support::{Counter, Events, Gate, Net};
use coverb::{
    Access, Channel, Client, Connection, Memory, PollMode, Rails, Server, ServerBuilder, Stream,
    TransferList,
};
use rustix::time::{ClockId, clock_gettime};
use std::pin::Pin;
use std::sync::OnceLock;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

tests![
    reply_does_not_wait_for_a_round_of_slow_handlers,
    tasks_of_one_thread_keep_their_calls_in_flight_together,
    tasks_that_only_wait_use_no_processor,
    future_that_is_set_aside_stalls_no_other_task,
    reply_wakes_a_task_that_has_just_opened_a_region,
    task_that_keeps_calling_lets_tokio_look_at_its_events,
    interceptor_of_rails_may_use_the_callers_tokio_runtime,
    subscriber_may_use_the_connection_that_logs,
    blocked_receiver_thread_is_logged_while_it_is_blocked[Shm],
];

const FOR_EVER: Duration = Duration::from_secs(86_400);
/// Its request is the milliseconds until it answers, or empty for never.
const SLEEP: u32 = 1;

fn untimed(net: Net, server: ServerBuilder, mode: PollMode) -> (Server, Client, Connection) {
    let server = server.silence_limit(FOR_EVER).timeout(FOR_EVER).drain_timeout(Duration::ZERO);
    let server = net.serve(server.register_rpc_func(SLEEP, |call| {
        call.sleep(
            call.request().first().map_or(FOR_EVER, |&it| Duration::from_millis(it.into())),
        )?;
        call.reply(&[])
    }));
    let client = net.client().silence_limit(FOR_EVER).timeout(None).poll_mode(mode);
    let client = client.build().unwrap();
    let conn = client.connect(server.local_addr()).wait().unwrap();
    (server, client, conn)
}

fn one_thread() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap()
}

fn processor_time(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap()
}

fn tasks_that_only_wait_use_no_processor(net: Net) {
    fn measure(net: Net, _: &str) {
        let idle = |stream: Stream| stream.conn().shutting_down().wait();
        let server = net.server().register_stream_func(1, idle);
        let (server, client, conn) = untimed(net, server, PollMode::Adaptive);
        let other = client.connect(server.local_addr()).wait().unwrap();
        let channel = Channel::builder(&client, [server.local_addr()]).build().unwrap();
        let [mut read, mut written] = [(); 2].map(|()| conn.open_stream(1).wait().unwrap());
        let never = |conn: &Connection| conn.call(SLEEP, &[]);
        let waits: [Pin<Box<dyn Future<Output = ()>>>; 6] = [
            Box::pin(async { drop(tokio::join!(never(&conn), never(&conn))) }),
            Box::pin(async { drop(tokio::join!(never(&conn), never(&other))) }),
            Box::pin(async {
                drop(tokio::join!(channel.call(SLEEP, &[]), channel.call(SLEEP, &[])))
            }),
            Box::pin(async {
                tokio::select! { _ = never(&conn) => {}, _ = conn.closed() => {} }
            }),
            Box::pin(async { drop(read.read_u8().await) }),
            Box::pin(async { drop(AsyncWriteExt::write_all(&mut written, &[0; 1 << 20]).await) }),
        ];
        let (runtime, period) = (one_thread(), Duration::from_millis(Net::scale(200, 500) as u64));
        for (index, mut wait) in waits.into_iter().enumerate() {
            let mut use_in_a_period = || {
                let before = processor_time(ClockId::ProcessCPUTime);
                runtime
                    .block_on(async { tokio::time::timeout(period, &mut wait).await })
                    .unwrap_err();
                processor_time(ClockId::ProcessCPUTime) - before
            };
            // The first period also pays for starting the wait.
            let used = [use_in_a_period(), use_in_a_period()][1];
            assert!(used < period / 10, "wait {index} used {used:?} in {period:?}");
        }
    }
    Process::start(net, measure, "").succeeds();
}

fn future_that_is_set_aside_stalls_no_other_task(net: Net) {
    let (_server, _client, conn) = untimed(net, net.server(), PollMode::Adaptive);
    let mut random = fastrand::Rng::with_seed(1);
    one_thread().block_on(async {
        let mut kept = Vec::new();
        for _ in 0..Net::scale(100, 20) {
            let (own, delay) = (conn.clone(), random.u8(..3));
            let other = tokio::spawn(async move { own.call(SLEEP, &[delay]).await });
            let mut loser = conn.call(SLEEP, &[]);
            for _ in 0..random.u8(1..4) {
                assert!(futures_lite::future::poll_once(&mut loser).await.is_none());
            }
            kept.push(loser);
            other.await.unwrap().unwrap();
        }
    });
}

fn reply_wakes_a_task_that_has_just_opened_a_region(net: Net) {
    let (server, _client, conn) = untimed(net, net.server(), PollMode::Adaptive);
    let (cache, source) = (Memory::alloc(1 << 20).unwrap(), Memory::from(vec![7; 64]));
    let (runtime, mut random) = (one_thread(), fastrand::Rng::with_seed(1));
    for name in 0..Net::scale(100, 20) as u64 {
        server.handle().publish(name, cache.clone(), Access::READ | Access::WRITE).unwrap();
        std::thread::sleep(Duration::from_millis(random.u64(..10)));
        runtime.block_on(async {
            let region = conn.open_region(name).await.unwrap();
            conn.write(source.clone(), region.at(0)).await.unwrap();
            conn.call(SLEEP, &[3]).await.unwrap();
        });
        server.handle().withdraw(name).wait().unwrap();
    }
}

fn task_that_keeps_calling_lets_tokio_look_at_its_events(net: Net) {
    // The task never sleeps, and tokio looks at its timers and sockets only when it is made to.
    let (_server, _client, conn) = untimed(net, net.server(), PollMode::Spin);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let (runtime, fired) = (runtime.enable_time().event_interval(u32::MAX), Counter::default());
    let runtime = runtime.build().unwrap();
    let own = fired.clone();
    runtime.spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_millis(1)).await;
            own.add();
        }
    });
    // Each pause makes the timer due. After one that follows the call, its reply is mostly there.
    for pauses in [[1, 0], [0, 1]].map(|it| it.map(Duration::from_millis)) {
        let (conn, before) = (conn.clone(), fired.get());
        let calls = runtime.spawn(async move {
            for _ in 0..600 {
                std::thread::sleep(pauses[0]);
                let call = conn.call(Net::ECHO, &[]);
                std::thread::sleep(pauses[1]);
                call.await.unwrap();
            }
        });
        runtime.block_on(calls).unwrap();
        let times = fired.get() - before;
        assert!(times >= 6, "with {pauses:?} the timer fired {times} times");
    }
}

fn interceptor_of_rails_may_use_the_callers_tokio_runtime(net: Net) {
    let (server, cache) = (net.serve(net.server()), Memory::alloc(8).unwrap());
    server.handle().publish(1, cache.clone(), Access::WRITE).unwrap();
    let client = net.client().intercept(|call| async {
        tokio::time::sleep(Duration::from_millis(1)).await;
        Ok(call.proceed().await)
    });
    one_thread().block_on(async {
        let rails = Rails::new(&client.build().unwrap(), server.local_addrs()).unwrap();
        let list = TransferList::new([(0, 0, 8)]).unwrap();
        rails.write_list(&Memory::from(vec![7; 8]), 1, &list).await.unwrap();
    });
    assert_eq!(cache.to_vec(), [7; 8]);
}

/// Gives each warning of the process to `take`.
fn on_warnings(take: impl Fn(String) + Clone + Send + Sync + 'static) {
    struct Lines<F>(F);
    impl<F: Fn(String)> std::io::Write for Lines<F> {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            self.0(String::from_utf8_lossy(line).into());
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    log.with_writer(move || Lines(take.clone())).init();
}

fn subscriber_may_use_the_connection_that_logs(net: Net) {
    fn ship(net: Net, _: &str) {
        static CONN: OnceLock<Connection> = OnceLock::new();
        on_warnings(|line| drop(CONN.get().map(|conn| conn.notify(1, line).detach())));
        let shipped = Events::new();
        let own = shipped.clone();
        let (_server, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
            own.send(String::from_utf8_lossy(call.request()).into_owned());
            Ok(())
        }));
        CONN.set(conn.clone()).unwrap();
        while conn.notify(2, "no such handler").detach().is_err() {}
        while !shipped.next().contains("a detached operation failed") {}
        conn.close().wait().unwrap_err();
    }
    Process::start(net, ship, "").succeeds();
}

fn blocked_receiver_thread_is_logged_while_it_is_blocked(net: Net) {
    fn block(net: Net, _: &str) {
        let (lines, gate) = (Events::new(), Gate::new());
        let (own_lines, own_gate) = (lines.clone(), gate.clone());
        on_warnings(move |line| own_lines.send(line));
        let (_server, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
            own_gate.hog();
            call.reply(&[])
        }));
        let call = conn.call(1, &[]);
        while !lines.next().contains("has blocked the thread") {}
        gate.open();
        call.wait().unwrap();
    }
    Process::start(net, block, "").succeeds();
}

/// A task whose calls end at once must not keep the thread to itself, with one call in flight.
fn tasks_of_one_thread_keep_their_calls_in_flight_together(net: Net) {
    const TASKS: usize = 32;
    let (_server, conn) = net.pair(net.server());
    let (calls, beside_others) = (Net::scale(2000, 20), Counter::default());
    let task = |conn: coverb::Connection, beside_others: Counter| async move {
        for _ in 0..calls {
            let call = conn.call(Net::ECHO, &[]);
            (conn.stats().operations > 1).then(|| beside_others.add());
            call.await.unwrap();
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let tasks = [(); TASKS].map(|()| runtime.spawn(task(conn.clone(), beside_others.clone())));
    tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
    assert!(beside_others.get() > TASKS * calls / 2, "{}", beside_others.get());
}

fn reply_does_not_wait_for_a_round_of_slow_handlers(net: Net) {
    let (start, last, resumed) = (Gate::new(), Gate::new(), Counter::default());
    let (own_start, own_last) = (start.clone(), last.clone());
    let server = net.server().silence_limit(FOR_EVER).register_rpc_func(1, move |call| {
        own_start.pass()?;
        match resumed.add() {
            ..3 => std::thread::sleep(Duration::from_millis(20)),
            _ => own_last.hog(),
        }
        call.reply(&[])
    });
    let server = net.serve(server);
    let conn = net.client().silence_limit(FOR_EVER).connect(server.local_addr()).unwrap();
    let mut calls = [(); 4].map(|()| conn.call(1, &[]));
    start.arrived.reaches(4);
    start.open();
    crate::support::eventually("a reply has come", || calls.iter_mut().any(|it| it.has_ended()));
    last.open();
    calls.into_iter().for_each(|call| drop(call.wait().unwrap()));
}
