//! The handlers that benchmarks call: one echo for each way in which a real handler is written.

use coverb::{
    Call, CallOutcome, Client, Connection, Executor, Intercepted, Metadata, Responder, Result,
    ServerBuilder, Status,
};
use std::cell::OnceCell;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

/// Replies at once.
pub const AT_ONCE: u32 = 10;
/// Yields once.
pub const YIELD: u32 = 11;
/// Sleeps 10 µs.
pub const SLEEP: u32 = 12;
/// Waits for an async lock, and yields once it has let go of that.
pub const LOCK: u32 = 13;
/// Fails with [`STATUS_CODE`].
pub const STATUS: u32 = 14;
/// Runs on a pool of one thread.
pub const POOL: u32 = 15;
/// Runs as a task of tokio.
pub const TOKIO: u32 = 16;
/// Passes the request on to [`AT_ONCE`] of its own server.
pub const NESTED: u32 = 17;
/// Leaves the reply to another thread.
pub const RESPONDER: u32 = 18;

pub const STATUS_CODE: u32 = 404;
const QUEUE: usize = 1 << 16;

/// An interceptor that does nothing.
pub async fn pass(call: Intercepted) -> Result<CallOutcome> {
    Ok(call.proceed().await)
}

/// The first `count` of the pairs that a call in production carries.
pub fn metadata(count: usize) -> Result<Metadata> {
    let pairs = [("token", "5f2b8c1d9e0a4f67"), ("trace-id", "0af7651916cd43dd8448eb211c80319c")];
    Metadata::from_pairs(pairs.into_iter().take(count))
}

fn echo(call: &mut Call<'_>) -> Result<()> {
    call.reply(call.request())
}

/// Adds the handlers. The threads that this starts run on the cores of the thread that calls it.
/// [`NESTED`] connects with `client` to what `own_address` holds by then.
pub fn register(
    builder: ServerBuilder,
    client: Client,
    own_address: Arc<OnceLock<String>>,
) -> Result<ServerBuilder> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build()?;
    let (on_tokio, lock) =
        (Executor::tokio(runtime.handle(), QUEUE)?, tokio::sync::Mutex::new(0u64));
    let (later, responders) = mpsc::channel::<(Responder, coverb::Message)>();
    std::thread::spawn(move || {
        responders.iter().for_each(|(responder, request)| drop(responder.reply(request)));
        drop(runtime);
    });
    Ok(builder
        .register_rpc_func(AT_ONCE, echo)
        .register_rpc_func(YIELD, |call| call.yield_now().and_then(|()| echo(call)))
        .register_rpc_func(SLEEP, |call| {
            call.sleep(Duration::from_micros(10)).and_then(|()| echo(call))
        })
        .register_rpc_func(LOCK, move |call| {
            *coverb::wait(lock.lock())? += 1;
            call.yield_now().and_then(|()| echo(call))
        })
        .register_rpc_func(STATUS, |_| Err(Status::new(STATUS_CODE, "no such key").into()))
        .register_rpc_func_on(&Executor::thread_pool(1, QUEUE)?, POOL, echo)
        .register_async_rpc_func_on(&on_tokio, TOKIO, async |call| echo(call))
        .thread_state(|_| Ok(OnceCell::<Connection>::new()))
        .register_rpc_func(NESTED, move |call| {
            let backend = call.thread_state::<OnceCell<Connection>>()?;
            if backend.get().is_none() {
                let _ = backend.set(client.connect(own_address.wait()).wait()?);
            }
            let reply = backend.get().expect("it is set").call(AT_ONCE, call.request()).wait()?;
            call.reply(reply)
        })
        .register_rpc_func(RESPONDER, move |call| {
            let _ = later.send((call.responder()?, call.request_owned()));
            Ok(())
        }))
}
