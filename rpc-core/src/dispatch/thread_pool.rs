//! Handlers on threads of their own, which take calls from one queue in order.
//!
//! A call whose caller has gone leaves the queue at once. The calls of a connection whose replies pile
//! up are set aside, so that they hold no thread.

use super::queued::Queued;
use crate::error::{Result, contain};
use crate::event_loop::wait;
use crate::session::Holder;
use crate::thread::spawn_thread;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};
use std::thread::JoinHandle;

/// How often a thread without a call offers its core before it sleeps.
const YIELDS: usize = 8;

/// By their numbers, which grow.
type Calls = BTreeMap<u64, Queued>;

#[derive(Default)]
struct Queue {
    ready: Calls,
    /// By the id of their connection.
    set_aside: FxHashMap<u64, Calls>,
    len: usize,
    idle_threads: Vec<Waker>,
    is_closed: bool,
}

pub(super) struct ThreadPool {
    queue: Arc<Mutex<Queue>>,
    limit: usize,
    last_number: AtomicU64,
    threads: Vec<JoinHandle<()>>,
}

/// Puts the calls of a connection back in their places.
struct Release(Weak<Mutex<Queue>>, u64);

impl Wake for Release {
    fn wake(self: Arc<Self>) {
        let Some(queue) = self.0.upgrade() else { return };
        let mut queue = queue.lock();
        let calls = queue.set_aside.remove(&self.1);
        queue.ready.extend(calls.into_iter().flatten());
        queue.idle_threads.drain(..).for_each(Waker::wake);
    }
}

impl Queue {
    fn withdraw(&mut self, conn: u64, number: u64) -> Option<Queued> {
        let call =
            self.ready.remove(&number).or_else(|| self.set_aside.get_mut(&conn)?.remove(&number));
        self.len -= usize::from(call.is_some());
        call
    }

    fn pop(&mut self) -> Option<(u64, Queued)> {
        while let Some((number, call)) = self.ready.pop_first() {
            let Some(others) = self.set_aside.get_mut(&call.conn().id()) else {
                self.len -= 1;
                return Some((number, call));
            };
            others.insert(number, call);
        }
        None
    }
}

/// The next call, or `None` once the pool has ended.
fn next(queue: &Arc<Mutex<Queue>>) -> Option<(u64, Queued)> {
    let soon = (0..YIELDS)
        .find_map(|_| queue.lock().pop().ok_or(()).map_err(|()| std::thread::yield_now()).ok());
    let poll = |context: &mut std::task::Context<'_>| {
        let mut queue = queue.lock();
        let call = queue.pop();
        if call.is_some() || (queue.is_closed && queue.len == 0) {
            return Poll::Ready(call);
        }
        queue.idle_threads.push(context.waker().clone());
        Poll::Pending
    };
    soon.or_else(|| wait(poll_fn(poll)).ok().flatten())
}

fn serve(queue: Arc<Mutex<Queue>>) {
    while let Some((number, call)) = next(&queue) {
        match call.poll_start(Waker::noop()) {
            Poll::Ready(is_wanted) => drop(contain("a handler", || is_wanted.then(|| call.run()))),
            Poll::Pending => {
                let (claim, conn) = (call.claim, call.conn().clone());
                let mut locked = queue.lock();
                locked.len += 1;
                locked.set_aside.entry(conn.id()).or_default().insert(number, call);
                drop(locked);
                // Only now can a wake-up find the call.
                let release = Waker::from(Arc::new(Release(Arc::downgrade(&queue), conn.id())));
                claim.poll_start(&conn, &release).is_ready().then(|| release.wake());
            }
        }
    }
    queue.lock().idle_threads.drain(..).for_each(Waker::wake);
}

impl ThreadPool {
    /// Each of its threads first runs `enter_pool`.
    pub fn start(threads: usize, limit: usize, enter_pool: fn()) -> Result<ThreadPool> {
        let mut pool =
            ThreadPool { queue: Arc::default(), limit, last_number: 0.into(), threads: Vec::new() };
        for index in 0..threads {
            let queue = pool.queue.clone();
            pool.threads.push(spawn_thread(format_args!("pool-{index}"), move || {
                enter_pool();
                serve(queue)
            })?);
        }
        Ok(pool)
    }

    /// The call comes back if the queue is full, unless it is a notification.
    pub fn spawn(&self, call: Queued) -> Result<(), Queued> {
        let (number, conn) = (self.last_number.fetch_add(1, Relaxed), call.conn().id());
        if !call.claim.one_way {
            let queue = Arc::downgrade(&self.queue);
            let withdraw =
                move || drop(queue.upgrade().and_then(|queue| queue.lock().withdraw(conn, number)));
            call.claim.hand_to(call.conn(), Holder::Queue, Some(Box::new(withdraw)));
        }
        let mut queue = self.queue.lock();
        if queue.len >= self.limit && !call.claim.one_way {
            return Err(call);
        }
        queue.len += 1;
        queue.ready.insert(number, call);
        let idle = queue.idle_threads.pop();
        drop(queue);
        idle.into_iter().for_each(Waker::wake);
        Ok(())
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        let mut queue = self.queue.lock();
        queue.is_closed = true;
        queue.idle_threads.drain(..).for_each(Waker::wake);
        drop(queue);
        if !super::runs_handlers() {
            self.threads.drain(..).for_each(|thread| drop(thread.join()));
        }
    }
}
