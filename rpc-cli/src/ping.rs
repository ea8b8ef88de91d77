//! `coverb ping`: round trips at intervals, and their statistics at the end.

use crate::flags::Trust;
use crate::output::say;
use crate::process;
use crate::service::ECHO;
use crate::units::{self, KIB, Nanos};
use anyhow::{Result, ensure};
use coverb::{Address, Client, Connection, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

const EXAMPLES: &str = "\
A connection that ends is opened again. The exit status is 1 if nothing was answered.

Examples:
  coverb ping shm://test
  coverb ping rdma://192.0.2.1:7471 -c 100 -i 10ms -s 4k";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Ping {
    /// The server
    #[arg(value_name = "ADDR")]
    address: Address,
    /// Stop after this many [default: go on until interrupted]
    #[arg(short, long, value_name = "N", value_parser = units::count(1..=1_000_000_000))]
    count: Option<usize>,
    /// The time from one to the next; a bare number is seconds
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = units::time_in("s"))]
    interval: Duration,
    /// How long to wait for a connection or an answer; a bare number is seconds
    #[arg(short = 'W', long, value_name = "TIME", default_value = "2s")]
    #[arg(value_parser = units::time_in("s"))]
    timeout: Duration,
    /// Have the standard service echo this many bytes, up to 64 MiB [default: call no handler]
    #[arg(short, long, value_parser = units::size(0..=64 * KIB * KIB))]
    size: Option<usize>,
    /// Print only the statistics
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    trust: Trust,
}

/// A round trip that any server answers, and that runs none of the application's handlers.
pub fn probe(conn: &Connection) -> coverb::Result<()> {
    match conn.open_region("coverb-ping").wait() {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

impl Ping {
    pub fn run(self) -> Result<()> {
        let client = self.trust.impatient_client(&self.address, self.timeout)?.build()?;
        let mut conn = client.connect(&self.address).wait()?;
        let (stop, stopped) = mpsc::channel::<()>();
        process::on_stop_signal(move || drop(stop))?;
        let outcome = say!("PING {} over {}", self.address, conn.transport())
            .and_then(|()| self.repeat(&client, &mut conn, &stopped));
        let _ = conn.close().wait();
        let statistics = outcome?;
        say!("\n--- {} ping statistics ---\n{statistics}", self.address)?;
        ensure!(statistics.received > 0, "nothing was answered");
        Ok(())
    }

    fn repeat(
        &self,
        client: &Client,
        conn: &mut Connection,
        stopped: &mpsc::Receiver<()>,
    ) -> Result<Statistics> {
        let (mut statistics, mut rng) = (Statistics::default(), fastrand::Rng::with_seed(1));
        let mut request = self.size.map(|size| vec![0; size]);
        loop {
            let started = Instant::now();
            request.iter_mut().for_each(|request| rng.fill(request));
            let outcome = self.once(client, conn, request.as_deref());
            statistics.add(outcome.as_ref().ok().copied());
            let (sequence, peer) = (statistics.sent, conn.peer_addr());
            match (outcome, self.size) {
                _ if self.quiet => {}
                (Ok(time), None) => {
                    say!("reply from {peer}: seq={sequence} time={}", Nanos::from(time))?
                }
                (Ok(time), Some(size)) => {
                    say!("{size} bytes from {peer}: seq={sequence} time={}", Nanos::from(time))?
                }
                (Err(error), _) => say!("no reply: seq={sequence} {error:#}")?,
            }
            let pause = self.interval.saturating_sub(started.elapsed());
            if self.count == Some(sequence)
                || stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout)
            {
                return Ok(statistics);
            }
        }
    }

    fn once(
        &self,
        client: &Client,
        conn: &mut Connection,
        request: Option<&[u8]>,
    ) -> Result<Duration> {
        if conn.close_reason().is_some() {
            *conn = client.connect(&self.address).wait()?;
        }
        let started = Instant::now();
        let Some(request) = request else { return Ok(probe(conn).map(|()| started.elapsed())?) };
        let (reply, time) = (conn.call(ECHO, request).wait()?, started.elapsed());
        ensure!(reply == *request, "the reply differs from the request");
        Ok(time)
    }
}

#[derive(Default)]
struct Statistics {
    sent: usize,
    received: usize,
    min_ns: f64,
    max_ns: f64,
    sum_ns: f64,
    sum_of_squares: f64,
}

impl Statistics {
    fn add(&mut self, round_trip: Option<Duration>) {
        self.sent += 1;
        let Some(Nanos(ns)) = round_trip.map(Nanos::from) else { return };
        self.min_ns = if self.received == 0 { ns } else { self.min_ns.min(ns) };
        self.max_ns = self.max_ns.max(ns);
        self.sum_ns += ns;
        self.sum_of_squares += ns * ns;
        self.received += 1;
    }
}

impl std::fmt::Display for Statistics {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Statistics { sent, received, .. } = *self;
        // Rounded up, so that 0% means that nothing was lost.
        let lost = (100 * (sent - received)).div_ceil(sent);
        write!(f, "{sent} sent, {received} received, {lost}% lost")?;
        if received == 0 {
            return Ok(());
        }
        let mean = self.sum_ns / received as f64;
        let deviation = (self.sum_of_squares / received as f64 - mean * mean).max(0.0).sqrt();
        let [min, mean, max, deviation] = [self.min_ns, mean, self.max_ns, deviation].map(Nanos);
        write!(f, "\nrtt min/avg/max/mdev = {min} / {mean} / {max} / {deviation}")
    }
}
