//! Log lines, and Python objects that coverb has finished with, on their way to a Python thread.

use crate::queue::Queue;
use coverb_core::forks_so_far;
use pyo3::prelude::*;
use std::fmt::{self, Write};
use std::sync::{Mutex, OnceLock};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// The lines that may wait. Past it, they are counted and dropped.
const MAX_LINES: usize = 4096;

struct Events {
    bell: Queue<()>,
    /// With the count of those that were dropped.
    lines: Mutex<(Vec<(u8, String)>, usize)>,
    released: Mutex<Vec<Py<PyAny>>>,
    forks: u32,
    /// Those of a forked child, which cannot trust the locks here.
    child: OnceLock<Box<Events>>,
}

fn events() -> &'static Events {
    static FIRST: OnceLock<Box<Events>> = OnceLock::new();
    let (mut slot, forks) = (&FIRST, forks_so_far());
    loop {
        let events = slot.get_or_init(|| {
            let (lines, released, child) = Default::default();
            Box::new(Events { bell: Queue::for_threads(), lines, released, forks, child })
        });
        if events.forks == forks {
            return events;
        }
        slot = &events.child;
    }
}

impl Events {
    fn ring(&self) {
        let is_silent = self.bell.lock().items.is_empty();
        if is_silent {
            self.bell.push(());
        }
    }
}

/// A reference that any thread may drop under any lock, since Python lets go of the object later.
pub struct Held(Option<Py<PyAny>>);

impl Held {
    pub fn new(object: &Bound<'_, PyAny>) -> Held {
        Held(Some(object.clone().unbind()))
    }

    pub fn get(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.0.as_ref().map(|it| it.clone_ref(py))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        events().released.lock().expect("no holder panics").extend(self.0.take());
        events().ring();
    }
}

/// Waits until [`Released`] or [`take_logs`] may have something.
#[pyfunction]
pub fn next_events(py: Python<'_>) {
    events().bell.next(py, |()| true);
}

/// Yields the objects that coverb has finished with, for the caller to drop. It can be used again
/// after it has run out.
#[pyclass(frozen, module = "coverb._native")]
pub struct Released;

#[pymethods]
impl Released {
    #[new]
    fn new() -> Released {
        Released
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self) -> Option<Py<PyAny>> {
        events().released.lock().expect("no holder panics").pop()
    }
}

/// The waiting lines with their levels in `logging`, and how many were dropped.
#[pyfunction]
pub fn take_logs() -> (Vec<(u8, String)>, usize) {
    std::mem::take(&mut events().lines.lock().expect("no holder panics"))
}

/// This library has its own copy of `tracing`, so no other extension is affected.
pub fn capture_logs() {
    let _ = tracing::subscriber::set_global_default(Logs);
}

struct Logs;

impl Subscriber for Logs {
    fn enabled(&self, about: &Metadata<'_>) -> bool {
        about.is_event() && *about.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event<'_>) {
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        match &mut *events().lines.lock().expect("no holder panics") {
            (lines, _) if lines.len() < MAX_LINES => lines.push((level, message + &fields)),
            (_, dropped) => *dropped += 1,
        }
        events().ring();
    }

    // No span is enabled, so these are never called.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
