//! Closing, cancelling and shutting down wait for what is alive, and for nothing else.

use crate::support::process::shell;
use crate::support::{Counter, Events, Gate, Net, Relay, eventually, fails, noise};
use coverb::{
    Access, Channel, CloseReason, ErrorKind, Executor, Memory, Pool, Rails, TransferList, Transport,
};
use std::io::{Read, Write};
use std::time::Duration;

tests![
    shutdown_runs_the_notifications_that_any_executor_has_accepted,
    shutdown_waits_for_a_transfer_that_is_under_way,
    handler_of_a_delivered_upload_may_outlast_the_timeout,
    handler_that_waits_to_write_ends_when_its_stream_is_dropped,
    goodbye_arrives_behind_the_bytes_of_an_expired_call[Tcp],
    abort_that_outlasts_the_silence_limit_keeps_the_connection[Tcp],
    withdrawal_ends_although_the_wire_is_cut[Rdma, Wire, Alone],
    wait_for_a_buffer_ends_with_its_connection,
    cancelling_through_a_channel_keeps_a_reply_that_has_come,
    hook_of_a_closed_channel_reaches_no_server,
    transfer_over_rails_succeeds_although_its_hook_ends_the_access,
];

const FOR_EVER: Duration = Duration::from_secs(86_400);

fn shutdown_runs_the_notifications_that_any_executor_has_accepted(net: Net) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    for executor in [Executor::thread_pool(2, 64), Executor::tokio(runtime.handle(), 2)] {
        let (gate, server) = (Gate::new(), net.server().drain_timeout(Duration::ZERO));
        let own = gate.clone();
        let (server, conn) =
            net.pair(server.register_rpc_func_on(&executor.unwrap(), 1, move |_| {
                own.hog();
                std::thread::sleep(Duration::from_millis(20));
                Ok(())
            }));
        (0..20).for_each(|_| conn.notify(1, &[]).wait().unwrap());
        server.handle().shutdown();
        conn.closed().wait().unwrap();
        gate.open();
        drop(server);
        assert_eq!(gate.arrived.get(), 20);
    }
}

fn shutdown_waits_for_a_transfer_that_is_under_way(net: Net) {
    let (server, len) = (net.serve(net.server().drain_timeout(FOR_EVER)), 4 << 20);
    let (pages, bytes) = (Memory::alloc(len).unwrap(), noise(1, len));
    server.handle().publish(1, pages.clone(), Access::WRITE).unwrap();
    let conn = match net.0 {
        Transport::Tcp => net.client().connect(Relay::slow(&server, 8e6).address).unwrap(),
        _ => net.connect(&server),
    };
    let region = conn.open_region(1).wait().unwrap();
    let write = conn.write(Memory::from(bytes.clone()), region.at(0));
    server.handle().shutdown();
    write.wait().unwrap();
    assert!(pages.to_vec() == bytes);
}

fn handler_of_a_delivered_upload_may_outlast_the_timeout(net: Net) {
    let (outcomes, timeout) = (Events::new(), Duration::from_millis(300));
    let own = outcomes.clone();
    let server = net.server().timeout(timeout).register_stream_func(1, move |stream| {
        let mut upload = String::new();
        stream.with_timeout(None).read_to_string(&mut upload)?;
        own.send(coverb::sleep(4 * timeout).wait().map(|()| upload));
        Ok(())
    });
    let (_server, conn) = net.pair(server);
    let mut stream = conn.open_stream(1).wait().unwrap();
    stream.write_all(b"orders").unwrap();
    stream.close().wait().unwrap();
    assert_eq!(outcomes.next().unwrap(), "orders");
}

fn handler_that_waits_to_write_ends_when_its_stream_is_dropped(net: Net) {
    let ended = Counter::default();
    let own = ended.clone();
    let server = net.server().timeout(FOR_EVER).register_stream_func(1, move |mut stream| {
        let outcome = std::io::copy(&mut stream.clone(), &mut stream);
        own.add();
        Ok(outcome.map(drop)?)
    });
    let server = net.serve(server);
    let conn = net.client().timeout(FOR_EVER).connect(server.local_addr()).unwrap();
    let mut stream = conn.open_stream(1).wait().unwrap().with_timeout(Duration::from_millis(500));
    stream.write_all(&vec![7; 16 << 20]).unwrap_err();
    drop(stream);
    ended.reaches(1);
}

fn goodbye_arrives_behind_the_bytes_of_an_expired_call(net: Net) {
    let reasons = Events::new();
    let own = reasons.clone();
    let server = net.serve(net.server().on_disconnect(move |_, why| own.send(why.clone())));
    let relay = Relay::slow(&server, 100_000.0);
    let conn = net.client().connect(&relay.address).unwrap();
    let call = conn.with_timeout(Duration::from_millis(400)).call(Net::ECHO, vec![0; 16 << 20]);
    fails(call.wait(), ErrorKind::DeadlineExceeded, "");
    conn.close().wait().unwrap();
    assert_eq!(reasons.next(), CloseReason::Peer);
}

fn abort_that_outlasts_the_silence_limit_keeps_the_connection(net: Net) {
    let (server, len) = (net.serve(net.server()), 2 << 20);
    server.handle().publish(1, Memory::alloc(len).unwrap(), Access::WRITE).unwrap();
    let client = net.client().silence_limit(Duration::from_secs(2));
    let conn = client.connect(Relay::slow(&server, 80_000.0).address).unwrap();
    let (region, list) = (conn.open_region(1).wait().unwrap(), TransferList::new([(0, 0, len)]));
    let hasty = conn.with_timeout(Duration::from_millis(300));
    let transfer = hasty.write_list(Memory::from(vec![7; len]), region, &list.unwrap());
    fails(transfer.wait(), ErrorKind::DeadlineExceeded, "");
    Net::echoes(&conn);
}

fn withdrawal_ends_although_the_wire_is_cut(net: Net) {
    // Soft-RoCE retries for ever with this count, so nothing else would end the wait.
    let address = format!("rdma://{}:0", std::env::var("RDMA_ADDR_B").unwrap());
    let server = net.server().silence_limit(FOR_EVER).listen(address).unwrap();
    let client = net.client().retry_count(7).silence_limit(FOR_EVER).device("rxa");
    let (conn, pages) = (client.connect(server.local_addr()).unwrap(), Memory::alloc(8).unwrap());
    server.handle().publish(1, pages.clone(), Access::WRITE).unwrap();
    let region = conn.open_region(1).wait().unwrap();
    shell("for end in va vb; do tc qdisc replace dev $end root netem loss 100%; done");
    let hasty = conn.with_timeout(Duration::from_secs(5));
    let write = hasty.write(Memory::from(vec![7; 8]), region.at(0));
    let mut withdrawal = server.handle().withdraw(1);
    eventually("the region is withdrawn", || withdrawal.has_ended());
    shell("tc qdisc del dev va root; tc qdisc del dev vb root");
    withdrawal.wait().unwrap();
    write.wait().unwrap_err();
    assert_eq!(pages.to_vec(), [0; 8]);
}

fn wait_for_a_buffer_ends_with_its_connection(net: Net) {
    let (server, pool) = (net.serve(net.server()), Pool::new(1 << 20));
    let _whole = pool.try_alloc(1 << 20).unwrap();
    let conn = net.client().pool(pool).timeout(None).connect(server.local_addr()).unwrap();
    let mut waiting = conn.buffer(4096);
    assert!(!waiting.has_ended());
    conn.close().wait().unwrap();
    fails(waiting.wait(), ErrorKind::Closed, "");
}

fn cancelling_through_a_channel_keeps_a_reply_that_has_come(net: Net) {
    let (server, client) = (net.serve(net.server()), net.client().build().unwrap());
    let channel = Channel::builder(&client, [server.local_addr()]).build().unwrap();
    let conn = channel.connection().wait().unwrap();
    let mut call = channel.call(Net::ECHO, "done");
    // The replies of one handler come in order.
    Net::echoes(&conn);
    call.cancel();
    assert_eq!(call.wait().unwrap(), b"done");
}

fn hook_of_a_closed_channel_reaches_no_server(net: Net) {
    let (server, gate, outcomes) = (net.serve(net.server()), Gate::new(), Events::new());
    let (own_gate, own_outcomes) = (gate.clone(), outcomes.clone());
    let hook = move |conn: &coverb::Connection| {
        own_gate.hog();
        own_outcomes.send(conn.call(Net::ECHO, &[]).wait());
        Ok(())
    };
    let client = net.client().build().unwrap();
    let channel =
        Channel::builder(&client, [server.local_addr()]).on_connect(hook).build().unwrap();
    drop(channel.connection());
    gate.arrived.reaches(1);
    channel.close().wait().unwrap();
    gate.open();
    fails(outcomes.next(), ErrorKind::Closed, "");
}

fn transfer_over_rails_succeeds_although_its_hook_ends_the_access(net: Net) {
    let (server, hooks) = (net.server().recv_threads(2), Events::new());
    let (owner, own) = (server.handle(), hooks.clone());
    let server = server.on_write_imm(move |_, request: u32| {
        own.send(match request % 2 {
            0 => owner.withdraw(u64::from(request)).wait().map(drop),
            _ => owner.take_back(u64::from(request), ..).wait(),
        })
    });
    let server = server.listen_all([net.address(), net.address()]).unwrap();
    let rails = Rails::new(&net.client().build().unwrap(), server.local_addrs()).unwrap();
    let (source, cache) = (Memory::from(noise(1, 1 << 16)), Memory::alloc(1 << 16).unwrap());
    let list = TransferList::pages(0..8, (0..8).rev(), 8192).unwrap();
    for request in 0..Net::scale(200, 20) as u32 {
        let name = u64::from(request);
        server.handle().publish(name, cache.clone(), Access::READ | Access::WRITE).unwrap();
        rails.write_list_with_imm(&source, name, &list, request).wait().unwrap();
        hooks.next().unwrap();
    }
}
