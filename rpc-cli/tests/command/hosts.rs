//! The command in containers, under limits, and with a log that nobody reads.

use crate::support::*;
use rustix::process::{Pid, Signal, kill_process};
use std::io::{IoSlice, Read};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

/// Waits for something that gives no sign of its own.
#[track_caller]
fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "it did not happen");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn children(parent: u32) -> Vec<u32> {
    let parent_of = |pid: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse::<u32>().ok())
    };
    let entries = std::fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| parent_of(pid) == Some(parent)).collect()
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Runs a shell line as the first process of a container, and gives that process's id outside.
fn container(line: &str) -> (Process, u32) {
    let outer = shell(&format!("exec unshare -Urp --kill-child sh -c '{line}'"));
    let first = eventually(|| children(outer.id()).pop());
    (outer, first)
}

#[test]
fn an_unread_log_holds_up_neither_calls_nor_the_end() {
    for reader_returns in [false, true] {
        let (mut log, unread) = std::io::pipe().unwrap();
        let line = format!("exec $COVERB serve {} 2>&1 >&3", shm());
        let mut sh = std::process::Command::new("sh");
        // The server's standard error goes to `unread`, and its standard output to `server.stderr`.
        sh.args(["-c", &format!("exec 3>&2; {line}")]).env("COVERB", COVERB);
        let mut server = Process::writing_to(&mut sh, unread);
        drop(sh);
        let address = server.stderr.until("listening on ").replace("listening on ", "");
        // Two lines each: more than the pipe and the server's queue hold.
        for _ in 0..3000 {
            coverb::connect(&address).unwrap().close().wait().unwrap();
        }
        run(&format!("call {address} 2")).ok();
        if reader_returns {
            let mut log = Stream::new(Some(log));
            log.until("lines of this log were dropped");
            server.stop(Signal::TERM).ok();
        } else {
            server.stop(Signal::TERM).ok();
            assert!(log.read(&mut [0]).unwrap() > 0);
        }
    }
}

#[test]
fn a_file_size_limit_fails_allocations_and_log_lines_but_not_the_server() {
    let mut server = shell(&format!("ulimit -f 512; exec $COVERB serve {TCP}"));
    let refused = run(&format!("call {} 1", server.address()));
    let stopped = server.stop(Signal::TERM);
    holds(
        &(refused.fails(1, "coverb: ").stderr.clone() + &stopped.fails(0, "").stderr),
        "ulimit -f",
    );

    let log = tempfile::NamedTempFile::new().unwrap();
    let line = format!("ulimit -f 1; exec $COVERB serve {TCP} 2>{}", log.path().display());
    let mut server = shell(&line);
    let address = server.address();
    for _ in 0..20 {
        assert_eq!(coverb::connect(&address).unwrap().call(2, "hi").wait().unwrap(), "hi");
    }
    server.stop(Signal::TERM).ok();
}

#[test]
#[ignore = "needs user namespaces"]
fn namespaces_first_process_reaps_orphans_and_stops_cleanly() {
    let (mut outer, server) = container(&format!("sleep 600 & exec $COVERB serve {}", shm()));
    outer.address();
    signal(children(server)[0], Signal::KILL);
    eventually(|| children(server).is_empty().then_some(()));
    signal(server, Signal::TERM);
    holds(&outer.end().fails(0, "stopped").text(), "listening on");
}

#[test]
#[ignore = "needs user namespaces"]
fn namespaces_first_process_obeys_the_signals_that_end_any_other() {
    let (mut outer, server) = container(&format!("exec $COVERB serve {}", shm()));
    outer.address();
    signal(server, Signal::HUP);
    outer.end().fails(129, "");

    let (mut server, address) = serve(&shm());
    let (outer, bench) = container(&format!("exec $COVERB bench {address} --duration 1h"));
    server.stderr.until(" connected");
    signal(bench, Signal::TERM);
    outer.end().fails(143, "");

    // A frozen client keeps the shutdown waiting, so that a second signal finds it running.
    let (mut outer, server) = container(&format!("exec $COVERB serve {TCP}"));
    let address = outer.address();
    let (frozen, healthy) = (start(&format!("ping {address}")), coverb::connect(&address).unwrap());
    (0..2).for_each(|_| drop(outer.stderr.until(" connected")));
    frozen.signal(Signal::STOP);
    signal(server, Signal::TERM);
    healthy.closed().wait().unwrap();
    signal(server, Signal::INT);
    outer.end().fails(130, "");
}

/// Runs the command where `pair.test` is 127.0.0.2 and 127.0.0.3, and `part.test` is the first of
/// those and an address of no machine.
fn with_names(folder: &Path, arguments: &str) -> Process {
    let hosts = "127.0.0.2 pair.test\n127.0.0.3 pair.test\n127.0.0.3 pair.test\n\
                 192.0.2.99 part.test\n127.0.0.2 part.test\n";
    let file = folder.join("hosts");
    if !file.exists() {
        std::fs::write(&file, hosts).unwrap();
    }
    let line = format!("mount --bind {} /etc/hosts && exec $COVERB {arguments}", file.display());
    shell(&format!("RESOLV_MULTI=on exec unshare -Urm sh -c '{line}'"))
}

#[test]
#[ignore = "needs user namespaces"]
fn namespaces_server_listens_on_every_address_of_its_name() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = with_names(folder.path(), "serve tcp://pair.test:0");
    let mut addresses = [server.address(), server.address()];
    addresses.sort();
    assert_eq!(addresses[0].replace("127.0.0.2", "127.0.0.3"), addresses[1]);
    addresses.iter().for_each(|address| drop(run(&format!("call {address} 2")).ok()));
    assert_eq!(server.stop(Signal::TERM).ok().lines().count(), 2);

    holds(&with_names(folder.path(), "serve tcp://part.test:0").address(), "127.0.0.2");
    let taken = TcpListener::bind("127.0.0.3:0").unwrap();
    let line = format!("serve tcp://pair.test:{}", taken.local_addr().unwrap().port());
    with_names(folder.path(), &line).end().fails(1, "in use");
}

#[test]
#[ignore = "needs user namespaces"]
fn namespaces_client_gets_past_any_frozen_address_of_a_name() {
    let folder = tempfile::tempdir().unwrap();
    for (frozen, healthy) in [("127.0.0.2", "127.0.0.3"), ("127.0.0.3", "127.0.0.2")] {
        // Its kernel accepts, and nothing answers.
        let frozen = TcpListener::bind((frozen, 0)).unwrap();
        let port = frozen.local_addr().unwrap().port();
        let call = |timeout| {
            with_names(folder.path(), &format!("call tcp://pair.test:{port} 2 --timeout {timeout}"))
        };
        let nobody = format!("at tcp://{healthy}:{port}: nobody is listening");
        call("1s").end().fails(1, "no answer within 1s").fails(1, &nobody);
        let _server = serve(&format!("tcp://{healthy}:{port}"));
        call("1h").end().ok();
    }
}

#[test]
#[ignore = "needs user namespaces"]
fn namespaces_share_shm_through_a_socket_file() {
    let folder = tempfile::tempdir().unwrap();
    let (server, address) = serve(&format!("shm://{}/socket", folder.path().display()));
    assert_eq!(shell(&format!("unshare -Urn $COVERB call {address} 2 --data hi")).end().ok(), "hi");
    server.stop(Signal::TERM).ok();
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
#[ignore = "needs user namespaces"]
fn namespaces_overflow_uid_is_nobodys_own() {
    // With no id mapped, a process sees itself and every other user as the overflow uid.
    let mut server = shell(&format!("exec unshare -U $COVERB serve {}", shm()));
    run(&format!("call {} 2", server.address())).fails(1, "allow_other_users");
    server.stderr.until("may be any user");
    let (_server, address) = serve(&shm());
    shell(&format!("unshare -U $COVERB call {address} 2")).end().fails(1, "may be any user");
}

#[test]
#[ignore = "needs user namespaces"]
fn namespaces_shm_server_says_why_it_cannot_pass_its_rings() {
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
    // The namespace takes away root's exemption from the limit.
    let mut server = shell(&format!("ulimit -n 64; exec unshare -Ur $COVERB serve {}", shm()));
    let call = format!("call {} 2", server.address());
    let (sender, unread) = std::os::unix::net::UnixStream::pair().unwrap();
    let file = tempfile::tempfile().unwrap();
    let copies = [file.as_fd(); 100];
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(100))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&copies)));
    sendmsg(&sender, &[IoSlice::new(b"x")], &mut control, SendFlags::empty()).unwrap();
    run(&call).fails(1, "cannot connect");
    server.stderr.until("raise `ulimit -n`");
    drop(unread);
    run(&call).ok();
}
