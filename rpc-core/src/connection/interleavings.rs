//! Every interleaving, under loom, of the hand-over between a caller, a task and driver. [`PollOwner`] is
//! the real one; the drivers and the link are reduced to their steps. Loom reports a lost wake-up
//! as a deadlock.

use super::poll_owner::{DriverState, Needs, PollOwner};
use loom::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::task::{Wake, Waker};

const DRIVER: usize = 0;
const CALLER: usize = 1;

#[derive(Default)]
struct Engine {
    owner: PollOwner,
    /// Replies that the peer has sent, and that have been read: the caller's, then the task's.
    sent: usize,
    read: usize,
    armed: bool,
    attended: bool,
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
        if !engine.owner.is_settled(|| awaited) {
            let needs = Needs { stirred, driver: false, output: false, unattended_task: awaited };
            if engine.owner.hand_over(needs, &mut wake) {
                engine.owner.task_gives_up(&mut wake);
            }
        }
        wake.exchange(Vec::new()).into_iter().for_each(|it| it.0.wake());
        let flags = std::mem::take(&mut *self.flags.lock().unwrap());
        engine.woken = [DRIVER, CALLER].map(|who| engine.woken[who] | flags[who]);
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

    fn driver(&self) {
        loop {
            let mut engine = self.engine.lock().unwrap();
            engine.owner.driver = DriverState::Active;
            if !engine.owner.has_sleeper() {
                (engine.armed, engine.notice) = (false, false);
            }
            self.settle(&mut engine, true);
            if engine.read == 2 {
                return;
            }
            let attended = std::mem::take(&mut engine.attended);
            let state = engine.owner.leave_to_callers(attended, true).unwrap_or(DriverState::Armed);
            engine.owner.driver = state;
            engine.armed |= state == DriverState::Armed;
            // Standby ends by its timer, at any moment.
            if state != DriverState::Standby {
                drop(self.sleep(engine, DRIVER, state == DriverState::Armed));
            }
        }
    }

    fn caller(&self) {
        self.engine.lock().unwrap().owner.enter();
        loop {
            let mut engine = self.engine.lock().unwrap();
            self.settle(&mut engine, true);
            if engine.read > 0 {
                engine.attended = true;
                engine.owner.leave();
                return self.settle(&mut engine, false);
            }
            engine.armed = true;
            engine.owner.set_sleeper(Some(&self.waker(CALLER)));
            let mut engine = self.sleep(engine, CALLER, true);
            engine.owner.set_sleeper(None);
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
fn somebody_is_always_bound_to_poll() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let connection = Arc::new(Connection::default());
        connection.engine.lock().unwrap().owner.driver_waker = Some(connection.waker(DRIVER));
        let [driver, caller] =
            [Connection::driver, Connection::caller].map(|role: fn(&Connection)| {
                let connection = connection.clone();
                loom::thread::spawn(move || role(&connection))
            });
        connection.reply();
        caller.join().unwrap();
        // Only the task is left to want this one, so driver must have taken over.
        connection.reply();
        driver.join().unwrap();
    });
}
