//! Findings about the way to a server: each step that passed, or the one that failed.

use super::{Finding, Verdict, list, shell_word};
use crate::ping::probe;
use crate::units::Nanos;
use coverb::{Address, Client, Connection, Error, ErrorKind, SetupStep, Transport};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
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
                let fix = format!("getent hosts {}", shell_word(host, "HOST"));
                return vec![finding.judged(Verdict::Fail, &[&fix])];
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
    match probe(conn) {
        Ok(()) => {
            findings.push(Finding::ok("round trip", Nanos::from(started.elapsed()).to_string()));
            findings.extend(conn.peer_addr().socket_addr().map(|peer| path_mtu(conn, peer.ip())));
        }
        Err(error) => {
            findings.push(Finding::ok("round trip", error.to_string()).judged(Verdict::Fail, &[]))
        }
    }
    let _ = conn.close().wait();
    findings
}

/// Sends a request that fills the largest packets, to a handler that does not exist. A path that
/// drops those still carries the handshake and every small call.
fn path_mtu(conn: &Connection, peer: IpAddr) -> Finding {
    /// Drawn at random, like the ids of typed methods.
    const UNUSED_RPC: u32 = 0x9c41_e7b6;
    const BYTES: usize = 8000;
    match conn.call(UNUSED_RPC, &[0; BYTES][..]).wait() {
        Err(error) if [ErrorKind::DeadlineExceeded, ErrorKind::Closed].contains(&error.kind()) => {
            let detail = format!(
                "small messages arrive, but one of {BYTES} bytes does not, so the path seems to \
                 carry less than this interface's MTU: {error}"
            );
            let find =
                format!("ping -M do -s 1472 {peer}   # raise -s to find what passes, and add 28");
            let lower =
                "sudo ip link set INTERFACE mtu BYTES   # on both hosts, or raise the switches'";
            Finding::ok("path MTU", detail).judged(Verdict::Fail, &[&find, lower])
        }
        _ => Finding::ok("path MTU", format!("a message of {BYTES} bytes arrives")),
    }
}

fn failed(address: &Address, hosts: &[SocketAddr], error: &Error) -> Finding {
    let step = error.setup_step().unwrap_or(SetupStep::Connect);
    let fix = match (step, error.kind()) {
        (SetupStep::BindAddr | SetupStep::ResolveAddr | SetupStep::ResolveRoute, _) => hosts
            .first()
            .map(|it| format!("ip route get {}   # it must leave by an RDMA interface", it.ip())),
        (SetupStep::CreateQp, ErrorKind::OutOfMemory) => Some("ulimit -l unlimited".into()),
        (SetupStep::Connect, ErrorKind::Unreachable) => Some(format!(
            "coverb serve {}   # on the server, or whatever should listen there",
            shell_word(&address.to_string(), "ADDR")
        )),
        _ => None,
    };
    Finding::ok(step.to_string(), error.to_string())
        .judged(Verdict::Fail, fix.as_deref().as_slice())
}
