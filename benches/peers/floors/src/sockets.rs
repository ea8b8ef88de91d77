//! A ping-pong over blocking sockets: the floor for two ends that share a core, since neither spins.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::{Result, ensure};
use peer_common::{Bench, Load, Payload, Report};

/// The client reads only once it has written, so a message must fit the sockets' buffers.
const MAX_BYTES: usize = 64 << 10;

pub fn serve(place: &str) -> Result<()> {
    let listener = TcpListener::bind(place)?;
    peer_common::announce("tcp", listener.local_addr()?);
    let mut bytes = vec![0; MAX_BYTES];
    loop {
        let (mut socket, _) = listener.accept()?;
        socket.set_nodelay(true)?;
        while let len @ 1.. = socket.read(&mut bytes)? {
            socket.write_all(&bytes[..len])?;
        }
    }
}

pub fn ping_pong(flags: &Bench) -> Result<Report> {
    ensure!((1..=MAX_BYTES).contains(&flags.size), "--size must be from 1 to {MAX_BYTES}");
    let mut socket = TcpStream::connect(flags.echo_place("tcp")?)?;
    socket.set_nodelay(true)?;
    let (request, mut reply) = (Payload::new(flags.size), vec![0; flags.size]);
    Load::run_serial(flags, "tcp", || {
        socket.write_all(request.bytes())?;
        socket.read_exact(&mut reply)?;
        Ok(request.matches(&reply))
    })
}
