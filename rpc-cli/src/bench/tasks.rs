//! One case on a runtime: a task or coroutine for each operation in flight, which waits for one
//! after another.

use super::tally::{Clock, Tally};
use super::work::Work;
use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use coverb::Connection;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

/// Each task has a cache line of the server's region for its atomics.
pub const MAX_TASKS: usize = crate::service::REGION_BYTES / 64;

/// What waits for the operations.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Runtime {
    /// Plain threads, with `wait`
    Threads,
    /// --depth tasks on tokio's single-thread runtime
    Tokio,
    /// --depth tasks for each of the --threads workers of tokio's multi-thread runtime
    TokioMulti,
    /// --depth coroutines on coverb's own runtime
    Coroutines,
}

struct Task<W> {
    conn: Connection,
    work: W,
    next_serial: u64,
}

pub struct Tasks<W> {
    /// Without it, they are coroutines of this thread's runtime.
    tokio: Option<tokio::runtime::Runtime>,
    tasks: Vec<Task<W>>,
    clock: Clock,
}

impl<W: Work> Tasks<W> {
    /// The `workers` of a multi-thread runtime are pinned to `cores` in turn.
    pub fn new(
        work: Vec<(&Connection, W)>,
        (runtime, workers): (Runtime, usize),
        cores: &[usize],
        clock: &Clock,
    ) -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        if runtime == Runtime::TokioMulti {
            let (cores, started) = (cores.to_vec(), AtomicUsize::new(0));
            builder = tokio::runtime::Builder::new_multi_thread();
            builder.worker_threads(workers).on_thread_start(move || {
                let core = cores.iter().cycle().nth(started.fetch_add(1, Ordering::Relaxed));
                core.map_or(Ok(()), |&core| coverb::pin_this_thread(core))
                    .expect("every core has been tried");
            });
        }
        // Applications have tokio's I/O and timers on, and waking a runtime costs more with them.
        let tokio = (runtime != Runtime::Coroutines).then(|| builder.enable_all().build());
        let tokio = tokio.transpose().context("cannot start tokio")?;
        let tasks =
            work.into_iter().map(|(conn, work)| Task { conn: conn.clone(), work, next_serial: 0 });
        Ok(Tasks { tokio, tasks: tasks.collect(), clock: clock.clone() })
    }

    /// Runs every task for `duration_ns`, timing one operation in `stride`.
    pub fn run(&mut self, duration_ns: u64, stride: u64) -> Result<Tally> {
        let tally = Arc::new(Mutex::new(Tally::new()));
        let start_ns = self.clock.now_ns();
        let runs = (self.tasks.drain(..)).map(|task| {
            task.run(self.clock.clone(), start_ns + duration_ns, stride, tally.clone())
        });
        self.tasks = match &self.tokio {
            Some(tokio) => {
                let running: Vec<_> = runs.map(|run| tokio.spawn(run)).collect();
                running.into_iter().map(|task| tokio.block_on(task)).collect::<Result<_, _>>()?
            }
            None => {
                let running: Vec<_> = runs.map(|run| coverb::spawn(|| coverb::wait(run))).collect();
                running.into_iter().map(|task| task.wait()).collect::<Result<_, _>>()?
            }
        };
        let elapsed_ns = self.clock.now_ns() - start_ns;
        let tally = Arc::into_inner(tally).expect("the tasks have ended").into_inner().unwrap();
        Ok(Tally { elapsed_ns, ..tally })
    }
}

impl<W: Work> Task<W> {
    /// Ends with the first timed operation that finishes after `end_ns`, or at the first error.
    async fn run(
        mut self,
        clock: Clock,
        end_ns: u64,
        stride: u64,
        tally: Arc<Mutex<Tally>>,
    ) -> Self {
        let mut done = 0;
        loop {
            let serial = self.next_serial;
            self.next_serial += 1;
            let since_ns = (done % stride == 0).then(|| clock.now_ns());
            let output = self.work.start(&self.conn, serial).await;
            let span_ns = since_ns.map(|since_ns| (since_ns, clock.now_ns()));
            let right = self.work.check(serial, output);
            if !matches!(right, Ok(true)) {
                let error: anyhow::Error =
                    right.map_or_else(Into::into, |_| anyhow!("the result is wrong"));
                tally.lock().unwrap().fail(error);
                break;
            }
            done += 1;
            if let Some((since_ns, now_ns)) = span_ns {
                tally.lock().unwrap().time(since_ns, now_ns);
                if now_ns >= end_ns {
                    break;
                }
            }
        }
        tally.lock().unwrap().done += done;
        self
    }
}
