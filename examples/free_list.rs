//! A free list of page frames that clients take from without calling the server.
//!
//!     cargo run --example free_list [-- rdma://ADDRESS:0]
//!
//! The server publishes three words and a ring of frame numbers:
//!
//! | word | meaning | updated by |
//! |---|---|---|
//! | head | frames claimed so far | clients |
//! | tail | frames put into the ring so far | the server |
//! | count | frames in the ring now | both |
//!
//! A fetch-add on head gives a client a run of positions that nobody else gets. Once tail has
//! passed them, the client reads the run and marks it taken, and the server fills it again.

use coverb::{Access, Connection, Memory, RemoteRegion, Server};
use std::collections::VecDeque;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The id of the published region.
const FREE_LIST: u64 = 104;
/// The call by which a client says which frames it got, so that the server can check.
const REPORT: u32 = 1;

const HEAD: usize = 0;
const TAIL: usize = 8;
const COUNT: usize = 16;
const RING: usize = 24;

const RING_FRAMES: u64 = 20_480;
/// The ring starts full, and every place in it is filled once more.
const ALL_FRAMES: u64 = 2 * RING_FRAMES;
/// The frames that one fetch-add claims. It divides the ring, so a run never wraps.
const RUN_FRAMES: u64 = 256;
/// In a run's first word, this says that the run is vacant. Frames are numbered from 1.
const VACANT: u64 = 0;
const CLIENTS: u64 = 4;
/// The fetch-adds that each client keeps in flight.
const PIPELINE_DEPTH: usize = 4;

fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [flag, address] if flag == "--client" => client(address, || println!("waiting")),
        [address] => server(address),
        [] => server(&format!("shm://free-list-{}", std::process::id())),
        _ => Err("usage: free_list [ADDRESS]".into()),
    }
}

fn offset_of(position: u64) -> usize {
    RING + (position % RING_FRAMES) as usize * 8
}

fn frames_in(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word))
}

/// Nothing announces a one-sided change, so both sides poll for one.
fn poll_until(mut holds: impl FnMut() -> coverb::Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        if start.elapsed() > Duration::from_secs(60) {
            return Err("the ring has not moved for a minute".into());
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn server(address: &str) -> Result<()> {
    let (reporter, reports) = mpsc::channel();
    let server = Server::builder()
        .register_rpc_func(REPORT, move |call| {
            let _ = reporter.send(call.request_owned());
            call.reply(&[])
        })
        .listen(address)?;
    let address = server.local_addr().to_string();

    // The first client is already asking for the region before there is one.
    let mut children = vec![start_client(&address)?];

    let list = Memory::alloc(RING + RING_FRAMES as usize * 8)?;
    fill(&list, 0..RING_FRAMES)?;
    // With `Access::ATOMIC` the NIC would do the clients' atomics, and most NICs are not atomic
    // against the CPU: the server's additions to count could be lost. `HOST_ATOMIC` has this CPU
    // do them all. The reads still go to the NIC.
    server.handle().publish(FREE_LIST, list.clone(), Access::READ | Access::HOST_ATOMIC)?;

    for _ in 2..CLIENTS {
        children.push(start_client(&address)?);
    }
    // The last client lives in the server's own process, and is no different.
    let inside = thread::spawn(move || client(&address, || {}));

    fill(&list, RING_FRAMES..ALL_FRAMES)?;
    inside.join().expect("the client does not panic")?;
    for mut child in children {
        assert!(child.wait()?.success(), "a client failed");
    }

    let mut claimed = Vec::new();
    reports.try_iter().for_each(|report| claimed.extend(frames_in(&report)));
    claimed.sort_unstable();
    assert!(claimed.into_iter().eq(1..=ALL_FRAMES), "a frame was lost or claimed twice");
    for (word, expected) in [(HEAD, ALL_FRAMES), (TAIL, ALL_FRAMES), (COUNT, 0)] {
        assert_eq!(list.fetch_add(word, 0)?, expected, "the word at offset {word}");
    }
    println!("{CLIENTS} clients claimed {ALL_FRAMES} frames, each exactly once");
    Ok(())
}

/// Puts a new frame at each of `positions`, as room appears.
fn fill(list: &Memory, positions: std::ops::Range<u64>) -> Result<()> {
    for position in positions.step_by(RUN_FRAMES as usize) {
        // Adding zero is an atomic load.
        poll_until(|| Ok(list.fetch_add(offset_of(position), 0)? == VACANT))?;
        let frames = position + 1..=position + RUN_FRAMES;
        list.copy_in(offset_of(position), &frames.flat_map(u64::to_ne_bytes).collect::<Vec<_>>())?;
        list.fetch_add(COUNT, RUN_FRAMES)?;
        // Tail moves last, so a client that sees it move finds the frames in place.
        list.fetch_add(TAIL, RUN_FRAMES)?;
    }
    Ok(())
}

/// Runs this program again as a client, and returns once that has asked for the region.
fn start_client(address: &str) -> Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut child = command.args(["--client", address]).stdout(Stdio::piped()).spawn()?;
    let output = child.stdout.take().expect("it was piped");
    BufReader::new(output).lines().next().ok_or("a client did not start")??;
    Ok(child)
}

fn client(address: &str, announce: impl FnOnce()) -> Result<()> {
    let conn = coverb::connect(address)?;
    let opening = conn.wait_for_region(FREE_LIST);
    announce();
    let list = opening.wait()?;

    // An operation is under way as soon as it is made, so a queue of them is a pipeline.
    let runs = ALL_FRAMES / CLIENTS / RUN_FRAMES;
    let mut claims = (0..runs).map(|_| conn.fetch_add(list.at(HEAD), RUN_FRAMES));
    let mut in_flight: VecDeque<_> = claims.by_ref().take(PIPELINE_DEPTH).collect();
    let mut frames = Vec::new();
    while let Some(claim) = in_flight.pop_front() {
        let position = claim.wait()?;
        in_flight.extend(claims.next());
        frames.extend_from_slice(&take_run(&conn, list, position)?);
    }
    conn.call(REPORT, frames).wait()?;
    Ok(())
}

fn take_run(conn: &Connection, list: RemoteRegion, position: u64) -> Result<coverb::Buffer> {
    poll_until(|| Ok(conn.fetch_add(list.at(TAIL), 0).wait()? > position))?;
    let place = list.at(offset_of(position));
    let run = conn.read(conn.buffer(RUN_FRAMES as usize * 8).wait()?, place).wait()?;

    // Only now that the read has ended may the server use the run again.
    let first = frames_in(&run).next().expect("a run is not empty");
    let vacated = conn.compare_swap(place, first, VACANT);
    let counted = conn.fetch_add(list.at(COUNT), RUN_FRAMES.wrapping_neg());
    assert_eq!(vacated.wait()?, first, "somebody else touched this run");
    counted.wait()?;
    Ok(run)
}
