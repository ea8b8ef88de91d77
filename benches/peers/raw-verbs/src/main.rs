//! The least that an echo over RDMA can do: one SEND each way on a reliable connection, inline where it
//! fits, rarely signalled, with both sides spinning. The server serves one client, until it is ended.

#[allow(unsafe_code)]
mod cm;
#[allow(unsafe_code)]
mod link;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use peer_common::{Bench, Common, Load, Payload, Report};

use cm::Id;
use link::Link;

fn serve(flags: &Common) -> Result<()> {
    let mut address: SocketAddr = flags.place("rdma")?.parse()?;
    let listener = Id::listen(address)?;
    address.set_port(listener.port());
    peer_common::announce("rdma", address);
    let (id, size) = listener.next_request()?;
    let mut link = Link::new(id, size)?;
    link.id().accept()?;
    let mut message = Vec::new();
    loop {
        link.receive(&mut message, None)?;
        link.send(&message)?;
    }
}

fn bench(flags: &Bench) -> Result<Report> {
    let size = flags.size.try_into()?;
    let mut link = Link::new(Id::resolve(flags.echo_place("rdma")?.parse()?)?, size)?;
    link.id().connect(size)?;
    let (payload, mut reply) = (Payload::new(flags.size), Vec::new());
    let deadline = Instant::now() + flags.duration * 2 + Duration::from_secs(10);
    Load::run_serial(flags, "rdma", || {
        link.send(payload.bytes())?;
        link.receive(&mut reply, Some(deadline))?;
        Ok(payload.matches(&reply))
    })
}

fn main() -> Result<()> {
    peer_common::main(serve, bench)
}
