//! Whether a connected server gets calls.
//!
//! Failures in a row eject it. After a pause it is pinged, and once it answers it gets one call on
//! trial. Success there restores it, and failure ejects it for twice as long.

use super::backoff::Backoff;
use coverb_core::Time;
use std::time::Duration;

/// The longest ejection, in first pauses.
const LONGEST_PAUSE: u32 = 32;

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Serving {
        failures: u32,
    },
    Ejected,
    /// If the outcome of a trial never comes, the next is due at this time.
    OnTrial(Time),
}

#[derive(Clone, Copy)]
pub(super) struct Health {
    /// The failures in a row that eject.
    pub tolerance: u32,
    pub first_pause: Duration,
    pauses: Backoff,
    standing: Standing,
}

impl Health {
    pub fn new(tolerance: u32, first_pause: Duration) -> Health {
        let pauses =
            Backoff { step: first_pause, longest: first_pause.saturating_mul(LONGEST_PAUSE) };
        Health { tolerance, first_pause, pauses, standing: Standing::Serving { failures: 0 } }
    }

    /// Whether a success would change nothing, and so need not be reported.
    pub fn is_spotless(&self) -> bool {
        self.standing == Standing::Serving { failures: 0 }
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.standing, Standing::Serving { .. })
    }

    pub fn is_ejected(&self) -> bool {
        self.standing == Standing::Ejected
    }

    pub fn takes_calls(&self) -> bool {
        self.is_serving() || matches!(self.standing, Standing::OnTrial(due) if due <= Time::now())
    }

    pub fn note_call(&mut self) {
        if let Standing::OnTrial(due) = &mut self.standing {
            *due = Time::now().after(self.pauses.step);
        }
    }

    pub fn note_success(&mut self) {
        if !self.is_ejected() {
            *self = Health::new(self.tolerance, self.first_pause);
        }
    }

    /// Says whether this has ejected the server.
    pub fn note_failure(&mut self) -> bool {
        self.standing = match self.standing {
            Standing::Ejected => return false,
            Standing::Serving { failures } if failures + 1 < self.tolerance => {
                Standing::Serving { failures: failures + 1 }
            }
            _ => Standing::Ejected,
        };
        self.is_ejected()
    }

    pub fn next_pause(&mut self) -> Duration {
        self.pauses.next_pause()
    }

    pub fn start_trial(&mut self) {
        self.standing = Standing::OnTrial(Time::default());
    }
}
