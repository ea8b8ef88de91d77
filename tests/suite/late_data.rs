//! After an operation or an access has ended, it touches nothing that the application uses next.

use crate::support::{Counter, Net, fails, published, settles};
use coverb::{Access, Connection, ErrorKind, Memory, Op};
use std::time::Duration;

tests![
    read_that_ended_early_never_lands_on_later_bytes,
    write_that_ended_early_never_sends_later_bytes,
    large_request_that_ended_early_never_carries_later_bytes,
    region_revoked_long_ago_fails_that_operation_alone,
    accesses_that_race_with_a_revocation_fail_alone,
];

const LEN: usize = 200_000;

/// Starts an operation, and drops it, cancels it or lets it time out.
fn end_early<T>(round: usize, conn: &Connection, start: impl FnOnce(&Connection) -> Op<T>) {
    match round % 3 {
        0 => drop(start(conn)),
        1 => {
            let mut op = start(conn);
            op.cancel();
            drop(op.wait());
        }
        _ => drop(start(&conn.with_timeout(Duration::from_micros(round as u64 * 5))).wait()),
    }
}

fn rounds() -> std::ops::Range<usize> {
    0..Net::scale(30, 12)
}

fn read_that_ended_early_never_lands_on_later_bytes(net: Net) {
    let (source, local) =
        (Memory::from([[7; LEN], [1; LEN]].concat()), Memory::alloc(LEN).unwrap());
    let (_server, conn, remote) = published(net, &source, Access::READ);
    let other = Memory::alloc(8).unwrap();
    for round in rounds() {
        end_early(round, &conn, |conn| conn.read(local.clone(), remote.at(0)));
        match round % 2 {
            0 => local.copy_in(0, &[1; LEN]).unwrap(),
            _ => drop(conn.read(local.clone(), remote.at(LEN)).wait().unwrap()),
        }
        // Reads end in order, so nothing is on its way after this one.
        conn.read(other.clone(), remote.at(0)).wait().unwrap();
        assert!(local.to_vec() == [1; LEN], "round {round}");
    }
}

fn write_that_ended_early_never_sends_later_bytes(net: Net) {
    let (target, local) = (Memory::alloc(LEN).unwrap(), Memory::alloc(LEN).unwrap());
    let (_server, conn, remote) = published(net, &target, Access::WRITE);
    for round in rounds() {
        local.copy_in(0, &[1; LEN]).unwrap();
        end_early(round, &conn, |conn| conn.write(local.clone(), remote.at(0)));
        local.copy_in(0, &[9; LEN]).unwrap();
        Net::echoes(&conn);
        assert!(!target.to_vec().contains(&9), "round {round}");
    }
}

fn large_request_that_ended_early_never_carries_later_bytes(net: Net) {
    let (local, mixed) = (Memory::alloc(LEN).unwrap(), Counter::default());
    let report = mixed.clone();
    let (_server, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
        if call.request().contains(&9) {
            report.add();
        }
        call.reply(&[])
    }));
    for round in rounds() {
        local.copy_in(0, &[1; LEN]).unwrap();
        match round % 2 {
            0 => end_early(round, &conn, |conn| conn.call(1, local.clone())),
            _ => end_early(round, &conn, |conn| conn.notify(1, local.clone())),
        }
        local.copy_in(0, &[9; LEN]).unwrap();
        settles(&conn);
        assert_eq!(mixed.get(), 0, "round {round}");
    }
}

fn region_revoked_long_ago_fails_that_operation_alone(net: Net) {
    let memory = Memory::from(vec![0; 8]);
    let (server, conn, first) = published(net, &memory, Access::WRITE);
    server.handle().withdraw(1).wait().unwrap();
    let owner = server.handle().connections().remove(0);
    for _ in 0..11 {
        let expose = |_| owner.expose(memory.clone(), Access::WRITE).unwrap().revoke();
        let revocations: Vec<_> = (0..100).map(expose).collect();
        revocations.into_iter().for_each(|it| drop(it.wait().unwrap()));
    }
    let write = conn.write(conn.buffer_from(b"late").unwrap(), first.at(0));
    assert!(!fails(write.wait(), ErrorKind::BadAccess, "revoked").may_have_run());
    Net::echoes(&conn);
}

fn accesses_that_race_with_a_revocation_fail_alone(net: Net) {
    for memory in [Memory::alloc(LEN).unwrap(), Memory::from(vec![0; LEN])] {
        let (server, conn, remote) = published(net, &memory, Access::READ | Access::WRITE);
        let from = Memory::from(vec![7; LEN]);
        conn.write(from.clone(), remote.at(0)).wait().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                server.handle().withdraw(1).wait().unwrap().copy_in(0, &[1; LEN]).unwrap()
            });
            let writes = std::iter::repeat_with(|| {
                let writes = [(); 4].map(|()| conn.write(from.clone(), remote.at(0)));
                writes.map(Op::wait).into_iter().collect::<coverb::Result<Vec<_>>>()
            });
            fails({ writes }.find(Result::is_err).unwrap(), ErrorKind::BadAccess, "revoked");
        });
        Net::echoes(&conn);
        assert!(memory.to_vec() == [1; LEN]);
    }
}
