//! Who must poll a connection, and who must be woken when that changes.
//!
//! Anyone who holds the engine's lock may poll. But at every moment somebody is bound to: a thread
//! that waits, a task that has been woken for it, or else the connection's driver on its loop. While
//! threads and tasks keep coming, the driver stands by, so a run of calls wakes no other thread.
//! Standby ends by a timer, which covers a caller that never comes back.

use crate::session::Wakers;
use crate::time::Time;
use std::task::Waker;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum DriverState {
    /// It is in its loop's active set, or has been woken.
    #[default]
    Active,
    /// It takes over soon, unless somebody else keeps polling.
    Standby,
    /// It sleeps on the armed link.
    Armed,
    /// It sleeps until the last waiting thread leaves.
    Relieved,
}

#[derive(Default)]
enum Sleeper {
    #[default]
    Nobody,
    Asleep(Waker),
    Woken,
}

/// The state of the session after somebody has used it.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// Something has happened, so what a sleeper waits for may be out of date.
    pub stirred: bool,
    /// There is something that only the driver can do, or that its alarm would miss.
    pub driver: bool,
    /// There is output that an armed link would not wake anybody for.
    pub output: bool,
    /// A task sleeps until an operation ends, and none has been woken to poll.
    pub unattended_task: bool,
}

#[derive(Default)]
pub(super) struct PollOwner {
    pub driver: DriverState,
    pub driver_waker: Option<Waker>,
    /// When the driver's timer wakes it.
    pub alarm: Time,
    /// Threads that spin on the connection or sleep on its link.
    threads: usize,
    /// The one thread that sleeps on the link.
    sleeper: Sleeper,
}

impl PollOwner {
    pub fn enter(&mut self) {
        self.threads += 1;
        if self.driver == DriverState::Armed {
            // The thread may use up the wake-up that the driver relies on.
            self.driver = DriverState::Relieved;
        }
    }

    pub fn leave(&mut self) {
        self.threads -= 1;
    }

    #[inline]
    pub fn has_threads(&self) -> bool {
        self.threads > 0
    }

    #[inline]
    pub fn has_sleeper(&self) -> bool {
        !matches!(self.sleeper, Sleeper::Nobody)
    }

    pub fn set_sleeper(&mut self, waker: Option<&Waker>) {
        self.sleeper = waker.cloned().map_or(Sleeper::Nobody, Sleeper::Asleep);
    }

    /// What the driver should do next, or `None` if it must poll. `attended` says whether anybody
    /// else has polled lately.
    #[inline]
    pub fn leave_to_callers(&self, attended: bool, unattended_task: bool) -> Option<DriverState> {
        match (attended, self.threads) {
            (false, 1..) => Some(DriverState::Relieved),
            (true, threads) if threads > 0 || !unattended_task => Some(DriverState::Standby),
            _ => None,
        }
    }

    /// Whether [`PollOwner::hand_over`] would certainly have nothing to do.
    #[inline(always)]
    pub fn is_settled(&self, pressing: impl FnOnce() -> bool) -> bool {
        !self.has_sleeper()
            && (self.driver == DriverState::Active
                || (self.driver == DriverState::Standby && !pressing()))
    }

    /// Wakes whoever must now look at the connection, and says whether a task must be woken to poll.
    pub fn hand_over(&mut self, needs: Needs, wakers: &mut Wakers) -> bool {
        if needs.stirred
            && let Sleeper::Asleep(waker) = &self.sleeper
        {
            wakers.wake(waker.clone());
            self.sleeper = Sleeper::Woken;
        }
        let wanted = match self.driver {
            DriverState::Active => false,
            DriverState::Standby => needs.driver,
            DriverState::Armed => needs.driver || needs.output,
            DriverState::Relieved => needs.driver || self.threads == 0,
        };
        if wanted {
            self.wake_driver(wakers);
        }
        self.driver == DriverState::Standby && self.threads == 0 && needs.unattended_task
    }

    /// The task that polled has stopped, though operations are still awaited.
    pub fn task_gives_up(&mut self, wakers: &mut Wakers) {
        if self.driver == DriverState::Standby && self.threads == 0 {
            self.wake_driver(wakers);
        }
    }

    fn wake_driver(&mut self, wakers: &mut Wakers) {
        self.driver = DriverState::Active;
        self.driver_waker.iter().for_each(|waker| wakers.wake(waker.clone()));
    }
}
