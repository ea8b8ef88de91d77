//! How Rust threads hand things to Python threads without the GIL.
//!
//! The locks are those of `std`, which share no table with the locks that a fork may leave held.

use crate::error::Outcome;
use coverb_core::Fd;
use pyo3::Python;
use rustix::event::{EventfdFlags, eventfd};
use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, MutexGuard};
use std::thread::Thread;

/// A queue that is emptied either by threads in [`Queue::next`], or by an event loop that watches
/// its descriptor.
pub struct Queue<T> {
    state: Mutex<State<T>>,
    bell: Option<Fd>,
}

pub struct State<T> {
    pub items: VecDeque<T>,
    closed: bool,
    /// A consumer is on its way, so no other needs waking. Only one can have the GIL anyway.
    coming: bool,
    /// The last to sleep is the first to wake, since its caches are warm.
    sleepers: Vec<Thread>,
}

impl<T> Queue<T> {
    pub fn for_threads() -> Queue<T> {
        let state =
            State { items: VecDeque::new(), closed: false, coming: false, sleepers: Vec::new() };
        Queue { state: Mutex::new(state), bell: None }
    }

    pub fn for_event_loop() -> Outcome<Queue<T>> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let bell = Fd::open(|| eventfd(0, flags).map_err(std::io::Error::from))
            .map_err(coverb::Error::from)?;
        Ok(Queue { bell: Some(bell), ..Queue::for_threads() })
    }

    pub fn descriptor(&self) -> Option<i32> {
        self.bell.as_ref().map(AsRawFd::as_raw_fd)
    }

    pub fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().expect("no holder panics")
    }

    pub fn push(&self, item: T) {
        let mut state = self.lock();
        state.items.push_back(item);
        self.summon(state);
    }

    /// For items that were added under [`Queue::lock`]. Says whether it has woken a consumer.
    pub fn announce(&self) -> bool {
        let state = self.lock();
        !state.items.is_empty() && self.summon(state)
    }

    fn summon(&self, mut state: MutexGuard<'_, State<T>>) -> bool {
        if state.coming {
            return false;
        }
        let sleeper = state.sleepers.pop();
        let woken = sleeper.is_some() || self.bell.is_some();
        state.coming = woken;
        drop(state);
        sleeper.inspect(|thread| thread.unpark());
        self.bell.iter().for_each(|bell| _ = rustix::io::write(bell, &1u64.to_ne_bytes()));
        woken
    }

    /// Lets the consumers end once they have taken what is left.
    pub fn close(&self) {
        let mut state = self.lock();
        state.closed = true;
        state.sleepers.drain(..).for_each(|thread| thread.unpark());
        self.summon(state);
    }

    /// Waits for an item without the GIL, and takes it with the GIL, so that items start in order.
    /// The first item stays until it `is_ready`, and whoever makes it so calls [`Queue::announce`].
    pub fn next(&self, py: Python<'_>, is_ready: impl Fn(&T) -> bool) -> Option<T>
    where
        T: Send,
    {
        let mut state = self.lock();
        loop {
            if let Some(item) = state.items.pop_front_if(|item| is_ready(item)) {
                if !state.items.is_empty() {
                    // This item may keep its thread for long.
                    self.summon(state);
                }
                return Some(item);
            }
            if state.closed {
                return None;
            }
            let this = std::thread::current();
            state.sleepers.push(this.clone());
            drop(state);
            py.detach(|| {
                std::thread::park();
                while self.lock().sleepers.iter().any(|it| it.id() == this.id()) {
                    std::thread::park();
                }
            });
            state = self.lock();
            state.coming = false;
        }
    }

    /// For an event loop whose descriptor is readable: all the items, and whether more can come.
    pub fn answer_bell(&self) -> (Vec<T>, bool) {
        self.bell.iter().for_each(|bell| _ = rustix::io::read(bell, &mut [0; 8]));
        let mut state = self.lock();
        state.coming = false;
        (state.items.drain(..).collect(), !state.closed)
    }

    /// For an event loop: runs `work`, and takes what came meanwhile with no ring of the bell.
    pub fn collecting<R>(&self, work: impl FnOnce() -> R) -> (R, Vec<T>) {
        let rung = std::mem::replace(&mut self.lock().coming, true);
        let result = work();
        let mut state = self.lock();
        state.coming = rung;
        (result, state.items.drain(..).collect())
    }
}
