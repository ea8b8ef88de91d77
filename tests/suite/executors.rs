//! Async handlers, other executors, foreign futures and nested calls.

use crate::support::{Counter, Events, Gate, Net, fails, settles};
use coverb::{Connection, ErrorKind, Executor, Responder, Status};
use futures_util::future::{select_ok, try_join_all};
use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

tests![
    shields_of_may_coroutines_stay_apart[Shm],
    async_handlers_yield_fail_and_panic_like_the_others,
    blocking_wait_on_a_receiver_thread_is_an_error,
    plain_handler_on_tokio_runs_after_the_runtime_is_dropped,
    coroutine_waits_for_a_future_that_another_thread_wakes,
    thread_pool_runs_blocking_handlers_and_refuses_when_full,
    may_runs_the_same_closure_and_parks_callers,
    responder_answers_from_a_tokio_task_and_fails_when_dropped,
    client_works_under_tokio,
    nested_calls_fan_out_from_thread_state_on_one_thread,
    nested_calls_inherit_deadline_and_cancellation,
    cycle_of_nested_calls_ends_at_its_deadline,
    local_tasks_run_beside_handlers,
    responder_kept_in_the_context_does_not_keep_the_connection,
    async_handler_that_panics_before_its_future_fails_that_call_alone,
    cancellation_reaches_every_branch_of_a_fan_out,
    handlers_hold_a_yielding_mutex_across_nested_calls,
    backtrace_fits_the_default_stack_and_a_larger_one_can_be_set,
];

fn async_handlers_yield_fail_and_panic_like_the_others(net: Net) {
    let gate = Gate::new();
    let own = gate.clone();
    let (_server, conn) = net.pair(net.server().register_async_rpc_func(1, async move |call| {
        let unsendable = Rc::new(call.request());
        own.opened().await;
        coverb::sleep(Duration::from_micros(10)).await?;
        match *unsendable {
            b"panic" => panic!("on purpose"),
            b"fail" => Err(Status::new(3, "failed").into()),
            request => call.reply(request),
        }
    }));
    let [panics, failing, works] = ["panic", "fail", "work"].map(|request| conn.call(1, request));
    Net::echoes(&conn);
    gate.open();
    fails(panics.wait(), ErrorKind::Handler, "panicked");
    fails(failing.wait(), ErrorKind::Application, "status 3");
    assert_eq!(works.wait().unwrap(), "work");
}

fn blocking_wait_on_a_receiver_thread_is_an_error(net: Net) {
    struct WaitsWhenDropped(Events<coverb::Result<()>>);
    impl Drop for WaitsWhenDropped {
        fn drop(&mut self) {
            self.0.send(coverb::yield_now().wait());
        }
    }
    let outcomes = Events::new();
    let (own, first) = (outcomes.clone(), outcomes.clone());
    let server = net.server().register_async_rpc_func(1, async move |call| {
        first.send(call.yield_now());
        call.reply(&[])
    });
    let (_server, conn) = net.pair(server.register_rpc_func(2, move |_| {
        let _guard = WaitsWhenDropped(own.clone());
        panic!("on purpose")
    }));
    conn.call(1, &[]).wait().unwrap();
    fails(outcomes.next(), ErrorKind::WouldDeadlock, "use .await");
    fails(conn.call(2, &[]).wait(), ErrorKind::Handler, "panicked");
    fails(outcomes.next(), ErrorKind::WouldDeadlock, "unwinds");
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap()
}

fn plain_handler_on_tokio_runs_after_the_runtime_is_dropped(net: Net) {
    let runtime = runtime();
    let tokio = Executor::tokio(runtime.handle(), 4).unwrap();
    let (_server, conn) =
        net.pair(net.server().register_rpc_func_on(&tokio, 1, |it| it.reply("ran")));
    drop(runtime);
    assert_eq!(conn.call(1, &[]).wait().unwrap(), "ran");
}

fn coroutine_waits_for_a_future_that_another_thread_wakes(net: Net) {
    let runtime = runtime();
    let tokio = runtime.handle().clone();
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
        let request = call.request_owned();
        let task = tokio.spawn(async move {
            tokio::time::sleep(Duration::from_millis(2)).await;
            request
        });
        call.reply(coverb::wait(task)?.unwrap())
    }));
    let calls: Vec<_> = (0..50u8).map(|index| conn.call(1, &[index])).collect();
    calls.into_iter().zip(0..).for_each(|(call, index)| assert_eq!(call.wait().unwrap(), [index]));
}

fn thread_pool_runs_blocking_handlers_and_refuses_when_full(net: Net) {
    let (gate, pool) = (Gate::new(), Executor::thread_pool(1, 2).unwrap());
    let own = gate.clone();
    let (_server, conn) = net.pair(net.server().register_rpc_func_on(&pool, 1, move |call| {
        own.hog();
        call.sleep(Duration::from_micros(10))?;
        fails(call.conn().call(5, &[]).wait(), ErrorKind::UnknownRpc, "");
        call.reply(std::thread::current().name().unwrap())
    }));
    let running = conn.call(1, &[]);
    gate.arrived.reaches(1);
    let (queued, cancelled) = (conn.call(1, &[]), conn.call(1, &[]));
    assert!(
        !fails(conn.call(1, &[]).wait(), ErrorKind::Overloaded, "executor is full").may_have_run()
    );
    drop(cancelled);
    Net::echoes(&conn);
    gate.open();
    [running, queued]
        .into_iter()
        .for_each(|call| assert_eq!(call.wait().unwrap(), "coverb-pool-0"));
    settles(&conn);
    assert_eq!(gate.arrived.get(), 2);
}

#[allow(unsafe_code)]
fn may_runs_the_same_closure_and_parks_callers(net: Net) {
    let (gate, endings, callers) = (Gate::new(), Events::new(), 64);
    let (own_gate, own_endings) = (gate.clone(), endings.clone());
    let (_server, conn) =
        net.pair(net.server().register_rpc_func_on(&may_executor(100), 1, move |call| {
            assert!(may::coroutine::is_coroutine());
            may::coroutine::yield_now();
            own_gate.pass().inspect_err(|error| own_endings.send(error.kind()))?;
            call.reply(call.request())
        }));
    let spawn = |index: u8| {
        let (conn, builder) = (conn.clone(), may::coroutine::Builder::new().stack_size(16 << 10));
        // SAFETY: the coroutine keeps no thread-local, and its stack is ample.
        unsafe {
            builder.spawn(move || assert_eq!(conn.call(1, &[index]).wait().unwrap(), [index]))
        }
        .unwrap()
    };
    // More wait at once than `may` has workers, so none can be blocking one.
    let (coroutines, cancelled): (Vec<_>, _) =
        ((0..callers).map(spawn).collect(), conn.call(1, &[]));
    gate.arrived.reaches(usize::from(callers) + 1);
    drop(cancelled);
    assert_eq!(endings.next(), ErrorKind::Cancelled);
    gate.open();
    coroutines.into_iter().for_each(|coroutine| coroutine.join().unwrap());
}

fn responder_answers_from_a_tokio_task_and_fails_when_dropped(net: Net) {
    let runtime = runtime();
    let tokio = runtime.handle().clone();
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
        let (request, responder): (_, Responder) = (call.request()[0], call.responder()?);
        tokio.spawn(async move {
            assert!(responder.deadline().is_some() && !responder.is_cancelled());
            match request {
                0 => responder.reply(vec![5; 200_000]).unwrap(),
                1 => responder.fail(Status::new(9, "later")),
                _ => drop(responder),
            }
        });
        Ok(())
    }));
    assert!(conn.call(1, &[0]).wait().unwrap() == vec![5; 200_000]);
    fails(conn.call(1, &[1]).wait(), ErrorKind::Application, "status 9: later");
    fails(conn.call(1, &[2]).wait(), ErrorKind::Handler, "dropped its responder");
}

fn client_works_under_tokio(net: Net) {
    let (server, client) = (net.serve(net.server()), net.client().build().unwrap());
    runtime().block_on(async {
        let conn = tokio::spawn(client.connect(server.local_addr())).await.unwrap().unwrap();
        let tasks = (0..200u8).map(|index| tokio::spawn(conn.call(Net::ECHO, &[index])));
        let replies = try_join_all(tasks.collect::<Vec<_>>()).await.unwrap();
        assert!(replies.into_iter().map(|reply| reply.unwrap()[0]).eq(0..200));
        conn.close().await.unwrap();
    });
}

fn nested_calls_fan_out_from_thread_state_on_one_thread(net: Net) {
    struct Backends(Vec<Connection>, Rc<Cell<u8>>);
    let stuck = Gate::new();
    let backends = [Some(stuck), None].map(|gate| {
        net.serve(net.server().register_rpc_func(1, move |call| {
            gate.iter().try_for_each(Gate::pass).and(call.reply("first"))
        }))
    });
    let addresses = backends.each_ref().map(|backend| backend.local_addr().clone());
    let client = net
        .client()
        .register_rpc_func(2, |call| call.reply(std::thread::current().name().unwrap()));
    let server = net.server().thread_state(move |_| {
        let connections = addresses.iter().map(|address| client.clone().connect(address));
        Ok(Backends(connections.collect::<coverb::Result<_>>()?, Rc::default()))
    });
    let (_server, conn) = net.pair(server.register_rpc_func(1, |call| {
        let state = call.thread_state::<Backends>()?;
        state.1.set(state.1.get() + 1);
        let all = coverb::wait(try_join_all(state.0.iter().map(|it| it.call(Net::ECHO, "all "))))??;
        let (first, _) = coverb::wait(select_ok(state.0.iter().map(|it| it.call(1, &[]))))??;
        call.reply([&all[0][..], &all[1], &first, &[b'0' + state.1.get()]].concat())
    }));
    assert_eq!(conn.call(1, &[]).wait().unwrap(), "all all first1");
    assert_eq!(conn.call(1, &[]).wait().unwrap(), "all all first2");
    assert_eq!(backends[0].handle().connections()[0].call(2, &[]).wait().unwrap(), "coverb-recv-0");
    let failing = net.server().thread_state::<()>(|_| Err(Status::new(1, "no backend").into()));
    fails(failing.listen(net.address()), ErrorKind::Application, "no backend");
}

fn nested_calls_inherit_deadline_and_cancellation(net: Net) {
    let (gate, seen) = (Gate::new(), Events::new());
    let (own_gate, own_seen) = (gate.clone(), seen.clone());
    let (_backend, nested) = net.pair(net.server().register_rpc_func(1, move |call| {
        let left = call.deadline().unwrap().duration_since(std::time::Instant::now());
        own_seen.send((left, own_gate.pass()));
        Ok(())
    }));
    let (nested, pool) = (nested.with_timeout(None), Executor::thread_pool(1, 1).unwrap());
    let [a, b, c] = [(); 3].map(|()| nested.clone());
    let server = net
        .server()
        .register_rpc_func(0, move |_| a.call(1, &[]).wait().map(drop))
        .register_async_rpc_func(1, async move |_| b.call(1, &[]).await.map(drop))
        .register_rpc_func_on(&pool, 2, move |_| c.call(1, &[]).wait().map(drop));
    let (_server, conn) = net.pair(server);
    for id in 0..3 {
        let call = conn.with_timeout(Duration::from_secs(1000)).call(id, &[]);
        gate.arrived.reaches(id as usize + 1);
        drop(call);
        let (left, ending) = seen.next();
        assert!((900..=1000).contains(&left.as_secs()), "{left:?}");
        fails(ending, ErrorKind::Cancelled, "cancelled");
    }
}

fn cycle_of_nested_calls_ends_at_its_deadline(net: Net) {
    let bounce = |call: &mut coverb::Call<'_>| call.conn().call(1, &[]).wait().map(drop);
    let server = net.serve(net.server().max_calls_per_connection(2).register_rpc_func(1, bounce));
    let conn = net
        .client()
        .max_calls_per_connection(2)
        .register_rpc_func(1, bounce)
        .connect(server.local_addr())
        .unwrap();
    let error = conn.with_timeout(Duration::from_millis(200)).call(1, &[]).wait().unwrap_err();
    assert!(error.to_string().contains("deadline"), "{error:?}");
    settles(&conn);
    Net::echoes(&conn);
}

fn local_tasks_run_beside_handlers(net: Net) {
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, |call| {
        let (responder, local) = (call.responder()?, Rc::new(std::thread::current().id()));
        coverb::spawn_local(std::future::pending())?;
        coverb::spawn_local(async move {
            coverb::yield_now().await.unwrap();
            responder.reply(&[u8::from(*local == std::thread::current().id())]).unwrap();
        })
    }));
    assert_eq!(conn.call(1, &[]).wait().unwrap(), [1]);
    fails(coverb::spawn_local(async {}), ErrorKind::InvalidInput, "receiver thread");
}

fn handlers_hold_a_yielding_mutex_across_nested_calls(net: Net) {
    let ((_backend, nested), holders) = (net.pair(net.server()), Counter::default());
    let (mutex, semaphore) =
        (Arc::new(async_lock::Mutex::new(0u8)), async_lock::Semaphore::new(10));
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
        let _permit = coverb::wait(semaphore.acquire())?;
        let mut count = coverb::wait(mutex.lock())?;
        assert_eq!(holders.add(), usize::from(*count));
        *count = nested.call(Net::ECHO, &[*count + 1]).wait()?[0];
        call.reply(&[*count])
    }));
    let calls: Vec<_> = (0..100).map(|_| conn.call(1, &[])).collect();
    let mut counts: Vec<_> = calls.into_iter().map(|call| call.wait().unwrap()[0]).collect();
    counts.sort_unstable();
    assert!(counts.into_iter().eq(1..=100));
}

fn backtrace_fits_the_default_stack_and_a_larger_one_can_be_set(net: Net) {
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, |call| {
        call.reply(std::backtrace::Backtrace::force_capture().to_string())
    }));
    assert!(
        String::from_utf8_lossy(&conn.call(1, &[]).wait().unwrap()).contains("suite::executors::")
    );
    let (_server, conn) = net.pair(net.server().stack_size(4 << 20).register_rpc_func(1, |call| {
        let large = [call.request()[0]; 1 << 20];
        call.reply(&std::hint::black_box(&large)[1 << 19..][..1])
    }));
    assert_eq!(conn.call(1, &[3]).wait().unwrap(), [3]);
}

fn responder_kept_in_the_context_does_not_keep_the_connection(net: Net) {
    let (server, conn) = net.pair(net.server().max_connections(1).register_rpc_func(1, |call| {
        call.conn().set_context(call.responder()?);
        Ok(())
    }));
    let _unanswered = conn.call(1, &[]);
    Net::echoes(&conn);
    conn.close().wait().unwrap();
    crate::support::eventually("its place is free", || {
        net.client().connect(server.local_addr()).is_ok()
    });
}

fn async_handler_that_panics_before_its_future_fails_that_call_alone(net: Net) {
    let eager = |_: &mut coverb::Call<'_>| -> std::future::Ready<coverb::Result<()>> {
        panic!("on purpose")
    };
    let (_server, conn) = net.pair(net.server().register_async_rpc_func(1, eager));
    fails(conn.call(1, &[]).wait(), ErrorKind::Handler, "panicked");
    Net::echoes(&conn);
}

fn cancellation_reaches_every_branch_of_a_fan_out(net: Net) {
    let started = Counter::default();
    let own = started.clone();
    let (_server, conn) = net.pair(net.server().register_async_rpc_func(1, async move |_| {
        own.add();
        // So many that each gets a waker of its own.
        futures_util::future::join_all((0..100).map(|_| coverb::sleep(Duration::MAX))).await;
        Ok(())
    }));
    let call = conn.with_timeout(None).call(1, &[]);
    started.reaches(1);
    drop(call);
    settles(&conn);
}

#[allow(unsafe_code)]
pub fn may_executor(max_handlers: usize) -> Executor {
    // SAFETY: the suite's handlers keep no thread-local across a wait, and need little stack.
    unsafe { Executor::may(max_handlers) }.unwrap()
}

#[allow(unsafe_code)]
fn shields_of_may_coroutines_stay_apart(net: Net) {
    /// In a process of its own, where no handler has run on `may`.
    fn interleave(net: Net, _: &str) {
        may::config().set_workers(1).set_stack_size(1 << 15);
        let (_server, conn) = net.pair(net.server());
        let start = |_| {
            let conn = conn.clone();
            let work = move || {
                for _ in 0..20 {
                    coverb::shield(|| Net::echoes(&conn));
                    Net::echoes(&conn);
                }
            };
            // SAFETY: the coroutine uses no thread-local, and its stack is ample.
            unsafe { may::coroutine::spawn(work) }
        };
        Vec::from_iter((0..8).map(start)).into_iter().for_each(|it| it.join().unwrap());
    }
    crate::support::process::Process::start(net, interleave, "").succeeds();
}
