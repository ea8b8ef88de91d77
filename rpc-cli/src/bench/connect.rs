//! Opening many connections: for a benchmark to use, and as the thing measured.

use super::Bench;
use super::tally::{Clock, Tally};
use anyhow::{Result, ensure};
use coverb::{Address, Channel, ChannelState, Client, Connection, Op};
use std::ops::Deref;
use std::time::{Duration, Instant};

/// Connections that are only needed open this many at a time, so that none times out in a queue.
const AT_ONCE: usize = 64;
/// How long a channel may take to connect to all its servers.
const CHANNEL_PATIENCE: Duration = Duration::from_secs(60);

/// Open connections. Dropping it closes them all, and waits for that.
#[derive(Default)]
pub struct Open(Vec<Connection>);

impl Open {
    pub fn new(client: &Client, address: &Address, count: usize) -> Result<Open> {
        let mut open = Open::default();
        while open.len() < count {
            let some = (open.len()..count).take(AT_ONCE).map(|_| client.connect(address));
            for connecting in some.collect::<Vec<_>>() {
                open.0.push(connecting.wait()?);
            }
        }
        Ok(open)
    }
}

impl Deref for Open {
    type Target = [Connection];

    fn deref(&self) -> &[Connection] {
        &self.0
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let closing: Vec<Op<()>> = self.0.iter().map(Connection::close).collect();
        closing.into_iter().for_each(|closing| drop(closing.wait()));
    }
}

/// A channel that lists `address` as each of its `servers`, once it has connected to them all.
pub fn channel(client: &Client, address: &Address, servers: usize) -> Result<Channel> {
    let channel = Channel::builder(client, std::iter::repeat_n(address, servers)).build()?;
    let started = Instant::now();
    loop {
        channel.connection().wait()?;
        let endpoints = channel.endpoints();
        let Some(late) = endpoints.iter().find(|it| it.state != ChannelState::Ready) else {
            return Ok(channel);
        };
        let cause = late.last_error().map_or("no answer".into(), ToString::to_string);
        ensure!(
            started.elapsed() < CHANNEL_PATIENCE,
            "the channel did not connect to all {servers} servers: {cause}"
        );
        coverb::sleep(Duration::from_millis(1)).wait()?;
    }
}

/// Opens all the connections at once, in rounds. Closing them between rounds is not timed.
pub fn measure(bench: &Bench, client: &Client, clock: &Clock) -> Tally {
    let mut tally = Tally::new();
    let end_ns = clock.now_ns() + bench.duration.as_nanos() as u64;
    loop {
        let (start_ns, mut open) = (clock.now_ns(), Open::default());
        let all = (0..bench.connections).map(|_| (clock.now_ns(), client.connect(&bench.address)));
        for (since_ns, connecting) in all.collect::<Vec<_>>() {
            match connecting.wait() {
                Ok(conn) => {
                    tally.time(since_ns, clock.now_ns());
                    open.0.push(conn);
                }
                Err(error) => tally.fail(error),
            }
        }
        tally.elapsed_ns += clock.now_ns() - start_ns;
        tally.done += open.len() as u64;
        drop(open);
        if tally.errors > 0 || clock.now_ns() >= end_ns {
            return tally;
        }
    }
}
