//! Counters and `tracing` spans.

use crate::support::process::Process;
use crate::support::{Gate, Net, eventually, fails};
use coverb::{ErrorKind, Status};
use std::time::Duration;

tests![
    snapshot_counts_calls_errors_latency_and_live_handlers,
    snapshot_reaches_the_metrics_crate[Shm],
    spans_stay_with_their_handlers_across_yields[Shm],
];

fn snapshot_counts_calls_errors_latency_and_live_handlers(net: Net) {
    let gate = Gate::new();
    let own = gate.clone();
    let server = net.server().recv_threads(2).serve_stats(true).register_rpc_func(1, move |call| {
        own.pass().and(call.sleep(Duration::from_millis(3)))?;
        Err(Status::new(1, "no").into())
    });
    let (server, conn) = net.pair(server);
    let (other, parked) = (net.connect(&server), conn.call(1, &[]));
    (0..127 * 2).for_each(|_| Net::echoes(&conn));
    Net::echoes(&other);
    let stats = other.server_stats().wait().unwrap();
    assert_eq!((stats.threads[0].live_handlers, stats.connections[0].stats.calls_in), (1, 1));
    assert!(stats.threads[0].busy_ns > 0 && stats.threads[0].busy_ns < stats.threads[0].uptime_ns);
    assert_eq!(stats.connections[0].peer, conn.local_addr().to_string());
    assert!(stats.connections[0].stats.bytes_received >= 127 * 2 * 35);
    gate.open();
    parked.wait().unwrap_err();
    eventually("the handlers have finished", || {
        server.handle().stats().threads.iter().all(|it| it.live_handlers == 0)
    });
    let rpcs = server.handle().stats().rpcs;
    let timed = |rpc: &coverb::RpcStats, from_ns| {
        let buckets = rpc.latency_buckets.iter();
        buckets
            .filter(|it| it.max_ns.is_none_or(|ns| ns >= from_ns))
            .map(|it| it.count)
            .sum::<u64>()
    };
    assert_eq!(
        [rpcs[0].id.into(), rpcs[0].calls, rpcs[0].errors, timed(&rpcs[0], 3_000_000)],
        [1; 4]
    );
    assert_eq!([rpcs[1].calls, rpcs[1].errors, timed(&rpcs[1], 0)], [255, 0, 255]);
    fails(net.pair(net.server()).1.server_stats().wait(), ErrorKind::UnknownRpc, "serve_stats");
}

fn snapshot_reaches_the_metrics_crate(net: Net) {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};
    let ((server, conn), recorder) = (net.pair(net.server()), DebuggingRecorder::new());
    Net::echoes(&conn);
    metrics::with_local_recorder(&recorder, || server.handle().stats().record());
    let all = recorder.snapshotter().snapshot().into_vec();
    let calls = all.iter().find(|it| it.0.key().name() == "coverb_rpc_calls_total").unwrap();
    assert_eq!(calls.3, DebugValue::Counter(1));
}

fn spans_stay_with_their_handlers_across_yields(net: Net) {
    fn traced(net: Net, _: &str) {
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::TRACE)
            .without_time()
            .with_ansi(false)
            .with_target(false)
            .with_level(false)
            .init();
        let gate = Gate::new();
        let (own, own_async) = (gate.clone(), gate.clone());
        let server = net.server().register_rpc_func(1, move |call| {
            let _inner = tracing::info_span!("inner", n = call.request()[0]).entered();
            own.pass()?;
            tracing::info!("resumed");
            call.reply(&[])
        });
        let server = server.register_async_rpc_func(2, async move |call| {
            own_async.opened().await;
            tracing::info!("resumed");
            call.reply(&[])
        });
        let (_server, conn) = net.pair(server.register_rpc_func(3, |call| {
            tracing::info!("meanwhile");
            call.reply(&[])
        }));
        let calls = [conn.call(1, &[7]), conn.call(1, &[8]), conn.call(2, &[])];
        conn.call(3, &[]).wait().unwrap();
        gate.open();
        calls.into_iter().for_each(|call| drop(call.wait().unwrap()));
    }
    let mut child = Process::start(net, traced, "");
    let mut lines = [(); 4].map(|()| child.line());
    lines.sort();
    let expected = [
        "rpc{id=1}:inner{n=7}: resumed",
        "rpc{id=1}:inner{n=8}: resumed",
        "rpc{id=2}: resumed",
        "rpc{id=3}: meanwhile",
    ];
    assert_eq!(lines, expected);
}
