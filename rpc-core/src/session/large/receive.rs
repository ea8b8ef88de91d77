//! Receiving an announced message.

use crate::error::{Error, Result};
use crate::link::{Link, Local, Posted, Work};
use crate::memory::{Hold, Message, Raw, Span, hold_locked_memory};
use crate::session::Session;
use crate::session::in_flight::Posting;
use crate::session::output::Step;
use crate::time::Time;
use crate::wire::{
    EAGER_BYTES, Frame, MESSAGE_BUFFER_BYTES, Malformed, Offer, Part, Serial, Target, Verdict,
};
use std::time::Duration;

/// Few, so that small calls do not queue behind them.
const READS_IN_FLIGHT: usize = 4;
/// Another connection may free the budget, and nothing tells us.
const BUDGET_RETRY: Duration = Duration::from_millis(1);

struct Reading {
    into: Span,
    offer: Offer,
    posted_bytes: usize,
    given_up: bool,
    _locked: Option<Hold>,
}

enum Stage {
    AwaitingBudget(Option<Offer>),
    Eager(Message),
    Streaming(Span),
    Reading(Reading),
    /// A reply that nobody wants, until the callee has stopped sending it.
    Discarding,
}

pub(super) struct Arriving {
    bytes: usize,
    received_bytes: usize,
    stage: Stage,
    hold: Option<Hold>,
}

impl Session {
    pub(in crate::session) fn on_announcement(
        &mut self,
        part: Part,
        bytes: u32,
        payload: Raw<'_>,
        wanted: bool,
    ) -> Result<(), Malformed> {
        let (bytes, limit) = (bytes as usize, self.own.max_message_bytes);
        if bytes == 0 || bytes > limit {
            return Err(Malformed(format!("{bytes} bytes were announced; the limit is {limit}")));
        }
        let offer = match payload.exactly() {
            Some(offer) => Some(Offer::decode(&offer)?),
            None if payload.len() == 0 => None,
            None => return Err(Malformed::new("an announcement has a payload that is no offer")),
        };
        let stage = match wanted {
            false => Stage::Discarding,
            true if bytes <= EAGER_BYTES => Stage::Eager(Message::default()),
            true => {
                self.large.intake(part).waiting.push_back(part);
                self.retry_admission();
                Stage::AwaitingBudget(
                    offer.filter(|it| it.addr.checked_add(bytes as u64).is_some()),
                )
            }
        };
        let arriving = Arriving { bytes, received_bytes: 0, stage, hold: None };
        self.large.arriving.insert(part, arriving);
        Ok(())
    }

    pub(in crate::session) fn retry_admission(&mut self) {
        self.large.retry_at = Time::NEVER;
        if self.large.intakes.iter().any(|intake| !intake.waiting.is_empty()) {
            self.large.admission_due = true;
            self.output.note_backlog();
        }
    }

    /// Starts the waiting messages that the budget has room for, and says whether there were any.
    pub(super) fn admit_arrivals(&mut self, link: &mut dyn Link) -> bool {
        let mut any = false;
        for index in 0..self.large.intakes.len() {
            while let Some((part, hold)) = self.next_admissible(index) {
                any = true;
                if let Err(error) = self.admit(link, part, hold) {
                    self.fail_arrival(part, error);
                }
            }
        }
        any
    }

    fn next_admissible(&mut self, index: usize) -> Option<(Part, Hold)> {
        let intake = &mut self.large.intakes[index];
        let bytes = self.large.arriving[intake.waiting.front()?].bytes;
        // One connection gets a quarter, so a peer that announces and stalls starves no other.
        let share = intake.allowance.limit_bytes() / 4;
        if intake.admitted_bytes > 0 && intake.admitted_bytes + bytes > share {
            return None;
        }
        let Some(hold) = intake.allowance.try_hold(bytes) else {
            self.large.retry_at = self.clock.now().after(BUDGET_RETRY);
            return None;
        };
        intake.waiting.pop_front().map(|part| (part, hold))
    }

    fn admit(&mut self, link: &mut dyn Link, part: Part, hold: Hold) -> Result<()> {
        let into = self.settings.pool.scratch(self.large.arriving[&part].bytes)?;
        self.large.intake(part).admitted_bytes += into.len();
        let arriving = self.large.arriving.get_mut(&part).expect("only live messages wait");
        arriving.hold = Some(hold);
        let locked = (!into.is_pooled()).then(|| hold_locked_memory(into.len()));
        arriving.stage = match (&arriving.stage, locked) {
            (&Stage::AwaitingBudget(Some(offer)), locked @ (None | Some(Some(_))))
                if self.abilities.device_reads && link.register(&into).is_ok() =>
            {
                self.large.to_read.push_back(part);
                let _locked = locked.flatten();
                Stage::Reading(Reading { into, offer, posted_bytes: 0, given_up: false, _locked })
            }
            _ => {
                self.control.push_back(Frame::Pull(part));
                Stage::Streaming(into)
            }
        };
        Ok(())
    }

    fn fail_arrival(&mut self, part: Part, error: Error) {
        match part {
            Part::Reply(slot) => self.fail_call(slot, error),
            Part::Request(slot) => {
                self.remove_arrival(part);
                self.queue_text(slot, Verdict::Overloaded, 0, &error.to_string());
            }
        }
    }

    pub(in crate::session) fn on_data(
        &mut self,
        part: Part,
        data: Raw<'_>,
    ) -> Result<(), Malformed> {
        // Data of a request that we have turned down may still be on its way.
        let Some(arriving) = self.large.arriving.get_mut(&part) else { return Ok(()) };
        if data.len() > arriving.bytes - arriving.received_bytes {
            return Err(Malformed::new("more data came than was announced"));
        }
        match &mut arriving.stage {
            Stage::Eager(message) => message.append(data),
            Stage::Streaming(into) => {
                into.write(arriving.received_bytes, data).expect("the length was checked");
            }
            Stage::Discarding => {}
            _ => return Err(Malformed::new("data came that was not asked for")),
        }
        arriving.received_bytes += data.len();
        // A trickle does not count as progress, or it could hold the budget for ever.
        if data.len() >= *MESSAGE_BUFFER_BYTES.start() {
            self.large.quiet_beats = 0;
        }
        if arriving.received_bytes == arriving.bytes {
            self.deliver(part);
        }
        Ok(())
    }

    pub(super) fn step_reads(&mut self, link: &mut dyn Link) -> Step {
        let Some(&part) = self.large.to_read.front() else { return Step::Idle };
        if self.large.reads_in_flight == READS_IN_FLIGHT {
            return Step::Blocked;
        }
        let Some(Arriving { stage: Stage::Reading(reading), .. }) =
            self.large.arriving.get_mut(&part)
        else {
            unreachable!("only messages being read are in this queue")
        };
        let (Offer { addr, key }, offset) = (reading.offer, reading.posted_bytes);
        let len = (reading.into.len() - offset).min(self.abilities.work_bytes);
        let target = Target { region: Serial::NONE, addr: addr + offset as u64, key };
        let work = Work::Read { into: Local { span: &reading.into, offset, len } };
        // The span is registered, so posting cannot fail; a broken link shows at the next poll.
        if !matches!(link.post(work, &target), Ok(Posted::Pending)) {
            return Step::Blocked;
        }
        reading.posted_bytes += len;
        self.large.to_read.pop_front();
        if reading.posted_bytes < reading.into.len() {
            self.large.to_read.push_back(part);
        }
        self.large.reads_in_flight += 1;
        self.transfers.post(Posting::Message(part, len));
        self.output.bytes_received += len as u64;
        Step::Moved
    }

    pub(in crate::session) fn on_message_read(&mut self, part: Part, bytes: usize) {
        let Some(arriving) = self.large.arriving.get_mut(&part) else { return };
        self.large.reads_in_flight -= 1;
        let Stage::Reading(reading) = &arriving.stage else { return };
        arriving.received_bytes += bytes;
        if arriving.received_bytes == arriving.bytes {
            self.send_control(Frame::Taken(part));
            self.deliver(part);
        } else if reading.given_up {
            self.give_up_arrival(part);
        }
    }

    fn deliver(&mut self, part: Part) {
        let Some(Arriving { stage, hold, .. }) = self.remove_arrival(part) else { return };
        let message = match stage {
            Stage::Eager(message) => message,
            Stage::Streaming(into) | Stage::Reading(Reading { into, .. }) => Message::large(into),
            Stage::AwaitingBudget(_) | Stage::Discarding => Message::default(),
        };
        match part {
            Part::Request(slot) => {
                self.request_arrived(slot, |it| (it.message, it.hold) = (message, hold))
            }
            Part::Reply(slot) => self.end_call(slot, Ok(message)),
        }
    }

    fn remove_arrival(&mut self, part: Part) -> Option<Arriving> {
        let arriving = self.large.arriving.remove(&part)?;
        if arriving.hold.is_some() {
            self.large.intake(part).admitted_bytes -= arriving.bytes;
        } else if let Stage::AwaitingBudget(_) = arriving.stage {
            self.large.intake(part).waiting.retain(|&it| it != part);
        }
        self.retry_admission();
        Some(arriving)
    }

    /// Stops receiving a message and tells the sender, once our reads of it have ended. Returns
    /// whether there was such a message.
    pub(in crate::session) fn give_up_arrival(&mut self, part: Part) -> bool {
        let Some(arriving) = self.large.arriving.get_mut(&part) else { return false };
        if let Stage::Reading(reading) = &mut arriving.stage {
            reading.given_up = true;
            self.large.to_read.retain(|&it| it != part);
            if reading.posted_bytes > arriving.received_bytes {
                return true;
            }
        }
        let Some(arriving) = self.remove_arrival(part) else { return false };
        match part {
            Part::Request(slot) => self.drop_request(slot),
            Part::Reply(slot) => {
                let discarded = Arriving { stage: Stage::Discarding, hold: None, ..arriving };
                self.large.arriving.insert(part, discarded);
                self.send_control(Frame::Cancel(slot));
            }
        }
        true
    }

    pub(in crate::session) fn is_answered(&self, slot: crate::wire::Slot) -> bool {
        self.large.arriving.contains_key(&Part::Reply(slot))
    }

    /// A second reply in a slot may only end one that we have cancelled.
    pub(in crate::session) fn drop_discarded(&mut self, part: Part) -> Result<(), Malformed> {
        match self.large.arriving.get(&part).map(|arriving| &arriving.stage) {
            Some(Stage::Discarding) => drop(self.remove_arrival(part)),
            Some(_) => return Err(Malformed::new("a reply came while another was arriving")),
            None => {}
        }
        Ok(())
    }

    /// Counts a heartbeat, and says whether messages hold budget and none has moved for `limit`.
    pub(in crate::session) fn has_stalled_arrival(&mut self, limit: u32) -> bool {
        let streams =
            self.large.arriving.values().any(|it| matches!(it.stage, Stage::Streaming(_)));
        self.large.quiet_beats = if streams { self.large.quiet_beats + 1 } else { 0 };
        self.large.quiet_beats > limit
    }
}
