//! What a process says when a stack overflows, and where its other segmentation faults go.
#![allow(unsafe_code)]

use crate::support::Net;
use crate::support::process::Process;
use rustix::process::{Resource, Rlimit, setrlimit};
use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};

tests![
    overflow_of_a_coroutine_names_the_setting[Shm],
    overflow_of_a_thread_keeps_rusts_message[Shm],
    other_faults_reach_the_previous_handler[Shm],
];

const OWN_EXIT_CODE: i32 = 42;

#[allow(unconditional_recursion)]
fn recurse() -> u8 {
    let frame = black_box([1; 100]);
    recurse() + black_box(&frame)[0]
}

extern "C" fn own_handler(_: libc::c_int) {
    // SAFETY: a signal handler may call this.
    unsafe { libc::_exit(OWN_EXIT_CODE) }
}

/// `how` is the handler that `SIGSEGV` starts with, and the fault that a call then causes.
fn crash(net: Net, how: &str) {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    let (before, fault) = how.split_once(' ').unwrap();
    let handler = match before {
        "own" => Some(own_handler as extern "C" fn(_) as usize),
        "none" => Some(libc::SIG_DFL),
        _ => None,
    };
    // SAFETY: both are valid handlers.
    handler.map(|handler| unsafe { libc::signal(libc::SIGSEGV, handler) });
    let server = net.server().stack_size(64 << 10).register_rpc_func(1, |call| {
        match call.request() {
            b"overflow" => _ = recurse(),
            b"thread" => drop(std::thread::spawn(recurse).join()),
            // SAFETY: the signal ends the process.
            b"sent" => _ = unsafe { libc::raise(libc::SIGSEGV) },
            // SAFETY: nothing is mapped there, so the fault ends the process.
            _ => unsafe { std::ptr::without_provenance_mut::<u8>(8).write_volatile(0) },
        }
        call.reply(&[])
    });
    let (_server, conn) = net.pair(server);
    conn.call(1, fault).wait().unwrap();
}

fn ending(net: Net, how: &str) -> (ExitStatus, String) {
    let mut command = Process::command(net, crash, how);
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _input = child.stdin.take();
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    // Under QEMU's user mode, that reports each fatal signal.
    (output.status, said.split_inclusive('\n').filter(|it| !it.starts_with("qemu: ")).collect())
}

fn overflow_of_a_coroutine_names_the_setting(net: Net) {
    for how in ["rust overflow", "own overflow", "none overflow"] {
        let (status, said) = ending(net, how);
        assert!(said.contains("overflowed its stack of 64 KiB; raise `stack_size`"), "{said}");
        assert_eq!(status.signal(), Some(libc::SIGABRT));
    }
}

fn overflow_of_a_thread_keeps_rusts_message(net: Net) {
    let (_, said) = ending(net, "rust thread");
    assert!(said.contains("fatal runtime error: stack overflow"), "{said}");
    assert!(!said.contains("stack_size"), "{said}");
}

fn other_faults_reach_the_previous_handler(net: Net) {
    for how in ["own wild", "own sent"] {
        assert_eq!(ending(net, how).0.code(), Some(OWN_EXIT_CODE), "{how}");
    }
    for how in ["rust wild", "none wild", "none sent"] {
        let (status, said) = ending(net, how);
        assert_eq!((status.signal(), &*said), (Some(libc::SIGSEGV), ""), "{how}");
    }
}
