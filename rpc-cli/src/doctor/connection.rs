//! Findings about the way to a server: each step that passed, or the one that failed.

use super::{Finding, Verdict, list};
use crate::ping::probe;
use crate::units::Nanos;
use coverb::{Address, Client, Connection, Error, ErrorKind, SetupStep, Transport};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

pub fn findings(client: &Client, address: &Address, timeout: Duration) -> Vec<Finding> {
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
        Err(error) => findings.push(failed(address, &hosts, timeout, &error)),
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

fn failed(address: &Address, hosts: &[SocketAddr], timeout: Duration, error: &Error) -> Finding {
    let (detail, transport) = (error.to_string(), address.transport());
    let finding = |step: &dyn ToString, fix: &[&str]| {
        Finding::ok(step.to_string(), &detail).judged(Verdict::Fail, fix)
    };
    // Silence and nonsense look alike before and after TCP has connected, so that is tried alone.
    let tcp_connects = || {
        transport.is_none_or(|it| it == Transport::Tcp)
            && hosts.iter().any(|host| TcpStream::connect_timeout(host, timeout).is_ok())
    };
    // The errors of these steps name them.
    let unresolved = [SetupStep::BindAddr, SetupStep::ResolveAddr, SetupStep::ResolveRoute]
        .into_iter()
        .find(|step| transport == Some(Transport::Rdma) && detail.contains(&format!("({step}: ")));
    let serve =
        format!("coverb serve '{address}'   # on the server, or whatever should listen there");
    match (error.kind(), unresolved.zip(hosts.first())) {
        (ErrorKind::Refused | ErrorKind::Overloaded, _) => finding(&SetupStep::Handshake, &[]),
        (_, Some((step, host))) => finding(
            &step,
            &[&format!("ip route get {}   # it must leave by an RDMA interface", host.ip())],
        ),
        (ErrorKind::Unsupported, _) => finding(&SetupStep::CreateId, &[]),
        (ErrorKind::OutOfMemory, _) if transport == Some(Transport::Rdma) => {
            finding(&SetupStep::CreateQp, &["ulimit -l unlimited"])
        }
        _ if tcp_connects() => finding(&SetupStep::Handshake, &[]),
        _ => finding(&SetupStep::Connect, &[&serve]),
    }
}
