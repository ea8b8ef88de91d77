//! `coverb cmtime`: rdma-core's `cmtime`, with its flags and its table, and failures counted.

mod client;

use crate::output::{self, say};
use crate::serve::READY;
use crate::{process, units};
use anyhow::{Context, Result, bail};
use client::{Plan, StepTimes, time_connections};
use coverb_core::transport::verbs::bare::{BareEvent, BareId, EventKind};
use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::Duration;

const EXAMPLES: &str = "\
Either side may be rdma-core's cmtime instead. `coverb serve` is no server for this: to time whole
coverb connections, use `coverb bench --op connect`.

Examples:
  coverb cmtime -b 192.0.2.1
  coverb cmtime -s 192.0.2.1 -c 1000";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Cmtime {
    /// The server to connect to; without it, be the server
    #[arg(short, long, value_name = "HOST")]
    server: Option<String>,
    /// The local address to bind to [default: any]
    #[arg(short, long, value_name = "HOST")]
    bind: Option<String>,
    /// Connections, 1 to 65,535
    #[arg(short, long, value_name = "N", default_value = "100")]
    #[arg(value_parser = units::count(1..=65_535))]
    connections: usize,
    /// The server's port
    #[arg(short, long, default_value = "7471")]
    port: u16,
    /// How often to retry resolving the address and the route, 0 to 7
    #[arg(short, long, value_name = "N", default_value = "2")]
    #[arg(value_parser = clap::value_parser!(u8).range(0..=7))]
    retries: u8,
    /// How long each try may take; a bare number is milliseconds
    #[arg(short, long, value_name = "TIME", default_value = "2000")]
    #[arg(value_parser = units::time_in("ms"))]
    timeout: Duration,
}

impl Cmtime {
    pub fn run(self) -> Result<()> {
        process::raise_descriptor_limit();
        let local = self.bind.as_deref().map(|host| resolve(host, self.port)).transpose()?;
        let Some(server) = &self.server else {
            return serve(local.unwrap_or((Ipv4Addr::UNSPECIFIED, self.port).into()));
        };
        let steps = time_connections(Plan {
            server: resolve(server, self.port)?,
            source: local.map(|local| local.ip()),
            connections: self.connections,
            retries: self.retries,
            timeout: self.timeout.max(Duration::from_millis(1)),
        })?;
        say!("step              total ms     max ms     min us  us / conn     failed")?;
        steps.iter().try_for_each(|step| say!("{}", row(step)))?;
        let failures = steps.iter().filter_map(|step| {
            let StepTimes { name, failures, first_error, .. } = step;
            first_error.as_ref().map(|error| format!("{failures} failed at {name}: {error}"))
        });
        match failures.collect::<Vec<_>>().join("\n") {
            failures if failures.is_empty() => Ok(()),
            failures => bail!(failures),
        }
    }
}

fn resolve(host: &str, port: u16) -> Result<SocketAddr> {
    let fault = || format!("cannot resolve {host:?}");
    (host.trim_matches(['[', ']']), port)
        .to_socket_addrs()
        .with_context(fault)?
        .next()
        .with_context(fault)
}

fn row(step: &StepTimes) -> String {
    let micros = |time: Option<&Duration>| time.map_or(0.0, |time| time.as_secs_f64() * 1e6);
    let (total, took) = (micros(Some(&step.total)), step.passed.iter());
    format!(
        "{:13}: {:11.2}{:11.2}{:11.2}{:11.2}{:11}",
        step.name,
        total / 1e3,
        micros(took.clone().max()) / 1e3,
        micros(took.min()),
        match step.passed.len() + step.failures {
            0 => 0.0,
            connections => total / connections as f64,
        },
        step.failures
    )
}

/// Whether the connection is over, or will never be.
fn has_ended(event: &BareEvent) -> bool {
    matches!(event.kind(), EventKind::Disconnected | EventKind::Failed)
}

/// Accepts every request, and holds each connection until its client ends it.
fn serve(local: SocketAddr) -> Result<()> {
    let (stopped, stop) = std::io::pipe()?;
    process::on_stop_signal(move || drop(stop))?;
    // The retry count of each connection comes with its request.
    let (local, mut listener) = BareId::new(0)
        .and_then(|mut id| Ok((id.listen(local)?, id)))
        .with_context(|| format!("cannot listen on {local}"))?;
    let _ = say!("{READY}rdma://{local}");
    let (mut connections, mut accepted, mut failed) = (HashMap::new(), 0u64, 0u64);
    while !listener.block(Some(stopped.as_fd()), None) {
        while let Some(mut event) = listener.next_event() {
            match event.accept() {
                Some(Ok(mut id)) => {
                    accepted += 1;
                    connections.insert(id.key(), id);
                }
                Some(Err(error)) => {
                    failed += 1;
                    output::note(format_args!("coverb: a connection was not accepted: {error}"));
                }
                None if !has_ended(&event) => {}
                None if event.subject() == listener.key() => {
                    bail!("the listener ended: {}", event.error())
                }
                None => drop(connections.remove(&event.subject())),
            }
        }
    }
    say!("{accepted} accepted, {failed} failed")
}
