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
    threads: usize,
    tasks: Sender<Vec<(Queued, Arc<()>)>>,
}

impl TokioPool {
    /// Each of its threads first runs `enter_pool`.
    pub fn start(runtime: &Handle, limit: usize, enter_pool: fn()) -> Result<TokioPool> {
        let (tasks, queued) = async_channel::unbounded::<Vec<(Queued, Arc<()>)>>();
        let turns = Arc::new(Semaphore::new(limit));
        let threads = runtime.metrics().num_workers();
        for index in 0..threads {
            let (runtime, queued, turns) = (runtime.clone(), queued.clone(), turns.clone());
            let serve = async move || {
                let mut running = JoinSet::new();
                while let Ok(share) = queued.recv().await {
                    for (call, load) in share {
                        let turn = turns.clone().acquire_owned().await;
                        running.spawn_local(async move {
                            run(call).await;
                            drop((load, turn));
                        });
                    }
                    while running.try_join_next().is_some() {}
                }
                while running.join_next().await.is_some() {}
            };
            spawn_thread(format_args!("tokio-{index}"), move || {
                enter_pool();
                runtime.block_on(LocalSet::new().run_until(serve()))
            })?;
        }
        Ok(TokioPool { runtime: runtime.clone(), load: Arc::default(), limit, threads, tasks })
    }

    /// The calls that find it full come back, unless they are notifications. Each thread gets a share.
    pub fn spawn(&self, calls: Vec<Queued>) -> Vec<Queued> {
        let (share_len, mut refused) = (calls.len().div_ceil(self.threads), Vec::new());
        let mut admitted = calls.into_iter().filter_map(|call| {
            if call.claim.one_way || Arc::strong_count(&self.load) <= self.limit {
                return Some((call, self.load.clone()));
            }
            refused.push(call);
            None
        });
        let shares = std::iter::repeat_with(|| Vec::from_iter(admitted.by_ref().take(share_len)));
        let unsent =
            shares.take_while(|it| !it.is_empty()).filter_map(|it| self.tasks.try_send(it).err());
        let unsent = Vec::from_iter(unsent.flat_map(|it| it.into_inner()).map(|it| it.0));
        refused.extend(unsent);
        refused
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
