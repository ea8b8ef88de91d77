//! Nested calls: a leader's handler appends each entry to two followers at once, and answers when
//! both have it. It shows replication only: there is no election and no recovery.
//!
//!     cargo run --example replicated_log [-- rdma://ADDRESS:0]

use coverb::{Address, Call, Connection, Result, Server, Status, Transport};
use std::cell::RefCell;

/// To the leader. The request is an entry, and the reply is its index.
const APPEND: u32 = 1;
/// To a follower. The request is an index and then the entry.
const REPLICATE: u32 = 2;
/// To any of them. The reply is the entries, each followed by a line break.
const DUMP: u32 = 3;

const BAD_REQUEST: u32 = 400;
const OUT_OF_ORDER: u32 = 409;
const ENTRIES: usize = 32;

/// A handler stays on its receiver thread, and each server here has one. So the log needs no
/// lock, as long as no borrow of it lasts across a wait.
#[derive(Default)]
struct Log(RefCell<Vec<Vec<u8>>>);

struct Followers([Connection; 2]);

fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let address = std::env::args().nth(1).unwrap_or(format!("shm://log-{}", std::process::id()));
    let address: Address = address.parse()?;
    let followers = [follower(&beside(&address, 1))?, follower(&beside(&address, 2))?];
    let leader = leader(&address, followers.each_ref().map(|it| it.local_addr().clone()))?;

    // All the appends are in flight together, so many handlers wait on the leader's one thread.
    let conn = coverb::connect(leader.local_addr())?;
    let entries: Vec<_> = (0..ENTRIES).map(|number| format!("entry {number}")).collect();
    let appends: Vec<_> = entries.iter().map(|entry| conn.call(APPEND, entry)).collect();
    for (index, append) in (0u64..).zip(appends) {
        assert_eq!(append.wait()?, index.to_le_bytes(), "calls start in the order submitted");
    }

    let expected = entries.join("\n") + "\n";
    for server in followers.iter().chain([&leader]) {
        let log = coverb::connect(server.local_addr())?.call(DUMP, &[]).wait()?;
        assert_eq!(log, expected, "the log of {}", server.local_addr());
    }
    println!("the leader and both followers hold the same {ENTRIES} entries");
    Ok(())
}

fn leader(address: &Address, followers: [Address; 2]) -> Result<Server> {
    Server::builder()
        .thread_state(|_| Ok(Log::default()))
        // Connections made here belong to the receiver thread, so a nested call crosses no thread.
        .thread_state(move |_| {
            Ok(Followers([coverb::connect(&followers[0])?, coverb::connect(&followers[1])?]))
        })
        .register_rpc_func(APPEND, append)
        .register_rpc_func(DUMP, dump)
        .listen(address)
}

fn append(call: &mut Call<'_>) -> Result<()> {
    let (log, followers) = (call.thread_state::<Log>()?, call.thread_state::<Followers>()?);
    let index = (log.0.borrow().len() as u64).to_le_bytes();
    log.0.borrow_mut().push(call.request().to_vec());

    // Both calls are submitted before either is waited for, so they overlap. Nothing has yielded
    // since the index was taken, so the followers get small entries in the leader's order. The
    // calls inherit the client's deadline, and are cancelled if the client cancels.
    let record = [&index, call.request()].concat();
    let [first, second] = followers.0.each_ref().map(|conn| conn.call(REPLICATE, &record));
    first.wait()?;
    second.wait()?;
    call.reply(&index)
}

fn follower(address: &str) -> Result<Server> {
    Server::builder()
        .thread_state(|_| Ok(Log::default()))
        .register_rpc_func(REPLICATE, replicate)
        .register_rpc_func(DUMP, dump)
        .listen(address)
}

fn replicate(call: &mut Call<'_>) -> Result<()> {
    let Some((&index, entry)) = call.request().split_first_chunk() else {
        return Err(Status::new(BAD_REQUEST, "expected an index of 8 bytes").into());
    };
    let log = call.thread_state::<Log>()?;
    let next = log.0.borrow().len() as u64;
    if u64::from_le_bytes(index) != next {
        return Err(Status::new(OUT_OF_ORDER, format!("expected entry {next}")).into());
    }
    log.0.borrow_mut().push(entry.to_vec());
    call.reply(&[])
}

fn dump(call: &mut Call<'_>) -> Result<()> {
    let mut lines = call.thread_state::<Log>()?.0.borrow().join(&b'\n');
    lines.push(b'\n');
    call.reply(lines)
}

/// An address for a follower, on the leader's transport and host.
fn beside(leader: &Address, number: usize) -> String {
    match (leader.transport(), leader.to_string().rsplit_once(':')) {
        (Some(Transport::Shm), _) | (_, None) => format!("{leader}-follower-{number}"),
        (_, Some((host, _port))) => format!("{host}:0"),
    }
}
