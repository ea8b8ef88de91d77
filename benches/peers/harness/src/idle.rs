//! Measures the CPU share of a server that has nothing to do.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::process::{Invocation, PATIENCE, Process};

/// One round of heartbeats, at coverb's default silence limit.
const WINDOW: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(20);
/// Kept between the window and the server's start, or the client's end. Closing a hundred connections
/// takes half of it in the guest.
const MARGIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    cpu: Duration,
}

impl Reading {
    fn take(server: &Process) -> Result<Self> {
        Ok(Self { cpu: server.cpu_time()?, at: Instant::now() })
    }

    fn share_since(self, earlier: Self) -> f64 {
        (self.cpu - earlier.cpu).div_duration_f64(self.at - earlier.at)
    }
}

/// `client` holds idle connections. It cannot run without calling, so it makes one call a second on one
/// more connection, and that counts against the server.
pub fn cpu_share(server: &Process, client: Option<Invocation>) -> Result<f64> {
    let Some(client) = client else {
        sleep(MARGIN);
        let first = Reading::take(server)?;
        sleep(WINDOW);
        return Ok(Reading::take(server)?.share_since(first));
    };
    let duration = format!("{}ms", (WINDOW + MARGIN + 10 * TICK).as_millis());
    let (started, client) =
        (Instant::now(), Process::start(&client.flag("--rate", 1).flag("--duration", duration))?);
    let mut readings = Vec::new();
    while !client.ends_within(TICK)? {
        ensure!(started.elapsed() < PATIENCE, "the client did not end within {PATIENCE:?}");
        readings.push(Reading::take(server)?);
    }
    let ended = Instant::now();
    crate::runner::report(client.finish()?)?;
    share_before(&readings, ended).context("the client ended too soon to leave an idle window")
}

/// The client does not say when it has connected, so the window is counted back from its end.
fn share_before(readings: &[Reading], ended: Instant) -> Option<f64> {
    let last = readings.iter().rfind(|reading| reading.at + MARGIN <= ended)?;
    let first = readings.iter().rfind(|reading| reading.at + WINDOW <= last.at)?;
    Some(last.share_since(*first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn window_leaves_out_connecting_and_closing() {
        let origin = Instant::now();
        let at = |ms| origin + Duration::from_millis(ms);
        // Busy for the first 200 ms and the last 500, and 1% throughout.
        let cpu = |ms: u64| {
            Duration::from_micros((ms.min(200) + ms.saturating_sub(3500)) * 1000 + ms * 10)
        };
        let readings: Vec<_> =
            (0..=4000).step_by(20).map(|ms| Reading { at: at(ms), cpu: cpu(ms) }).collect();
        assert!((share_before(&readings, at(4000)).unwrap() - 0.01).abs() < 1e-9);
        assert_eq!(share_before(&readings[..100], at(2000)), None);
    }
}
