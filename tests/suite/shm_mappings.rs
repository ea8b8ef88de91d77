//! What an shm peer maps, and what becomes of one that is stopped in the middle of a write.

use crate::support::process::{Process, Role};
use crate::support::{Net, eventually, fails};
use coverb::{Access, CompletionSet, Connection, ErrorKind, Memory, Op, Server};
use rustix::process::Signal;
use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::time::Duration;

tests![
    peer_maps_no_byte_and_no_right_beyond_its_grant[Shm],
    peer_of_another_user_maps_nothing[Shm, Root],
    withdrawal_waits_for_a_stalled_writer[Shm],
    withdrawal_ends_when_a_stalled_writer_dies[Shm],
    memory_is_released_when_a_stalled_writer_dies_before_its_child[Shm],
    close_waits_for_a_stalled_writer[Shm],
    memory_stays_busy_after_a_shutdown_until_a_stalled_writer_goes_on[Shm],
];

const LEN: usize = 256 << 10;

/// The length and rights of each shared mapping of this process.
fn shared_mappings() -> Vec<(usize, usize, String)> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let parse = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|it| usize::from_str_radix(it, 16).unwrap());
        let rights = line.split(' ').nth(1).filter(|it| it.ends_with('s'))?;
        Some((bounds.next()?, bounds.next()?, rights.to_owned()))
    };
    maps.lines().filter_map(parse).collect()
}

/// Uses each region, and prints what that has mapped.
fn mapper(net: Net, address: &str) {
    let conn = net.client().allow_other_users(true).connect(address).unwrap();
    for name in 0.. {
        let before = shared_mappings();
        let Ok(remote) = conn.open_region(name).wait() else { return };
        let read = conn.read(conn.buffer(8).wait().unwrap(), remote.at(0)).wait();
        let write = conn.write(conn.buffer(8).wait().unwrap(), remote.at(0)).wait();
        read.or(write).unwrap();
        let new = shared_mappings().into_iter().filter(|it| !before.contains(it));
        println!(
            "{}",
            new.map(|(from, to, rights)| format!("{} {rights}", to - from)).collect::<String>()
        );
    }
}

fn assert_mappings(net: Net, user: Option<u32>, cases: &[(Memory, Access, &str)]) {
    let server = net.serve(net.server().allow_other_users(true));
    for (name, (memory, access, _)) in (0..).zip(cases) {
        server.handle().publish(name, memory.clone(), *access).unwrap();
    }
    let mut command = Process::command(net, mapper, &server.local_addr().to_string());
    user.into_iter().for_each(|user| _ = command.uid(user));
    let mut peer = Process::spawn(&mut command);
    for (memory, access, mapped) in cases {
        assert_eq!(peer.line(), *mapped, "{memory:?} with {access:?}");
    }
}

fn peer_maps_no_byte_and_no_right_beyond_its_grant(net: Net) {
    let (whole, both) = (Memory::alloc(LEN).unwrap(), Access::READ | Access::WRITE);
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    file.set_len(4096).unwrap();
    let cases = [
        (whole.clone(), both, "262144 rw-s"),
        // A process maps the same bytes once.
        (whole.clone(), both, ""),
        (Memory::map_file_mut(&file).unwrap(), both, "4096 rw-s"),
        (Memory::map_file_mut(&file).unwrap(), Access::READ, "4096 r--s"),
        (whole.clone(), Access::READ, "262144 r--s"),
        (Memory::alloc(LEN).unwrap(), Access::READ | Access::ATOMIC, "262144 r--s"),
        (whole.clone(), Access::WRITE, ""),
        (whole.slice(..4096).unwrap(), both, ""),
        (whole.slice(4096..).unwrap(), Access::READ, ""),
        (vec![0; LEN].into(), both, ""),
    ];
    assert_mappings(net, None, &cases);
}

fn peer_of_another_user_maps_nothing(net: Net) {
    let cases = [Access::READ, Access::READ | Access::WRITE];
    assert_mappings(net, Some(65534), &cases.map(|it| (Memory::alloc(LEN).unwrap(), it, "")));
}

/// Writes 7s to region 1, and stops itself halfway through the copy. Then it writes on until it
/// is refused.
fn writer(net: Net, address: &str) {
    write_until_refused(net.client().connect(address).unwrap());
}

/// Its child lives until the test closes their standard input.
#[allow(unsafe_code)]
fn writer_with_a_child(net: Net, address: &str) {
    let conn = net.client().connect(address).unwrap();
    // SAFETY: the child only reads and exits.
    unsafe {
        if libc::fork() == 0 {
            libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
    write_until_refused(conn);
}

#[allow(unsafe_code)]
fn write_until_refused(conn: Connection) {
    use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
    static TRAP: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn stall(_: libc::c_int) {
        // SAFETY: the trap is a part of the mapping below.
        unsafe {
            libc::raise(libc::SIGSTOP);
            mm::mprotect(TRAP.load(SeqCst), LEN / 2, MprotectFlags::READ).unwrap();
        }
    }
    let remote = conn.open_region(1).wait().unwrap();
    // SAFETY: the mapping is new and never freed, and `stall` makes all of it readable on demand.
    let from = unsafe {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let start =
            mm::mmap_anonymous(std::ptr::null_mut(), LEN, rights, MapFlags::PRIVATE).unwrap();
        start.write_bytes(7, LEN);
        TRAP.store(start.add(LEN / 2), SeqCst);
        mm::mprotect(TRAP.load(SeqCst), LEN / 2, MprotectFlags::empty()).unwrap();
        libc::signal(libc::SIGSEGV, stall as *const () as usize);
        Memory::from_raw_parts(std::ptr::NonNull::new(start.cast()).unwrap(), LEN, ())
    };
    while conn.write(from.clone(), remote.at(0)).wait().is_ok() {}
    println!("refused");
}

struct Stalled {
    memory: Memory,
    writer: Process,
}

impl Stalled {
    fn new(net: Net, writer: Role) -> (Server, Stalled) {
        let server = net.serve(net.server().drain_timeout(Duration::ZERO));
        let memory = Memory::alloc(LEN).unwrap();
        server.handle().publish(1, memory.clone(), Access::READ | Access::WRITE).unwrap();
        let writer = Process::start(net, writer, &server.local_addr().to_string());
        let status = format!("/proc/{}/status", writer.id());
        eventually("it stops", || std::fs::read_to_string(&status).unwrap().contains("(stopped)"));
        let bytes = memory.to_vec();
        assert_eq!((bytes[0], bytes[LEN - 1]), (7, 0));
        (server, Stalled { memory, writer })
    }

    /// `end` must outlast `patience`, and end once the writer has been sent `signal`.
    fn holds_up<T: Send + 'static>(mut self, end: Op<T>, patience: Duration, signal: Signal) {
        let mut set = CompletionSet::new();
        set.submit(()).unwrap().other(end);
        fails(set.wait(patience).map(drop), ErrorKind::DeadlineExceeded, "no operation");
        self.writer.signal(signal);
        set.wait(None).unwrap().unwrap().result.unwrap();
        self.memory.copy_in(0, &[1; LEN]).unwrap();
        if signal == Signal::CONT {
            assert_eq!(self.writer.line(), "refused");
        }
        assert!(self.memory.to_vec() == [1; LEN]);
    }
}

/// Longer than a peer is given to answer a revocation or a goodbye.
const PAST_THE_GRACE: Duration = Duration::from_millis(1300);

fn withdrawal_waits_for_a_stalled_writer(net: Net) {
    let (server, stalled) = Stalled::new(net, writer);
    stalled.holds_up(server.handle().withdraw(1), PAST_THE_GRACE, Signal::CONT);
}

fn withdrawal_ends_when_a_stalled_writer_dies(net: Net) {
    let (server, stalled) = Stalled::new(net, writer);
    stalled.holds_up(server.handle().withdraw(1), Duration::from_millis(20), Signal::KILL);
}

fn memory_is_released_when_a_stalled_writer_dies_before_its_child(net: Net) {
    let (server, stalled) = Stalled::new(net, writer_with_a_child);
    drop(server);
    let settled = stalled.memory.settled();
    stalled.holds_up(settled, Duration::from_millis(20), Signal::KILL);
}

fn close_waits_for_a_stalled_writer(net: Net) {
    let (server, stalled) = Stalled::new(net, writer);
    let conn = server.handle().connections().remove(0);
    let _close = conn.close();
    stalled.holds_up(conn.closed(), PAST_THE_GRACE, Signal::CONT);
}

fn memory_stays_busy_after_a_shutdown_until_a_stalled_writer_goes_on(net: Net) {
    let (server, stalled) = Stalled::new(net, writer);
    drop(server);
    let settled = stalled.memory.settled();
    stalled.holds_up(settled, Duration::from_millis(20), Signal::CONT);
}
