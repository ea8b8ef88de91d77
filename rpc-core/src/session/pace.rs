//! How much one-sided work may be with a card: enough for the fastest link, and on a slow one no
//! more than leaves in a fraction of a second. Small calls, aborts and revocations queue behind it.

use std::time::Duration;

const LEAST_BYTES: usize = 64 << 10;
/// 400 Gbit/s for 10 microseconds is 500,000 bytes.
const FIRST_BYTES: usize = 512 << 10;
const MOST_BYTES: usize = 4 << 20;
const QUICK: Duration = Duration::from_millis(50);
const SLOW: Duration = Duration::from_millis(200);

/// Smaller work is not worth two readings of the clock.
pub(super) const TIMED_BYTES: usize = 16 << 10;

pub(super) struct Pace {
    window_bytes: usize,
    posted_bytes: usize,
}

impl Default for Pace {
    fn default() -> Pace {
        Pace { window_bytes: FIRST_BYTES, posted_bytes: 0 }
    }
}

impl Pace {
    /// The most bytes for the next post, or 0 if that must wait.
    pub fn room(&self) -> usize {
        if self.posted_bytes < self.window_bytes { self.window_bytes / 2 } else { 0 }
    }

    pub fn post(&mut self, bytes: usize) {
        self.posted_bytes += bytes;
    }

    pub fn complete(&mut self, bytes: usize, took: Option<Duration>) {
        self.posted_bytes -= bytes;
        self.window_bytes = match took {
            Some(took) if took < QUICK => (self.window_bytes + bytes).min(MOST_BYTES),
            Some(took) if took > SLOW => (self.window_bytes / 2).max(LEAST_BYTES),
            _ => self.window_bytes,
        };
    }
}
