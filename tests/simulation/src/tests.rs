//! The simulation finds faults that are planted in small programs, and repeats itself.

use crate::process::{self, Run};
use crate::world::others_sleep;
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

/// The tests take turns, so that none is forked while another holds a lock.
fn run_seeds(count: u64, body: fn()) -> Vec<Run> {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let body = || {
        body();
        Ok(())
    };
    (0..count).map(|seed| process::run(seed, body)).collect()
}

#[test]
fn a_seed_fixes_the_run_and_some_seeds_lose_an_update() {
    fn race() {
        let count = AtomicU32::new(0);
        let add = || {
            let before = count.load(SeqCst);
            let _ = Instant::now();
            count.store(before + 1, SeqCst);
        };
        thread::scope(|scope| drop((scope.spawn(add), scope.spawn(add))));
        assert_eq!(count.into_inner(), 2);
    }
    let outcomes = || Vec::from_iter(run_seeds(50, race).into_iter().map(|it| it.outcome.ok()));
    let first = outcomes();
    assert_eq!(first, outcomes());
    assert!(first.contains(&None));
    assert!(first.iter().flatten().map(|it| it.digest).collect::<HashSet<_>>().len() > 10);
}

#[test]
fn a_lost_wake_up_is_a_deadlock() {
    let runs = run_seeds(50, || {
        let (lock, changed) = (Mutex::new(()), Condvar::new());
        thread::scope(|scope| {
            scope.spawn(|| changed.notify_one());
            drop(changed.wait(lock.lock().unwrap()));
        });
    });
    let (passed, failed): (Vec<_>, Vec<_>) = runs.iter().partition(|it| it.outcome.is_ok());
    assert!(!passed.is_empty() && !failed.is_empty());
    assert!(failed.iter().all(|it| it.log.contains("deadlock")));
}

#[test]
fn a_thread_that_polls_by_a_timer_is_not_idle() {
    let runs = run_seeds(10, || {
        static POLLS: AtomicBool = AtomicBool::new(true);
        thread::spawn(|| {
            while POLLS.load(SeqCst) {
                thread::sleep(Duration::from_millis(10));
            }
            thread::sleep(Duration::from_secs(3600));
        });
        assert!(!(0..10).any(|_| others_sleep()));
        POLLS.store(false, SeqCst);
        assert!((0..3).any(|_| others_sleep()));
    });
    assert!(runs.iter().all(|it| it.outcome.is_ok()));
}

#[test]
fn a_day_of_sleep_passes_at_once() {
    const DAY: Duration = Duration::from_secs(86_400);
    let runs = run_seeds(1, || thread::spawn(|| thread::park_timeout(DAY)).join().unwrap());
    assert!((DAY..DAY + Duration::from_secs(1)).contains(&runs[0].outcome.unwrap().time));
}
