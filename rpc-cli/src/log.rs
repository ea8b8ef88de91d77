//! The log of a server. A thread of its own writes it to standard error, so a reader that stalls
//! costs lines and holds up neither calls nor the end of the process.
//!
//! `tracing-appender` does not tell the reader about lost lines, and prints while it shuts down.

use anyhow::{Context, Result};
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

const MAX_WAITING_LINES: usize = 4096;
/// At the end, the reader is given up on once it has taken no line for this long.
const STALL_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Counts {
    waiting: AtomicU64,
    dropped: AtomicU64,
}

struct Queue {
    lines: SyncSender<Vec<u8>>,
    counts: Arc<Counts>,
}

/// The subscriber hands over each event in one write.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.counts.waiting.fetch_add(1, Relaxed);
        if self.lines.try_send(line.to_vec()).is_err() {
            self.counts.dropped.fetch_add(1, Relaxed);
            self.counts.waiting.fetch_sub(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping it waits for the lines that have not been written yet.
pub struct Log {
    counts: Arc<Counts>,
    /// Gets a message when a line has been written.
    progress: Receiver<()>,
}

impl Log {
    /// Starts to take the library's and the service's events.
    pub fn start() -> Result<Log> {
        let (lines, waiting) = mpsc::sync_channel::<Vec<u8>>(MAX_WAITING_LINES);
        let (written, progress) = mpsc::sync_channel(1);
        let log = Log { counts: Arc::default(), progress };
        let counts = log.counts.clone();
        let write = move || {
            for line in waiting {
                let _ = io::stderr().write_all(&line);
                if let dropped @ 1.. = counts.dropped.swap(0, Relaxed) {
                    crate::output::note(format_args!(
                        "coverb: {dropped} lines of this log were dropped, as it was read too slowly"
                    ));
                }
                counts.waiting.fetch_sub(1, Relaxed);
                let _ = written.try_send(());
            }
        };
        std::thread::Builder::new()
            .name("log".into())
            .spawn(write)
            .context("cannot start a thread")?;
        let queue = Arc::new(Queue { lines, counts: log.counts.clone() });
        tracing_subscriber::fmt().with_writer(queue).with_ansi(false).with_target(false).init();
        Ok(log)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        while self.counts.waiting.load(Relaxed) > 0
            && self.progress.recv_timeout(STALL_LIMIT).is_ok()
        {}
    }
}
