//! A receiver thread: pinned, with its own reactor, coroutines and state.

use crate::builder::Plan;
use async_channel::Sender;
use coverb_core::dispatch::{Seat, Worker, accept};
use coverb_core::meters::Meters;
use coverb_core::reactor::{Handle, Reactor, interruptible};
use coverb_core::transport::Established;
use coverb_core::{Error, ErrorKind, Result};
use std::any::Any;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

pub(crate) type StateMaker = Box<dyn Fn(usize) -> Result<Rc<dyn Any>> + Send + Sync>;

/// Refuses a list of cores unless this process may use them all.
pub(crate) fn check_cores(cores: &[usize]) -> Result<()> {
    // The process's own set, whatever this thread is pinned to.
    let allowed = rustix::thread::sched_getaffinity(Some(rustix::process::getpid()))
        .map_err(std::io::Error::from)?;
    let allowed: Vec<_> =
        (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let fault = match cores.iter().find(|core| !allowed.contains(core)) {
        Some(core) => format!("this process may not use core {core}"),
        None if cores.is_empty() => "the list of cores is empty".into(),
        None => return Ok(()),
    };
    Err(Error::new(ErrorKind::InvalidInput, format!("{fault}; it may use the cores {allowed:?}")))
}

/// Pins the calling thread to `core`, as a client that cares for latency should. The error for a
/// core that this process may not use names those that it may.
pub fn pin_this_thread(core: usize) -> Result<()> {
    if core < rustix::thread::CpuSet::MAX_CPU
        && core_affinity::set_for_current(core_affinity::CoreId { id: core })
    {
        return Ok(());
    }
    check_cores(&[core])?;
    Err(Error::new(ErrorKind::Io, format!("the system refused to pin a thread to core {core}")))
}

/// Dropping it stops the thread and waits for it.
pub(crate) struct Receiver {
    pub reactor: Handle,
    /// Unbounded, because each link in it counts as a handshake.
    pub links: Sender<(Established, Box<dyn Seat>)>,
    /// Each of the thread's connections holds a clone.
    pub load: Arc<()>,
    pub meters: Option<Arc<Meters>>,
    thread: Option<JoinHandle<()>>,
}

impl Receiver {
    /// Returns once the thread is pinned and has built its state.
    pub fn start(index: usize, plan: &Arc<Plan>) -> Result<Receiver> {
        let (reactor, (links, arriving)) = (Handle::new()?, async_channel::unbounded());
        let (plan, own, (report, outcome)) = (plan.clone(), reactor.clone(), mpsc::channel());
        let thread =
            std::thread::Builder::new().name(format!("coverb-recv-{index}")).spawn(move || {
                if let Some(Err(error)) =
                    plan.options.cores.as_ref().map(|it| pin_this_thread(it[index % it.len()]))
                {
                    return drop(report.send(Err(error)));
                }
                Reactor::run(own, plan.settings.poll_mode, |reactor| {
                    let worker =
                        Worker::new(reactor, plan.service.clone(), &plan.settings, plan.threads);
                    let (builder, makers) = (worker.clone(), plan.clone());
                    let build = move || {
                        let makers = makers.options.state_makers.iter();
                        makers
                            .map(|make| make(index))
                            .try_for_each(|state| state.map(|it| builder.add_state(it)))
                    };
                    let meters = worker.meters().clone();
                    worker.run_hook("building the thread state", build, move |built| {
                        drop(report.send(built.flatten().map(|()| meters)))
                    });
                    reactor.spawn(async move {
                        while let Ok(Ok((link, seat))) = interruptible(arriving.recv()).await {
                            accept(
                                worker.clone(),
                                link,
                                plan.settings.clone(),
                                plan.budget.clone(),
                                seat,
                            );
                        }
                    });
                });
            })?;
        let mut receiver =
            Receiver { reactor, links, load: Arc::default(), meters: None, thread: Some(thread) };
        let meters = outcome.recv().unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::Io, "a receiver thread ended at its start"))
        })?;
        receiver.meters = Some(meters);
        Ok(receiver)
    }

    pub fn stop(&self) {
        self.reactor.stop();
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.stop();
        self.thread.take().map(JoinHandle::join);
    }
}
