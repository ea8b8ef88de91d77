//! The connections of a receiver thread or a runtime share completion queues.

use crate::support::model::{self, Event};
use crate::support::process::Process;
use crate::support::{Net, eventually};
use coverb::{CloseReason, Connection, Op, PollMode, Runtime, Server};
use std::time::Duration;

tests![
    each_loop_has_one_queue_until_that_is_full[Rdma, Model],
    connections_that_come_and_go_leave_the_others_their_completions[Rdma],
    ruined_queue_ends_its_connections_and_takes_no_new_one[Rdma, Model],
    poll_that_loses_completions_ends_every_connection_of_its_queue[Rdma, Model],
    queue_pair_that_cannot_be_destroyed_strands_no_other[Rdma, Model],
];

/// No heartbeat can make up for a wake-up that was lost.
const FOR_EVER: Duration = Duration::from_secs(86_400);

fn serve(net: Net, mode: PollMode) -> Server {
    net.serve(net.server().silence_limit(FOR_EVER).poll_mode(mode))
}

fn connect(net: Net, server: &coverb::Address) -> Connection {
    net.client().silence_limit(FOR_EVER).connect(server).unwrap()
}

fn each_loop_has_one_queue_until_that_is_full(net: Net) {
    fn count(net: Net, _: &str) {
        let server = serve(net, PollMode::Adaptive);
        let address = server.local_addr().clone();
        let main = move || {
            let few = [(); 8].map(|()| connect(net, &address));
            assert_eq!(model::completion_queues(), 2);
            let deep = net.client().send_queue_depth(1500).build()?;
            let more = [(); 3].map(|()| deep.connect(&address).wait().unwrap());
            assert_eq!(model::completion_queues(), 3);
            few.iter().chain(&more).for_each(Net::echoes);
            Ok(())
        };
        Runtime::new().run(main).unwrap();
        eventually("no queue outlasts its connections", || model::completion_queues() == 0);
    }
    Process::start(net, count, "").succeeds();
}

fn connections_that_come_and_go_leave_the_others_their_completions(net: Net) {
    for (seed, mode) in [PollMode::Sleep, PollMode::Adaptive].into_iter().enumerate() {
        let (server, mut random) = (serve(net, mode), fastrand::Rng::with_seed(seed as u64));
        let address = server.local_addr().clone();
        let main = move || {
            let mut conns = Vec::from_iter((0..6).map(|_| connect(net, &address)));
            for round in 0..Net::scale(200, 20) {
                let call = |_| {
                    let (conn, len) = (random.usize(..conns.len()), random.usize(..12_000));
                    let request = vec![conn as u8; len];
                    (conn, conns[conn].call(Net::ECHO, &request), request)
                };
                let calls: Vec<(usize, Op<_>, _)> = (0..1 + round % 40).map(call).collect();
                let victim = random.usize(..3 * conns.len());
                if let Some(conn) = conns.get_mut(victim) {
                    drop(conn.close());
                    *conn = connect(net, &address);
                }
                for (_, reply, request) in calls.into_iter().filter(|it| it.0 != victim) {
                    assert!(reply.wait()? == request);
                }
            }
            Ok(())
        };
        Runtime::new().poll_mode(mode).run(main).unwrap();
    }
}

fn ruined_queue_ends_its_connections_and_takes_no_new_one(net: Net) {
    fn ruin(net: Net, _: &str) {
        let (server, other) = (serve(net, PollMode::Adaptive), serve(net, PollMode::Adaptive));
        let bystander = connect(net, other.local_addr());
        // This keeps the queue from ending with its connections.
        model::fail(c"ibv_destroy_qp");
        let conns = [(); 3].map(|()| connect(net, server.local_addr()));
        let (served, before) = (server.handle().connections(), model::completion_queues());
        model::raise(Event::CompletionQueueError);
        for conn in served {
            let reason = conn.closed().wait().unwrap();
            assert!(matches!(&reason, CloseReason::Lost(it) if it.contains("reports")), "{reason}");
        }
        conns.iter().for_each(|conn| drop(conn.closed().wait().unwrap()));
        let new = connect(net, server.local_addr());
        assert_eq!(model::completion_queues(), before + 2);
        [new, bystander].iter().for_each(Net::echoes);
    }
    Process::start(net, ruin, "").succeeds();
}

fn poll_that_loses_completions_ends_every_connection_of_its_queue(net: Net) {
    fn lose(net: Net, _: &str) {
        let server = serve(net, PollMode::Sleep);
        let conns = [(); 3].map(|()| connect(net, server.local_addr()));
        let served = server.handle().connections();
        model::fail(c"ibv_poll_cq");
        assert!(conns[0].call(Net::ECHO, &[]).wait().is_err());
        for conn in served {
            let reason = conn.closed().wait().unwrap();
            assert!(reason.to_string().contains("ibv_poll_cq"), "{reason}");
        }
        Net::echoes(&connect(net, server.local_addr()));
    }
    Process::start(net, lose, "").succeeds();
}

fn queue_pair_that_cannot_be_destroyed_strands_no_other(net: Net) {
    fn leak(net: Net, _: &str) {
        let server = serve(net, PollMode::Sleep);
        let [leaked, other] = [(); 2].map(|()| connect(net, server.local_addr()));
        let served = server.handle().connections().remove(0);
        model::fail(c"ibv_destroy_qp");
        leaked.close().wait().unwrap();
        served.closed().wait().unwrap();
        (0..100).for_each(|_| Net::echoes(&other));
    }
    Process::start(net, leak, "").succeeds();
}
