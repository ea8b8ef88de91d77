//! What one small call costs in things that can be counted: allocations, system calls and work
//! requests. Each count is taken in a process of its own, over both ends together.
#![allow(unsafe_code)]

use crate::support::Net;
use crate::support::process::Process;
use coverb::{Channel, Connection, Message, PollMode, Server};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

tests![
    steady_calls_allocate_nothing[Clear, Alone],
    lists_allocate_nothing_per_piece[Clear, Alone],
    steady_calls_make_no_system_call[Shm, Alone],
    lone_call_is_one_send_each_way_and_a_batch_one_doorbell[Rdma, Model, Alone],
];

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: everything is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn spinning_pair(net: Net) -> (Server, Connection) {
    let server = net.serve(net.server().poll_mode(PollMode::Spin));
    let conn = net.client().poll_mode(PollMode::Spin).connect(server.local_addr()).unwrap();
    echo(&conn, 1000, 100);
    (server, conn)
}

fn echo(conn: &Connection, len: usize, calls: usize) {
    (0..calls).for_each(|_| {
        assert_eq!(conn.call(Net::ECHO, &[7; 1000][..len]).wait().unwrap().len(), len)
    });
}

fn steady_calls_allocate_nothing(net: Net) {
    fn count(net: Net, _: &str) {
        let (server, conn) = spinning_pair(net);
        let channel = Channel::builder(&net.client().build().unwrap(), [server.local_addr()]);
        let channel = channel.build().unwrap();
        // The background thread receives this one's replies.
        let asleep = net.client().poll_mode(PollMode::Sleep).connect(server.local_addr()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let allocations = |call: &dyn Fn(&[u8]) -> Message| {
            let round = || {
                let before = ALLOCATIONS.load(Relaxed);
                for len in [32, 1000].repeat(Net::scale(1000, 100)) {
                    assert_eq!(call(&[7; 1000][..len]).len(), len);
                }
                // The list of lengths is one.
                ALLOCATIONS.load(Relaxed) - before - 1
            };
            round();
            round()
        };
        let counts = [
            allocations(&|request| conn.call(Net::ECHO, request).wait().unwrap()),
            allocations(&|request| runtime.block_on(conn.call(Net::ECHO, request)).unwrap()),
            allocations(&|request| channel.call(Net::ECHO, request).wait().unwrap()),
            allocations(&|request| runtime.block_on(channel.call(Net::ECHO, request)).unwrap()),
        ];
        // A heartbeat's timer allocates, and so does a thread the first time that it stands in for
        // the caller. Neither grows with the calls, of which each round makes 200 or more.
        assert!(counts.iter().all(|count| *count < 16), "{counts:?}");
        // The mailbox of the background thread takes a block for every 31 wake-ups.
        let count =
            allocations(&|request| runtime.block_on(asleep.call(Net::ECHO, request)).unwrap());
        assert!(count < 16 + 2 * Net::scale(1000, 100) / 31, "{count}");
    }
    Process::start(net, count, "").succeeds();
}

fn lists_allocate_nothing_per_piece(net: Net) {
    fn count(net: Net, _: &str) {
        let target = coverb::Memory::alloc(1 << 20).unwrap();
        let (_server, conn, region) =
            crate::support::published(net, &target, coverb::Access::WRITE);
        let source = coverb::Memory::from(vec![1; 1 << 20]);
        let list = coverb::TransferList::pages(0..4096, (0..4096).rev(), 256).unwrap();
        let round = || {
            let before = ALLOCATIONS.load(Relaxed);
            conn.write_list(source.clone(), region, &list).wait().unwrap();
            ALLOCATIONS.load(Relaxed) - before
        };
        round();
        let allocations = round();
        assert!(allocations < 40, "{allocations}");
    }
    Process::start(net, count, "").succeeds();
}

fn steady_calls_make_no_system_call(net: Net) {
    /// The calling and the receiving thread each mark the start and the end with `getppid`.
    fn calls(net: Net, _: &str) {
        let server = net.server().poll_mode(PollMode::Spin).register_rpc_func(1, |call| {
            let _ = std::os::unix::process::parent_id();
            call.reply(&[])
        });
        let server = net.serve(server);
        let conn = net.client().poll_mode(PollMode::Spin).connect(server.local_addr()).unwrap();
        for _ in 0..2 {
            echo(&conn, 32, 20_000);
            conn.call(1, &[]).wait().unwrap();
            let _ = std::os::unix::process::parent_id();
        }
    }
    let logs = tempfile::tempdir().unwrap();
    let mut strace = std::process::Command::new("strace");
    strace.args(["-ff", "-o"]).arg(logs.path().join("thread"));
    Process::spawn(Process::under(&mut strace, net, calls, "")).succeeds();
    let between_marks = |log: std::io::Result<std::fs::DirEntry>| {
        let log = std::fs::read_to_string(log.unwrap().path()).unwrap();
        Some(log.split("getppid").nth(1)?.lines().skip(1).collect::<Vec<_>>().join("\n"))
    };
    let made: Vec<_> = logs.path().read_dir().unwrap().filter_map(between_marks).collect();
    // The background thread looks in now and then. If it loses its core just then, the caller waits for the lock.
    let is_the_locks = |call: &str| call.starts_with("futex(") || call.starts_with("sched_yield(");
    let is_quiet = |calls: &String| calls.lines().all(is_the_locks) && calls.lines().count() < 200;
    assert!(
        made.len() == 2 && made.iter().all(is_quiet) && made.contains(&String::new()),
        "{made:?}"
    );
}

/// Send work requests, doorbells and send completions so far.
pub fn model_counts() -> [u64; 3] {
    let mut counts = [0u64; 8];
    // SAFETY: the model is loaded under this name, and the function has this signature.
    unsafe {
        let model = libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW);
        let read: extern "C" fn(*mut [u64; 8]) =
            std::mem::transmute(libc::dlsym(model, c"coverb_model_counts".as_ptr()));
        read(&mut counts);
    }
    [counts[0], counts[1], counts[2]]
}

fn lone_call_is_one_send_each_way_and_a_batch_one_doorbell(net: Net) {
    fn count(net: Net, _: &str) {
        let server = net.serve(net.server().silence_limit(std::time::Duration::from_secs(3600)));
        server.handle().publish(1, vec![0; 64].into(), coverb::Access::WRITE).unwrap();
        let conn = net
            .client()
            .silence_limit(std::time::Duration::from_secs(3600))
            .connect(server.local_addr())
            .unwrap();
        let remote = conn.open_region(1).wait().unwrap();
        let during = |work: &dyn Fn()| {
            let before = model_counts();
            work();
            let after = model_counts();
            [0, 1, 2].map(|index| after[index] - before[index])
        };
        // The window widens once, which takes a packet.
        echo(&conn, 32, 100);
        let [requests, doorbells, completions] = during(&|| echo(&conn, 32, 1000));
        assert!(
            [requests, doorbells] == [2000; 2] && completions <= 1000 / 12,
            "{requests} {doorbells} {completions}"
        );

        let writes = |batch: &Connection| {
            [0, 8, 16].map(|at| batch.write(batch.buffer_from(b"12345678").unwrap(), remote.at(at)))
        };
        let [requests, doorbells, _] = during(&|| {
            let (writes, call) = conn.batch(|batch| (writes(batch), batch.call(Net::ECHO, &[])));
            assert!(call.wait().is_ok() && writes.into_iter().all(|write| write.wait().is_ok()));
        });
        assert_eq!([requests, doorbells], [3 + 1 + 1, 2]);

        let [requests, ..] = during(&|| {
            let calls = conn.batch(|batch| [(); 64].map(|()| batch.call(Net::ECHO, &[0; 32])));
            assert!(calls.into_iter().all(|call| call.wait().is_ok()));
        });
        assert!(requests <= 6, "64 calls took {requests} work requests");
    }
    Process::start(net, count, "").succeeds();
}
