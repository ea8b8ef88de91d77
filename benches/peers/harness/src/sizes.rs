//! The rows for messages of medium size, from 64 KiB to 4 MiB.

use peer_common::Op;

use crate::rows::{KIB, MIB, Row};
use crate::trial::Metric::{Bandwidth, P50, P99};
use crate::trial::Program::TokioSockets;
use crate::trial::Transport::{self, Shm, Tcp, Verbs};
use crate::trial::{Runtime, Trial};

pub fn groups() -> Vec<Vec<Row>> {
    let replies =
        [("64k", "64 KiB", 64 * KIB), ("256k", "256 KiB", 256 * KIB), ("1m", "1 MiB", MIB)];
    let mut groups = Vec::from(replies.map(|(id, name, size)| vec![to_tasks(id, name, size)]));
    groups.extend([Shm, Tcp].map(|transport| vec![floats(transport)]));
    groups.extend([Shm, Tcp, Verbs].map(beside));
    groups
}

fn fetch(transport: Transport, size: u64) -> Trial {
    Trial { op: Op::Fetch, size, ..Trial::echo(transport) }
}

fn to_tasks(id: &str, name: &str, size: u64) -> Row {
    let replies = Trial { depth: 32, ..fetch(Tcp, size) };
    let (id, work) = (format!("replies-{id}"), format!("replies of {name} to 32 tokio tasks"));
    Row::on_transport(&id, &work, Trial { runtime: Some(Runtime::Tokio), ..replies }, Bandwidth)
        .against("a tokio socket for each task", replies.by(TokioSockets))
        .at_least(0.9)
}

fn floats(transport: Transport) -> Row {
    let of = |op| Trial { op, size: MIB, ..Trial::echo(transport) };
    let work = "typed echo of 1 MiB as `Vec<f32>`, median";
    Row::on_transport("typed-floats", work, of(Op::TypedFloats), P50)
        .against("the same as bytes", of(Op::TypedBytes))
        .at_most(3.0)
}

fn beside(transport: Transport) -> Vec<Row> {
    let crowded = Trial { beside: Some(4 * MIB), ..Trial::echo(transport) };
    let row = |id, what, metric| {
        Row::on_transport(id, &format!("32 B echo beside 4 MiB replies, {what}"), crowded, metric)
            .against("a lone reply of 256 KiB", fetch(transport, 256 * KIB))
    };
    vec![row("beside", "median", P50).at_most(3.0), row("beside-p99", "p99", P99)]
}
