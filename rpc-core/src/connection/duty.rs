//! Who must poll a connection, and who must be woken when that changes.
//!
//! Anyone who holds the engine's lock may poll. But at every moment somebody is on duty: a caller
//! that waits, or else the connection's home task. After callers have left, home stands by on a
//! timer instead of taking over at once, so a run of calls wakes no other thread.

use crate::session::Wakers;
use std::task::Waker;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Home {
    /// It runs, or has been woken.
    #[default]
    Awake,
    /// It looks again soon, by its timer.
    Standby,
    /// It sleeps on the armed link.
    Asleep,
    /// It sleeps until the last caller leaves.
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
    /// There is something that only home can do.
    pub home: bool,
    /// A task sleeps until an operation ends.
    pub awaited: bool,
}

#[derive(Default)]
pub(super) struct Duty {
    pub home: Home,
    pub home_waker: Option<Waker>,
    /// Callers that spin on the connection or sleep on its link.
    callers: usize,
    /// The one caller that sleeps on the link.
    sleeper: Sleeper,
    /// A caller has polled since home last looked.
    caller_seen: bool,
    /// The last to wait was a caller that polls, so the next probably will be.
    callers_expected: bool,
}

impl Duty {
    #[inline]
    pub fn note_caller(&mut self) {
        (self.caller_seen, self.callers_expected) = (true, true);
    }

    pub fn enter(&mut self) {
        self.note_caller();
        self.callers += 1;
        if self.home == Home::Asleep {
            // The caller may use up the wake-up that home relies on.
            self.home = Home::Relieved;
        }
    }

    pub fn leave(&mut self) {
        self.callers -= 1;
    }

    #[inline]
    pub fn has_sleeper(&self) -> bool {
        !matches!(self.sleeper, Sleeper::Nobody)
    }

    pub fn set_sleeper(&mut self, waker: Option<&Waker>) {
        self.sleeper = waker.cloned().map_or(Sleeper::Nobody, Sleeper::Asleep);
    }

    /// Whether somebody will poll soon without being woken.
    #[inline]
    pub fn is_watched(&self) -> bool {
        matches!(self.home, Home::Awake | Home::Standby) && !self.has_sleeper()
    }

    /// What home should do next, or `None` if it is on duty.
    #[inline]
    pub fn leave_to_callers(&mut self, awaited: bool) -> Option<Home> {
        match (std::mem::take(&mut self.caller_seen), self.callers) {
            (false, 1..) => Some(Home::Relieved),
            (true, callers) if callers > 0 || !awaited => Some(Home::Standby),
            _ => None,
        }
    }

    /// Whether [`Duty::hand_over`] would certainly wake nobody. `pressing` says whether there is
    /// something for home, or a task that waits.
    #[inline(always)]
    pub fn is_settled(&self, pressing: impl FnOnce() -> bool) -> bool {
        !self.has_sleeper()
            && (self.home == Home::Awake || (self.home == Home::Standby && !pressing()))
    }

    /// Adds to `wake` whoever must now look at the connection.
    pub fn hand_over(&mut self, needs: Needs, wake: &mut Wakers) {
        if needs.stirred && matches!(self.sleeper, Sleeper::Asleep(_)) {
            self.wake_sleeper(wake);
        }
        let (unattended, for_home) = (self.callers == 0, needs.stirred && needs.home);
        let wanted = match self.home {
            Home::Awake => false,
            Home::Standby => for_home || (unattended && needs.awaited),
            Home::Asleep => needs.stirred,
            Home::Relieved => for_home || unattended,
        };
        if wanted {
            self.callers_expected &= !needs.awaited;
            self.caller_seen |= self.callers_expected;
            self.home = Home::Awake;
            self.home_waker.iter().for_each(|it| wake.wake(it.clone()));
        }
    }

    #[cold]
    fn wake_sleeper(&mut self, wake: &mut Wakers) {
        if let Sleeper::Asleep(waker) = std::mem::replace(&mut self.sleeper, Sleeper::Woken) {
            wake.wake(waker);
        }
    }
}
