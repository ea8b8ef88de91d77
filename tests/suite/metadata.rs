//! Metadata on requests, replies, failures and streams, and how it passes on.

use crate::support::{Events, Net, fails, noise};
use coverb::{Access, Call, Channel, ErrorKind, Metadata, Result, Status};
use std::io::Read;

tests![
    travels_both_ways_beside_messages_of_every_size,
    comes_with_failures_and_later_replies,
    reaches_notifications_lending_calls_and_streams,
    chosen_keys_pass_on_to_nested_calls,
    bad_keys_and_sizes_are_refused_and_change_nothing[Shm],
];

pub fn pairs(pairs: &[(&str, &str)]) -> Metadata {
    Metadata::from_pairs(pairs.iter().copied()).unwrap()
}

fn largest() -> Metadata {
    Metadata::from_pairs([("k", noise(1, Metadata::MAX_BYTES - 4))]).unwrap()
}

fn mirror(call: &Call<'_>) -> Result<()> {
    call.metadata().iter().try_for_each(|(key, value)| call.set_reply_metadata(key, value))
}

fn travels_both_ways_beside_messages_of_every_size(net: Net) {
    let (_server, conn) = net.pair(
        net.server().register_rpc_func(1, |call| mirror(call).and(call.reply(call.request()))),
    );
    for metadata in [Metadata::new(), pairs(&[("Token", "x"), ("empty", "")]), largest()] {
        for len in [0, 1000, 8192, 65_536, 300_000] {
            let (marked, request) = (conn.with_metadata(metadata.clone()), noise(2, len));
            let reply = marked.call(1, &request).wait().unwrap();
            assert!(reply == request && *reply.metadata() == metadata, "{len} bytes");
            assert!(marked.call(Net::ECHO, &request).wait().unwrap().metadata().is_empty());
        }
    }
}

fn comes_with_failures_and_later_replies(net: Net) {
    let server = net
        .server()
        .register_rpc_func(1, |call| mirror(call).and(Err(Status::new(7, "no").into())));
    let (_server, conn) = net.pair(server.register_rpc_func(2, |call| {
        let responder = call.responder()?;
        std::thread::spawn(|| {
            responder.set_reply_metadata("late", "yes").and(responder.reply(&[]))
        });
        Ok(())
    }));
    for metadata in [pairs(&[("retry-after", "3")]), largest()] {
        let error = fails(
            conn.with_metadata(metadata.clone()).call(1, &[]).wait(),
            ErrorKind::Application,
            "7: no",
        );
        assert_eq!(*error.metadata(), metadata);
    }
    assert_eq!(conn.call(2, &[]).wait().unwrap().metadata().get_str("LATE"), Some("yes"));
}

fn reaches_notifications_lending_calls_and_streams(net: Net) {
    let seen = Events::new();
    let (of_calls, of_streams) = (seen.clone(), seen.clone());
    let server = net.server().register_rpc_func(1, move |call| {
        of_calls.send(call.metadata().clone());
        call.reply(&[])
    });
    let (_server, conn) = net.pair(server.register_stream_func(1, move |stream| {
        of_streams.send(stream.metadata());
        Ok(())
    }));
    for metadata in [pairs(&[("a", "1")]), largest(), Metadata::new()] {
        let marked = conn.with_metadata(metadata.clone());
        marked.notify(1, &[]).wait().unwrap();
        marked
            .call_lending(1, &[], [(conn.buffer(8).wait().unwrap(), Access::READ)])
            .wait()
            .unwrap();
        for open in [marked.open_stream(1), marked.open_stream(1)] {
            open.wait().unwrap().read_to_end(&mut Vec::new()).unwrap();
        }
        (0..4).for_each(|_| assert_eq!(seen.next(), metadata));
    }
}

fn chosen_keys_pass_on_to_nested_calls(net: Net) {
    let seen = Events::new();
    let report = seen.clone();
    let (back, conn) = net.pair(net.server().register_rpc_func(1, move |call| {
        report.send(call.metadata().clone());
        call.reply(&[])
    }));
    let channel =
        Channel::builder(&net.client().build().unwrap(), [back.local_addr()]).build().unwrap();
    let front =
        net.server().forward_metadata(["trace", "tenant"]).register_rpc_func(1, move |call| {
            conn.call(1, &[]).wait()?;
            channel.call(1, &[]).wait()?;
            coverb::shield(|| conn.call(1, &[]).wait())?;
            conn.with_metadata(pairs(&[("trace", "own")])).call(1, &[]).wait()?;
            call.reply(&[])
        });
    let (_front, conn) = net.pair(front);
    conn.with_metadata(pairs(&[("Trace", "7"), ("token", "secret")])).call(1, &[]).wait().unwrap();
    (0..3).for_each(|_| assert_eq!(seen.next(), pairs(&[("Trace", "7")])));
    assert_eq!(seen.next(), pairs(&[("trace", "own")]));
}

fn bad_keys_and_sizes_are_refused_and_change_nothing(net: Net) {
    let mut metadata = largest();
    fails(
        metadata.insert("k", noise(1, Metadata::MAX_BYTES - 3)),
        ErrorKind::TooLarge,
        "8192 bytes",
    );
    for key in ["", "a b", "a=b", "é", "a\n", &"k".repeat(256)] {
        fails(metadata.insert(key, ""), ErrorKind::InvalidInput, "bad metadata key");
    }
    assert_eq!(metadata, largest());
    let many = |count: usize| Metadata::from_pairs((0..count).map(|it| (it.to_string(), "")));
    assert_eq!(many(128).unwrap().len(), 128);
    fails(many(129), ErrorKind::TooLarge, "128 pairs");
    assert_eq!(format!("{:?}", pairs(&[("token", "secret")])), r#"{"token"}"#);
    fails(
        net.client().forward_metadata(["a b"]).build(),
        ErrorKind::InvalidInput,
        "bad metadata key",
    );
}
