//! A channel's calls that nobody waits for, whose loss only its close can report.

use coverb_core::event_loop::is_detached;
use coverb_core::{Error, ErrorKind, Result};
use event_listener::Event;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

#[derive(Default)]
pub(super) struct Detached {
    unfinished: AtomicUsize,
    finished: Event,
    first_loss: OnceLock<String>,
}

/// Counts as one of them for as long as it lives.
pub(super) struct Unfinished(Arc<Detached>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if self.0.unfinished.fetch_sub(1, SeqCst) == 1 {
            self.0.finished.notify(usize::MAX);
        }
    }
}

impl Detached {
    pub fn count(self: &Arc<Self>) -> Unfinished {
        self.unfinished.fetch_add(1, SeqCst);
        Unfinished(self.clone())
    }

    /// Runs `call`, which counts from when it is detached.
    pub async fn watch<T>(self: Arc<Self>, call: impl Future<Output = Result<T>>) -> Result<T> {
        let (mut call, mut counted) = (pin!(call), None);
        let result = poll_fn(|context| {
            if counted.is_none() && is_detached() {
                counted = Some(self.count());
            }
            call.as_mut().poll(context)
        })
        .await;
        if let Some(error) = result.as_ref().err().filter(|it| counted.is_some() && it.is_loss()) {
            tracing::warn!("a detached call failed: {error}");
            self.first_loss.get_or_init(|| format!("a detached call failed: {error}"));
        }
        result
    }

    /// Waits until all have ended, and fails if any was lost.
    pub async fn settle(&self) -> Result<()> {
        loop {
            let finished = self.finished.listen();
            if self.unfinished.load(SeqCst) == 0 {
                break;
            }
            finished.await;
        }
        let lost = |loss: &String| Error::new(ErrorKind::Closed, loss.clone()).having_run(true);
        self.first_loss.get().map(lost).map_or(Ok(()), Err)
    }
}
