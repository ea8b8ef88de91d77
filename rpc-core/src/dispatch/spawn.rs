//! The application's own coroutines on a loop's thread.

use super::worker::start_coroutine;
use crate::connection::Op;
use crate::error::{Error, ErrorKind, Result, contain};
use crate::event_loop::scope::{self, Origin};
use crate::event_loop::{EventLoop, Latch};
use async_channel::{Receiver, Sender};
use futures_lite::future::or;
use std::cell::RefCell;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Waker};

/// Cleaning up may spawn coroutines, but a task that restarts its coroutine would do so for ever.
const GENERATIONS: usize = 8;

/// What a thread's spawned coroutines hold while they run.
struct Group {
    ending: Latch,
    /// Its channel closes with the last of them.
    _alive: Sender<()>,
}

thread_local! {
    static GROUP: RefCell<Option<(Rc<Group>, Receiver<()>)>> = const { RefCell::new(None) };
}

fn join_group() -> Rc<Group> {
    let new = || {
        let (_alive, gone) = async_channel::bounded(1);
        (Rc::new(Group { ending: Latch::default(), _alive }), gone)
    };
    GROUP.with_borrow_mut(|group| group.get_or_insert_with(new).0.clone())
}

/// Cancels the coroutines that this thread has spawned, and waits until they have returned. Those
/// that they spawn meanwhile follow.
pub async fn end_spawned() {
    for (group, gone) in std::iter::from_fn(|| GROUP.take()).take(GENERATIONS) {
        group.ending.raise();
        drop(group);
        let _ = gone.recv().await;
    }
}

type Dropped<'a> = Pin<&'a mut dyn Future<Output = ()>>;

/// Ends when nobody waits for the coroutine any more.
struct Spawned<'a> {
    is_dropped: &'a dyn Fn() -> bool,
    /// It wakes its last waker when `is_dropped` comes true, so the same one need not poll it again.
    dropped: RefCell<(Dropped<'a>, Option<Waker>)>,
}

impl Origin for Spawned<'_> {
    fn ending(&self, waker: Option<&Waker>) -> Option<Error> {
        let watch = |waker: &Waker| {
            let (dropped, last) = &mut *self.dropped.borrow_mut();
            last.as_ref().is_none_or(|it| !it.will_wake(waker))
                && dropped
                    .as_mut()
                    .poll(&mut Context::from_waker(last.insert(waker.clone())))
                    .is_ready()
        };
        ((self.is_dropped)() || waker.is_some_and(watch)).then(crate::session::cancelled)
    }
}

/// Runs `body` as a coroutine on this thread, which is a runtime's or a receiver's. Its waits let
/// the thread's other coroutines, tasks and connections run.
///
/// Dropping the operation makes those waits fail, and detaching it lets the coroutine run on. A panic
/// is an error of the kind [`ErrorKind::Handler`].
pub fn spawn<T: Send + 'static>(body: impl FnOnce() -> Result<T> + 'static) -> Op<T> {
    let Some(here) = EventLoop::current() else {
        return Op::ready(Err(Error::invalid(
            "coverb::spawn needs the thread of a runtime or a receiver",
        )));
    };
    let (sender, receiver) = async_channel::bounded(1);
    let (refusals, group) = (sender.clone(), join_group());
    let run = move || {
        let dropped = pin!(or(sender.closed(), group.ending.raised()));
        let is_dropped = || sender.is_closed() || group.ending.is_raised();
        let origin = Spawned { is_dropped: &is_dropped, dropped: RefCell::new((dropped, None)) };
        let outcome = contain("a coroutine", || scope::serve(&origin, body));
        // The coroutine has run, whatever the operation that it got its error from has done.
        let _ = sender.try_send(outcome.flatten().map_err(|error| error.having_run(true)));
    };
    let own = here.clone();
    // It starts from the loop, and not on its spawner's stack.
    here.spawn(async move {
        start_coroutine(&own, Box::new(run)).unwrap_or_else(|it| drop(refusals.try_send(Err(it))))
    });
    Op::new(async move {
        let lost = |_| {
            Error::new(ErrorKind::Cancelled, "the coroutine's thread has ended").having_run(true)
        };
        receiver.recv().await.map_err(lost)?
    })
}
