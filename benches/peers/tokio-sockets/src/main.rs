//! `--op fetch` with no framework: each call in flight has a TCP socket of its own. The request is a
//! length of 8 bytes, and the reply is that many bytes. Both ends reuse their buffers.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use peer_common::{Bench, Common, Op, Payload, Report, runtime};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// The longest reply so far. All sockets send from it, as coverb's server sends from one buffer.
type Longest = Arc<Mutex<Arc<Payload>>>;

async fn answer(mut socket: TcpStream, longest: Longest, max_bytes: usize) -> Result<()> {
    socket.set_nodelay(true)?;
    loop {
        let len = socket.read_u64_le().await? as usize;
        ensure!(len <= max_bytes, "the reply would be too long");
        let reply = {
            let mut longest = longest.lock().expect("no task panics");
            if longest.bytes().len() < len {
                *longest = Payload::new(len).into();
            }
            longest.clone()
        };
        socket.write_all(&reply.bytes()[..len]).await?;
    }
}

fn serve(flags: &Common) -> Result<()> {
    runtime::block_on(flags, async {
        let listener = TcpListener::bind(flags.place("tcp")?).await?;
        peer_common::announce("tcp", listener.local_addr()?);
        let longest = Longest::new(Mutex::new(Payload::new(0).into()));
        loop {
            let (socket, _) = listener.accept().await?;
            tokio::spawn(answer(socket, longest.clone(), flags.max_message_size));
        }
    })
}

fn bench(flags: &Bench) -> Result<Report> {
    ensure!(
        flags.op == Op::Fetch && flags.size > 0,
        "this peer has only --op fetch, of some bytes"
    );
    runtime::block_on(&flags.common, async {
        let mut idle = Vec::new();
        for _ in 0..flags.depth.get() {
            let socket = TcpStream::connect(flags.common.place("tcp")?).await?;
            socket.set_nodelay(true)?;
            idle.push((socket, vec![1; flags.size]));
        }
        let (idle, expected) = (RefCell::new(idle), Payload::new(flags.size));
        runtime::drive(flags, || async {
            let (mut socket, mut reply) = idle.borrow_mut().pop().expect("each call has a socket");
            socket.write_u64_le(flags.size as u64).await?;
            socket.read_exact(&mut reply).await?;
            let is_right = expected.matches(&reply);
            idle.borrow_mut().push((socket, reply));
            Ok(is_right)
        })
        .await
    })
}

fn main() -> Result<()> {
    peer_common::main(serve, bench)
}
