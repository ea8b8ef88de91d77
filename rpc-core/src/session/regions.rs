//! Regions: those that this side exposes, serving the peer's accesses to them, and revocation.
//!
//! A device ends the connection when a revoked key is used. So revoking first asks the peer to
//! stop, and withdraws the key once it has, or after [`GRACE`] if it does not say so.

use super::Session;
use super::ops::{Milestone, OpId, Output};
use super::output::Step;
use crate::error::{CloseReason, Error, ErrorKind, Result};
use crate::link::Link;
use crate::memory::{Raw, Span};
use crate::time::Time;
use crate::wire::{
    Access, Atomic, Frame, MAX_REGIONS, Malformed, RemoteRegion, SERVED_WINDOW, Serial,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::time::Duration;

const GRACE: Duration = Duration::from_secs(1);
/// Revoked regions of the peer that we refuse locally. Using an older one ends the connection.
const REMEMBERED: usize = 1024;

#[derive(PartialEq)]
enum Standing {
    Open,
    Asked { until: Time },
    Withdrawing,
}

struct Exposed {
    span: Span,
    descriptor: RemoteRegion,
    standing: Standing,
    waiter: Option<OpId>,
}

enum Answer {
    Written { frames: u32 },
    Read { region: Serial, addr: u64, bytes: usize },
    OldValue(u64),
}

#[derive(Default)]
pub(super) struct Regions {
    exposed: FxHashMap<Serial, Exposed>,
    last_serial: u32,
    pub to_withdraw: Vec<Serial>,
    answers: VecDeque<Answer>,
    revoked: FxHashSet<Serial>,
    revoked_order: VecDeque<Serial>,
    /// Revoked by the peer, which waits to hear that our accesses have ended.
    to_confirm: Vec<Serial>,
}

impl Regions {
    pub fn count(&self) -> usize {
        self.exposed.len()
    }

    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    pub fn next_serial(&mut self) -> Serial {
        loop {
            self.last_serial = self.last_serial.wrapping_add(1);
            let serial = Serial(self.last_serial);
            if serial != Serial::NONE && !self.exposed.contains_key(&serial) {
                return serial;
            }
        }
    }

    pub fn check_not_revoked(&self, region: Serial) -> Result<()> {
        if self.revoked.contains(&region) {
            return Err(Error::bad_access("the region was revoked"));
        }
        Ok(())
    }

    /// The region and offset of an access by the peer, if it is allowed.
    fn locate(
        &self,
        region: Serial,
        addr: u64,
        bytes: usize,
        right: Access,
    ) -> Result<(&Span, usize), CloseReason> {
        let open = self.exposed.get(&region).filter(|it| it.standing != Standing::Withdrawing);
        let exposed = open.ok_or_else(|| refused(Error::bad_access("there is no such region")))?;
        let offset = addr.wrapping_sub(exposed.descriptor.grant.addr);
        exposed.descriptor.target(offset, bytes, right).map_err(refused)?;
        Ok((&exposed.span, offset as usize))
    }
}

fn refused(error: Error) -> CloseReason {
    CloseReason::AccessRefused(error.to_string())
}

impl Session {
    pub fn expose(
        &mut self,
        link: &mut dyn Link,
        span: &Span,
        access: Access,
    ) -> Result<RemoteRegion> {
        if let Some(reason) = self.close_reason() {
            return Err(Error::closed(reason));
        }
        if self.regions.count() == MAX_REGIONS {
            let fault = format!("{MAX_REGIONS} regions are exposed on this connection already");
            return Err(Error::new(ErrorKind::Overloaded, fault));
        }
        if access.modifies() {
            span.check_writable()?;
        }
        let by_host = access.contains(Access::ATOMIC) && !self.abilities.device_atomics;
        let access = if by_host { access | Access::HOST_ATOMIC } else { access };
        let serial = self.regions.next_serial();
        let grant = link.expose(serial, span, access)?;
        let descriptor =
            RemoteRegion { owner: self.own.tag, serial, access, grant, len: span.len() as u64 };
        let exposed =
            Exposed { span: span.clone(), descriptor, standing: Standing::Open, waiter: None };
        self.regions.exposed.insert(serial, exposed);
        self.active = true;
        Ok(descriptor)
    }

    /// Starts to end the peer's access.
    pub fn revoke(&mut self, region: Serial) {
        let until = self.clock.deadline(Some(GRACE).into());
        let open = self.regions.exposed.get_mut(&region).filter(|it| it.standing == Standing::Open);
        if let Some(exposed) = open {
            exposed.standing = Standing::Asked { until };
            self.ops.expire_by(until);
            self.send_control(Frame::Revoke(region));
            self.active = true;
        }
    }

    /// An operation that ends when the peer's access to a revoked region has.
    pub fn until_revoked(&mut self, region: Serial) -> OpId {
        let op = self.until(Milestone::Gone);
        match self.regions.exposed.get_mut(&region) {
            Some(exposed) => exposed.waiter = Some(op),
            None => self.ops.finish(op, Ok(Output::Nothing)),
        }
        op
    }

    pub(super) fn on_revoked(&mut self, region: Serial) {
        let Some(exposed) = self.regions.exposed.get_mut(&region) else { return };
        if let Standing::Asked { .. } = exposed.standing {
            exposed.standing = Standing::Withdrawing;
            self.regions.to_withdraw.push(region);
            self.output.note_backlog();
        }
    }

    pub(super) fn on_withdrawn(&mut self, region: Serial) {
        if let Some(Exposed { waiter: Some(op), .. }) = self.regions.exposed.remove(&region) {
            self.ops.finish(op, Ok(Output::Nothing));
        }
    }

    /// Withdraws the regions whose grace has run out, and returns how many were looked at.
    pub(super) fn expire_revocations(&mut self, now: Time) -> usize {
        let mut overdue = Vec::new();
        for (&region, exposed) in &self.regions.exposed {
            match exposed.standing {
                Standing::Asked { until } if until <= now => overdue.push(region),
                Standing::Asked { until } => self.ops.expire_by(until),
                _ => {}
            }
        }
        overdue.into_iter().for_each(|region| self.on_revoked(region));
        self.regions.count()
    }

    pub(super) fn on_revoke(&mut self, region: Serial) -> Result<(), Malformed> {
        let regions = &mut self.regions;
        if regions.to_confirm.len() + self.control.len()
            > 2 * MAX_REGIONS + 4 * usize::from(u16::MAX)
        {
            return Err(Malformed::new("regions are revoked faster than the peer reads"));
        }
        if regions.revoked.insert(region) {
            regions.revoked_order.push_back(region);
            regions.to_confirm.push(region);
            self.output.note_backlog();
        }
        if regions.revoked_order.len() > REMEMBERED {
            regions.revoked_order.pop_front().map(|oldest| regions.revoked.remove(&oldest));
        }
        Ok(())
    }

    /// Does the link's part of the revocations that are ready for it.
    pub(super) fn settle_regions(&mut self, link: &mut dyn Link) {
        while let Some(region) = self.regions.to_withdraw.pop() {
            if link.withdraw(region) {
                self.on_withdrawn(region);
            }
        }
        let unused = |region: &mut Serial| !self.transfers.touches(*region);
        for region in self.regions.to_confirm.extract_if(.., unused) {
            link.forget(region);
            self.control.push_back(Frame::Revoked(region));
        }
        if !self.regions.to_confirm.is_empty() {
            self.output.note_backlog();
        }
    }

    /// The link is gone, so nothing reaches the regions any more.
    pub(super) fn drop_regions(&mut self) {
        self.regions = Regions::default();
    }

    pub(super) fn serve_write(
        &mut self,
        region: Serial,
        addr: u64,
        data: Raw<'_>,
    ) -> Result<(), CloseReason> {
        let (span, offset) = self.regions.locate(region, addr, data.len(), Access::WRITE)?;
        span.write(offset, data).map_err(refused)?;
        match self.regions.answers.back_mut() {
            Some(Answer::Written { frames }) if (*frames as usize) < SERVED_WINDOW => *frames += 1,
            _ => self.owe(Answer::Written { frames: 1 })?,
        }
        Ok(())
    }

    pub(super) fn serve_read(
        &mut self,
        region: Serial,
        addr: u64,
        bytes: usize,
    ) -> Result<(), CloseReason> {
        self.regions.locate(region, addr, bytes, Access::READ)?;
        self.owe(Answer::Read { region, addr, bytes })
    }

    pub(super) fn serve_atomic(
        &mut self,
        region: Serial,
        addr: u64,
        operands: Raw<'_>,
    ) -> Result<(), CloseReason> {
        let update = Atomic::decode(operands.exactly())?;
        let (span, offset) = self.regions.locate(region, addr, 8, Access::ATOMIC)?;
        let old = span.atomic(offset, update).map_err(refused)?;
        self.owe(Answer::OldValue(old))
    }

    fn owe(&mut self, answer: Answer) -> Result<(), CloseReason> {
        if self.regions.answers.len() == SERVED_WINDOW {
            return Err(Malformed::new("more one-sided frames came than the window allows").into());
        }
        self.regions.answers.push_back(answer);
        self.output.note_backlog();
        Ok(())
    }

    pub(super) fn step_answers(&mut self, link: &mut dyn Link) -> Step {
        let (frame, data, rest) = match self.regions.answers.front() {
            None => return Step::Idle,
            Some(&Answer::Written { frames }) => (Frame::Written { frames }, Raw::EMPTY, None),
            Some(&Answer::OldValue(old)) => (Frame::OldValue(old), Raw::EMPTY, None),
            Some(&Answer::Read { region, addr, bytes }) => {
                let now = bytes.min(self.abilities.chunk_bytes);
                // The region may have been withdrawn since the read came.
                let (span, offset) = match self.regions.locate(region, addr, now, Access::READ) {
                    Ok(found) => found,
                    Err(reason) => {
                        self.end(reason);
                        return Step::Blocked;
                    }
                };
                let rest = Answer::Read { region, addr: addr + now as u64, bytes: bytes - now };
                (Frame::ReadData, span.raw().slice(offset, now), (bytes > now).then_some(rest))
            }
        };
        if !self.output.emit(link, frame, data) {
            return Step::Blocked;
        }
        self.regions.answers.pop_front();
        rest.into_iter().for_each(|rest| self.regions.answers.push_front(rest));
        Step::Moved
    }

    pub(super) fn drop_answers(&mut self) {
        self.regions.answers.clear();
        self.regions.to_confirm.clear();
    }
}
