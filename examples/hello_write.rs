//! A first RDMA Write: the client exposes a buffer and sends its descriptor, and the server's
//! handler writes a greeting straight into it.
//!
//!     cargo run --example hello_write [-- rdma://ADDRESS:0]

use coverb::{Access, RemoteRegion, Server};

const GREET: u32 = 1;

fn main() -> coverb::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let address = std::env::args().nth(1).unwrap_or(format!("shm://hello-{}", std::process::id()));
    let server = Server::builder()
        .register_rpc_func(GREET, |call| {
            let theirs = RemoteRegion::from_bytes(call.request())?;
            let greeting = call.conn().buffer_from(b"Hello from the server's RDMA Write")?;
            // The handler is a coroutine: while it waits, its thread serves other calls.
            let greeting = call.conn().write(greeting, theirs.at(0)).wait()?;
            call.reply(&[greeting.len() as u8])
        })
        .listen(address)?;

    let conn = coverb::connect(server.local_addr())?;
    let region = conn.expose(conn.buffer(64).wait()?, Access::WRITE)?;
    let written = conn.call(GREET, &region.remote().to_bytes()).wait()?[0];
    // Once the server's access has ended, the buffer is an ordinary slice again.
    let buffer = region.revoke().wait()?;
    println!("{}", String::from_utf8_lossy(&buffer[..written.into()]));
    Ok(())
}
