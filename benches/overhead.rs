//! What a typed or `async` call on shm costs beyond a raw one, what bytes cost inside another
//! type beyond bare ones, and what a list of numbers costs beyond bytes, in alternating rounds.
//!
//!     cargo bench --bench overhead
//!
//! With `ADDRESS CALLS` it instead makes that many raw calls, for `benches/instructions` to count.

use coverb::{Client, Op, PollMode, Result, Server, ServerBuilder};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::hint::black_box;
use std::time::Instant;

const RAW: u32 = 1;
const ASYNC: u32 = 2;
const ROUNDS: usize = 101;
const SMALL_CALLS_PER_ROUND: u32 = 20_000;
const LARGE_CALLS_PER_ROUND: u32 = 50;
const LARGE_BYTES: usize = 64 << 10;
const LIST_CALLS_PER_ROUND: u32 = 10;
const LIST_BYTES: usize = 1 << 20;

type Case<'a> = &'a dyn Fn() -> Result<bool>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Transfer {
    from: u64,
    to: u64,
    amount: u64,
    urgent: bool,
}

#[derive(Serialize, Deserialize)]
struct Page {
    data: Vec<u8>,
    number: u64,
}

#[coverb::service]
trait Typed {
    fn add(&self, a: u64, b: u64) -> u64;
    fn bytes(&self, bytes: [u8; 32]) -> [u8; 32];
    fn words(&self, words: [u32; 8]) -> [u32; 8];
    fn record(&self, transfer: Transfer) -> Transfer {
        transfer
    }
    fn bare(&self, data: Vec<u8>) -> usize {
        black_box(data).len()
    }
    fn optional(&self, data: Option<Vec<u8>>) -> usize {
        black_box(data).map_or(0, |data| data.len())
    }
    fn field(&self, page: Page) -> usize {
        black_box(page).data.len()
    }
    fn listed(&self, data: Vec<Vec<u8>>) -> usize {
        black_box(data)[0].len()
    }
    fn list_of_u8(&self, list: Vec<u8>) -> Vec<u8> {
        list
    }
    fn list_of_f32(&self, list: Vec<f32>) -> Vec<f32> {
        list
    }
    fn list_of_i64(&self, list: Vec<i64>) -> Vec<i64> {
        list
    }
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

fn nanos_per_call(call: Case<'_>, calls: u32) -> Result<f64> {
    let start = Instant::now();
    for _ in 0..calls {
        assert!(call()?, "a reply is wrong");
    }
    Ok(start.elapsed().as_nanos() as f64 / f64::from(calls))
}

fn report(
    (base_name, base): (&str, Case<'_>),
    others: &[(&str, Case<'_>)],
    calls: u32,
) -> Result<()> {
    for &(name, other) in others {
        let round = |_| Ok((nanos_per_call(base, calls)?, nanos_per_call(other, calls)?));
        let mut rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        rounds.sort_by(|a, b| (a.1 - a.0).total_cmp(&(b.1 - b.0)));
        let [low, median, high] =
            [1, 2, 3].map(|quarter| rounds[ROUNDS * quarter / 4]).map(|it| it.1 - it.0);
        let base = rounds[ROUNDS / 2].0;
        println!(
            "{name}: {median:+.0} ns on {base:.0} ns {base_name}; quartiles {low:+.0} to {high:+.0} ns"
        );
    }
    Ok(())
}

fn compare() -> Result<()> {
    let server = server().pin_to([0]).listen(format!("shm://overhead-{}", std::process::id()))?;
    let conn = coverb::connect(server.local_addr())?;
    coverb::pin_this_thread(1)?;
    // Each of these numbers takes four bytes on the wire.
    let (words, bytes, number) = black_box(([1 << 27; 8], [7; 32], 1 << 27));
    let transfer = black_box(Transfer { from: number, to: number, amount: number, urgent: true });
    let typed = TypedClient::new(conn.clone());
    let raw = || Ok(conn.call(RAW, &bytes).wait()? == bytes);
    let others: [(&str, Case<'_>); 5] = [
        ("async", &|| Ok(conn.call(ASYNC, &bytes).wait()? == bytes)),
        ("typed, a sum", &|| Ok(typed.add(number, number).wait()? == 2 * number)),
        ("typed, 32 bytes", &|| Ok(typed.bytes(bytes).wait()? == bytes)),
        ("typed, 8 numbers", &|| Ok(typed.words(words).wait()? == words)),
        ("typed, a struct of 4 fields", &|| Ok(typed.record(transfer).wait()? == transfer)),
    ];
    report(("raw", &raw), &others, SMALL_CALLS_PER_ROUND)?;

    let data = || vec![200; LARGE_BYTES];
    let bare = || Ok(typed.bare(data()).wait()? == LARGE_BYTES);
    let page = || Page { data: data(), number };
    let others: [(&str, Case<'_>); 3] = [
        ("64 KiB in an Option", &|| Ok(typed.optional(Some(data())).wait()? == LARGE_BYTES)),
        ("64 KiB in a struct", &|| Ok(typed.field(page()).wait()? == LARGE_BYTES)),
        ("64 KiB in a Vec", &|| Ok(typed.listed(vec![data()]).wait()? == LARGE_BYTES)),
    ];
    report(("bare", &bare), &others, LARGE_CALLS_PER_ROUND)?;

    let bytes = echo_of_list(200, |list| typed.list_of_u8(list));
    let others: [(&str, Case<'_>); 2] = [
        ("1 MiB as Vec<f32>", &echo_of_list(0.1, |list| typed.list_of_f32(list))),
        ("1 MiB as Vec<i64>", &echo_of_list(-1 << 40, |list| typed.list_of_i64(list))),
    ];
    report(("as Vec<u8>", &bytes), &others, LIST_CALLS_PER_ROUND)
}

/// Each call sends the reply to the last one, so that making the list is not timed.
fn echo_of_list<T: Copy + PartialEq + 'static>(
    element: T,
    echo: impl Fn(Vec<T>) -> Op<Vec<T>>,
) -> impl Fn() -> Result<bool> {
    let len = LIST_BYTES / size_of::<T>();
    let list = RefCell::new(vec![element; len]);
    move || {
        list.replace(echo(list.take()).wait()?);
        Ok(list.borrow().get(len - 1) == Some(&element))
    }
}

/// Neither end sleeps, as it would not at full speed.
fn make_calls(address: &str, calls: u32) -> Result<()> {
    let server = server().poll_mode(PollMode::Spin).listen(address)?;
    let conn = Client::builder().poll_mode(PollMode::Spin).connect(server.local_addr())?;
    counted(calls, || conn.call(RAW, &[7; 32]).wait().map(drop))
}

/// Warms up, and then does `work` so many times between the marks that `benches/instructions` names.
fn counted(times: u32, work: impl Fn() -> Result<()>) -> Result<()> {
    #[inline(never)]
    fn counting_starts() {
        std::hint::black_box(0);
    }
    #[inline(never)]
    fn counting_ends() {
        std::hint::black_box(1);
    }
    (0..times / 10).try_for_each(|_| work())?;
    counting_starts();
    (0..times).try_for_each(|_| work()).inspect(|()| counting_ends())
}

/// Writes a list of 1,000 scattered pieces so many times. They are short, to spare the model's time.
fn write_lists(address: &str, lists: u32) -> Result<()> {
    let [source, target] = [coverb::Memory::alloc(1 << 20)?, coverb::Memory::alloc(1 << 20)?];
    let server = server().poll_mode(PollMode::Sleep).listen(address)?;
    server.handle().publish(1, target, coverb::Access::WRITE)?;
    let conn = Client::builder().poll_mode(PollMode::Spin).connect(server.local_addr())?;
    let region = conn.open_region(1).wait()?;
    let list = coverb::TransferList::pages(0..1000, (0..1000).rev(), 1024)?;
    counted(lists, || conn.write_list(source.clone(), region, &list).wait().map(drop))
}

fn main() -> Result<()> {
    match &std::env::args().skip(1).filter(|it| it != "--bench").collect::<Vec<_>>()[..] {
        [address, lists, what] if what == "lists" => {
            write_lists(address, lists.parse().expect("LISTS is a number"))
        }
        [address, calls] => make_calls(address, calls.parse().expect("CALLS is a number")),
        _ => compare(),
    }
}
