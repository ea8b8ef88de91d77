//! An unprivileged user with the common limit of 8 MiB of locked memory.

use crate::errors::NOBODY;
use crate::support::process::Process;
use crate::support::{Net, fails, noise};
use coverb::{Access, ErrorKind, Memory};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::os::unix::process::CommandExt;

tests![defaults_work_and_running_out_is_explained[Rdma, Processes, Root]];

fn defaults_work_and_running_out_is_explained(net: Net) {
    fn unprivileged(net: Net, _: &str) {
        setrlimit(Resource::Memlock, Rlimit { current: Some(8 << 20), maximum: Some(8 << 20) })
            .unwrap();
        let server = net.serve(
            coverb::Server::builder()
                .register_rpc_func(Net::ECHO, |call| call.reply(call.request())),
        );
        let conn = coverb::connect(server.local_addr()).unwrap().with_timeout(None);
        for len in [100, 100_000, 1 << 20, 10 << 20] {
            assert!(conn.call(Net::ECHO, noise(1, len)).wait().unwrap() == noise(1, len));
        }
        let _region = conn.expose(Memory::alloc(1 << 20).unwrap(), Access::WRITE).unwrap();
        let refused = conn.expose(Memory::alloc(9 << 20).unwrap(), Access::WRITE);
        let message =
            fails(refused, ErrorKind::OutOfMemory, "cannot register 9437184 bytes").to_string();
        assert!(
            message.contains("limit is 8388608 bytes") && message.contains("ulimit -l"),
            "{message}"
        );
        let too_large = |bytes| Memory::alloc(bytes).unwrap();
        for bytes in [9 << 20, 100 << 20] {
            fails(
                server.handle().publish(1, too_large(bytes), Access::READ),
                ErrorKind::OutOfMemory,
                "ulimit -l",
            );
        }
        fails(too_large(100 << 20).register().wait(), ErrorKind::OutOfMemory, "ulimit -l");
        fails(
            conn.expose(too_large(100 << 20), Access::WRITE),
            ErrorKind::OutOfMemory,
            "ulimit -l",
        );
        let early = coverb::Server::builder();
        early.handle().publish(1, too_large(9 << 20), Access::READ).unwrap();
        fails(early.listen(net.address()), ErrorKind::OutOfMemory, "publishing region 1");
        Net::echoes(&coverb::connect(server.local_addr()).unwrap());
    }
    Process::spawn(Process::command(net, unprivileged, "").uid(NOBODY)).succeeds();
}
