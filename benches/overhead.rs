//! What a typed or `async` call on shm costs beyond a raw one, in alternating rounds.
//!
//!     cargo bench --bench overhead
//!
//! With `ADDRESS CALLS` it instead makes that many raw calls, for `benches/instructions` to count.

use coverb::{Client, PollMode, Result, Server, ServerBuilder};
use std::hint::black_box;
use std::time::Instant;

const RAW: u32 = 1;
const ASYNC: u32 = 2;
const ROUNDS: usize = 101;
const CALLS_PER_ROUND: u32 = 20_000;

#[coverb::service]
trait Typed {
    fn add(&self, a: u64, b: u64) -> u64;
    fn bytes(&self, bytes: [u8; 32]) -> [u8; 32];
    fn words(&self, words: [u32; 8]) -> [u32; 8];
}

struct Echo;

impl Typed for Echo {
    fn add(&self, a: u64, b: u64) -> u64 {
        a + b
    }

    fn bytes(&self, bytes: [u8; 32]) -> [u8; 32] {
        bytes
    }

    fn words(&self, words: [u32; 8]) -> [u32; 8] {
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
    // Each of these numbers takes four bytes on the wire.
    let (words, bytes, number) = black_box(([1 << 27; 8], [7; 32], 1 << 27));
    let typed = TypedClient::new(conn.clone());
    let raw = || Ok(conn.call(RAW, &bytes).wait()? == bytes);
    let others: [(&str, &dyn Fn() -> Result<bool>); 4] = [
        ("async", &|| Ok(conn.call(ASYNC, &bytes).wait()? == bytes)),
        ("typed, a sum", &|| Ok(typed.add(number, number).wait()? == 2 * number)),
        ("typed, 32 bytes", &|| Ok(typed.bytes(bytes).wait()? == bytes)),
        ("typed, 8 varints", &|| Ok(typed.words(words).wait()? == words)),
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

/// Neither end sleeps, as it would not at full speed.
fn make_calls(address: &str, calls: u32) -> Result<()> {
    let server = server().poll_mode(PollMode::Spin).listen(address)?;
    let conn = Client::builder().poll_mode(PollMode::Spin).connect(server.local_addr())?;
    (0..calls).try_for_each(|_| conn.call(RAW, &[7; 32]).wait().map(drop))
}

fn main() -> Result<()> {
    match &std::env::args().skip(1).filter(|it| it != "--bench").collect::<Vec<_>>()[..] {
        [address, calls] => make_calls(address, calls.parse().expect("CALLS is a number")),
        _ => compare(),
    }
}
