//! Nothing runs twice: an error says that its operation did not run only if that is true of it.

use crate::support::{Counter, Events, Net, Relay, fails};
use coverb::{CallKind, CallOutcome, Channel, Error, ErrorKind, Intercepted, Result};
use std::time::Duration;

tests![
    interceptor_that_fails_after_its_call_does_not_have_it_repeated,
    stream_that_is_cut_while_it_opens_is_not_opened_again[Tcp],
    handler_that_passes_on_a_nested_refusal_has_run,
    call_that_an_interceptor_hands_on_ends_with_its_operation,
];

fn interceptor_that_fails_after_its_call_does_not_have_it_repeated(net: Net) {
    const PAY: u32 = 1;
    const AUDIT: u32 = 2;
    async fn audited(call: Intercepted) -> Result<CallOutcome> {
        let (conn, kind) = (call.conn().clone(), call.kind());
        let outcome = call.proceed().await;
        if kind == CallKind::Call(PAY) {
            conn.call(AUDIT, &[]).await?;
        }
        Ok(outcome)
    }
    let payments = Counter::default();
    let own = payments.clone();
    let server = net.server().register_rpc_func(PAY, move |call| call.reply(own.add().to_string()));
    let server = net.serve(server.register_rpc_func(AUDIT, |_| Err(Error::unavailable("busy"))));
    let client = net.client().intercept(audited).build().unwrap();
    let channel = Channel::builder(&client, [server.local_addr()]).build().unwrap();
    assert!(!channel.call(AUDIT, &[]).wait().unwrap_err().may_have_run());
    assert!(fails(channel.call(PAY, &[]).wait(), ErrorKind::Unavailable, "busy").may_have_run());
    assert_eq!(payments.get(), 1);
}

fn stream_that_is_cut_while_it_opens_is_not_opened_again(net: Net) {
    let runs = Counter::default();
    let own = runs.clone();
    let server = net.serve(net.server().register_stream_func(1, move |_| {
        own.add();
        Ok(())
    }));
    let (relay, client) = (Relay::new(&server), net.client().silence_limit(Duration::from_secs(2)));
    let channel = Channel::builder(&client.build().unwrap(), [&relay.address]).build().unwrap();
    let conn = channel.connection().wait().unwrap();
    relay.swallow_replies();
    let opens = [conn.open_stream(1), channel.open_stream(1)];
    runs.reaches(2);
    // A second attempt would get through.
    channel.set_addresses([server.local_addr()]).unwrap();
    for open in opens {
        assert!(fails(open.wait(), ErrorKind::Closed, "").may_have_run());
    }
    assert_eq!(runs.get(), 2);
}

fn handler_that_passes_on_a_nested_refusal_has_run(net: Net) {
    let backend = net.serve(net.server());
    let broken =
        net.client().intercept(|_| async { Err(Error::unavailable("the circuit is open")) });
    let nested = broken.connect(backend.local_addr()).unwrap();
    let (_server, conn) = net.pair(
        net.server()
            .register_rpc_func(1, move |call| call.reply(nested.call(Net::ECHO, &[]).wait()?)),
    );
    assert!(fails(conn.call(1, &[]).wait(), ErrorKind::Handler, "failed").may_have_run());
}

fn call_that_an_interceptor_hands_on_ends_with_its_operation(net: Net) {
    let (ran, handed_on) = (Counter::default(), Events::new());
    let (count, queue) = (ran.clone(), handed_on.clone());
    let server = net.server().register_rpc_func(1, move |call| call.reply(count.add().to_string()));
    let server = net.serve(server);
    let client = net.client().intercept(move |call| {
        queue.send(call);
        async { Err(Error::new(ErrorKind::Overloaded, "gave up")) }
    });
    let conn = client.connect(server.local_addr()).unwrap();
    assert!(!fails(conn.call(1, &[]).wait(), ErrorKind::Overloaded, "gave up").may_have_run());
    let outcome = coverb::wait(handed_on.next().proceed()).unwrap();
    assert_eq!(outcome.error().map(Error::kind), Some(ErrorKind::Cancelled));
    conn.ping().wait().unwrap();
    assert_eq!(ran.get(), 0);
}
