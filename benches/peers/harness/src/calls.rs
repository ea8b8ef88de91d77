//! The rows for the calls that real services make: handlers that wait, metadata, interceptors,
//! failures, channels and executors. Most give a call's rate as a share of the plain echo's.

use peer_common::Op;

use crate::rows::Row;
use crate::trial::Metric::{P50, Rate};
use crate::trial::Program::{Tarpc, Tonic, Ucx};
use crate::trial::Transport::{self, Shm, Tcp, Verbs};
use crate::trial::{Interceptors, Runtime, Trial};

const HEADLINE: &str = "32 B echo that yields and carries two metadata pairs";

pub fn groups() -> Vec<Vec<Row>> {
    [headlines(), [Shm, Tcp, Verbs].map(shares).into()].concat()
}

fn pipelined(transport: Transport) -> Trial {
    Trial { depth: 64, ..Trial::echo(transport) }
}

/// The peers make their plain echo, which is less work than coverb's call.
fn headlines() -> Vec<Vec<Row>> {
    let row = |id, what, plain: Trial, metric| {
        let trial = Trial { op: Op::Yield, metadata: 2, ..plain };
        Row::on_transport(id, &format!("{HEADLINE}, {what}"), trial, metric)
    };
    let rate = |id, name, transport, peer| {
        let plain = pipelined(transport);
        row(id, "depth 64", plain, Rate).against(name, plain.by(peer))
    };
    let median = |id, name, transport, peer| {
        let plain = Trial::echo(transport);
        row(id, "median", plain, P50).against(name, plain.by(peer))
    };
    vec![
        vec![rate("headline-ucx", "UCX `ucp_am_bw`, one way", Shm, Ucx)],
        vec![median("headline-median-ucx", "UCX `ucp_am_lat`", Shm, Ucx)],
        vec![
            rate("headline-tarpc", "tarpc's plain echo", Tcp, Tarpc),
            rate("headline-tonic", "tonic's plain echo", Tcp, Tonic),
        ],
        vec![median("headline-median-tarpc", "tarpc's plain echo", Tcp, Tarpc)],
    ]
}

fn shares(transport: Transport) -> Vec<Row> {
    let plain = pipelined(transport);
    let of = |op| Trial { op, ..plain };
    let intercepted = Trial { interceptors: Interceptors::Server, ..of(Op::AtOnce) };
    let production = Trial { metadata: 2, interceptors: Interceptors::Both, ..intercepted };
    let (tasks, many) = (
        Trial { runtime: Some(Runtime::Tokio), ..plain },
        Trial { servers: 128, ..of(Op::Channel) },
    );
    // Each target is the least share on shm, and then that on the other transports.
    let rows = [
        ("yield", "the handler yields once", of(Op::Yield), Some((0.5, 0.7))),
        ("sleep", "the handler sleeps 10 µs", of(Op::SleepEcho), Some((0.25, 0.6))),
        ("lock", "the handler takes an async lock, and yields", of(Op::Lock), Some((0.3, 0.5))),
        ("interceptor", "an interceptor at the server", intercepted, Some((0.5, 0.7))),
        ("metadata", "two pairs, and an interceptor at each end", production, Some((0.35, 0.5))),
        ("status", "the handler fails with a `Status`", of(Op::Status), Some((0.6, 0.8))),
        ("keyed", "through a channel, with a key", of(Op::Keyed), Some((0.4, 0.6))),
        ("on-tokio", "the handler runs on tokio", of(Op::OnTokio), Some((0.15, 0.3))),
        ("on-pool", "the handler runs on a thread pool", of(Op::OnPool), Some((0.15, 0.3))),
        ("tasks", "from 64 tokio tasks", tasks, Some((0.5, 0.8))),
        ("nested", "the handler makes a nested call", of(Op::Nested), None),
        ("responder", "a responder answers from another thread", of(Op::Responder), None),
        ("servers", "through a channel of 128 servers", many, None),
    ];
    let row = |(id, work, trial, targets): (_, &str, Trial, Option<(f64, f64)>)| {
        let row = Row::on_transport(&format!("call-{id}"), work, trial, Rate)
            .against("the plain echo at depth 64", plain);
        targets.map_or(row, |(shm, other)| row.at_least(if transport == Shm { shm } else { other }))
    };
    rows.map(row).into()
}
