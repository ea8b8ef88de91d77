//! Whether cost grows in proportion: each kind of work at one size and at ten times that, in
//! alternating rounds. A ratio of 1 is linear, and 10 is quadratic.

use coverb::{Client, Connection, Pool, Result, Server, SharedBuffer};
use std::time::{Duration, Instant};

const ROUNDS: usize = 7;
const PARK: u32 = 1;

type Work = fn(&Server, usize) -> Result<Duration>;

fn connect(server: &Server) -> Result<Connection> {
    Client::builder().timeout(None).connect(server.local_addr())
}

fn cancel_large_calls(server: &Server, count: usize) -> Result<Duration> {
    let (conn, request) =
        (connect(server)?, SharedBuffer::from(bytes::Bytes::from(vec![0; 100_000])));
    let calls = Vec::from_iter((0..count).map(|_| conn.call(PARK, request.clone())));
    let start = Instant::now();
    drop(calls);
    conn.close().wait().map(|()| start.elapsed())
}

fn close_with_calls(server: &Server, count: usize) -> Result<Duration> {
    let conn = connect(server)?;
    let calls = Vec::from_iter((0..count).map(|_| conn.call(PARK, &[])));
    let start = Instant::now();
    conn.close().wait()?;
    assert!(calls.into_iter().all(|call| call.wait().is_err()));
    Ok(start.elapsed())
}

fn wait_for_the_pool(server: &Server, count: usize) -> Result<Duration> {
    let conn = Client::builder().pool(Pool::new(1 << 20)).connect(server.local_addr())?;
    let (runtime, start) = (tokio::runtime::Builder::new_current_thread().build()?, Instant::now());
    let use_a_buffer = |conn: Connection| async move {
        let _buffer = conn.buffer(64 << 10).await?;
        coverb::yield_now().await
    };
    let tasks = Vec::from_iter((0..count).map(|_| runtime.spawn(use_a_buffer(conn.clone()))));
    tasks.into_iter().try_for_each(|task| runtime.block_on(task).expect("no task panics"))?;
    Ok(start.elapsed())
}

fn main() -> Result<()> {
    let server = Server::builder()
        .register_async_rpc_func(PARK, async |_| std::future::pending().await)
        .listen(format!("shm://linear-{}", std::process::id()))?;
    let cases: [(&str, Work, usize); 3] = [
        ("large calls cancelled", cancel_large_calls, 6000),
        ("calls on a connection that closes", close_with_calls, 10_000),
        ("tasks that wait for the pool", wait_for_the_pool, 1000),
    ];
    for (name, work, few) in cases {
        let round = |_| Ok(work(&server, 10 * few)?.div_duration_f64(10 * work(&server, few)?));
        let mut ratios = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        ratios.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| ratios[ROUNDS * quarter / 4]);
        println!(
            "{} {name}, time for each against {few}: {median:.2} ({low:.2} to {high:.2})",
            10 * few
        );
    }
    Ok(())
}
