//! Findings about the way to a server: each step that passed, or the one that failed.

use super::{Finding, Verdict, list};
use crate::ping::probe;
use crate::units::Nanos;
use coverb::{Address, Client, Connection, Error, ErrorKind, SetupStep, Transport};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

pub fn findings(client: &Client, address: &Address) -> Vec<Finding> {
    let (mut findings, mut hosts) = (Vec::new(), Vec::new());
    if address.transport() != Some(Transport::Shm) {
        let text = address.to_string();
        let place = text.split_once("://").map_or(&text[..], |(_, place)| place);
        match place.to_socket_addrs() {
            Ok(found) => hosts.extend(found),
            Err(error) => {
                let host = place.rsplit_once(':').map_or(place, |(host, _)| host);
                let finding = Finding::ok("resolve name", format!("{host}: {error}"));
                return vec![finding.judged(Verdict::Fail, &[&format!("getent hosts '{host}'")])];
            }
        }
        findings.push(Finding::ok("resolve name", list(&hosts)));
    }
    match client.connect(address).wait() {
        Ok(conn) => findings.extend(passed(&conn)),
        Err(error) => findings.push(failed(address, &hosts, &error)),
    }
    findings
}

fn passed(conn: &Connection) -> Vec<Finding> {
    let took = |(step, time): (SetupStep, Duration)| {
        Finding::ok(step.to_string(), Nanos::from(time).to_string())
    };
    let mut findings: Vec<_> = conn.setup_times().into_iter().map(took).collect();
    findings.push(match (conn.fallback_reason(), conn.device()) {
        (Some(reason), _) => {
            Finding::ok("transport", format!("tcp, because RDMA failed: {reason}"))
                .judged(Verdict::Warn, &[])
        }
        (None, Some(device)) => {
            Finding::ok("transport", format!("{} on {device}", conn.transport()))
        }
        (None, None) => Finding::ok("transport", conn.transport().to_string()),
    });
    let started = Instant::now();
    findings.push(match probe(conn) {
        Ok(()) => Finding::ok("round trip", Nanos::from(started.elapsed()).to_string()),
        Err(error) => Finding::ok("round trip", error.to_string()).judged(Verdict::Fail, &[]),
    });
    let _ = conn.close().wait();
    findings
}

fn failed(address: &Address, hosts: &[SocketAddr], error: &Error) -> Finding {
    let step = error.setup_step().unwrap_or(SetupStep::Connect);
    let fix = match (step, error.kind()) {
        (SetupStep::BindAddr | SetupStep::ResolveAddr | SetupStep::ResolveRoute, _) => hosts
            .first()
            .map(|it| format!("ip route get {}   # it must leave by an RDMA interface", it.ip())),
        (SetupStep::CreateQp, ErrorKind::OutOfMemory) => Some("ulimit -l unlimited".into()),
        (SetupStep::Connect, ErrorKind::Unreachable) => Some(format!(
            "coverb serve '{address}'   # on the server, or whatever should listen there"
        )),
        _ => None,
    };
    Finding::ok(step.to_string(), error.to_string())
        .judged(Verdict::Fail, fix.as_deref().as_slice())
}
