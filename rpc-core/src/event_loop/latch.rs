//! A flag that tasks can wait for.

use event_listener::Event;
use std::sync::atomic::{AtomicBool, Ordering};

/// Something that happens once, and that any number of tasks can wait for.
#[derive(Default)]
pub struct Latch {
    raised: AtomicBool,
    changed: Event,
}

#[allow(missing_docs)]
impl Latch {
    pub fn raise(&self) {
        self.raised.store(true, Ordering::SeqCst);
        self.changed.notify(usize::MAX);
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::SeqCst)
    }

    pub async fn raised(&self) {
        let changed = self.changed.listen();
        if !self.is_raised() {
            changed.await;
        }
    }
}
