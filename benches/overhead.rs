//! What a typed or `async` call on shm costs beyond a raw one, in alternating rounds.
//!
//!     cargo bench --bench overhead
//!
//! With `ADDRESS CALLS` it instead makes that many raw calls with both ends on one thread, so that
//! neither spins while it waits. `benches/instructions` counts those.

use coverb::{Result, Server, ServerBuilder};
use std::time::Instant;

const RAW: u32 = 1;
const ASYNC: u32 = 2;
const DRIVE: u32 = 3;
const ROUNDS: usize = 101;
const CALLS_PER_ROUND: u32 = 20_000;

#[coverb::service]
trait Typed {
    fn echo(&self, words: [u32; 8]) -> [u32; 8];
}

struct Echo;

impl Typed for Echo {
    fn echo(&self, words: [u32; 8]) -> [u32; 8] {
        words
    }
}

fn server() -> ServerBuilder {
    Server::builder()
        .register_rpc_func(RAW, |call| call.reply(call.request()))
        .register_async_rpc_func(ASYNC, async |call| call.reply(call.request()))
        .register_service(Echo.into_service())
}

fn nanos_per_call(call: &dyn Fn() -> Result<bool>) -> Result<f64> {
    let start = Instant::now();
    for _ in 0..CALLS_PER_ROUND {
        assert!(call()?, "a reply is wrong");
    }
    Ok(start.elapsed().as_nanos() as f64 / f64::from(CALLS_PER_ROUND))
}

fn compare() -> Result<()> {
    let server = server().pin_to([0]).listen(format!("shm://overhead-{}", std::process::id()))?;
    let conn = coverb::connect(server.local_addr())?;
    coverb::pin_this_thread(1)?;
    // Each of these words takes four bytes on the wire.
    let (typed, words, bytes) = (TypedClient::new(conn.clone()), [1 << 27; 8], [7; 32]);
    let raw = || Ok(conn.call(RAW, &bytes).wait()? == bytes);
    let others: [(&str, &dyn Fn() -> Result<bool>); 2] = [
        ("async", &|| Ok(conn.call(ASYNC, &bytes).wait()? == bytes)),
        ("typed", &|| Ok(typed.echo(words).wait()? == words)),
    ];
    for (name, other) in others {
        let round = |_| Ok((nanos_per_call(&raw)?, nanos_per_call(other)?));
        let mut rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        rounds.sort_by(|a, b| (a.1 - a.0).total_cmp(&(b.1 - b.0)));
        let [low, median, high] =
            [1, 2, 3].map(|quarter| rounds[ROUNDS * quarter / 4]).map(|it| it.1 - it.0);
        let raw = rounds[ROUNDS / 2].0;
        println!(
            "{name}: {median:+.0} ns on {raw:.0} ns raw; quartiles {low:+.0} to {high:+.0} ns"
        );
    }
    Ok(())
}

fn on_one_thread(address: &str, calls: u32) -> Result<()> {
    let server = server().register_rpc_func(DRIVE, move |call| {
        let conn = coverb::connect(String::from_utf8_lossy(call.request()))?;
        call.reply(&[])?;
        (0..calls).try_for_each(|_| conn.call(RAW, &[7; 32]).wait().map(drop))?;
        call.conn().close().wait()
    });
    let server = server.listen_all([address, &format!("shm://overhead-{}", std::process::id())])?;
    let conn = coverb::connect(&server.local_addrs()[1])?;
    conn.call(DRIVE, server.local_addr().to_string()).wait()?;
    conn.closed().wait().map(drop)
}

fn main() -> Result<()> {
    match &std::env::args().skip(1).filter(|it| it != "--bench").collect::<Vec<_>>()[..] {
        [address, calls] => on_one_thread(address, calls.parse().expect("CALLS is a number")),
        _ => compare(),
    }
}
