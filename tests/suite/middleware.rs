//! Interceptors at both ends, and tower's services.

use crate::metadata::pairs;
use crate::support::{Counter, Events, Gate, Net, eventually, fails, settles};
use coverb::tower::{Request, Response, handler};
use coverb::{
    Access, CallKind, CallOutcome, Channel, Error, ErrorKind, Executor, Intercepted, Memory,
    Result, Status,
};
use std::io::Read;
use std::time::Duration;
use tower::{ServiceBuilder, ServiceExt};

tests![
    responder_behind_an_interceptor_does_not_keep_its_connection,
    detached_notification_that_fails_behind_an_interceptor_is_reported_by_close,
    close_waits_for_detached_calls_that_an_interceptor_holds,
    close_reports_a_detached_call_that_never_leaves_its_interceptor,
    one_check_covers_every_kind_of_handler,
    interceptors_nest_and_see_the_method_and_the_outcome,
    waiting_interceptor_holds_up_no_other_call_and_ends_with_its_own,
    failure_of_an_interceptor_keeps_its_text_and_did_not_run,
    client_interceptor_marks_refuses_and_keeps_the_order,
    client_interceptor_waits_within_the_deadline_and_gives_buffers_back,
    tower_services_call_and_serve,
    tower_service_is_not_ready_once_it_has_ended,
    proxy_passes_on_the_metadata_of_a_failure,
];

const BRIEF: Duration = Duration::from_millis(30);

async fn check_token(call: Intercepted) -> Result<CallOutcome> {
    if call.metadata().get_str("token") != Some("good") {
        call.set_reply_metadata("realm", "test").ok();
        return Err(Status::new(401, "who are you?").into());
    }
    Ok(call.proceed().await)
}

fn one_check_covers_every_kind_of_handler(net: Net) {
    let (runs, pool) = (Counter::default(), Executor::thread_pool(1, 4).unwrap());
    let [a, b, c, d] = [(); 4].map(|()| runs.clone());
    let server = (net.server().serve_stats(true).intercept(check_token))
        .register_rpc_func(1, move |call| call.reply(&[a.add() as u8]))
        .register_async_rpc_func(2, async move |call| call.reply(&[b.add() as u8]))
        .register_rpc_func_on(&pool, 3, move |call| call.reply(&[c.add() as u8]))
        .register_stream_func(1, move |_| Ok(_ = d.add()));
    let (server, conn) = net.pair(server);
    server.handle().publish(1, Memory::from(vec![0; 8]), Access::READ).unwrap();
    let all = |conn: &coverb::Connection| {
        [
            conn.call(1, &[]).wait().map(drop),
            conn.notify(1, &[]).wait(),
            conn.call(2, &[]).wait().map(drop),
            conn.call(3, &[]).wait().map(drop),
            conn.open_stream(1).wait().map(|mut it| _ = it.read_to_end(&mut Vec::new()).unwrap()),
            conn.open_region(1).wait().map(drop),
            conn.server_stats().wait().map(drop),
        ]
    };
    for outcome in all(&conn) {
        assert!(!fails(outcome, ErrorKind::Application, "401").may_have_run());
    }
    assert_eq!(conn.call(1, &[]).wait().unwrap_err().metadata().get_str("realm"), Some("test"));
    assert_eq!(runs.get(), 0);
    all(&conn.with_metadata(pairs(&[("token", "good")]))).into_iter().for_each(Result::unwrap);
    assert_eq!(runs.get(), 5);
    let stats = server.handle().stats();
    assert_eq!(
        [
            stats.rpcs[0].calls,
            stats.rpcs[0].errors,
            stats.streams[0].calls,
            stats.streams[0].errors
        ],
        [5, 3, 2, 1]
    );
}

#[coverb::service]
trait Named {
    fn fail(&self, call: &coverb::Call<'_>) -> Result<()>;
}

impl Named for () {
    fn fail(&self, call: &coverb::Call<'_>) -> Result<()> {
        call.set_reply_metadata("path", call.metadata().get("path").unwrap())?;
        Err(Status::new(9, "as asked").into())
    }
}

fn interceptors_nest_and_see_the_method_and_the_outcome(net: Net) {
    let seen = Events::new();
    let marking = |mark: &'static str| {
        let seen = seen.clone();
        move |mut call: Intercepted| {
            let seen = seen.clone();
            async move {
                let path = call.metadata().get_str("path").unwrap_or("").to_owned() + mark;
                call.metadata_mut().insert("path", path)?;
                assert!(
                    matches!(call.kind(), CallKind::Call(_)) && call.method() == Some("Named.fail")
                );
                let outcome = call.proceed().await;
                let code = outcome.error().and_then(Error::status).map(Status::code);
                seen.send((mark, code, outcome.metadata().get_str("path").map(str::to_owned)));
                Ok(outcome)
            }
        }
    };
    let server = net.serve(
        net.server()
            .intercept(marking("c"))
            .intercept(marking("d"))
            .register_service(().into_service()),
    );
    let conn =
        net.client().intercept(marking("a")).intercept(marking("b")).connect(server.local_addr());
    assert!(
        fails(NamedClient::new(conn.unwrap()).fail().wait(), ErrorKind::Application, "as asked")
            .may_have_run()
    );
    let mut marks = String::new();
    for (mark, code, path) in [(); 4].map(|()| seen.next()) {
        assert_eq!((code, path.as_deref()), (Some(9), Some("abcd")));
        marks += mark;
    }
    assert!(marks.find('d') < marks.find('c') && marks.find('b') < marks.find('a'), "{marks}");
}

/// Holds the calls to 1 at `gate`.
fn holding(
    gate: &Gate,
) -> impl Fn(Intercepted) -> futures_lite::future::Boxed<Result<CallOutcome>> + use<> {
    let gate = gate.clone();
    move |call| {
        let gate = gate.clone();
        Box::pin(async move {
            if call.kind() == CallKind::Call(1) {
                gate.arrived.add();
                gate.opened().await;
            }
            Ok(call.proceed().await)
        })
    }
}

fn waiting_interceptor_holds_up_no_other_call_and_ends_with_its_own(net: Net) {
    let (gate, runs) = (Gate::new(), Counter::default());
    let own = runs.clone();
    let server = net.server().intercept(holding(&gate));
    let (server, conn) =
        net.pair(server.register_rpc_func(1, move |call| call.reply(&[own.add() as u8])));
    let (kept, dropped) = (conn.call(1, &[]), conn.call(1, &[]));
    gate.arrived.reaches(2);
    Net::echoes(&conn);
    drop(dropped);
    fails(conn.with_timeout(BRIEF).call(1, &[]).wait(), ErrorKind::DeadlineExceeded, "");
    eventually("one is left", || server.handle().stats().threads[0].live_handlers == 1);
    gate.open();
    assert_eq!(kept.wait().unwrap(), [0]);
    settles(&conn);
    assert_eq!(runs.get(), 1);
}

fn failure_of_an_interceptor_keeps_its_text_and_did_not_run(net: Net) {
    let (_server, conn) =
        net.pair(net.server().intercept(async |call: Intercepted| match call.kind() {
            CallKind::Call(1) => panic!("on purpose: secret"),
            CallKind::Call(2) => Err(Error::new(ErrorKind::Io, "secret")),
            _ => Ok(call.proceed().await),
        }));
    for id in [1, 2] {
        let error = fails(conn.call(id, &[]).wait(), ErrorKind::Handler, "an interceptor");
        assert!(!error.may_have_run() && !error.to_string().contains("secret"), "{error:?}");
    }
    Net::echoes(&conn);
}

fn client_interceptor_marks_refuses_and_keeps_the_order(net: Net) {
    let order = Events::new();
    let report = order.clone();
    let server = net.serve(net.server().intercept(check_token).register_rpc_func(1, move |call| {
        report.send(call.request()[0]);
        call.reply(&[])
    }));
    let client = net.client().intercept(async |mut call: Intercepted| {
        call.metadata_mut().insert("token", "good")?;
        match call.kind() {
            CallKind::Call(2) => Err(Status::new(1, "not that one").into()),
            _ => Ok(call.proceed().await),
        }
    });
    let client = client.build().unwrap();
    let conn = client.connect(server.local_addr()).wait().unwrap();
    let calls: Vec<_> = (0..20).map(|index| conn.call(1, &[index])).collect();
    (0..20).for_each(|index| assert_eq!(order.next(), index));
    calls.into_iter().for_each(|call| drop(call.wait().unwrap()));
    assert!(
        !fails(conn.call(2, &[]).wait(), ErrorKind::Application, "not that one").may_have_run()
    );
    assert!(!fails(conn.call(3, &[]).wait(), ErrorKind::UnknownRpc, "").may_have_run());
    Channel::builder(&client, [server.local_addr()]).build().unwrap().call(1, &[0]).wait().unwrap();
}

fn client_interceptor_waits_within_the_deadline_and_gives_buffers_back(net: Net) {
    let gate = Gate::new();
    let server = net.serve(net.server().register_rpc_func(1, |call| call.reply("done")));
    let conn = net.client().intercept(holding(&gate)).connect(server.local_addr()).unwrap();
    let late = fails(
        conn.with_timeout(BRIEF).call(1, &[]).wait(),
        ErrorKind::DeadlineExceeded,
        "interceptor",
    );
    assert!(!late.may_have_run());
    let mut lending = conn.call_lending(1, &[], [(conn.buffer(8).wait().unwrap(), Access::WRITE)]);
    lending.cancel();
    assert_eq!(fails(lending.wait(), ErrorKind::Cancelled, "").take_buffers().len(), 1);
    let held = conn.call(1, &[]);
    gate.open();
    assert_eq!(held.wait().unwrap(), "done");
}

fn tower_services_call_and_serve(net: Net) {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_time()
        .build()
        .unwrap();
    let service = ServiceBuilder::new()
        .concurrency_limit(2)
        .timeout(Duration::from_secs(60))
        .service_fn(async |request: Request| match &request.body[..] {
            b"refuse" => Err(Status::new(3, "refused")),
            _ => {
                let mut response = Response::from(request.body);
                response.metadata = request.metadata;
                Ok(response)
            }
        });
    let tasks = Executor::tokio(runtime.handle(), 16).unwrap();
    let (back, conn) =
        net.pair(net.server().register_async_rpc_func_on(&tasks, 1, handler(service)));
    let channel =
        Channel::builder(&net.client().build().unwrap(), [back.local_addr()]).build().unwrap();
    let (_proxy, proxied) = net.pair(net.server().register_async_rpc_func(1, handler(channel)));
    for conn in [conn, proxied] {
        let mut request = Request::new(1, "hello");
        request.metadata = pairs(&[("a", "1")]);
        let reply = runtime.block_on(conn.clone().oneshot(request)).unwrap();
        assert!(reply == "hello" && reply.metadata().get("a") == Some(b"1"));
        fails(
            runtime.block_on(conn.oneshot(Request::new(1, "refuse"))),
            ErrorKind::Application,
            "3: refused",
        );
    }
}

fn tower_service_is_not_ready_once_it_has_ended(net: Net) {
    fn ready(service: &mut impl tower::Service<Request, Error = Error>) -> Result<()> {
        futures_lite::future::block_on(service.ready()).map(drop)
    }
    let (server, mut conn) = net.pair(net.server());
    let mut channel = crate::channel::builder(net, [server.local_addr()]).build().unwrap();
    ready(&mut conn).and(ready(&mut channel)).unwrap();
    drop(server);
    conn.closed().wait().unwrap();
    fails(ready(&mut conn), ErrorKind::Closed, "the connection ended");
    ready(&mut channel).unwrap();
    channel.close().wait().unwrap();
    fails(ready(&mut channel), ErrorKind::Closed, "the channel is closed");
}

fn proxy_passes_on_the_metadata_of_a_failure(net: Net) {
    let back = net.serve(net.server().register_rpc_func(1, |call| {
        call.set_reply_metadata("retry-after", "3")?;
        Err(match call.request() {
            b"status" => Status::new(429, "slow down").into(),
            b"unavailable" => Error::unavailable("busy"),
            _ => Error::new(ErrorKind::Io, "broken"),
        })
    }));
    let channel = crate::channel::builder(net, [back.local_addr()]).build().unwrap();
    let (_proxy, conn) = net.pair(net.server().register_async_rpc_func(1, handler(channel)));
    for request in ["status", "unavailable", "other"] {
        let error = conn.call(1, request).wait().unwrap_err();
        assert_eq!(error.metadata().get_str("retry-after"), Some("3"), "{error:?}");
    }
}

fn close_waits_for_detached_calls_that_an_interceptor_holds(net: Net) {
    for refuses in [false, true] {
        let (ran, (opener, opened)) = (Counter::default(), async_channel::bounded::<()>(1));
        let count = ran.clone();
        let server = net.serve(net.server().register_rpc_func(1, move |call| {
            count.add();
            call.reply(&[])
        }));
        let client = net.client().intercept(move |call| {
            let opened = opened.clone();
            async move {
                let _ = opened.recv().await;
                match refuses {
                    true => Err(Status::new(1, "no token").into()),
                    false => Ok(coverb::shield_async(call.proceed()).await),
                }
            }
        });
        let conn = client.connect(server.local_addr()).unwrap();
        conn.call(1, &[]).detach().and(conn.notify(1, &[]).detach()).unwrap();
        let closing = conn.close();
        fails(conn.call(1, &[]).detach(), ErrorKind::Closed, "after a close");
        drop(opener);
        if refuses {
            fails(closing.wait(), ErrorKind::Closed, "no token");
        } else {
            closing.wait().unwrap();
            ran.reaches(2);
        }
    }
}

fn close_reports_a_detached_call_that_never_leaves_its_interceptor(net: Net) {
    for peer_leaves in [false, true] {
        let timeout = (!peer_leaves).then_some(Duration::from_secs(1));
        let server = net.serve(net.server());
        let client = net.client().intercept(|_| std::future::pending());
        let conn = client.connect(server.local_addr()).unwrap().with_timeout(timeout);
        conn.call(Net::ECHO, &[]).detach().unwrap();
        let closing = conn.close();
        let _server = (!peer_leaves).then_some(server);
        fails(closing.wait(), ErrorKind::Closed, "in an interceptor");
    }
}

fn detached_notification_that_fails_behind_an_interceptor_is_reported_by_close(net: Net) {
    let server = net.serve(net.server());
    let client = net.client().intercept(|call| async { Ok(call.proceed().await) });
    let conn = client.connect(server.local_addr()).unwrap();
    if conn.notify(404, &[]).detach().is_ok() {
        fails(conn.close().wait(), ErrorKind::Closed, "a detached operation failed");
    }
}

fn responder_behind_an_interceptor_does_not_keep_its_connection(net: Net) {
    struct Kept(#[expect(dead_code, reason = "it is only held")] coverb::Responder, Counter);
    impl Drop for Kept {
        fn drop(&mut self) {
            self.1.add();
        }
    }
    let (kept, dropped) = (Counter::default(), Counter::default());
    let (own_kept, own_dropped) = (kept.clone(), dropped.clone());
    let server = net.server().intercept(|call| async { Ok(call.proceed().await) });
    let (_server, conn) = net.pair(server.register_rpc_func(1, move |call| {
        call.conn().set_context(Kept(call.responder()?, own_dropped.clone()));
        own_kept.add();
        call.conn().close().detach()
    }));
    let call = conn.call(1, &[]);
    kept.reaches(1);
    assert_eq!(call.wait().unwrap_err().kind(), ErrorKind::Closed);
    dropped.reaches(1);
}
