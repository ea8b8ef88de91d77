//! A channel's calls that nobody waits for, whose loss only its close can report.

use coverb_core::event_loop::is_detached;
use coverb_core::{Error, ErrorKind, Result};
use event_listener::Event;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

#[derive(Default)]
pub(super) struct Detached {
    unfinished: AtomicUsize,
    /// Those that have failed with `Closed` for want of a connection.
    unsent: AtomicUsize,
    finished: Event,
}

struct Unfinished<'a>(&'a Detached);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.unfinished.fetch_sub(1, SeqCst);
        self.0.finished.notify(usize::MAX);
    }
}

impl Detached {
    /// Runs `call`, which counts from when it is detached.
    pub async fn watch<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let (mut call, mut counted) = (pin!(call), None);
        let result = poll_fn(|context| {
            if counted.is_none() && is_detached() {
                self.unfinished.fetch_add(1, SeqCst);
                counted = Some(Unfinished(self));
            }
            call.as_mut().poll(context)
        })
        .await;
        if let (Some(_), Err(error)) = (&counted, &result)
            && error.kind() == ErrorKind::Closed
            && !error.may_have_run()
        {
            self.unsent.fetch_add(1, SeqCst);
        }
        result
    }

    /// Waits until all have ended, and fails if any was not sent.
    pub async fn settle(&self) -> Result<()> {
        loop {
            let finished = self.finished.listen();
            if self.unfinished.load(SeqCst) == 0 {
                break;
            }
            finished.await;
        }
        match self.unsent.load(SeqCst) {
            0 => Ok(()),
            count => {
                let fault = format!("{count} detached calls found no connection");
                Err(Error::new(ErrorKind::Closed, fault).having_run(true))
            }
        }
    }
}
