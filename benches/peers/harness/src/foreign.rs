//! Drives the tools that have flags of their own: `ucx_perftest`, perftest and `cmtime`.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use peer_common::Op;

use crate::parse;
use crate::process::{Ended, Invocation, PATIENCE, Process};
use crate::runner::{Runner, still_running};
use crate::trial::{Gap, Program, Sample, Transport, Trial};

/// Payloads up to this size are sent inline where perftest can, as in the raw ping-pong.
const INLINE_BYTES: u64 = 64;

pub fn ucx(
    runner: &Runner,
    tool: Invocation,
    trial: &Trial,
    previous: Option<&Sample>,
) -> Result<Sample, Gap> {
    let (transports, device) = match trial.transport {
        Transport::Shm => ("sm", None),
        Transport::Tcp | Transport::Tls => ("tcp", Some("lo")),
        Transport::Verbs => ("rc", runner.options.ucx_device.as_deref()),
    };
    let mut environment = vec!["env".to_owned(), format!("UCX_TLS={transports}")];
    environment.extend(device.map(|device| format!("UCX_NET_DEVICES={device}")));
    let address = runner.server_address(trial, free_port()?);
    let mut server = tool.under(environment).flag("-p", address.port());
    if address.is_ipv6() {
        server = server.arg("-6");
    }
    let (ping_pong, count) = (trial.depth == 1, iterations(runner, trial, previous));
    let test = match trial.op {
        _ if ping_pong => "ucp_am_lat",
        Op::Write => "ucp_put_bw",
        _ => "ucp_am_bw",
    };
    // The server learns the test from the client. -z passes memory that is already registered.
    let client = (server.clone().arg(address.ip()))
        .flag("-t", test)
        .flag("-s", trial.size)
        .flag("-n", count)
        .flag("-w", count.div_ceil(10))
        .flag_if("-O", (!ping_pong).then_some(trial.depth))
        .arg("-z")
        .arg("-f")
        .arg("-v")
        .arg_if("-y", trial.program == Program::UcxCopying);
    let output = run_pair(runner, trial, server, client, "Connection refused")?;
    Ok(parse::ucx(&output.stdout, ping_pong)?)
}

pub fn perftest(
    runner: &Runner,
    tool: Invocation,
    trial: &Trial,
    previous: Option<&Sample>,
) -> Result<Sample, Gap> {
    let address = runner.server_address(trial, free_port()?);
    let mut server = (tool.arg("-R").arg("-F").flag("-p", address.port()))
        .flag("-s", trial.size)
        .flag("-n", iterations(runner, trial, previous))
        .flag_if("-I", (trial.size <= INLINE_BYTES && trial.op != Op::Read).then_some(trial.size));
    if trial.depth > 1 {
        server = server.flag("-t", trial.depth).arg("--noPeak");
    }
    let output =
        run_pair(runner, trial, server.clone(), server.arg(address.ip()), "Unexpected CM event")?
            .stdout;
    Ok(match (trial.depth, trial.op) {
        (1, Op::Read) => parse::perftest_latency(&output, 1.0),
        (1, _) => parse::perftest_latency(&output, 2.0),
        _ => parse::perftest_rate(&output),
    }?)
}

pub fn cmtime(runner: &Runner, tool: Invocation, trial: &Trial) -> Result<Sample, Gap> {
    let usage = Process::start(&tool.clone().arg("-?"))?.finish()?;
    if !usage.stdout.contains("[-s server_address]") || usage.stdout.contains("num_threads") {
        return Err(Gap::Missing(
            "the cmtime on PATH is the newer, threaded one, whose report differs".into(),
        ));
    }
    let address = runner.server_address(trial, free_port()?);
    let tool = tool.flag("-p", address.port()).flag("-c", trial.connections);
    let (server, client) = (tool.clone().flag("-b", address.ip()), tool.flag("-s", address.ip()));
    let output = run_pair(runner, trial, server, client, "RDMA_CM_EVENT_REJECTED")?;
    Ok(parse::cmtime(&output.stdout, trial.connections)?)
}

/// These tools count operations, not time. The count follows the last round's rate, or at first a low guess.
fn iterations(runner: &Runner, trial: &Trial, previous: Option<&Sample>) -> u64 {
    let (seconds_each, bytes_per_sec) = match trial.transport {
        Transport::Shm => (0.5e-6, 4e9),
        Transport::Tcp | Transport::Tls => (20e-6, 1e9),
        Transport::Verbs => (200e-6, 50e6),
    };
    let guess = 1.0 / (seconds_each + trial.size as f64 / bytes_per_sec);
    let rate = previous.and_then(|sample| sample.ops_per_sec).unwrap_or(guess);
    ((rate * runner.duration(trial).as_secs_f64()) as u64).max(trial.depth * 4).max(8)
}

/// Runs a server and its client, and gives the client's output. These servers do not say when they are
/// ready, so the client starts again for as long as it prints `refusal` while the server runs.
fn run_pair(
    runner: &Runner,
    trial: &Trial,
    server: Invocation,
    client: Invocation,
    refusal: &str,
) -> Result<Ended, Gap> {
    let mut server = runner.start_server(trial, &server.on_core(runner.cores.server))?;
    let client = client.on_core(runner.cores.client);
    let started = Instant::now();
    loop {
        server.ends_within(Duration::from_millis(30))?;
        still_running(&mut server)?;
        let ended = Process::start(&client)?.finish()?;
        if !(ended.stdout.contains(refusal) || ended.stderr.contains(refusal))
            || started.elapsed() > PATIENCE
        {
            return Ok(ended.success()?);
        }
    }
}

/// These tools cannot choose a port themselves.
fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0").context("cannot find a free port")?.local_addr()?.port())
}
