//! A small typed call allocates nothing on the caller's thread, and nothing to decode its request.
#![allow(unsafe_code)]

use coverb::{Client, PollMode, Server};
use serde::{Deserialize, Serialize};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::net::IpAddr;
use std::time::Duration;

const SLOW: u32 = 1;
/// No heartbeat falls into the count.
const FOR_EVER: Duration = Duration::from_secs(86_400);

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: everything is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Entry {
    Record { id: u128, digest: [u8; 32], parent: Option<Option<u64>>, host: IpAddr },
}

/// The receiver's count at the moment when this is decoded. Its thread also allocates for timers,
/// between calls.
#[derive(Serialize, Deserialize)]
struct Mark {
    #[serde(skip, default = "count")]
    count: usize,
}

fn count() -> usize {
    ALLOCATIONS.get()
}

#[coverb::service]
trait Small {
    /// Gives `entry` back, with the allocations since `mark` was decoded.
    fn echo(&self, mark: Mark, entry: Entry, _text: &str, _bytes: &[u8]) -> (Entry, usize) {
        (entry, count() - mark.count)
    }
}

impl Small for () {}

#[test]
fn small_typed_calls_allocate_nothing() -> coverb::Result<()> {
    let server = Server::builder().poll_mode(PollMode::Spin).register_service(().into_service());
    let server = server.register_rpc_func(SLOW, |call| {
        call.sleep(Duration::from_millis(10))?;
        call.reply(call.request())
    });
    let server = server
        .silence_limit(FOR_EVER)
        .listen(format!("shm://typed-allocations-{}", std::process::id()))?;
    let client = Client::builder().poll_mode(PollMode::Spin).silence_limit(FOR_EVER);
    let conn = client.connect(server.local_addr())?;
    // Any call may have to wait long, or have its reply read by the background thread. The warm-up must
    // have done both.
    for _ in 0..3 {
        conn.call(SLOW, &[0; 400]).wait()?;
        let unattended = conn.call(SLOW, &[0; 400]);
        std::thread::sleep(Duration::from_millis(20));
        unattended.wait()?;
    }
    let small = SmallClient::new(conn);
    let host = IpAddr::from([127, 0, 0, 1]);
    let entry = Entry::Record { id: 1 << 100, digest: [200; 32], parent: Some(None), host };
    let call = || small.echo(Mark { count: 0 }, entry, "text", &[200; 300]).wait();
    (0..200).try_for_each(|_| call().map(drop))?;
    let warm = count();
    for _ in 0..200 {
        assert_eq!(call()?, (entry, 0));
    }
    assert_eq!(count(), warm);
    Ok(())
}
