//! What belongs to the whole process: its signals and its limit on descriptors.

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, WaitOptions, getpid, getrlimit, setrlimit, wait};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::flag;
use signal_hook::iterator::Signals;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

/// Whether SIGINT and SIGTERM end the process at once.
static STOP_IS_FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));

/// Makes the signals that end a process do so in a container too, and keeps SIGXFSZ from doing so.
pub fn prepare_signals() -> Result<()> {
    let prepare = || {
        // With this caught, a write past `ulimit -f` is an error like a full disk.
        flag::register(SIGXFSZ, Arc::default())?;
        // The kernel drops every signal for which a container's first process has no handler.
        if getpid().is_init() {
            let (stop, always) = (&*STOP_IS_FATAL, &Arc::new(true.into()));
            for (signal, when) in
                [(SIGINT, stop), (SIGTERM, stop), (SIGHUP, always), (SIGQUIT, always)]
            {
                flag::register_conditional_shutdown(signal, 128 + signal, when.clone())?;
            }
        }
        std::io::Result::Ok(())
    };
    prepare().context("cannot catch signals")
}

/// Runs `stop` on the first SIGINT or SIGTERM. A second signal ends the process at once.
///
/// It also reaps the orphans that a container's first process inherits, so the caller must have no
/// children of its own to wait for.
pub fn on_stop_signal(stop: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGCHLD]).context("cannot catch signals")?;
    STOP_IS_FATAL.store(false, Ordering::SeqCst);
    let listen = move || {
        let mut stop = Some(stop);
        for signal in std::iter::once(SIGCHLD).chain(&mut signals) {
            if signal == SIGCHLD {
                while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
            } else if let Some(stop) = stop.take() {
                STOP_IS_FATAL.store(true, Ordering::SeqCst);
                stop();
            } else {
                drop(signal_hook::low_level::emulate_default_handler(signal));
            }
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(listen)?;
    Ok(())
}

/// Raises the soft limit to the hard one: the usual 1,024 is too few for a thousand connections.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this is refused, the error that follows from too low a limit says how to raise it.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
