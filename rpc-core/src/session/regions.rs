//! Regions: those that this side exposes, serving the peer's accesses to them, and revocation.
//!
//! A device ends the connection when a revoked key is used. So revoking first asks the peer to
//! stop, and withdraws the key once it has, or after [`GRACE`] if it does not say so. An access
//! that this session serves is denied instead, and only that operation fails.

use super::Session;
use super::lifecycle::Phase;
use super::ops::{Milestone, OpId, Output};
use super::output::Step;
use super::transfer::whole_words;
use crate::error::{CloseReason, Error, ErrorKind, Result};
use crate::link::{Atomics, Keys, Link, Withdrawal};
use crate::memory::{CardClaim, Raw, Span};
use crate::time::Time;
use crate::wire::{
    Access, Atomic, Denial, Frame, Grant, MAX_REGIONS, Malformed, RemoteRegion, SERVED_WINDOW,
    Serial,
};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::time::Duration;

const GRACE: Duration = Duration::from_secs(1);
/// How often a withdrawal is tried again while the peer is in the middle of an access.
const IN_USE_RETRY: Duration = Duration::from_millis(10);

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
    _card_claim: Option<CardClaim>,
}

enum Answer {
    Written { frames: u32 },
    Read { region: Serial, addr: u64, bytes: usize },
    OldValue(u64),
    Denied(Denial),
}

#[derive(Default)]
pub(super) struct Regions {
    exposed: FxHashMap<Serial, Exposed>,
    last_serial: u64,
    /// Exposed before admission. The link opens them only afterwards.
    unopened: Vec<Serial>,
    pub to_withdraw: Vec<Serial>,
    answers: VecDeque<Answer>,
    /// The `Write` frames since one was last denied, and why that was.
    writes_served: u32,
    last_denial: Option<Denial>,
}

impl Regions {
    pub fn count(&self) -> usize {
        self.exposed.len()
    }

    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    /// The region and offset of an access by the peer, unless the region has been revoked. Any
    /// other fault is one that the peer's own checks would have found.
    fn locate(
        &self,
        region: Serial,
        addr: u64,
        bytes: usize,
        right: Access,
    ) -> Result<Option<(&Span, usize)>, CloseReason> {
        let Some(exposed) =
            self.exposed.get(&region).filter(|it| it.standing != Standing::Withdrawing)
        else {
            let existed = (1..=self.last_serial).contains(&region.0);
            return existed
                .then_some(None)
                .ok_or_else(|| refused(Error::bad_access("there is no such region")));
        };
        let offset = addr.wrapping_sub(exposed.descriptor.grant.addr);
        exposed.descriptor.locate(offset, bytes, right).map_err(refused)?;
        Ok(Some((&exposed.span, offset as usize)))
    }
}

fn refused(error: Error) -> CloseReason {
    CloseReason::AccessRefused(error.to_string())
}

/// Leaves the peer's atomics to the card if nothing else does any on these bytes.
fn assign_atomics(span: &Span, access: Access, transport: Atomics) -> (Access, Option<CardClaim>) {
    if !access.contains(Access::ATOMIC) {
        return (access, None);
    }
    if let Atomics::Card(card) = transport
        && !access.contains(Access::HOST_ATOMIC)
        && let Some(claim) = span.claim_for_card(card)
    {
        return (access, Some(claim));
    }
    match span.claim_for_processors(0, span.len()) && transport == Atomics::Coherent {
        true => (access, None),
        false => (access | Access::HOST_ATOMIC, None),
    }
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
        if self.regions.last_serial == Serial::LAST.0 {
            return Err(Error::new(
                ErrorKind::Overloaded,
                "the connection has used up its regions' numbers; open another",
            ));
        }
        if self.regions.count() == MAX_REGIONS {
            let fault = format!("{MAX_REGIONS} regions are exposed on this connection already");
            return Err(Error::new(ErrorKind::Overloaded, fault));
        }
        if access.modifies() {
            span.check_writable()?;
        }
        span.mark_shared();
        let (access, _card_claim) = assign_atomics(span, access, self.abilities.atomics);
        let serial = Serial(self.regions.last_serial + 1);
        let keys = match self.phase {
            Phase::Handshake => {
                self.regions.unopened.push(serial);
                Keys::new()
            }
            _ => link.expose(serial, span, access)?,
        };
        self.regions.last_serial = serial.0;
        let key = match keys[..] {
            [only] => Some(only.key),
            _ => {
                self.announce_keys(serial, keys);
                None
            }
        };
        let grant = Grant { addr: link.address(span), key };
        let descriptor =
            RemoteRegion { owner: self.own.tag, serial, access, grant, len: span.len() as u64 };
        let (span, standing) = (span.clone(), Standing::Open);
        self.regions
            .exposed
            .insert(serial, Exposed { span, descriptor, standing, waiter: None, _card_claim });
        self.active = true;
        Ok(descriptor)
    }

    fn announce_keys(&mut self, region: Serial, keys: Keys) {
        keys.into_iter().rev().for_each(|key| self.send_control(Frame::Key(region, key)));
    }

    fn open_after_admission(&mut self, link: &mut dyn Link, region: Serial) {
        let open = self.regions.exposed.get(&region).filter(|it| it.standing == Standing::Open);
        match open.map(|it| link.expose(region, &it.span, it.descriptor.access)) {
            Some(Ok(keys)) => self.announce_keys(region, keys),
            Some(Err(error)) => tracing::warn!("this side's thread will serve a region: {error}"),
            None => {}
        }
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
        if self.peer_regions.to_confirm.len() + self.control.len()
            > 2 * MAX_REGIONS + 8 * usize::from(u16::MAX)
        {
            return Err(Malformed::new("regions are revoked faster than the peer reads"));
        }
        self.output.note_backlog();
        self.peer_regions.revoke(region)
    }

    /// Does the link's part of the exposures and revocations that are ready for it.
    pub(super) fn settle_regions(&mut self, link: &mut dyn Link) {
        while let Some(region) = self.regions.unopened.pop_if(|_| self.phase == Phase::Open) {
            self.open_after_admission(link, region);
        }
        while let Some(region) = self.regions.to_withdraw.pop() {
            match (link.withdraw(region), self.regions.exposed.get_mut(&region)) {
                (Withdrawal::Done, _) => self.on_withdrawn(region),
                (Withdrawal::InUse, Some(exposed)) => {
                    let until = self.clock.now().after(IN_USE_RETRY);
                    exposed.standing = Standing::Asked { until };
                    self.ops.expire_by(until);
                }
                _ => {}
            }
        }
        let unused = |region: &mut Serial| !self.transfers.touches(*region);
        for region in self.peer_regions.to_confirm.extract_if(.., unused) {
            link.forget(region);
            self.control.push_back(Frame::Revoked(region));
        }
        if !self.peer_regions.to_confirm.is_empty() {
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
        let place = self.regions.locate(region, addr, data.len(), Access::WRITE)?;
        let denial = match place.map(|(span, offset)| span.write(offset, data)) {
            Some(Ok(())) => {
                self.regions.writes_served = self.regions.writes_served.saturating_add(1);
                return self.owe_written();
            }
            Some(Err(_)) => Denial::DamagedFile,
            None => Denial::Revoked,
        };
        (self.regions.writes_served, self.regions.last_denial) = (0, Some(denial));
        self.owe(Answer::Denied(denial))
    }

    fn owe_written(&mut self) -> Result<(), CloseReason> {
        match self.regions.answers.back_mut() {
            Some(Answer::Written { frames }) if (*frames as usize) < SERVED_WINDOW => *frames += 1,
            _ => self.owe(Answer::Written { frames: 1 })?,
        }
        Ok(())
    }

    /// The hook runs only if the last `writes` frames, which carried its data, have all landed.
    pub(super) fn serve_immediate(&mut self, value: u32, writes: u32) -> Result<(), CloseReason> {
        let denial = self.regions.last_denial.filter(|_| writes > self.regions.writes_served);
        self.on_immediate(denial.is_none().then_some(value))?;
        match denial {
            _ if self.abilities.flush_delivers => Ok(()),
            Some(denial) => self.owe(Answer::Denied(denial)),
            None => self.owe_written(),
        }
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
        let place = self.regions.locate(region, addr, 8, Access::ATOMIC)?;
        self.owe(match place.map(|(span, offset)| span.atomic(offset, update)) {
            Some(Ok(old)) => Answer::OldValue(old),
            Some(Err(error)) if error.kind() == ErrorKind::Io => {
                Answer::Denied(Denial::DamagedFile)
            }
            Some(Err(_)) => Answer::Denied(Denial::CardAtomics),
            None => Answer::Denied(Denial::Revoked),
        })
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
        let mut spare = Vec::new();
        let denied = |why| (Frame::Denied(why), Raw::EMPTY, None);
        let (frame, data, rest) = match self.regions.answers.front() {
            None => return Step::Idle,
            Some(&Answer::Written { frames }) => (Frame::Written { frames }, Raw::EMPTY, None),
            Some(&Answer::OldValue(old)) => (Frame::OldValue(old), Raw::EMPTY, None),
            Some(&Answer::Denied(why)) => denied(why),
            Some(&Answer::Read { region, addr, bytes }) => {
                let now = whole_words(addr, bytes, self.abilities.chunk_bytes);
                let rest = Answer::Read {
                    region,
                    addr: addr.wrapping_add(now as u64),
                    bytes: bytes - now,
                };
                // The region may have been withdrawn since the read came.
                let place = self.regions.locate(region, addr, now, Access::READ).ok().flatten();
                match place.map(|(span, offset)| span.read_checked(offset, now, &mut spare)) {
                    Some(Ok(data)) => (Frame::ReadData, data, (bytes > now).then_some(rest)),
                    Some(Err(_)) => denied(Denial::DamagedFile),
                    None => denied(Denial::Revoked),
                }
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
        self.peer_regions.to_confirm.clear();
    }
}
