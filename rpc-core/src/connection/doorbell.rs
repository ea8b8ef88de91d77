//! When a submission shares its doorbell with those that follow.
//!
//! A caller with many operations in flight takes a result and submits, over and over. Ringing for
//! each would cost a system call or a write to the card every time. So once that pattern is plain,
//! the doorbell waits while more results are ready, and an alarm rings it if the caller stays away.

use crate::event_loop::{Alarm, AlarmSlot};
use crate::link::{Abilities, Doorbell};
use crate::time::Time;
use std::time::Duration;

/// The most submissions that share a doorbell. More would make each cheaper, and fewer let the peer
/// start sooner.
const BURST: usize = 32;
/// The score from which a caller is taken to come back at once.
const TRUSTED: u8 = 4;
/// From this score the calls are a steady run. Setting the alarm for those would cost a quarter of
/// their rate, so if the run breaks off, its last calls leave when the driver's standby ends.
const STEADY: u8 = 64;
const LONGEST_HOLD: Duration = Duration::from_micros(40);
/// There a system call alone can take that long.
const LONGEST_HOLD_IN_SOFTWARE: Duration = Duration::from_millis(1);

pub(super) struct DoorbellPolicy {
    /// Submissions that wait for a doorbell.
    pub held: usize,
    /// A result has just been taken and more are ready.
    pub harvesting: bool,
    /// Up for a submission that comes while harvesting, and down for any other.
    score: u8,
    cheap: bool,
    longest_hold: Duration,
    /// Set if the connection's loop may be asleep while submissions wait.
    pub alarm_slot: Option<AlarmSlot>,
    alarm: Option<Alarm>,
}

impl DoorbellPolicy {
    pub fn new(abilities: &Abilities) -> DoorbellPolicy {
        DoorbellPolicy {
            held: 0,
            harvesting: false,
            score: 0,
            cheap: abilities.cheap_doorbell,
            longest_hold: if abilities.software_device {
                LONGEST_HOLD_IN_SOFTWARE
            } else {
                LONGEST_HOLD
            },
            alarm_slot: None,
            alarm: None,
        }
    }

    /// For the next submission. `replies_follow` says that the driver is in the middle of a turn,
    /// `in_flight` counts this side's calls, and `is_watched` says that no thread sleeps on the link.
    #[inline(always)]
    pub fn next(
        &mut self,
        replies_follow: bool,
        in_flight: impl FnOnce() -> usize,
        is_watched: impl FnOnce() -> bool,
    ) -> Doorbell {
        if !(replies_follow || self.harvesting || self.score > 0) {
            self.held = 0;
            return Doorbell::Now;
        }
        let harvesting = std::mem::take(&mut self.harvesting);
        self.score = if harvesting {
            self.score.saturating_add(1)
        } else {
            self.score - self.score.div_ceil(8)
        };
        // With over half of the calls held back, the two ends would take turns.
        let trusted = harvesting
            && self.score >= TRUSTED
            && !(self.cheap && 2 * (self.held + 1) > in_flight());
        if (replies_follow || trusted)
            && self.held + 1 < BURST
            && is_watched()
            && (replies_follow || self.held > 0 || self.set_alarm())
        {
            self.held += 1;
            return Doorbell::Later;
        }
        self.held = 0;
        Doorbell::Now
    }

    /// Says whether the hold that starts now is sure to end in time.
    #[inline(never)]
    fn set_alarm(&mut self) -> bool {
        let Some(slot) = self.alarm_slot.as_ref().filter(|_| self.score < STEADY) else {
            return true;
        };
        self.alarm = self.alarm.take().or_else(|| slot.fill());
        let Some(alarm) = &self.alarm else { return false };
        let now = Time::now();
        if alarm.at() < now.after(self.longest_hold / 2) {
            alarm.set(now.after(self.longest_hold));
        }
        true
    }

    pub fn close(&mut self) {
        (self.alarm_slot, self.alarm) = (None, None);
    }
}
