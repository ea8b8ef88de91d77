//! Every interleaving, under loom, of a writer and a reader that both sleep. The bell is the real
//! one. The ring is reduced to one packet's room, with the real ring's words and orderings.
#![allow(unsafe_code)]

#[path = "bell.rs"]
#[allow(clippy::duplicate_mod)]
mod bell;

use bell::{Bell, WakeOn};
use loom::cell::UnsafeCell;
use loom::sync::atomic::Ordering::{Acquire, Release};
use loom::sync::atomic::{self, AtomicU64};
use loom::sync::{Arc, Condvar, Mutex};

#[derive(Default)]
struct End {
    bell: Bell,
    socket: (Mutex<bool>, Condvar),
}

impl End {
    fn sleep_until(&self, wanted: WakeOn, ready: impl Fn() -> bool) {
        while !ready() {
            self.bell.request(wanted);
            if !ready() {
                let mut woken = self.socket.0.lock().unwrap();
                while !std::mem::take(&mut *woken) {
                    woken = self.socket.1.wait(woken).unwrap();
                }
            }
            self.bell.request(WakeOn::NOTHING);
        }
    }

    fn wake_for(&self, change: WakeOn) {
        if self.bell.is_due(change) {
            *self.socket.0.lock().unwrap() = true;
            self.socket.1.notify_one();
        }
    }
}

#[derive(Default)]
struct Ring {
    payload: UnsafeCell<u64>,
    stamp: AtomicU64,
    read_position: AtomicU64,
    reader: End,
    writer: End,
}

#[test]
fn no_packet_is_torn_and_no_wake_up_is_lost() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let ring = Arc::new(Ring::default());
        let own = ring.clone();
        let writer = loom::thread::spawn(move || {
            for lap in 1..=2 {
                own.writer.sleep_until(WakeOn::INPUT_OR_ROOM, || {
                    own.read_position.load(Acquire) == lap - 1
                });
                // SAFETY: loom fails the test if this races.
                own.payload.with_mut(|payload| unsafe { *payload = lap });
                own.stamp.store(lap, Release);
                own.reader.wake_for(WakeOn::INPUT);
            }
        });
        for lap in 1..=2 {
            ring.reader.sleep_until(WakeOn::INPUT, || ring.stamp.load(Acquire) == lap);
            // SAFETY: as above.
            assert_eq!(ring.payload.with(|payload| unsafe { *payload }), lap);
            ring.read_position.store(lap, Release);
            ring.writer.wake_for(WakeOn::ROOM);
        }
        writer.join().unwrap();
    });
}
