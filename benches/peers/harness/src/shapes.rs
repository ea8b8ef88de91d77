//! The rows for the shapes in which applications call: under tokio, on many connections, on a shared
//! core and through a channel. Most set coverb against itself in the benchmark's own shape.

use peer_common::Op;

use crate::rows::Row;
use crate::trial::Metric::{P50, Rate};
use crate::trial::Program::{Floors, Tarpc};
use crate::trial::Transport::{self, Shm, Tcp, Verbs};
use crate::trial::{Runtime, Trial};

pub fn groups() -> Vec<Vec<Row>> {
    vec![
        vec![
            awaited("shm-tokio-1", "shm, 32 B echo awaited under tokio, median", Shm).at_most(2.0),
            awaited_multi("shm-tokio-multi-1", "shm, the same on the multi-thread runtime", Shm),
        ],
        vec![
            many_tasks("shm-tokio-64", "shm, 64 tokio tasks on one connection", Shm),
            many_multi("shm-tokio-multi-64", "shm, the same on two workers that share a core", Shm),
        ],
        vec![coroutines("shm-coroutines-64", "shm, 64 coroutines of a client runtime", Shm)],
        vec![fan("shm-connections", "shm, one call in flight on each of 512 connections", Shm)],
        vec![one_core("shm-one-core", "shm, 32 B echo, both ends on one core, median", Shm)],
        vec![channel("shm-channel", "shm, 32 B echo through a `Channel`, median", Shm)],
        vec![
            awaited("tcp-tokio-1", "TCP, 32 B echo awaited under tokio, median", Tcp).at_most(1.15),
            awaited_multi("tcp-tokio-multi-1", "TCP, the same on the multi-thread runtime", Tcp),
        ],
        vec![
            many_tasks("tcp-tokio-64", "TCP, 64 tokio tasks on one connection", Tcp),
            Row::new(
                "tcp-tokio-64-tarpc",
                "TCP, 64 tokio tasks on one connection",
                tasks(Tcp, 64),
                Rate,
            )
            .against("tarpc", Trial { depth: 64, ..Trial::echo(Tcp) }.by(Tarpc))
            .at_least(4.0),
            many_multi("tcp-tokio-multi-64", "TCP, 64 tasks on two workers that share a core", Tcp),
        ],
        vec![coroutines("tcp-coroutines-64", "TCP, 64 coroutines of a client runtime", Tcp)],
        vec![fan("tcp-connections", "TCP, one call in flight on each of 512 connections", Tcp)],
        vec![one_core("tcp-one-core", "TCP, 32 B echo, both ends on one core, median", Tcp)],
        vec![
            awaited("verbs-tokio-1", "verbs, 32 B echo awaited under tokio, median", Verbs)
                .at_most(1.15),
        ],
        vec![many_tasks("verbs-tokio-64", "verbs, 64 tokio tasks on one connection", Verbs)],
    ]
}

fn tasks(transport: Transport, count: u64) -> Trial {
    Trial { runtime: Some(Runtime::Tokio), depth: count, ..Trial::echo(transport) }
}

fn awaited(id: &'static str, work: &'static str, transport: Transport) -> Row {
    Row::new(id, work, tasks(transport, 1), P50).against("a plain `wait`", Trial::echo(transport))
}

fn awaited_multi(id: &'static str, work: &'static str, transport: Transport) -> Row {
    let single = tasks(transport, 1);
    Row::new(id, work, Trial { runtime: Some(Runtime::TokioMulti), ..single }, P50)
        .against("the single-thread runtime", single)
        .at_most(2.0)
}

fn many_tasks(id: &'static str, work: &'static str, transport: Transport) -> Row {
    Row::new(id, work, tasks(transport, 64), Rate)
        .against("a plain thread at depth 64", Trial { depth: 64, ..Trial::echo(transport) })
        .at_least(1.0 / 3.0)
}

fn coroutines(id: &'static str, work: &'static str, transport: Transport) -> Row {
    Row::new(id, work, Trial { runtime: Some(Runtime::Coroutines), ..tasks(transport, 64) }, Rate)
        .against("a plain thread at depth 64", Trial { depth: 64, ..Trial::echo(transport) })
}

fn many_multi(id: &'static str, work: &'static str, transport: Transport) -> Row {
    let multi = Trial { runtime: Some(Runtime::TokioMulti), threads: 2, ..tasks(transport, 32) };
    Row::new(id, work, multi, Rate)
        .against("the single-thread runtime", tasks(transport, 64))
        .at_least(0.5)
}

fn fan(id: &'static str, work: &'static str, transport: Transport) -> Row {
    let on = |count| Trial { connections: count, depth: count, ..Trial::echo(transport) };
    Row::new(id, work, on(512), Rate).against("on 8", on(8)).at_least(0.5)
}

fn one_core(id: &'static str, work: &'static str, transport: Transport) -> Row {
    let on = |transport| Trial { one_core: true, ..Trial::echo(transport) };
    Row::new(id, work, on(transport), P50)
        .against("a ping-pong over blocking TCP sockets", on(Tcp).by(Floors))
        .at_most(2.0)
}

fn channel(id: &'static str, work: &'static str, transport: Transport) -> Row {
    let echo = Trial::echo(transport);
    Row::new(id, work, Trial { op: Op::Channel, ..echo }, P50)
        .against("a `Connection`", echo)
        .at_most(1.5)
}
