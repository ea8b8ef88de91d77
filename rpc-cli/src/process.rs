//! What belongs to the whole process: its signals and its limit on descriptors.

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Runs `stop` on the first SIGINT or SIGTERM. A second signal ends the process at once.
pub fn on_stop_signal(stop: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot catch signals")?;
    let listen = move || {
        let mut stop = Some(stop);
        for signal in &mut signals {
            match stop.take() {
                Some(stop) => stop(),
                None => drop(signal_hook::low_level::emulate_default_handler(signal)),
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
