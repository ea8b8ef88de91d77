//! A receiver thread: pinned, with its own loop, coroutines and state.

use crate::plan::Plan;
use async_channel::Sender;
use coverb_core::dispatch::{AdmissionPermit, Worker, accept};
use coverb_core::event_loop::{EventLoop, Handle, interruptible};
use coverb_core::meters::{Meters, ThreadStats};
use coverb_core::transport::Established;
use coverb_core::{Error, ErrorKind, Result, pin_this_thread, spawn_thread};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

/// Dropping it stops the thread and waits for it.
pub(crate) struct Receiver {
    pub event_loop: Handle,
    /// Unbounded, because each link in it counts as a handshake.
    pub links: Sender<(Established, Box<dyn AdmissionPermit>)>,
    /// Each of the thread's connections holds a clone.
    pub load: Arc<()>,
    pub meters: Option<Arc<Meters>>,
    thread: Option<JoinHandle<()>>,
}

impl Receiver {
    /// Returns once the thread is pinned and has built its state.
    pub fn start(index: usize, plan: &Arc<Plan>) -> Result<Receiver> {
        let (event_loop, (links, arriving)) = (Handle::new()?, async_channel::unbounded());
        let (plan, own, (report, outcome)) = (plan.clone(), event_loop.clone(), mpsc::channel());
        let thread = spawn_thread(format_args!("recv-{index}"), move || {
            if let Some(Err(error)) =
                plan.options.cores.as_ref().map(|it| pin_this_thread(it[index % it.len()]))
            {
                return drop(report.send(Err(error)));
            }
            EventLoop::run(own, plan.settings.poll_mode, |event_loop| {
                let worker =
                    Worker::new(event_loop, plan.service.clone(), &plan.settings, plan.threads);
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
                event_loop.spawn(async move {
                    while let Ok(Ok((link, permit))) = interruptible(arriving.recv()).await {
                        accept(
                            worker.clone(),
                            link,
                            plan.settings.clone(),
                            plan.budget.clone(),
                            permit,
                        );
                    }
                });
            });
        })?;
        let mut receiver = Receiver {
            event_loop,
            links,
            load: Arc::default(),
            meters: None,
            thread: Some(thread),
        };
        let meters = outcome.recv().unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::Io, "a receiver thread ended at its start"))
        })?;
        receiver.meters = Some(meters);
        Ok(receiver)
    }

    pub fn stats(&self) -> ThreadStats {
        self.meters.as_ref().map(|it| it.thread_stats(&self.event_loop)).unwrap_or_default()
    }

    pub fn stop(&self) {
        self.event_loop.stop();
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.stop();
        self.thread.take().map(JoinHandle::join);
    }
}
