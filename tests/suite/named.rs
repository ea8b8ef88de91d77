//! Regions that a server publishes.

use crate::support::{Net, eventually, fails};
use coverb::{Access, ErrorKind, Memory};
use std::time::Duration;

tests![
    one_memory_serves_many_connections_by_number_or_name,
    client_can_wait_for_a_region_to_appear,
    withdrawal_ends_every_clients_access,
    ended_connection_lets_go_of_the_region,
];

fn one_memory_serves_many_connections_by_number_or_name(net: Net) {
    let (builder, memory) = (net.server().recv_threads(2), Memory::alloc(64).unwrap());
    builder.handle().publish(104, memory.clone(), Access::WRITE).unwrap();
    let server = net.serve(builder);
    server.handle().publish("104", memory.clone(), Access::READ).unwrap();
    fails(
        server.handle().publish(104, memory.clone(), Access::READ),
        ErrorKind::InvalidInput,
        "104 is published already",
    );
    for index in 0..3 {
        let conn = net.connect(&server);
        let (writable, readable) =
            (conn.open_region(104).wait().unwrap(), conn.open_region("104").wait().unwrap());
        assert_eq!(
            (writable, readable.access()),
            (conn.open_region(104).wait().unwrap(), Access::READ)
        );
        conn.write(conn.buffer_from(&[7]).unwrap(), writable.at(index)).wait().unwrap();
        assert_eq!(
            *conn.read(conn.buffer(index + 1).wait().unwrap(), readable.at(0)).wait().unwrap(),
            vec![7; index + 1]
        );
        fails(conn.open_region("a\nb").wait(), ErrorKind::NotFound, r#"no region "a\nb""#);
        fails(conn.open_region("x".repeat(256)).wait(), ErrorKind::InvalidInput, "255");
    }
}

fn client_can_wait_for_a_region_to_appear(net: Net) {
    let (server, conn) = net.pair(net.server());
    let hasty = conn.with_timeout(Duration::from_millis(10));
    fails(
        hasty.wait_for_region("never").wait(),
        ErrorKind::DeadlineExceeded,
        "opening region \"never\"",
    );
    let waiting = conn.wait_for_region("later");
    Net::echoes(&conn);
    server.handle().publish("later", Memory::alloc(24).unwrap(), Access::READ).unwrap();
    assert_eq!(waiting.wait().unwrap().len(), 24);
}

fn withdrawal_ends_every_clients_access(net: Net) {
    let server = net.serve(net.server());
    server.handle().publish(1, Memory::alloc(8).unwrap(), Access::ATOMIC).unwrap();
    let clients = [(); 2]
        .map(|()| net.connect(&server))
        .map(|conn| (conn.open_region(1).wait().unwrap(), conn));
    clients.iter().for_each(|(remote, conn)| drop(conn.fetch_add(remote.at(0), 1).wait()));
    assert_eq!(server.handle().withdraw(1).wait().unwrap().to_vec(), 2u64.to_ne_bytes());
    for (remote, conn) in &clients {
        fails(conn.fetch_add(remote.at(0), 1).wait(), ErrorKind::BadAccess, "revoked");
        fails(conn.open_region(1).wait(), ErrorKind::NotFound, "no region 1");
    }
    fails(server.handle().withdraw(1).wait(), ErrorKind::NotFound, "no region 1");
}

#[allow(unsafe_code)]
fn ended_connection_lets_go_of_the_region(net: Net) {
    let mut words = Box::new([0u64; 512]);
    let (start, alive) = (std::ptr::NonNull::from(&mut *words).cast(), std::sync::Arc::new(()));
    // SAFETY: the box goes along as the owner, and nothing else refers to its contents.
    let memory = unsafe { Memory::from_raw_parts(start, 4096, (words, alive.clone())) };
    let (server, conn) = net.pair(net.server());
    server.handle().publish(1, memory, Access::WRITE).unwrap();
    conn.write(conn.buffer_from(b"raw").unwrap(), conn.open_region(1).wait().unwrap().at(0))
        .wait()
        .unwrap();
    conn.close().wait().unwrap();
    assert_eq!(server.handle().withdraw(1).wait().unwrap().to_vec()[..3], *b"raw");
    eventually("the owner is dropped", || std::sync::Arc::strong_count(&alive) == 1);
}
