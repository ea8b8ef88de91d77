//! coverb's own lock, mailbox and use of `epoll`, against the crates that could replace them, in
//! alternating rounds.
//!
//!     cargo bench --bench plumbing
#![allow(dead_code, unused_imports, reason = "the library's files are compiled in whole")]

#[path = "../rpc-core/src/lock.rs"]
mod lock;
#[path = "../rpc-core/src/event_loop/mailbox.rs"]
mod mailbox;
#[path = "../rpc-core/src/time.rs"]
mod time;

use rustix::event::{EventfdFlags, epoll, eventfd};
use std::hint::black_box;
use std::sync::atomic;
use std::time::{Duration, Instant};

const ROUNDS: usize = 51;
const ROUND: Duration = Duration::from_millis(5);

fn nanoseconds(work: &mut impl FnMut()) -> f64 {
    let (start, mut times) = (Instant::now(), 0);
    while start.elapsed() < ROUND {
        (0..1000).for_each(|_| work());
        times += 1000;
    }
    start.elapsed().as_nanos() as f64 / f64::from(times)
}

fn compare(what: &str, mut own: impl FnMut(), peer: &str, mut theirs: impl FnMut()) {
    let rounds = [(); ROUNDS].map(|()| (nanoseconds(&mut own), nanoseconds(&mut theirs)));
    let median = |pick: fn((f64, f64)) -> f64| {
        *rounds.map(pick).select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1
    };
    let (own, theirs, ratio) = (median(|it| it.0), median(|it| it.1), median(|it| it.0 / it.1));
    println!("{what}: {own:.1} ns; {peer}: {theirs:.1} ns; ratio {ratio:.2}");
}

fn locks() {
    let (own, parking, std) =
        (lock::Lock::new(0u64), parking_lot::Mutex::new(0u64), std::sync::Mutex::new(0u64));
    let own = || *black_box(&own).lock() += 1;
    compare("lock and unlock", own, "parking_lot", || *black_box(&parking).lock() += 1);
    compare("lock and unlock", own, "std", || *black_box(&std).lock().unwrap() += 1);
}

fn mailboxes() {
    let (own, (sender, receiver)) = (mailbox::Mailbox::default(), crossbeam_channel::unbounded());
    let take = || black_box(&own).has_mail().then(|| own.take().count());
    let theirs = || black_box(&receiver).try_iter().count();
    compare(
        "look for mail",
        || _ = black_box(take()),
        "crossbeam-channel",
        || _ = black_box(theirs()),
    );
    compare(
        "send and take a wake-up",
        || _ = black_box((own.signal(1u64), take())),
        "crossbeam-channel",
        || _ = black_box((sender.send(1u64), theirs())),
    );
}

fn pollers() -> std::io::Result<()> {
    let (own, theirs) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, polling::Poller::new()?);
    let (doorbell, now) = (eventfd(0, EventfdFlags::CLOEXEC)?, time::timespec(Duration::ZERO));
    epoll::add(&own, &doorbell, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    let (mut space, mut events) = ([std::mem::MaybeUninit::uninit(); 128], polling::Events::new());
    compare(
        "look at descriptors",
        || assert!(epoll::wait(&own, &mut space, Some(&now)).is_ok()),
        "polling",
        || assert!(theirs.wait(&mut events, Some(Duration::ZERO)).is_ok()),
    );
    Ok(())
}

fn main() -> std::io::Result<()> {
    locks();
    mailboxes();
    pollers()
}
