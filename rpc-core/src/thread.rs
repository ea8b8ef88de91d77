//! coverb's own threads, and the cores that they run on.
//!
//! A new thread inherits its parent's cores, and the application may have pinned that parent. So
//! each of ours goes back to the cores that the process was started with.
#![allow(unsafe_code)]

use crate::error::{Error, ErrorKind, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::sync::OnceLock;
use std::thread::JoinHandle;

static FIRST_CORES: OnceLock<Option<CpuSet>> = OnceLock::new();

extern "C" fn note_first_cores() {
    FIRST_CORES.get_or_init(|| sched_getaffinity(None).ok());
}

// SAFETY: the loader calls the function once, before `main`, and it needs nothing that is set up later.
#[unsafe(link_section = ".init_array")]
#[used]
static AT_START: extern "C" fn() = note_first_cores;

/// Starts the thread `coverb-NAME`.
pub fn spawn_thread<T: Send + 'static>(
    name: impl std::fmt::Display,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let run = || {
        // It fails only if a control group has since taken all of those cores.
        let _ = FIRST_CORES.get().copied().flatten().map(|cores| sched_setaffinity(None, &cores));
        body()
    };
    std::thread::Builder::new().name(format!("coverb-{name}")).spawn(run).map_err(|cause| {
        Error::os("cannot start a thread; see `ulimit -u` and the control group's pids.max", cause)
    })
}

/// Refuses a list of cores unless the kernel lets this process use them all. Those may be more than
/// it was started on, as with `isolcpus`.
pub fn check_cores(cores: &[usize]) -> Result<()> {
    let ask = || {
        let mut all = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|core| all.set(core));
        sched_setaffinity(None, &all).and_then(|()| sched_getaffinity(None))
    };
    let allowed = spawn_thread("cores", ask)?.join().expect("asking does not panic");
    let allowed = allowed.map_err(|cause| Error::os("cannot learn this process's cores", cause))?;
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let fault = match cores.iter().find(|core| !allowed.contains(core)) {
        Some(core) => format!("this process may not use core {core}"),
        None if cores.is_empty() => "the list of cores is empty".into(),
        None => return Ok(()),
    };
    Err(Error::invalid(format!("{fault}; it may use the cores {allowed:?}")))
}

/// Pins the calling thread to `core`, as a client that cares for latency should. The error for a
/// core that this process may not use names those that it may.
pub fn pin_this_thread(core: usize) -> Result<()> {
    if core < CpuSet::MAX_CPU && core_affinity::set_for_current(core_affinity::CoreId { id: core })
    {
        return Ok(());
    }
    check_cores(&[core])?;
    Err(Error::new(ErrorKind::Io, format!("the system refused to pin a thread to core {core}")))
}
