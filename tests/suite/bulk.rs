//! Buffers lent to a call, and the pool that they come from.

use crate::support::{Events, Gate, Net, eventually, fails, noise, settles};
use coverb::{Access, ErrorKind, Memory, Pool, RemoteRegion};
use std::time::Duration;

tests![
    handler_pulls_and_pushes_lent_buffers_which_come_back_uncopied,
    access_ends_with_the_call,
    late_handler_never_touches_a_buffer_that_came_back,
    buffers_come_back_when_lending_fails_or_the_peer_goes,
    buffer_of_an_abandoned_read_is_not_reused_while_the_device_may_write_it,
    exhausted_pool_refuses_or_makes_the_caller_wait,
];

fn handler_pulls_and_pushes_lent_buffers_which_come_back_uncopied(net: Net) {
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, |call| {
        let [input, output] = call.lent() else { panic!("two buffers were lent") };
        let block =
            call.conn().read(call.conn().buffer(input.len()).wait()?, input.at(0)).wait()?;
        call.conn().write(block, output.at(0)).wait()?;
        call.reply(call.request())
    }));
    let bytes = noise(1, 1 << 20).repeat(Net::scale(64, 4));
    let (input, output) =
        (conn.buffer_from(&bytes).unwrap(), conn.buffer(bytes.len()).wait().unwrap());
    let places = [input.as_ptr(), output.as_ptr()];
    let lent = conn
        .call_lending(1, "request", [(input, Access::READ), (output, Access::WRITE)])
        .wait()
        .unwrap();
    assert_eq!(lent.reply, "request");
    assert!(lent.buffers.iter().map(|it| it.as_ptr()).eq(places) && *lent.buffers[1] == bytes);
    assert_eq!(conn.stats().regions, 0);
}

fn access_ends_with_the_call(net: Net) {
    let (server, conn) =
        net.pair(net.server().register_rpc_func(1, |call| call.reply(&call.lent()[0].to_bytes())));
    let lent =
        conn.call_lending(1, &[], [(Memory::alloc(8).unwrap(), Access::WRITE)]).wait().unwrap();
    let (stale, other_end) =
        (RemoteRegion::from_bytes(&lent.reply).unwrap(), server.handle().connections().remove(0));
    fails(
        other_end.write(Memory::from(vec![1; 8]), stale.at(0)).wait(),
        ErrorKind::BadAccess,
        "revoked",
    );
    assert_eq!(lent.buffers[0].to_vec(), [0; 8]);
}

fn late_handler_never_touches_a_buffer_that_came_back(net: Net) {
    for hogs in [false, true] {
        let (gate, writes) = (Gate::new(), Events::new());
        let (own_gate, own_writes) = (gate.clone(), writes.clone());
        let (_server, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
            let (target, conn, writes) =
                (call.lent()[0].at(0), call.conn().clone(), own_writes.clone());
            // A handler that hogs its thread does not even hear that the buffer is wanted back.
            if hogs {
                own_gate.hog()
            } else {
                drop(own_gate.pass())
            }
            let gate = own_gate.clone();
            coverb::spawn_local(async move {
                gate.opened().await;
                writes.send(conn.write(Memory::from(vec![1; 4096]), target).await);
            })
        }));
        let mut call =
            conn.call_lending(1, &[], [(conn.buffer(4096).wait().unwrap(), Access::WRITE)]);
        gate.arrived.reaches(1);
        call.cancel();
        let mut buffer =
            fails(call.wait(), ErrorKind::Cancelled, "cancelled").take_buffers().remove(0);
        buffer.fill(7);
        gate.open();
        assert!(writes.next().is_err() && *buffer == [7; 4096]);
        if !hogs {
            Net::echoes(&conn);
        }
    }
}

fn buffers_come_back_when_lending_fails_or_the_peer_goes(net: Net) {
    let gate = Gate::new();
    let own = gate.clone();
    let (server, conn) = net
        .pair(net.server().drain_timeout(Duration::ZERO).register_rpc_func(1, move |_| own.pass()));
    let lend = |conn: &coverb::Connection, id| {
        conn.call_lending(
            id,
            &[],
            [b"one", b"two"].map(|it| (conn.buffer_from(it).unwrap(), Access::READ)),
        )
    };
    let check = |result, kind| {
        let buffers = fails(result, kind, "").take_buffers();
        assert!(buffers.iter().map(|it| &it[..]).eq([b"one", b"two"]));
    };
    check(lend(&conn, 2).wait(), ErrorKind::UnknownRpc);
    let doomed = lend(&conn, 1);
    gate.arrived.reaches(1);
    check(
        lend(&conn.with_timeout(Duration::from_millis(20)), 1).wait(),
        ErrorKind::DeadlineExceeded,
    );
    server.handle().connections()[0].close().wait().unwrap();
    check(doomed.wait(), ErrorKind::Closed);
    check(lend(&conn, 1).wait(), ErrorKind::Closed);
}

fn buffer_of_an_abandoned_read_is_not_reused_while_the_device_may_write_it(net: Net) {
    let (server, pool) = (net.serve(net.server()), Pool::default());
    server.handle().publish(1, vec![1; 1 << 20].into(), Access::READ).unwrap();
    let conn = net.client().pool(pool.clone()).connect(server.local_addr()).unwrap();
    let remote = conn.open_region(1).wait().unwrap();
    for round in 0..Net::scale(50, 10) as u64 {
        let hasty = conn.with_timeout(Duration::from_micros(1 + 20 * round));
        drop(hasty.read(pool.try_alloc(1 << 20).unwrap(), remote.at(0)).wait());
        let reused = pool.try_alloc(1 << 20).unwrap();
        // Reads complete in order, so the late one has ended when this one has.
        conn.read(pool.try_alloc(1).unwrap(), remote.at(0)).wait().unwrap();
        assert!(*reused == vec![0; 1 << 20]);
    }
    settles(&conn);
    eventually("the pool is unused", || pool.stats().used_bytes == 0);
}

fn exhausted_pool_refuses_or_makes_the_caller_wait(net: Net) {
    let server = net.serve(net.server());
    let conn = net.client().pool(Pool::new(1 << 20)).connect(server.local_addr()).unwrap();
    let all = conn.buffer(1 << 20).wait().unwrap();
    fails(conn.buffer_from(b"x"), ErrorKind::OutOfMemory, "1048576 of its 1048576 are in use");
    fails(conn.buffer(2 << 20).wait(), ErrorKind::OutOfMemory, "2097152 bytes are needed");
    fails(
        conn.with_timeout(Duration::from_millis(5)).buffer(1).wait(),
        ErrorKind::DeadlineExceeded,
        "pool",
    );
    let mut waiting = conn.buffer(100);
    assert!(
        futures_lite::future::block_on(futures_lite::future::poll_once(&mut waiting)).is_none()
    );
    drop(all);
    assert_eq!(*waiting.wait().unwrap(), [0; 100]);
}
