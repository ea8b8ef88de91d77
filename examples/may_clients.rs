//! 10,000 `may` coroutines share one connection. Each makes plain blocking calls: `.wait()` parks
//! the coroutine, and its worker thread runs the others.
//!
//!     cargo run --example may_clients [-- rdma://ADDRESS:0] [--coroutines 10000]

mod options;

use coverb::{Connection, Server};
use may::sync::SyncFlag;
use std::sync::Arc;
use std::time::Duration;

/// Replies with the request backwards, after a millisecond.
const REVERSE: u32 = 1;
const CALLS_EACH: usize = 3;
/// `may` counts its stacks in words. Its default of 32 KiB is tight for a debug build.
const STACK_WORDS: usize = (128 << 10) / size_of::<usize>();

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let (address, [coroutines]) = options::parse("may-clients", [("--coroutines", 10_000)])?;
    let server = Server::builder()
        .register_rpc_func(REVERSE, |call| {
            // Callers that each held a worker for this long would get through one at a time.
            call.sleep(Duration::from_millis(1))?;
            call.reply(call.request().iter().rev().copied().collect::<Vec<_>>())
        })
        .listen(address)?;
    let conn = coverb::connect(server.local_addr())?;

    may::config().set_workers(2).set_stack_size(STACK_WORDS);
    let start = Arc::new(SyncFlag::new());
    let callers: Vec<_> = (0..coroutines)
        .map(|number| {
            // A clone is another handle to the same connection.
            let (conn, start) = (conn.clone(), start.clone());
            may::go!(move || {
                start.wait();
                caller(&conn, number)
            })
        })
        .collect();
    // They all call at once. The server takes 1,024 calls from a connection at a time, and the
    // rest wait their turn on this side.
    start.fire();
    for caller in callers {
        caller.join().expect("a coroutine got a wrong reply")?;
    }
    println!("{coroutines} coroutines made {CALLS_EACH} calls each on one connection");
    Ok(())
}

fn caller(conn: &Connection, number: usize) -> coverb::Result<()> {
    for round in 0..CALLS_EACH {
        let request = format!("call {round} of coroutine {number}");
        let reply = conn.call(REVERSE, &request).wait()?;
        assert!(reply.iter().rev().eq(request.as_bytes()), "{request} got {reply:?}");
    }
    Ok(())
}
