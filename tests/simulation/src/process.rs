//! Gives each seed a process of its own, so that it meets nothing that an earlier seed has left.

use crate::heap;
use crate::scheduler::{self, Summary};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

/// Only a loop that makes no call, or a wait that the simulation lacks, takes this much real time.
const REAL_TIME_LIMIT_S: u32 = 300;

pub struct Run {
    /// The error is the way in which the process ended.
    pub outcome: Result<Summary, ExitStatus>,
    /// What it wrote to standard error.
    pub log: String,
}

/// Runs `body` as the first thread of a simulation, in a child process. No other thread of this process
/// may hold a lock that `body` needs.
pub fn run(seed: u64, body: impl FnOnce() -> Result<(), String>) -> Run {
    let mut log = File::from(memfd_create("log", MemfdFlags::CLOEXEC).expect("a file in memory"));
    let (mut reader, mut writer) = std::io::pipe().expect("a pipe");
    // SAFETY: the child never returns from this function.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "cannot fork: {}", std::io::Error::last_os_error());
    if child == 0 {
        prepare_child(&log);
        scheduler::start(seed);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        scheduler::with(|turn| {
            outcome.unwrap_or(Err("it panicked".into())).unwrap_or_else(|it| turn.fail(&it));
            let Summary { steps, time, digest } = turn.summary();
            let words = [steps, time.as_nanos() as u64, digest].map(u64::to_ne_bytes);
            // SAFETY: the call has no conditions.
            unsafe { libc::_exit(writer.write_all(words.as_flattened()).is_err().into()) }
        });
    }
    drop(writer);
    let (mut status, mut words, mut text) = (0, [[0; 8]; 3], Vec::new());
    // SAFETY: the status is writable.
    unsafe { libc::waitpid(child, &mut status, 0) };
    log.rewind().and_then(|()| log.read_to_end(&mut text)).expect("the log is in memory");
    let outcome = reader.read_exact(words.as_flattened_mut()).map(|()| {
        let [steps, time, digest] = words.map(u64::from_ne_bytes);
        Summary { steps, time: Duration::from_nanos(time), digest }
    });
    let log = String::from_utf8_lossy(&text).into_owned();
    Run { outcome: outcome.map_err(|_| ExitStatus::from_raw(status)), log }
}

fn prepare_child(log: &File) {
    let mut core = CpuSet::new();
    core.set(sched_getcpu());
    sched_setaffinity(None, &core).expect("a thread may stay where it is");
    // SAFETY: the only pointer is to a live value.
    unsafe {
        libc::dup2(log.as_raw_fd(), libc::STDERR_FILENO);
        libc::alarm(REAL_TIME_LIMIT_S);
        // A thread that is woken then waits for its waker to sleep, which saves two changes of thread.
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &libc::sched_param { sched_priority: 0 });
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    heap::start();
}
