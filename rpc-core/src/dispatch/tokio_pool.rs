//! Handlers as tasks of the application's tokio runtime.
//!
//! A handler's future need not be `Send`, so it is a local task on a thread of ours that has entered
//! the runtime. Its timers, sockets and spawned tasks are the runtime's.

use crate::error::Result;
use crate::event_loop::MakeTask;
use crate::thread::spawn_thread;
use async_channel::Sender;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, LocalSet};

pub(super) struct TokioPool {
    pub runtime: Handle,
    /// Each task that is unfinished or waits for its turn holds a clone.
    load: Arc<()>,
    limit: usize,
    tasks: Sender<(MakeTask, Arc<()>)>,
}

impl TokioPool {
    /// Each of its threads first runs `enter_pool`.
    pub fn start(runtime: &Handle, limit: usize, enter_pool: fn()) -> Result<TokioPool> {
        let (tasks, queued) = async_channel::unbounded::<(MakeTask, Arc<()>)>();
        let turns = Arc::new(Semaphore::new(limit));
        for index in 0..runtime.metrics().num_workers() {
            let (runtime, queued, turns) = (runtime.clone(), queued.clone(), turns.clone());
            let serve = async move || {
                let mut running = JoinSet::new();
                while let Ok((make, load)) = queued.recv().await {
                    let turn = turns.clone().acquire_owned().await;
                    running.spawn_local(async move {
                        make().await;
                        drop((load, turn));
                    });
                    while running.try_join_next().is_some() {}
                }
                while running.join_next().await.is_some() {}
            };
            spawn_thread(format_args!("tokio-{index}"), move || {
                enter_pool();
                runtime.block_on(LocalSet::new().run_until(serve()))
            })?;
        }
        Ok(TokioPool { runtime: runtime.clone(), load: Arc::default(), limit, tasks })
    }

    /// Says whether there was room.
    pub fn spawn(&self, task: MakeTask, must_run: bool) -> bool {
        (must_run || Arc::strong_count(&self.load) <= self.limit)
            && self.tasks.try_send((task, self.load.clone())).is_ok()
    }
}

/// Runs `job` on the runtime's blocking threads, or here if the runtime has been dropped.
pub(super) async fn run_blocking(job: Box<dyn FnOnce() + Send>) {
    let job = Arc::new(Mutex::new(Some(job)));
    let run = move || job.lock().take().into_iter().for_each(|job| job());
    if tokio::task::spawn_blocking(run.clone()).await.is_err() {
        run();
    }
}
