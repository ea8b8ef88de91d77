//! Every departure of a caller cancels its handler, and the handler can still clean up.

use crate::executors::may_executor;
use crate::support::process::Process;
use crate::support::{Counter, Events, Gate, Net, PATIENCE, eventually, fails};
use coverb::{
    Access, Call, Channel, Connection, ErrorKind, Executor, Memory, Message, Op, ReplySender,
    Result, ServerBuilder, shield, shield_async,
};
use std::any::Any;
use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

tests![
    cleanup_that_starts_between_the_cancellation_and_the_deadline_runs,
    cleanup_runs_after_the_callers_deadline,
    work_that_is_detached_or_shielded_in_time_outlives_the_deadline,
    every_kind_of_handler_is_cancelled_when_its_caller_leaves,
    every_kind_of_handler_is_cancelled_when_its_caller_dies_or_freezes[Processes],
];

const DEADLINE: Duration = Duration::from_millis(50);

/// A caller's cancellation can come just ahead of its deadline.
fn until_past(deadline: Option<Instant>) -> Op<()> {
    coverb::sleep(deadline.unwrap().saturating_duration_since(Instant::now()))
}

fn cleanup_runs_after_the_callers_deadline(net: Net) {
    let (count, reports) = (Memory::alloc(8).unwrap(), Events::new());
    let own = count.clone();
    let backend = net
        .server()
        .register_rpc_func(1, move |call| own.fetch_add(0, 1).and_then(|_| call.reply(&[])));
    backend.handle().publish(1, count.clone(), Access::HOST_ATOMIC).unwrap();
    let (backend, conn) = net.pair(backend);
    let word = conn.open_region(1).wait().unwrap().at(0);
    let channel = Channel::builder(&net.client().build().unwrap(), [backend.local_addr()]);
    let channel = channel.build().unwrap();
    channel.connection().wait().unwrap();
    let start = Arc::new(move || {
        let calls = [conn.call(1, &[]), channel.call(1, &[])];
        (calls, conn.notify(1, &[]), conn.fetch_add(word, 1))
    });
    type Work = ([Op<Message>; 2], Op<()>, Op<u64>);
    async fn finish(([direct, through_channel], notify, add): Work) -> Result<()> {
        direct.await.and(through_channel.await).and(notify.await).and(add.await).map(drop)
    }
    let (start_async, report, report_async) = (start.clone(), reports.clone(), reports.clone());
    let front = net
        .server()
        .register_rpc_func(1, move |call| {
            coverb::wait(pending::<()>()).unwrap_err();
            shield(|| until_past(call.deadline()).wait())?;
            let ([direct, through_channel], notify, add) = start();
            report.send(direct.detach().and(through_channel.detach()));
            report.send(notify.detach().and(add.detach()));
            report.send(shield(|| coverb::wait(finish(start()))?));
            call.yield_now()
        })
        .register_async_rpc_func(2, async move |call| {
            coverb::sleep(PATIENCE).await.unwrap_err();
            shield_async(until_past(call.deadline())).await?;
            report_async.send(shield_async(async { finish(start_async()).await }).await);
            report_async.send(shield_async(finish(start_async())).await);
            report_async.send(finish(start_async()).await);
            coverb::yield_now().await
        });
    let (_front, caller) = net.pair(front);
    for (id, successes) in [(1, 3), (2, 2)] {
        let call = caller.with_timeout(DEADLINE * Net::scale(2, 10) as u32).call(id, &[]);
        assert_eq!(call.wait().unwrap_err().kind(), ErrorKind::DeadlineExceeded);
        (0..successes).for_each(|_| reports.next().unwrap());
    }
    assert!(reports.next().is_err(), "work that is neither detached nor shielded went on");
    eventually("all the cleanup has run", || count.fetch_add(0, 0).unwrap() >= 16);
}

fn work_that_is_detached_or_shielded_in_time_outlives_the_deadline(net: Net) {
    let (gate, reports, finished) = (Gate::new(), Events::new(), Events::new());
    let (held, report, finish) = (gate.clone(), reports.clone(), finished.clone());
    let (backend, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
        finish.send(held.pass().and_then(|()| call.sleep(DEADLINE)));
        call.reply(&[])
    }));
    let channel = Channel::builder(&net.client().build().unwrap(), [backend.local_addr()]);
    let channel = channel.build().unwrap();
    channel.connection().wait().unwrap();
    let front = net.server().register_async_rpc_func(1, async move |_| {
        conn.call(1, &[]).detach().and(channel.call(1, &[]).detach())?;
        let (direct, through_channel) = (conn.call(1, &[]), channel.call(1, &[]));
        let both = futures_lite::future::try_zip(direct, through_channel);
        report.send(shield_async(both).await.map(drop));
        Ok(())
    });
    let (_front, caller) = net.pair(front);
    let call = caller.with_timeout(DEADLINE * Net::scale(4, 20) as u32).call(1, &[]);
    fails(call.wait(), ErrorKind::DeadlineExceeded, "deadline");
    gate.open();
    reports.next().unwrap();
    (0..4).for_each(|_| finished.next().unwrap());
}

fn cleanup_that_starts_between_the_cancellation_and_the_deadline_runs(net: Net) {
    let (gate, reports) = (Gate::new(), Events::new());
    let (held, finish, report) = (gate.clone(), reports.clone(), reports.clone());
    let (_backend, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
        finish.send(held.pass());
        call.reply(&[])
    }));
    let started = Counter::default();
    let start = started.clone();
    let (_front, caller) = net.pair(net.server().register_rpc_func(1, move |call| {
        let deadline = call.deadline();
        start.add();
        coverb::wait(pending::<()>()).unwrap_err();
        let cleanup = conn.call(1, &[]);
        shield(|| until_past(deadline.map(|it| it + DEADLINE)).wait())?;
        report.send(cleanup.detach());
        Ok(())
    }));
    let call = caller.with_timeout(DEADLINE * Net::scale(6, 20) as u32).call(1, &[]);
    started.reaches(1);
    drop(call);
    reports.next().unwrap();
    gate.open();
    reports.next().unwrap();
}

#[coverb::service]
trait Feed {
    fn poll(&self) -> coverb::Result<()>;
    fn watch(&self, out: &ReplySender<u8>) -> coverb::Result<()>;
    async fn watch_async(&self, out: &ReplySender<u8>) -> coverb::Result<()>;
}

/// Handlers that wait for ever, and count their starts and cancellations.
#[derive(Clone, Default)]
struct Parked {
    started: Counter,
    cancelled: Counter,
}

struct CountedDrop(Counter);

impl Drop for CountedDrop {
    fn drop(&mut self) {
        self.0.add();
    }
}

impl Parked {
    const KINDS: usize = 10;

    async fn park(&self) -> Result<()> {
        self.started.add();
        coverb::sleep(Duration::from_secs(86_400)).await.inspect_err(|_| _ = self.cancelled.add())
    }

    fn server(&self, net: Net) -> ServerBuilder {
        let [plain, parked, streamed, handed, foreign] = [(); 5].map(|()| self.clone());
        let plain = move |_: &mut Call<'_>| plain.poll();
        net.server()
            .register_rpc_func(1, plain.clone())
            .register_rpc_func_on(&Executor::thread_pool(1, 1).unwrap(), 2, plain.clone())
            .register_rpc_func_on(&may_executor(8), 3, plain)
            .register_async_rpc_func(4, async move |_| parked.park().await)
            .register_rpc_func(5, move |call| {
                let (responder, handed) = (call.responder()?, handed.clone());
                std::thread::spawn(move || {
                    handed.started.add();
                    eventually("the responder's caller has gone", || responder.is_cancelled());
                    handed.cancelled.add();
                });
                Ok(())
            })
            .register_async_rpc_func(6, async move |_| {
                let _counted = CountedDrop(foreign.cancelled.clone());
                foreign.started.add();
                pending().await
            })
            .register_stream_func(1, move |_stream| streamed.poll())
            .register_service(self.clone().into_service())
    }
}

impl Feed for Parked {
    fn poll(&self) -> Result<()> {
        coverb::wait(self.park())?
    }

    fn watch(&self, _: &ReplySender<u8>) -> Result<()> {
        self.poll()
    }

    async fn watch_async(&self, _: &ReplySender<u8>) -> Result<()> {
        self.park().await
    }
}

/// Starts one handler of each kind. Dropping the result drops what waits for them.
fn start_all(conn: &Connection) -> impl Any {
    let feed = FeedClient::new(conn.clone());
    let streams = (feed.watch().wait(), feed.watch_async().wait(), conn.open_stream(1).wait());
    ([1, 2, 3, 4, 5, 6].map(|id| conn.call(id, &[])), feed.poll(), streams)
}

fn every_kind_of_handler_is_cancelled_when_its_caller_leaves(net: Net) {
    for departure in ["drop", "close", "server's close", "shutdown"] {
        let parked = Parked::default();
        let (server, conn) = net.pair(parked.server(net).drain_timeout(Duration::ZERO));
        let waiting = start_all(&conn);
        parked.started.reaches(Parked::KINDS);
        assert_eq!(parked.cancelled.get(), 0);
        match departure {
            "drop" => drop(waiting),
            "close" => conn.close().wait().unwrap(),
            "server's close" => server.handle().connections()[0].close().wait().unwrap(),
            _ => server.handle().shutdown(),
        }
        eventually(&format!("a {departure} cancels all"), || {
            parked.cancelled.get() == Parked::KINDS
        });
    }
}

fn every_kind_of_handler_is_cancelled_when_its_caller_dies_or_freezes(net: Net) {
    use rustix::process::Signal;
    fn caller(net: Net, address: &str) {
        let conn = net.client().timeout(None).connect(address).unwrap();
        let _waiting = start_all(&conn);
        conn.closed().wait().unwrap();
    }
    for (signal, limit) in [(Signal::KILL, 86_400_000), (Signal::STOP, Net::scale(700, 2500))] {
        let parked = Parked::default();
        let server = parked.server(net).timeout(None);
        let server = net.serve(server.silence_limit(Duration::from_millis(limit as u64)));
        let caller = Process::start(net, caller, &server.local_addr().to_string());
        parked.started.reaches(Parked::KINDS);
        caller.signal(signal);
        parked.cancelled.reaches(Parked::KINDS);
    }
}
