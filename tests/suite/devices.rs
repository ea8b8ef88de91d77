//! RDMA devices that report failures, come late or come back, and the habits of iWARP.

use crate::support::model::{self, Event};
use crate::support::process::Process;
use crate::support::{Events, Net};
use coverb::{CloseReason, Connection, Server};
use std::time::Duration;

tests![
    device_events_end_the_connections_that_they_concern[Rdma, Model],
];

/// No heartbeat can be what ends a connection.
const FOR_EVER: Duration = Duration::from_secs(86_400);

fn watched_server(net: Net, address: &str) -> (Server, Events<CloseReason>) {
    let reasons = Events::new();
    let (own, server) = (reasons.clone(), net.server().silence_limit(FOR_EVER));
    let server = server.on_disconnect(move |_, reason| own.send(reason.clone()));
    (server.listen(address).unwrap(), reasons)
}

fn connect(net: Net, server: &Server) -> Connection {
    net.client().silence_limit(FOR_EVER).connect(server.local_addr()).unwrap()
}

#[track_caller]
fn is_lost(reason: CloseReason, cause: &str) {
    assert!(matches!(&reason, CloseReason::Lost(text) if text.contains(cause)), "{reason:?}");
}

fn device_events_end_the_connections_that_they_concern(net: Net) {
    fn raise(net: Net, _: &str) {
        let (server, reasons) = watched_server(net, &net.address());
        for (event, cause) in
            [(Event::PortError, "port error"), (Event::DeviceFatal, "catastrophic")]
        {
            let (bystander, newest) = (connect(net, &server), connect(net, &server));
            model::raise(Event::PortActive);
            model::raise(Event::QueuePairFatal);
            is_lost(reasons.next(), "reports: local work queue catastrophic error");
            newest.closed().wait().unwrap();
            Net::echoes(&bystander);
            model::raise(event);
            is_lost(bystander.closed().wait().unwrap(), cause);
            is_lost(reasons.next(), cause);
        }
    }
    Process::start(net, raise, "").succeeds();
}
