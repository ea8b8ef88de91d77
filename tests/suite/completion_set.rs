//! The completion set: what it reports, in which order, and its limit.

use crate::support::{Events, Gate, Net, PATIENCE, fails, noise, settles};
use coverb::{
    Access, CloseReason, Completion, CompletionKind as Kind, CompletionSet, Connection, ErrorKind,
    Memory, Outcome, RemoteRegion, Server, ServerBuilder,
};
use std::time::{Duration, Instant};

tests![
    connects_calls_and_closes_report_tag_kind_and_bytes,
    one_sided_operations_give_their_memory_back,
    stream_operations_report_their_lengths,
    stream_read_fails_when_the_stream_ends_first,
    failures_arrive_as_completions,
    slow_operation_holds_up_no_other_and_waits_time_out,
    full_set_refuses_before_anything_is_sent,
    dropping_the_set_cancels_its_operations,
    event_loop_over_many_connections_sees_each_tag_once,
    handler_takes_the_first_answer_and_is_cancelled_in_its_wait,
    set_moves_into_a_tokio_task,
];

const HELD: u32 = 1;

fn gated(net: Net, gate: &Gate) -> ServerBuilder {
    let gate = gate.clone();
    net.server().register_rpc_func(HELD, move |call| {
        gate.pass()?;
        call.reply(call.request())
    })
}

fn with_region(net: Net, server: ServerBuilder) -> (Server, Connection, RemoteRegion) {
    let rights = Access::READ | Access::WRITE | Access::ATOMIC;
    server.handle().publish("data", Memory::alloc(4096).unwrap(), rights).unwrap();
    let (server, conn) = net.pair(server);
    let region = conn.open_region("data").wait().unwrap();
    (server, conn, region)
}

#[track_caller]
fn next<Tag>(set: &mut CompletionSet<Tag>) -> Completion<Tag> {
    set.wait(PATIENCE).unwrap().expect("something should end")
}

#[track_caller]
fn succeeds(set: &mut CompletionSet, tag: u64, kind: Kind, bytes: u64) -> Outcome {
    let done = next(set);
    assert_eq!((done.tag, done.kind, done.bytes), (tag, kind, bytes), "{:?}", done.result);
    done.result.unwrap()
}

fn connects_calls_and_closes_report_tag_kind_and_bytes(net: Net) {
    let (server, mut set) = (net.serve(net.server()), CompletionSet::new());
    set.submit(1)
        .unwrap()
        .add(Kind::Connect, net.client().build().unwrap().connect(server.local_addr()));
    let Outcome::Connection(conn) = succeeds(&mut set, 1, Kind::Connect, 0) else { panic!() };

    let request = noise(1, 70_000);
    set.submit(2).unwrap().add(Kind::Call, conn.call(Net::ECHO, &request));
    assert!(
        matches!(succeeds(&mut set, 2, Kind::Call, 70_000), Outcome::Reply(it) if it == request)
    );
    set.submit(3).unwrap().add(Kind::Notify, conn.notify(Net::ECHO, b"hello"));
    assert!(matches!(succeeds(&mut set, 3, Kind::Notify, 0), Outcome::Done));
    set.submit(4).unwrap().add(Kind::Close, conn.close());
    assert!(matches!(succeeds(&mut set, 4, Kind::Close, 0), Outcome::Done));
    set.submit(5).unwrap().other(conn.closed());
    let Outcome::Other(reason) = succeeds(&mut set, 5, Kind::Other, 0) else { panic!() };
    assert_eq!(reason.downcast_ref(), Some(&CloseReason::Local));
    assert!(set.is_empty() && set.wait(None).unwrap().is_none());
}

fn one_sided_operations_give_their_memory_back(net: Net) {
    let immediates = Events::new();
    let report = immediates.clone();
    let (_server, conn, region) =
        with_region(net, net.server().on_write_imm(move |_, immediate| report.send(immediate)));
    let (bytes, set) = (noise(2, 300), &mut CompletionSet::new());
    let part = |range: std::ops::Range<usize>| conn.buffer_from(&bytes[range]).unwrap();

    set.submit(1).unwrap().add(Kind::Write, conn.write(part(0..100), region.at(0)));
    assert!(matches!(succeeds(set, 1, Kind::Write, 100), Outcome::Buffer(_)));
    set.submit(2)
        .unwrap()
        .add(Kind::Write, conn.write_with_imm(part(100..150).freeze(), region.at(100), 9));
    assert!(matches!(succeeds(set, 2, Kind::Write, 50), Outcome::SharedBuffer(_)));
    assert_eq!(immediates.next(), 9);
    let writes = [(part(150..160), region.at(150)), (part(160..300), region.at(160))];
    set.submit(3).unwrap().add(Kind::Write, conn.write_many(writes));
    assert!(matches!(succeeds(set, 3, Kind::Write, 150), Outcome::Pieces(it) if it.len() == 2));

    set.submit(4).unwrap().add(Kind::Read, conn.read(Memory::alloc(300).unwrap(), region.at(0)));
    assert!(
        matches!(succeeds(set, 4, Kind::Read, 300), Outcome::Memory(it) if it.to_vec() == bytes)
    );
    let reads = [200, 20].map(|offset| (part(0..7), region.at(offset)));
    set.submit(5).unwrap().add(Kind::Read, conn.read_many(reads));
    let Outcome::Pieces(pieces) = succeeds(set, 5, Kind::Read, 14) else { panic!() };
    let [Outcome::Buffer(far), Outcome::Buffer(near)] = &pieces[..] else { panic!() };
    assert_eq!((&far[..], &near[..]), (&bytes[200..207], &bytes[20..27]));

    set.submit(6).unwrap().add(Kind::Atomic, conn.fetch_add(region.at(1024), 5));
    assert!(matches!(succeeds(set, 6, Kind::Atomic, 8), Outcome::Word(0)));
    set.submit(7).unwrap().add(Kind::Atomic, conn.compare_swap(region.at(1024), 5, 6));
    assert!(matches!(succeeds(set, 7, Kind::Atomic, 8), Outcome::Word(5)));

    set.submit(8)
        .unwrap()
        .add(Kind::Write, conn.write_many_with_imm([(part(0..3), region.at(0))], 10));
    assert!(matches!(succeeds(set, 8, Kind::Write, 3), Outcome::Pieces(it) if it.len() == 1));
    assert_eq!(immediates.next(), 10);
    set.submit(9)
        .unwrap()
        .add(Kind::Read, conn.read_many_with_imm([(part(0..4), region.at(0))], 11));
    assert!(matches!(succeeds(set, 9, Kind::Read, 4), Outcome::Pieces(it) if it.len() == 1));
    assert_eq!(immediates.next(), 11);
}

/// A stream whose other end sends back what it reads.
fn echoing_stream(net: Net, set: &mut CompletionSet) -> (Server, coverb::Stream) {
    let (server, conn) = net.pair(net.server().register_stream_func(1, |mut stream| {
        std::io::copy(&mut stream.clone(), &mut stream)?;
        stream.close().wait()
    }));
    set.submit(0).unwrap().add(Kind::StreamOpen, conn.open_stream(1));
    let Outcome::Stream(stream) = succeeds(set, 0, Kind::StreamOpen, 0) else { panic!() };
    (server, stream)
}

fn stream_operations_report_their_lengths(net: Net) {
    let set = &mut CompletionSet::new();
    let (_server, stream) = echoing_stream(net, set);
    let bytes = noise(3, Net::scale(3 << 20, 100_000));
    set.submit(1).unwrap().add(Kind::StreamRead, stream.post_read(10));
    set.submit(2).unwrap().add(Kind::StreamRead, stream.post_read(bytes.len() - 10));
    set.submit(3).unwrap().add(Kind::StreamWrite, stream.post_write(&bytes[..77]));
    set.submit(4).unwrap().add(Kind::StreamWrite, stream.post_write(&bytes[77..]));
    set.submit(5).unwrap().add(Kind::StreamFinish, stream.finish());

    let mut all: Vec<_> = (0..5).map(|_| next(set)).collect();
    all.sort_by_key(|done| done.tag);
    let expected = [
        (Kind::StreamRead, 10),
        (Kind::StreamRead, bytes.len() - 10),
        (Kind::StreamWrite, 77),
        (Kind::StreamWrite, bytes.len() - 77),
        (Kind::StreamFinish, 0),
    ];
    let mut echoed = Vec::new();
    for (done, expected) in all.into_iter().zip(expected) {
        if let Outcome::Bytes(part) = done.result.unwrap() {
            echoed.extend(part);
        }
        assert_eq!((done.kind, done.bytes as usize), expected);
    }
    assert!(echoed == bytes);
    set.submit(6).unwrap().add(Kind::StreamClose, stream.close());
    succeeds(set, 6, Kind::StreamClose, 0);
}

fn stream_read_fails_when_the_stream_ends_first(net: Net) {
    let set = &mut CompletionSet::new();
    let (_server, stream) = echoing_stream(net, set);
    stream.post_write(b"short").wait().unwrap();
    stream.finish().wait().unwrap();
    set.submit(1).unwrap().add(Kind::StreamRead, stream.post_read(6));
    let done = next(set);
    assert_eq!((done.tag, done.kind), (1, Kind::StreamRead));
    assert_eq!(done.bytes, fails(done.result, ErrorKind::UnexpectedEof, "").bytes_done());
}

fn failures_arrive_as_completions(net: Net) {
    let (_server, conn, region) = with_region(net, gated(net, &Gate::new()));
    let (client, mut set) = (net.client().build().unwrap(), CompletionSet::new());
    let hurried = conn.with_timeout(Duration::from_millis(20));
    set.submit(ErrorKind::InvalidInput)
        .unwrap()
        .add(Kind::Connect, client.connect("pigeon://loft"));
    set.submit(ErrorKind::Unreachable)
        .unwrap()
        .add(Kind::Connect, client.connect(net.vacant_address()));
    set.submit(ErrorKind::UnknownRpc).unwrap().add(Kind::Call, conn.call(2, &[]));
    set.submit(ErrorKind::DeadlineExceeded).unwrap().add(Kind::Call, hurried.call(HELD, &[]));
    let buffer = conn.buffer_from(b"over the edge").unwrap();
    set.submit(ErrorKind::BadAccess).unwrap().add(Kind::Write, conn.write(buffer, region.at(4090)));
    for _ in 0..5 {
        let done = next(&mut set);
        let mut error = fails(done.result, done.tag, "");
        assert_eq!(done.bytes, 0);
        assert_eq!(error.take_buffers().len(), usize::from(done.kind == Kind::Write));
    }
    assert!(set.is_empty());
}

fn slow_operation_holds_up_no_other_and_waits_time_out(net: Net) {
    let (gate, mut set) = (Gate::new(), CompletionSet::new());
    let (_server, conn) = net.pair(gated(net, &gate));
    set.submit(1).unwrap().add(Kind::Call, conn.call(HELD, b"slow"));
    set.submit(2).unwrap().add(Kind::Call, conn.call(Net::ECHO, b"quick"));
    succeeds(&mut set, 2, Kind::Call, 5);

    let (start, timeout) = (Instant::now(), Duration::from_millis(20));
    fails(set.wait(timeout), ErrorKind::DeadlineExceeded, "within 20ms");
    assert!(start.elapsed() >= timeout);
    fails(set.wait(Duration::ZERO), ErrorKind::DeadlineExceeded, "no operation");
    assert_eq!(set.len(), 1);

    // A loop that only ever looks must get there too.
    gate.open();
    let mut done = None;
    crate::support::eventually("a look finds the reply", || {
        done = set.wait(Duration::ZERO).ok().flatten();
        done.is_some()
    });
    assert_eq!(done.unwrap().tag, 1);
}

fn full_set_refuses_before_anything_is_sent(net: Net) {
    fails(CompletionSet::<u64>::with_limit(0), ErrorKind::InvalidInput, "limit");
    let (_server, conn) = net.pair(net.server());
    let mut set = CompletionSet::with_limit(2).unwrap();
    (0..2).for_each(|tag| set.submit(tag).unwrap().add(Kind::Call, conn.call(Net::ECHO, &[])));
    assert!(!fails(set.submit(2), ErrorKind::Overloaded, "holds 2").may_have_run());
    next(&mut set);
    set.submit(2).unwrap().add(Kind::Call, conn.call(Net::ECHO, &[]));
    assert_eq!(set.len(), 2);
}

fn dropping_the_set_cancels_its_operations(net: Net) {
    let (gate, mut set) = (Gate::new(), CompletionSet::new());
    let (_server, conn) = net.pair(gated(net, &gate));
    (0..3).for_each(|tag| set.submit(tag).unwrap().add(Kind::Call, conn.call(HELD, &[])));
    gate.arrived.reaches(3);
    drop(set);
    settles(&conn);
}

fn event_loop_over_many_connections_sees_each_tag_once(net: Net) {
    let (connections, calls) = (Net::scale(16, 3), Net::scale(200, 20));
    let (server, client) = (net.serve(net.server().recv_threads(2)), net.client().build().unwrap());
    let request = |peer: usize, call: usize| noise((peer * calls + call) as u64, call * 7);
    let (mut set, mut conns) = (CompletionSet::new(), vec![None; connections]);
    let (mut seen, mut closed) = (vec![vec![false; calls]; connections], 0);

    for peer in 0..connections {
        set.submit((peer, 0)).unwrap().add(Kind::Connect, client.connect(server.local_addr()));
    }
    while let Some(Completion { tag: (peer, call), result, .. }) = set.wait(None).unwrap() {
        match result.unwrap() {
            Outcome::Connection(conn) => {
                for call in 0..calls {
                    set.submit((peer, call))
                        .unwrap()
                        .add(Kind::Call, conn.call(Net::ECHO, request(peer, call)));
                }
                conns[peer] = Some(conn);
            }
            Outcome::Reply(reply) => {
                assert_eq!(reply, request(peer, call));
                assert!(!std::mem::replace(&mut seen[peer][call], true));
                if seen[peer].iter().all(|&seen| seen) {
                    set.submit((peer, 0))
                        .unwrap()
                        .add(Kind::Close, conns[peer].as_ref().unwrap().close());
                }
            }
            _ => closed += 1,
        }
    }
    assert_eq!(closed, connections);
}

fn handler_takes_the_first_answer_and_is_cancelled_in_its_wait(net: Net) {
    let (gate, ended) = (Gate::new(), Events::new());
    let ((_back, to_back), report) = (net.pair(gated(net, &gate)), ended.clone());
    let (_front, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
        let mut set = CompletionSet::new();
        for &id in call.request() {
            set.submit(id)?
                .add(Kind::Call, to_back.call(if id == 0 { HELD } else { Net::ECHO }, &[]));
        }
        let first = set.wait(PATIENCE).and_then(|done| {
            let done = done.expect("the set is not empty");
            done.result.map(|_| done.tag)
        });
        call.reply(&[first.inspect_err(|error| report.send(error.kind()))?])
    }));
    assert_eq!(conn.call(1, &[0, 7]).wait().unwrap(), [7]);
    let stuck = conn.call(1, &[0]);
    gate.arrived.reaches(2);
    drop(stuck);
    assert_eq!(ended.next(), ErrorKind::Cancelled);
}

fn set_moves_into_a_tokio_task(net: Net) {
    let ((_server, conn), mut set) = (net.pair(net.server()), CompletionSet::new());
    (1..=10)
        .for_each(|tag: u64| set.submit(tag).unwrap().add(Kind::Call, conn.call(Net::ECHO, &[])));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    let task = runtime.spawn(async move {
        let mut sum = 0;
        while let Some(done) = set.next_completion().await {
            sum += done.result.map(|_| done.tag).unwrap();
        }
        sum
    });
    assert_eq!(runtime.block_on(task).unwrap(), 55);
}
