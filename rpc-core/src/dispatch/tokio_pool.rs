//! Handlers as tasks of the application's tokio runtime.
//!
//! A handler's future need not be `Send`, so it is a local task on a thread of ours that has entered
//! the runtime. Its timers, sockets and spawned tasks are the runtime's.

use super::queued::{Queued, Remote};
use crate::error::Result;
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
    tasks: Sender<(Queued, Arc<()>)>,
}

impl TokioPool {
    /// Each of its threads first runs `enter_pool`.
    pub fn start(runtime: &Handle, limit: usize, enter_pool: fn()) -> Result<TokioPool> {
        let (tasks, queued) = async_channel::unbounded::<(Queued, Arc<()>)>();
        let turns = Arc::new(Semaphore::new(limit));
        for index in 0..runtime.metrics().num_workers() {
            let (runtime, queued, turns) = (runtime.clone(), queued.clone(), turns.clone());
            let serve = async move || {
                let mut running = JoinSet::new();
                while let Ok((call, load)) = queued.recv().await {
                    let turn = turns.clone().acquire_owned().await;
                    running.spawn_local(async move {
                        run(call).await;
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

    pub fn spawn(&self, call: Queued) -> Result<(), Queued> {
        if !call.claim.one_way && Arc::strong_count(&self.load) > self.limit {
            return Err(call);
        }
        self.tasks.try_send((call, self.load.clone())).map_err(|it| it.into_inner().0)
    }
}

/// A plain handler runs on the runtime's blocking threads, or here if the runtime has been dropped.
async fn run(mut call: Queued) {
    if !call.may_start().await {
        return;
    }
    if let Remote::Async(_) = call.handler {
        return call.start().expect("the handler is async").await;
    }
    let call = Arc::new(Mutex::new(Some(call)));
    let run = move || call.lock().take().into_iter().for_each(Queued::run);
    if tokio::task::spawn_blocking(run.clone()).await.is_err() {
        run();
    }
}
