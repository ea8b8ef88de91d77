//! A mapped file that shrinks, or whose file system is full, fails what touches it and nothing else.

use crate::support::{Net, fails, published};
use coverb::{Access, ErrorKind, Memory, Result, Transport};
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;
use std::process::Command;

tests![
    copies_fail_once_the_file_has_shrunk[Shm],
    shrunk_file_is_never_sent,
    damaged_mapping_is_neither_exposed_nor_read_into,
    served_accesses_to_a_shrunk_file_fail_alone[Shm, Tcp],
    writes_fail_when_the_file_system_is_full[Rdma, Guest],
];

/// A writable mapping of `len` bytes, whose file has none any more.
fn shrunk(len: usize) -> Memory {
    let file = File::from(memfd_create("shrinks", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len as u64).unwrap();
    let memory = Memory::map_file_mut(&file).unwrap();
    file.set_len(0).unwrap();
    memory
}

#[track_caller]
fn is_damaged<T: std::fmt::Debug>(result: Result<T>) {
    fails(result, ErrorKind::Io, "the mapped file has shrunk");
}

fn copies_fail_once_the_file_has_shrunk(_: Net) {
    let copies: [fn(&Memory) -> Result<()>; _] = [
        |memory| memory.copy_out(0, &mut [0; 5000]),
        |memory| memory.copy_in(0, &[0; 5000]),
        |memory| memory.copy_within(..100, 5000),
        |memory| memory.fetch_add(0, 0).map(drop),
        |memory| memory.compare_swap(0, 0, 1).map(drop),
    ];
    for first in copies {
        let memory = shrunk(8192);
        is_damaged(first(&memory));
        copies.iter().for_each(|later| is_damaged(later(&memory)));
    }
}

fn shrunk_file_is_never_sent(net: Net) {
    const LEN: usize = 200_000;
    let server = net
        .server()
        .register_rpc_func(1, |call| call.reply(shrunk(call.request().len())))
        .register_stream_func(1, |stream| stream.post_read(1).wait().map(drop));
    let (server, conn) = net.pair(server);
    let targets = [Memory::alloc(LEN).unwrap(), Memory::from(vec![0; LEN])];
    let stream = conn.open_stream(1).wait().unwrap();
    for (name, target) in (0..).zip(targets) {
        target.copy_in(0, &[7; LEN]).unwrap();
        server.handle().publish(name, target.clone(), Access::READ | Access::WRITE).unwrap();
        let remote = conn.open_region(name).wait().unwrap();
        for len in [10, 20_000, LEN] {
            is_damaged(conn.write(shrunk(len), remote.at(0)).wait());
            is_damaged(conn.call(Net::ECHO, shrunk(len)).wait());
            is_damaged(conn.notify(Net::ECHO, shrunk(len)).wait());
            is_damaged(conn.call_lending::<Memory>(Net::ECHO, shrunk(len), []).wait());
            is_damaged(stream.post_write(shrunk(len)).wait());
            fails(conn.call(1, vec![0; len]).wait(), ErrorKind::Handler, "");
        }
        Net::echoes(&conn);
        assert!(target.to_vec() == [7; LEN]);
    }
}

fn damaged_mapping_is_neither_exposed_nor_read_into(net: Net) {
    let (server, conn, remote) = published(net, &Memory::alloc(8).unwrap(), Access::READ);
    let damaged = shrunk(8);
    is_damaged(damaged.copy_out(0, &mut [0]));
    is_damaged(conn.expose(damaged.clone(), Access::READ));
    is_damaged(conn.read(damaged.clone(), remote.at(0)).wait());
    is_damaged(server.handle().publish(2, damaged, Access::WRITE));
    is_damaged(conn.read(shrunk(8), remote.at(0)).wait());
    Net::echoes(&conn);
}

fn served_accesses_to_a_shrunk_file_fail_alone(net: Net) {
    for way in 0..3 {
        let rights = Access::READ | Access::WRITE | Access::ATOMIC;
        let (_server, conn, remote) = published(net, &shrunk(300_000), rights);
        let local = Memory::alloc(300_000).unwrap();
        is_damaged(match way {
            0 => conn.read(local, remote.at(0)).wait().map(drop),
            1 => conn.write(local, remote.at(0)).wait().map(drop),
            _ => conn.fetch_add(remote.at(0), 1).wait().map(drop),
        });
        Net::echoes(&conn);
    }
}

/// It mounts a file system, which only the guest is sure to allow.
fn writes_fail_when_the_file_system_is_full(net: Net) {
    const LEN: usize = 256 << 10;
    let folder = tempfile::tempdir().unwrap();
    let mount = ["-t", "tmpfs", "-o", "size=16k", "tmpfs"];
    assert!(Command::new("mount").args(mount).arg(folder.path()).status().unwrap().success());
    let sparse = || {
        let file = tempfile::tempfile_in(folder.path()).unwrap();
        file.set_len(LEN as u64).unwrap();
        Memory::map_file_mut(&file).unwrap()
    };
    is_damaged(sparse().copy_in(0, &[7; LEN]));
    for net in [Net(Transport::Shm), Net(Transport::Tcp), net] {
        let (server, conn, remote) = published(net, &Memory::alloc(LEN).unwrap(), Access::READ);
        assert!(conn.read(sparse(), remote.at(0)).wait().is_err(), "{}", net.0);
        server.handle().publish(2, sparse(), Access::WRITE).unwrap();
        let write = |to: coverb::RemoteRegion| conn.write(Memory::from(vec![7; LEN]), to.at(0));
        assert!(conn.open_region(2).wait().and_then(|to| write(to).wait()).is_err(), "{}", net.0);
        Net::echoes(&conn);
    }
    assert!(Command::new("umount").arg("-l").arg(folder.path()).status().unwrap().success());
}
