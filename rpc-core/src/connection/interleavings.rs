//! Every interleaving, under loom, of the hand-over between a caller, a task and home. [`Duty`] is
//! the real one; the drivers and the link are reduced to their steps. Loom reports a lost wake-up
//! as a deadlock.

use super::duty::{Duty, Home, Needs};
use loom::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::task::{Wake, Waker};

const HOME: usize = 0;
const CALLER: usize = 1;

#[derive(Default)]
struct Engine {
    duty: Duty,
    /// Replies that the peer has sent, and that have been read: the caller's, then the task's.
    sent: usize,
    read: usize,
    armed: bool,
    /// The link's descriptor is readable.
    notice: bool,
    woken: [bool; 2],
}

struct Flag(std::sync::Arc<std::sync::Mutex<[bool; 2]>>, usize);

impl Wake for Flag {
    fn wake(self: std::sync::Arc<Self>) {
        self.0.lock().unwrap()[self.1] = true;
    }
}

#[derive(Default)]
struct Connection {
    engine: Mutex<Engine>,
    changed: Condvar,
    flags: std::sync::Arc<std::sync::Mutex<[bool; 2]>>,
}

impl Connection {
    fn waker(&self, who: usize) -> Waker {
        std::sync::Arc::new(Flag(self.flags.clone(), who)).into()
    }

    /// Polls the link if `polls`, and settles as the engine does.
    fn settle(&self, engine: &mut Engine, polls: bool) {
        let stirred = polls && std::mem::replace(&mut engine.read, engine.sent) != engine.sent;
        let (mut wake, awaited) = (crate::session::Wakers::default(), engine.read < 2);
        if !engine.duty.is_settled(|| awaited) {
            engine.duty.hand_over(Needs { stirred, home: false, awaited }, &mut wake);
        }
        wake.exchange(Vec::new()).into_iter().for_each(|it| it.0.wake());
        let flags = std::mem::take(&mut *self.flags.lock().unwrap());
        engine.woken = [HOME, CALLER].map(|who| engine.woken[who] | flags[who]);
        self.changed.notify_all();
    }

    fn sleep<'a>(
        &self,
        mut engine: MutexGuard<'a, Engine>,
        who: usize,
        on_link: bool,
    ) -> MutexGuard<'a, Engine> {
        while !(std::mem::take(&mut engine.woken[who])
            || (on_link && engine.notice)
            || engine.read == 2)
        {
            engine = self.changed.wait(engine).unwrap();
        }
        engine
    }

    fn home(&self) {
        loop {
            let mut engine = self.engine.lock().unwrap();
            engine.duty.home = Home::Awake;
            if !engine.duty.has_sleeper() {
                (engine.armed, engine.notice) = (false, false);
            }
            self.settle(&mut engine, true);
            if engine.read == 2 {
                return;
            }
            let state = engine.duty.leave_to_callers(true).unwrap_or(Home::Asleep);
            engine.duty.home = state;
            engine.armed |= state == Home::Asleep;
            // Standby ends by its timer, at any moment.
            if state != Home::Standby {
                drop(self.sleep(engine, HOME, state == Home::Asleep));
            }
        }
    }

    fn caller(&self) {
        self.engine.lock().unwrap().duty.enter();
        loop {
            let mut engine = self.engine.lock().unwrap();
            self.settle(&mut engine, true);
            if engine.read > 0 {
                engine.duty.note_caller();
                engine.duty.leave();
                return self.settle(&mut engine, false);
            }
            engine.armed = true;
            engine.duty.set_sleeper(Some(&self.waker(CALLER)));
            let mut engine = self.sleep(engine, CALLER, true);
            engine.duty.set_sleeper(None);
            (engine.armed, engine.notice) = (false, false);
        }
    }

    fn reply(&self) {
        let mut engine = self.engine.lock().unwrap();
        engine.sent += 1;
        engine.notice |= std::mem::take(&mut engine.armed);
        self.changed.notify_all();
    }
}

#[test]
fn somebody_is_always_on_duty() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let connection = Arc::new(Connection::default());
        connection.engine.lock().unwrap().duty.home_waker = Some(connection.waker(HOME));
        let [home, caller] = [Connection::home, Connection::caller].map(|role: fn(&Connection)| {
            let connection = connection.clone();
            loom::thread::spawn(move || role(&connection))
        });
        connection.reply();
        caller.join().unwrap();
        // Only the task is left to want this one, so home must have taken over.
        connection.reply();
        home.join().unwrap();
    });
}
