//! Echo over Aeron IPC: an exclusive publication each way, and spinning on both sides.
//!
//! The server's thread also runs the media driver, in invoker mode, so each end stays on its one core.
//! A request starts with its serial number, which the client checks in every reply.

use std::ffi::{CStr, CString};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use peer_common::{Bench, Common, Load, Payload, Report};
use rusteron_client::{
    Aeron, AeronContext, AeronExclusivePublication, AeronSubscription, Handlers,
};
use rusteron_media_driver::bindings::aeron_threading_mode_t;
use rusteron_media_driver::{AeronDriver, AeronDriverContext};

const CHANNEL: &CStr = c"aeron:ipc";
const REQUESTS: i32 = 1;
const REPLIES: i32 = 2;
/// From the size of the serial number to the most that Aeron sends in one fragment.
const SIZES: std::ops::RangeInclusive<usize> = 8..=1376;
/// Small enough for the caches. A publication may run half of this ahead of its reader.
const TERM_BYTES: usize = 1 << 20;
/// With the largest size, this many calls still fit half a term, so neither end can block the other.
const MAX_DEPTH: usize = 256;
/// The server gives the driver a turn after this many messages and polls.
const DRIVER_PERIOD: i32 = 512;
const PATIENCE: Duration = Duration::from_secs(10);

/// The driver's folder of shared memory.
fn folder(name: &str) -> Result<CString> {
    ensure!(!name.contains('/'), "a name cannot contain a slash");
    Ok(CString::new(format!("/dev/shm/peer-aeron-{name}"))?)
}

/// Tries `attempt` until it gives something.
fn patiently<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    loop {
        if let Some(found) = attempt()? {
            return Ok(found);
        }
        ensure!(started.elapsed() < PATIENCE, "{what} took more than {PATIENCE:?}");
        std::thread::yield_now();
    }
}

/// One end's streams. The fields drop in this order, the client last.
struct Streams {
    outgoing: AeronExclusivePublication,
    incoming: AeronSubscription,
    _client: Aeron,
}

impl Streams {
    /// `meanwhile` runs while the driver has not answered.
    fn open(
        folder: &CStr,
        (outgoing, incoming): (i32, i32),
        meanwhile: impl Fn() -> Result<()>,
    ) -> Result<Self> {
        let context = AeronContext::new()?;
        context.set_dir(folder)?;
        context.set_pre_touch_mapped_memory(true)?;
        let client = Aeron::new(&context)?;
        client.start()?;
        let outgoing = client.async_add_exclusive_publication(CHANNEL, outgoing)?;
        let incoming =
            client.async_add_subscription(CHANNEL, incoming, Handlers::NONE, Handlers::NONE)?;
        Ok(Self {
            outgoing: patiently("publishing", || meanwhile().and_then(|()| Ok(outgoing.poll()?)))?,
            incoming: patiently("subscribing", || meanwhile().and_then(|()| Ok(incoming.poll()?)))?,
            _client: client,
        })
    }

    /// Says whether there was room.
    #[inline]
    fn offer(&self, message: &[u8]) -> Result<bool> {
        match self.outgoing.offer(message) {
            Ok(_) => Ok(true),
            Err(error) if error.is_retryable() => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

fn serve(flags: &Common) -> Result<()> {
    let (name, stop) = (flags.place("shm")?, peer_common::stop_flag()?);
    let (folder, context) = (folder(name)?, AeronDriverContext::new()?);
    context.set_dir(&folder)?;
    context.set_dir_delete_on_shutdown(true)?;
    context.set_threading_mode(aeron_threading_mode_t::AERON_THREADING_MODE_INVOKER)?;
    context.set_ipc_term_buffer_length(TERM_BYTES)?;
    context.set_term_buffer_sparse_file(false)?;
    let driver = AeronDriver::new(&context)?;
    driver.start(true)?;
    let drive = || Ok(driver.main_do_work().map(drop)?);
    let streams = Streams::open(&folder, (REPLIES, REQUESTS), drive)?;
    peer_common::announce("shm", name);

    let echo = |request: &[u8]| {
        while !streams.offer(request)? && !stop.load(Relaxed) {
            drive()?;
        }
        Ok(())
    };
    while !stop.load(Relaxed) {
        let (mut work, mut outcome): (_, Result<()>) = (0, Ok(()));
        while work < DRIVER_PERIOD {
            let each = |request: &[u8], _| {
                if let Err(error) = echo(request) {
                    outcome = Err(error);
                }
            };
            work += 1 + streams.incoming.poll_fn(each, MAX_DEPTH)?;
        }
        outcome.and_then(|()| drive())?;
    }
    Ok(())
}

fn bench(flags: &Bench) -> Result<Report> {
    ensure!(SIZES.contains(&flags.size), "--size must be in {SIZES:?}");
    ensure!(flags.depth.get() <= MAX_DEPTH, "--depth must be at most {MAX_DEPTH}");
    let streams =
        Streams::open(&folder(flags.echo_place("shm")?)?, (REQUESTS, REPLIES), || Ok(()))?;
    let is_connected = || streams.outgoing.is_connected() && streams.incoming.is_connected();
    patiently("connecting", || Ok(is_connected().then_some(())))?;

    let (mut load, depth) = (Load::sampling(flags)?, flags.depth.get() as u64);
    let payload = Payload::new(flags.size - 8);
    let mut request = [&[0; 8], payload.bytes()].concat();
    let (mut sent, mut received, mut counted, mut polls) = (0_u64, 0_u64, 0, 0_u32);
    // The serial of the call that is being timed, and when it was due.
    let mut timed = None;
    loop {
        if timed.is_none() {
            let Some(due) = load.start(Instant::now()) else { return Ok(load.report("shm")) };
            timed = Some((sent, due));
        }
        while sent - received < depth {
            request[..8].copy_from_slice(&sent.to_le_bytes());
            if !streams.offer(&request)? {
                break;
            }
            sent += 1;
        }
        let mut is_right = true;
        let check = |reply: &[u8], _| {
            let rest = reply.strip_prefix(&received.to_le_bytes());
            is_right &= rest.is_some_and(|rest| payload.matches(rest));
            received += 1;
        };
        streams.incoming.poll_fn(check, MAX_DEPTH)?;
        ensure!(is_right, "a reply differs from its request");
        polls = polls.wrapping_add(1);
        match timed {
            Some((serial, due)) if serial < received => {
                load.count_untimed(received - counted - 1);
                load.finish(due, Instant::now(), true);
                (counted, timed) = (received, None);
            }
            Some((_, due)) if polls.is_multiple_of(1 << 16) => {
                ensure!(due.elapsed() < PATIENCE, "the server does not answer")
            }
            _ => {}
        }
    }
}

fn main() -> Result<()> {
    peer_common::main(serve, bench)
}
