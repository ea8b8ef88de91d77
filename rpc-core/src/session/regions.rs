//! Regions: those that this side exposes, serving the peer's accesses to them, and revocation.
//!
//! A device ends the connection when a revoked key is used. So revoking first asks the peer to
//! stop, and withdraws the key once it has, or after [`GRACE`] if it does not say so. An access
//! that this session serves is denied instead, and only that operation fails.

use super::context::Context;
use super::ops::{OpId, Output};
use super::outbox::Step;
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
enum Status {
    Open,
    Asked { until: Time },
    Withdrawing,
}

struct Exposed {
    span: Span,
    descriptor: RemoteRegion,
    status: Status,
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
    /// The peer has been admitted.
    open: bool,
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
        let Some(exposed) = self.exposed.get(&region).filter(|it| it.status != Status::Withdrawing)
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

impl Regions {
    pub fn expose(
        &mut self,
        cx: &mut Context,
        link: &mut dyn Link,
        span: &Span,
        access: Access,
    ) -> Result<RemoteRegion> {
        if self.last_serial == Serial::LAST.0 {
            return Err(Error::new(
                ErrorKind::Overloaded,
                "the connection has used up its regions' numbers; open another",
            ));
        }
        if self.count() == MAX_REGIONS {
            let fault = format!("{MAX_REGIONS} regions are exposed on this connection already");
            return Err(Error::new(ErrorKind::Overloaded, fault));
        }
        if access.modifies() {
            span.check_writable()?;
        }
        span.mark_shared();
        let (access, _card_claim) = assign_atomics(span, access, cx.abilities.atomics);
        let serial = Serial(self.last_serial + 1);
        let keys = match self.open {
            false => {
                self.unopened.push(serial);
                Keys::new()
            }
            true => link.expose(serial, span, access)?,
        };
        self.last_serial = serial.0;
        let key = match keys[..] {
            [only] => Some(only.key),
            _ => {
                Self::announce_keys(cx, serial, keys);
                None
            }
        };
        let grant = Grant { addr: link.address(span), key };
        let descriptor =
            RemoteRegion { owner: cx.own.tag, serial, access, grant, len: span.len() as u64 };
        let (span, status) = (span.clone(), Status::Open);
        self.exposed
            .insert(serial, Exposed { span, descriptor, status, waiter: None, _card_claim });
        cx.active = true;
        Ok(descriptor)
    }

    fn announce_keys(cx: &mut Context, region: Serial, keys: Keys) {
        keys.into_iter().rev().for_each(|key| cx.outbox.send_control(Frame::Key(region, key)));
    }

    fn open_after_admission(&mut self, cx: &mut Context, link: &mut dyn Link, region: Serial) {
        let open = self.exposed.get(&region).filter(|it| it.status == Status::Open);
        match open.map(|it| link.expose(region, &it.span, it.descriptor.access)) {
            Some(Ok(keys)) => Self::announce_keys(cx, region, keys),
            Some(Err(error)) => tracing::warn!("this side's thread will serve a region: {error}"),
            None => {}
        }
    }

    /// Starts to end the peer's access.
    pub fn revoke(&mut self, cx: &mut Context, region: Serial) {
        let until = cx.clock.deadline(Some(GRACE).into());
        let open = self.exposed.get_mut(&region).filter(|it| it.status == Status::Open);
        if let Some(exposed) = open {
            exposed.status = Status::Asked { until };
            cx.ops.expire_by(until);
            cx.outbox.send_control(Frame::Revoke(region));
            cx.active = true;
        }
    }

    /// Ends `op` when the peer's access to a revoked region has ended.
    pub fn await_revoked(&mut self, cx: &mut Context, region: Serial, op: OpId) {
        match self.exposed.get_mut(&region) {
            Some(exposed) => exposed.waiter = Some(op),
            None => cx.ops.finish(op, Ok(Output::Nothing)),
        }
    }

    pub fn on_revoked(&mut self, cx: &mut Context, region: Serial) {
        let Some(exposed) = self.exposed.get_mut(&region) else { return };
        if let Status::Asked { .. } = exposed.status {
            exposed.status = Status::Withdrawing;
            cx.outbox.withdraw(region);
        }
    }

    pub fn on_withdrawn(&mut self, cx: &mut Context, region: Serial) {
        if let Some(Exposed { waiter: Some(op), .. }) = self.exposed.remove(&region) {
            cx.ops.finish(op, Ok(Output::Nothing));
        }
    }

    /// Withdraws the regions whose grace has run out, and returns how many were looked at.
    pub fn expire(&mut self, cx: &mut Context, now: Time) -> usize {
        let mut overdue = Vec::new();
        for (&region, exposed) in &self.exposed {
            match exposed.status {
                Status::Asked { until } if until <= now => overdue.push(region),
                Status::Asked { until } => cx.ops.expire_by(until),
                _ => {}
            }
        }
        overdue.into_iter().for_each(|region| self.on_revoked(cx, region));
        self.count()
    }

    /// The peer has been admitted.
    pub fn open(&mut self) {
        self.open = true;
    }

    /// Does the link's part of the exposures and revocations that are ready for it.
    pub fn settle(&mut self, cx: &mut Context, link: &mut dyn Link) {
        while let Some(region) = self.unopened.pop_if(|_| self.open) {
            self.open_after_admission(cx, link, region);
        }
        while let Some(region) = cx.outbox.next_withdrawal() {
            match (link.withdraw(region), self.exposed.get_mut(&region)) {
                (Withdrawal::Done, _) => self.on_withdrawn(cx, region),
                (Withdrawal::InUse, Some(exposed)) => {
                    let until = cx.clock.now().after(IN_USE_RETRY);
                    exposed.status = Status::Asked { until };
                    cx.ops.expire_by(until);
                }
                _ => {}
            }
        }
    }

    pub fn serve_write(
        &mut self,
        cx: &mut Context,
        region: Serial,
        addr: u64,
        data: Raw<'_>,
    ) -> Result<(), CloseReason> {
        let place = self.locate(region, addr, data.len(), Access::WRITE)?;
        let denial = match place.map(|(span, offset)| span.write(offset, data)) {
            Some(Ok(())) => {
                self.writes_served = self.writes_served.saturating_add(1);
                return self.owe_written(cx);
            }
            Some(Err(_)) => Denial::DamagedFile,
            None => Denial::Revoked,
        };
        (self.writes_served, self.last_denial) = (0, Some(denial));
        self.owe(cx, Answer::Denied(denial))
    }

    fn owe_written(&mut self, cx: &mut Context) -> Result<(), CloseReason> {
        match self.answers.back_mut() {
            Some(Answer::Written { frames }) if (*frames as usize) < SERVED_WINDOW => *frames += 1,
            _ => self.owe(cx, Answer::Written { frames: 1 })?,
        }
        Ok(())
    }

    /// Why the data of an immediate, which the last `writes` frames carried, has not all landed.
    pub fn denial_among(&self, writes: u32) -> Option<Denial> {
        self.last_denial.filter(|_| writes > self.writes_served)
    }

    pub fn answer_immediate(
        &mut self,
        cx: &mut Context,
        denial: Option<Denial>,
    ) -> Result<(), CloseReason> {
        match denial {
            _ if cx.abilities.flush_delivers => Ok(()),
            Some(denial) => self.owe(cx, Answer::Denied(denial)),
            None => self.owe_written(cx),
        }
    }

    pub fn serve_read(
        &mut self,
        cx: &mut Context,
        region: Serial,
        addr: u64,
        bytes: usize,
    ) -> Result<(), CloseReason> {
        self.locate(region, addr, bytes, Access::READ)?;
        self.owe(cx, Answer::Read { region, addr, bytes })
    }

    pub fn serve_atomic(
        &mut self,
        cx: &mut Context,
        region: Serial,
        addr: u64,
        operands: Raw<'_>,
    ) -> Result<(), CloseReason> {
        let update = Atomic::decode(operands.exactly())?;
        let place = self.locate(region, addr, 8, Access::ATOMIC)?;
        self.owe(
            cx,
            match place.map(|(span, offset)| span.atomic(offset, update)) {
                Some(Ok(old)) => Answer::OldValue(old),
                Some(Err(error)) if error.kind() == ErrorKind::Io => {
                    Answer::Denied(Denial::DamagedFile)
                }
                Some(Err(_)) => Answer::Denied(Denial::CardAtomics),
                None => Answer::Denied(Denial::Revoked),
            },
        )
    }

    fn owe(&mut self, cx: &mut Context, answer: Answer) -> Result<(), CloseReason> {
        if self.answers.len() == SERVED_WINDOW {
            return Err(Malformed::new("more one-sided frames came than the window allows").into());
        }
        self.answers.push_back(answer);
        cx.outbox.note_backlog();
        Ok(())
    }

    pub fn step(&mut self, cx: &mut Context, link: &mut dyn Link) -> Step {
        let mut spare = Vec::new();
        let denied = |why| (Frame::Denied(why), Raw::EMPTY, None);
        let (frame, data, rest) = match self.answers.front() {
            None => return Step::Idle,
            Some(&Answer::Written { frames }) => (Frame::Written { frames }, Raw::EMPTY, None),
            Some(&Answer::OldValue(old)) => (Frame::OldValue(old), Raw::EMPTY, None),
            Some(&Answer::Denied(why)) => denied(why),
            Some(&Answer::Read { region, addr, bytes }) => {
                let now = whole_words(addr, bytes, cx.abilities.chunk_bytes);
                let rest = Answer::Read {
                    region,
                    addr: addr.wrapping_add(now as u64),
                    bytes: bytes - now,
                };
                // The region may have been withdrawn since the read came.
                let place = self.locate(region, addr, now, Access::READ).ok().flatten();
                match place.map(|(span, offset)| span.read_checked(offset, now, &mut spare)) {
                    Some(Ok(data)) => (Frame::ReadData, data, (bytes > now).then_some(rest)),
                    Some(Err(_)) => denied(Denial::DamagedFile),
                    None => denied(Denial::Revoked),
                }
            }
        };
        if !cx.outbox.emit(link, frame, data) {
            return Step::Blocked;
        }
        self.answers.pop_front();
        rest.into_iter().for_each(|rest| self.answers.push_front(rest));
        Step::Moved
    }

    pub fn drop_answers(&mut self) {
        self.answers.clear();
    }
}
