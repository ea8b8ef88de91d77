//! This side's one-sided operations.
//!
//! Each piece goes to the link if that reaches the region, and otherwise to the peer's session as
//! frames. Both ways answer in order. A piece for the link waits until all frames are answered,
//! so the two ways keep the order of submission between them, and a write waits for the reads and
//! atomics of its own bytes.

use super::context::Context;
use super::in_flight::{Flight, Posting};
use super::ops::{OpId, Output, State};
use super::outbox::{Outbox, Step};
use super::peer_regions::PeerRegions;
use super::transfer::{MAX_PIECES, Piece, Transfer, Verb, whole_words};
use crate::error::{Error, Result};
use crate::link::{Link, Local, Posted, Work};
use crate::memory::{Raw, damaged_file, taken_by_a_card};
use crate::wire::{Denial, Frame, Key, Malformed, Serial, Target};

#[derive(Default)]
pub(super) struct OneSided {
    peer_regions: PeerRegions,
    /// Revoked, and the peer waits to hear that our accesses have ended.
    to_confirm: Vec<Serial>,
    /// Immediates whose hooks the peer has not reported finished.
    open_immediates: usize,
}

impl OneSided {
    pub fn check(&self, cx: &Context, transfer: &Transfer) -> Result<()> {
        let count = transfer.pieces.len();
        if count > MAX_PIECES {
            return Err(Error::invalid(format!("a transfer can have {MAX_PIECES} pieces at most")));
        }
        let check_piece = |piece: &Piece| {
            if piece.remote.region.owner != cx.peer.tag {
                return Err(Error::bad_access("the descriptor is not from this connection's peer"));
            }
            piece.locate(transfer.verb)?;
            self.peer_regions.check_not_revoked(piece.remote.region.serial)?;
            match (transfer.verb, &piece.local) {
                (Verb::Read, Some(into)) => into.check_writable(),
                _ => Ok(()),
            }
        };
        transfer.pieces.iter().enumerate().try_for_each(|(index, piece)| {
            check_piece(piece).map_err(|error| match count {
                1 => error,
                _ => error.context(format_args!("piece {index}")),
            })
        })
    }

    pub fn on_key(&mut self, region: Serial, key: Key) -> Result<(), Malformed> {
        self.peer_regions.add_key(region, key)
    }

    pub fn on_revoke(&mut self, cx: &mut Context, region: Serial) -> Result<(), Malformed> {
        cx.outbox.check_backlog(self.to_confirm.len(), "regions are revoked")?;
        self.peer_regions.revoke(region)?;
        self.to_confirm.push(region);
        cx.outbox.note_backlog();
        Ok(())
    }

    /// Tells the peer of the revoked regions that nothing in flight touches any more.
    pub fn confirm_revocations(&mut self, cx: &mut Context, link: &mut dyn Link) {
        for region in self.to_confirm.extract_if(.., |it| !cx.in_flight.touches(*it)) {
            link.forget(region);
            cx.outbox.send_control(Frame::Revoked(region));
        }
        if !self.to_confirm.is_empty() {
            cx.outbox.note_backlog();
        }
    }

    /// Whether the next immediate must wait for the peer's hooks.
    pub fn awaits_hooks(&self, cx: &Context) -> bool {
        self.open_immediates >= cx.peer.call_slots
    }

    /// Sends one piece of work. It is `Idle` once nothing is left in the ordered lane.
    pub fn step(&mut self, cx: &mut Context, link: &mut dyn Link, op: OpId) -> Step {
        match self.try_step(cx, link, op) {
            Ok(Step::Blocked) => Step::Blocked,
            Ok(step) => {
                note_done(cx, op, 0, 0, 0);
                step
            }
            Err(error) => {
                fail(cx, op, error);
                Step::Idle
            }
        }
    }

    fn try_step(&mut self, cx: &mut Context, link: &mut dyn Link, op: OpId) -> Result<Step> {
        let may_signal = !self.awaits_hooks(cx);
        let Some(transfer) = cx.ops.transfer(op) else { return Ok(Step::Idle) };
        let Some(piece) = transfer.pieces.get(transfer.next_piece) else {
            let Some(value) = transfer.immediate else { return Ok(Step::Idle) };
            // The hook may reuse the memory, so reads must have ended.
            let reading = transfer.fetches() && transfer.in_flight > 0;
            let frame = Frame::Immediate { value, writes: transfer.write_frames };
            if reading
                || !may_signal
                || !cx.in_flight.may_ask()
                || !cx.outbox.emit(link, frame, Raw::EMPTY)
            {
                return Ok(Step::Blocked);
            }
            (transfer.immediate, transfer.started) = (None, true);
            self.open_immediates += 1;
            if cx.abilities.flush_delivers {
                link.flush();
            } else {
                let (verb, region) = (Verb::Write, Serial::NONE);
                cx.in_flight.ask(Flight {
                    op,
                    verb,
                    region,
                    piece: 0,
                    offset: 0,
                    bytes: 0,
                    remote_addr: 0,
                    local_addr: 0,
                });
                transfer.in_flight += 1;
            }
            return Ok(Step::Idle);
        };
        let (verb, offset, region) =
            (transfer.verb, transfer.next_offset, piece.remote.region.serial);
        self.peer_regions.check_not_revoked(region)?;
        let (addr, rest) = (piece.locate(verb)? + offset as u64, piece.len() - offset);
        let key = self.peer_regions.key(&piece.remote.region, addr, verb.right());
        let key = key.filter(|_| link.reaches(region, verb.right()));
        let most = match (key, verb) {
            (Some((_, reach)), _) => cx.abilities.work_bytes.min(reach),
            (None, Verb::Read) => cx.abilities.work_bytes,
            (None, _) => cx.abilities.chunk_bytes,
        };
        let bytes = whole_words(addr, rest, most);
        let local = piece.local.as_ref().map(|span| Local { span, offset, len: bytes });
        let local_addr = local.map_or(0, |it| it.raw().as_ptr().addr() as u64);
        let flight = Flight {
            op,
            verb,
            region,
            piece: transfer.next_piece,
            offset,
            bytes,
            remote_addr: addr,
            local_addr,
        };
        if bytes == 0 {
        } else if cx.in_flight.holds_back(&flight) {
            return Ok(Step::Blocked);
        } else if let Some((key, _)) = key {
            if cx.in_flight.awaits_answers() {
                return Ok(Step::Blocked);
            }
            let last = bytes == rest && transfer.next_piece + 1 == transfer.pieces.len();
            let carries = last && may_signal && cx.abilities.immediates && !transfer.fetches();
            let immediate = transfer.immediate.filter(|_| carries);
            let work = match (verb, local) {
                (Verb::Atomic(update), _) => Work::Atomic(update),
                (Verb::Write, Some(from)) => {
                    from.probe().map(|()| Work::Write { from, immediate })?
                }
                (Verb::Read, Some(into)) => Work::Read { into },
                (_, None) => unreachable!("only atomics have no local bytes"),
            };
            match link.post(work, &Target { region, addr, key })? {
                Posted::Full => return Ok(Step::Blocked),
                Posted::Done(value) => {
                    transfer.started = true;
                    local.map_or(Ok(()), |it| it.span.block().check_intact())?;
                    transfer.done_bytes += bytes as u64;
                    transfer.value = value;
                }
                Posted::Pending => {
                    transfer.in_flight += 1;
                    cx.in_flight.post(Posting::Transfer(flight, None));
                }
            }
            if immediate.is_some() {
                transfer.immediate = None;
                self.open_immediates += 1;
            }
            match verb {
                Verb::Read => cx.bytes_received += bytes as u64,
                _ => cx.outbox.count_sent(bytes),
            }
        } else {
            if !cx.in_flight.may_ask() || !ask(&mut cx.outbox, link, &flight, local)? {
                return Ok(Step::Blocked);
            }
            cx.in_flight.ask(flight);
            transfer.in_flight += 1;
            transfer.write_frames =
                transfer.write_frames.saturating_add((!transfer.fetches()).into());
        }
        transfer.advance(bytes);
        Ok(if transfer.is_all_sent() { Step::Idle } else { Step::Moved })
    }

    pub fn on_immediates_done(&mut self, count: u32) -> Result<(), Malformed> {
        let open = &mut self.open_immediates;
        *open = open.checked_sub(count as usize).ok_or_else(unasked)?;
        Ok(())
    }
}

/// Counts `works` pieces of work as done, and ends the operation with its last.
pub(super) fn note_done(cx: &mut Context, op: OpId, works: usize, bytes: usize, value: u64) {
    let Some(transfer) = cx.ops.transfer(op) else { return };
    transfer.in_flight -= works;
    transfer.done_bytes += bytes as u64;
    transfer.value |= value;
    if transfer.in_flight == 0 && transfer.is_all_sent() {
        if let Some(State::Transfer(transfer)) = cx.ops.take_state(op) {
            cx.ops.finish(op, Ok(Output::Transfer(transfer)));
        }
    } else if transfer.reports_progress {
        cx.ops.report_progress(op);
    }
}

/// Ends a transfer early.
pub(super) fn fail(cx: &mut Context, op: OpId, error: Error) {
    let Some(transfer) = cx.ops.transfer(op) else { return };
    if transfer.in_flight > 0 {
        cx.in_flight.abandon(op, transfer);
    }
    let error = transfer.explain(error);
    cx.ops.finish(op, Err(error));
}

fn answered(cx: &mut Context, fits: fn(Verb) -> bool, value: u64) -> Result<(), Malformed> {
    let asked = cx.in_flight.answer(fits).ok_or_else(unasked)?;
    note_done(cx, asked.op, 1, asked.bytes, value);
    Ok(())
}

pub(super) fn on_denied(cx: &mut Context, why: Denial) -> Result<(), Malformed> {
    let asked = cx.in_flight.answer(|_| true).ok_or_else(unasked)?;
    if let (Verb::Atomic(_), Some(transfer)) = (asked.verb, cx.ops.transfer(asked.op)) {
        transfer.started = false;
    }
    let error = match why {
        Denial::Revoked => Error::revoked(),
        Denial::CardAtomics => taken_by_a_card(),
        Denial::DamagedFile => damaged_file().context("at the region's owner"),
    };
    fail(cx, asked.op, error);
    Ok(())
}

pub(super) fn on_written(cx: &mut Context, frames: u32) -> Result<(), Malformed> {
    (0..frames).try_for_each(|_| answered(cx, |verb| matches!(verb, Verb::Write), 0))
}

pub(super) fn on_old_value(cx: &mut Context, value: u64) -> Result<(), Malformed> {
    answered(cx, |verb| matches!(verb, Verb::Atomic(_)), value)
}

pub(super) fn on_read_data(cx: &mut Context, data: Raw<'_>) -> Result<(), Malformed> {
    let fits = |asked: &&mut Flight| matches!(asked.verb, Verb::Read) && data.len() <= asked.bytes;
    let asked = cx.in_flight.oldest_asked().filter(fits).ok_or_else(unasked)?;
    let Flight { op, piece, offset, .. } = *asked;
    let arrived = data.len() as u64;
    (asked.remote_addr, asked.local_addr) =
        (asked.remote_addr + arrived, asked.local_addr + arrived);
    (asked.offset, asked.bytes) = (offset + data.len(), asked.bytes - data.len());
    let finished = asked.bytes == 0;
    cx.in_flight.answer(|_| finished);
    // The destination of an operation that has ended is no longer ours to write.
    if let Some(transfer) = cx.ops.transfer(op)
        && let Some(into) = &transfer.pieces[piece].local
        && let Err(error) = into.write(offset, data)
    {
        fail(cx, op, error);
    }
    note_done(cx, op, finished.into(), data.len(), 0);
    Ok(())
}

/// Asks the peer's session for an access, and says whether there was room for the frame.
fn ask(
    outbox: &mut Outbox,
    link: &mut dyn Link,
    flight: &Flight,
    local: Option<Local<'_>>,
) -> Result<bool> {
    let Flight { region, remote_addr: addr, offset, bytes, .. } = *flight;
    Ok(match (flight.verb, local) {
        (Verb::Atomic(update), _) => {
            outbox.emit(link, Frame::Atomic { region, addr }, Raw::from(&update.encode()[..]))
        }
        (Verb::Write, Some(from)) => outbox.emit(
            link,
            Frame::Write { region, addr },
            from.span.read_checked(offset, bytes, &mut Vec::new())?,
        ),
        _ => outbox.emit(link, Frame::Read { region, addr, bytes: bytes as u32 }, Raw::EMPTY),
    })
}

fn unasked() -> Malformed {
    Malformed::new("an answer came to something that was not asked")
}
