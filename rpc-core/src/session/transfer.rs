//! This side's one-sided operations.
//!
//! Each piece goes to the link if that reaches the region, and otherwise to the peer's session as
//! frames. Both ways answer in order. A piece for the link waits until all frames are answered,
//! so the two ways keep the order of submission between them, and a write waits for the reads and
//! atomics of its own bytes.

use super::Session;
use super::in_flight::{Flight, Posting};
use super::ops::{Milestone, OpId, Output, State, SubmitOptions};
use super::output::Step;
use crate::error::{Error, Result};
use crate::link::{Link, Local, Posted, Work};
use crate::memory::{Buffer, Raw, Span, damaged_file, taken_by_a_card};
use crate::wire::{Access, Atomic, Denial, Frame, Malformed, RemoteAddr, Serial, Target};
use smallvec::SmallVec;

/// The most pieces in one scatter or gather.
pub(crate) const MAX_PIECES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Verb {
    Write,
    Read,
    Atomic(Atomic),
}

impl Verb {
    fn right(self) -> Access {
        match self {
            Verb::Write => Access::WRITE,
            Verb::Read => Access::READ,
            Verb::Atomic(_) => Access::ATOMIC,
        }
    }
}

pub(crate) struct Piece {
    /// An atomic has none.
    pub local: Option<Span>,
    pub remote: RemoteAddr,
}

pub(crate) type Pieces = SmallVec<[Piece; 1]>;

pub(crate) struct Transfer {
    verb: Verb,
    pub pieces: Pieces,
    immediate: Option<u32>,
    /// The pieces are `Buffer`s, to be given back if nothing is sent.
    exclusive: bool,
    reports_progress: bool,
    started: bool,
    next_piece: usize,
    next_offset: usize,
    pub(super) in_flight: usize,
    /// The `Write` frames that it has sent.
    write_frames: u32,
    pub done_bytes: u64,
    /// An atomic's result.
    pub value: u64,
}

impl Piece {
    pub fn len(&self) -> usize {
        self.local.as_ref().map_or(8, Span::len)
    }

    /// The remote address, if the descriptor allows the access.
    fn locate(&self, verb: Verb) -> Result<u64> {
        self.remote.region.locate(self.remote.offset, self.len(), verb.right())
    }
}

impl Transfer {
    pub fn new(verb: Verb, pieces: Pieces, immediate: Option<u32>, exclusive: bool) -> Transfer {
        Transfer {
            verb,
            pieces,
            immediate,
            exclusive,
            reports_progress: false,
            started: false,
            next_piece: 0,
            next_offset: 0,
            in_flight: 0,
            write_frames: 0,
            done_bytes: 0,
            value: 0,
        }
    }

    pub(super) fn writes(&self) -> bool {
        !matches!(self.verb, Verb::Read)
    }

    pub(super) fn fetches(&self) -> bool {
        !matches!(self.verb, Verb::Write)
    }

    pub(super) fn signals(&self) -> bool {
        self.immediate.is_some()
    }

    /// Adds to `error` how far the transfer got, and the buffers if it did not start.
    pub(super) fn explain(&mut self, error: Error) -> Error {
        let error = error.having_run(self.started).with_bytes_done(self.done_bytes);
        if self.started || !self.exclusive {
            return error;
        }
        let spans = self.pieces.drain(..).filter_map(|piece| piece.local);
        error.returning(spans.map(Buffer).collect::<Vec<_>>())
    }

    fn advance(&mut self, bytes: usize) {
        self.started = true;
        self.next_offset += bytes;
        if self.next_offset == self.pieces[self.next_piece].len() {
            (self.next_piece, self.next_offset) = (self.next_piece + 1, 0);
        }
    }

    fn is_all_sent(&self) -> bool {
        self.next_piece == self.pieces.len() && self.immediate.is_none()
    }
}

impl Session {
    pub fn transfer(&mut self, mut transfer: Transfer, options: SubmitOptions) -> Result<OpId> {
        let checked = self.admit_op(options).and_then(|at| self.check(&transfer).map(|()| at));
        let deadline = checked.map_err(|error| transfer.explain(error))?;
        let one_way = !transfer.fetches();
        Ok(self.submit(State::Transfer(Box::new(transfer)), deadline, options, one_way))
    }

    fn check(&self, transfer: &Transfer) -> Result<()> {
        let count = transfer.pieces.len();
        if count > MAX_PIECES {
            return Err(Error::invalid(format!("a transfer can have {MAX_PIECES} pieces at most")));
        }
        let check_piece = |piece: &Piece| {
            if piece.remote.region.owner != self.peer.tag {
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

    /// The bytes that a transfer is known to have done. From now on, progress wakes its task.
    pub fn progress(&mut self, op: OpId) -> Option<u64> {
        match &mut self.ops.live(op)?.state {
            State::Transfer(transfer) => {
                transfer.reports_progress = true;
                Some(transfer.done_bytes)
            }
            _ => None,
        }
    }

    /// Sends one piece of work. It is `Idle` once nothing is left in the ordered lane.
    pub(super) fn step_transfer(&mut self, link: &mut dyn Link, op: OpId) -> Step {
        match self.try_step_transfer(link, op) {
            Ok(Step::Blocked) => Step::Blocked,
            Ok(step) => {
                self.note_done(op, 0, 0, 0);
                step
            }
            Err(error) => {
                self.fail(op, error);
                Step::Idle
            }
        }
    }

    fn try_step_transfer(&mut self, link: &mut dyn Link, op: OpId) -> Result<Step> {
        let Some(State::Transfer(transfer)) = self.ops.live(op).map(|entry| &mut entry.state)
        else {
            return Ok(Step::Idle);
        };
        let may_signal = self.transfers.open_immediates < self.peer.call_slots;
        let Some(piece) = transfer.pieces.get(transfer.next_piece) else {
            let Some(value) = transfer.immediate else { return Ok(Step::Idle) };
            // The hook may reuse the memory, so reads must have ended.
            let reading = transfer.fetches() && transfer.in_flight > 0;
            let frame = Frame::Immediate { value, writes: transfer.write_frames };
            if reading
                || !may_signal
                || !self.transfers.may_ask()
                || !self.output.emit(link, frame, Raw::EMPTY)
            {
                return Ok(Step::Blocked);
            }
            (transfer.immediate, transfer.started) = (None, true);
            self.transfers.open_immediates += 1;
            if self.abilities.flush_delivers {
                link.flush();
            } else {
                let (verb, region) = (Verb::Write, Serial::NONE);
                self.transfers.ask(Flight {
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
            (Some((_, reach)), _) => self.abilities.work_bytes.min(reach),
            (None, Verb::Read) => self.abilities.work_bytes,
            (None, _) => self.abilities.chunk_bytes,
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
        } else if self.transfers.holds_back(&flight) {
            return Ok(Step::Blocked);
        } else if let Some((key, _)) = key {
            if self.transfers.awaits_answers() {
                return Ok(Step::Blocked);
            }
            let last = bytes == rest && transfer.next_piece + 1 == transfer.pieces.len();
            let carries = last && may_signal && self.abilities.immediates && !transfer.fetches();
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
                    self.transfers.post(Posting::Transfer(flight, None));
                }
            }
            if immediate.is_some() {
                transfer.immediate = None;
                self.transfers.open_immediates += 1;
            }
            match verb {
                Verb::Read => self.output.bytes_received += bytes as u64,
                _ => self.output.bytes_sent += bytes as u64,
            }
        } else {
            if !self.transfers.may_ask() || !ask(&mut self.output, link, &flight, local)? {
                return Ok(Step::Blocked);
            }
            self.transfers.ask(flight);
            transfer.in_flight += 1;
            transfer.write_frames =
                transfer.write_frames.saturating_add((!transfer.fetches()).into());
        }
        transfer.advance(bytes);
        Ok(if transfer.is_all_sent() { Step::Idle } else { Step::Moved })
    }

    /// Counts `works` pieces of work as done, and ends the operation with its last.
    fn note_done(&mut self, op: OpId, works: usize, bytes: usize, value: u64) {
        let Some(State::Transfer(transfer)) = self.ops.live(op).map(|entry| &mut entry.state)
        else {
            return;
        };
        transfer.in_flight -= works;
        transfer.done_bytes += bytes as u64;
        transfer.value |= value;
        if transfer.in_flight == 0 && transfer.is_all_sent() {
            let state = self
                .ops
                .live(op)
                .map(|entry| std::mem::replace(&mut entry.state, State::Until(Milestone::Open)));
            if let Some(State::Transfer(transfer)) = state {
                self.ops.finish(op, Ok(Output::Transfer(transfer)));
            }
        } else if transfer.reports_progress {
            self.report_progress(op);
        }
    }

    pub(super) fn on_completion(&mut self, value: u64) {
        match self.transfers.complete() {
            Some(Posting::Transfer(flight, _)) => self.note_done(flight.op, 1, flight.bytes, value),
            Some(Posting::Message(part, bytes)) => self.on_message_read(part, bytes),
            None => {}
        }
    }

    fn answered(&mut self, fits: fn(Verb) -> bool, value: u64) -> Result<(), Malformed> {
        let asked = self.transfers.answer(fits).ok_or_else(unasked)?;
        self.note_done(asked.op, 1, asked.bytes, value);
        Ok(())
    }

    pub(super) fn on_denied(&mut self, why: Denial) -> Result<(), Malformed> {
        let asked = self.transfers.answer(|_| true).ok_or_else(unasked)?;
        if let (Verb::Atomic(_), Some(State::Transfer(transfer))) =
            (asked.verb, self.ops.live(asked.op).map(|it| &mut it.state))
        {
            transfer.started = false;
        }
        let error = match why {
            Denial::Revoked => Error::revoked(),
            Denial::CardAtomics => taken_by_a_card(),
            Denial::DamagedFile => damaged_file().context("at the region's owner"),
        };
        self.fail(asked.op, error);
        Ok(())
    }

    pub(super) fn on_written(&mut self, frames: u32) -> Result<(), Malformed> {
        (0..frames).try_for_each(|_| self.answered(|verb| matches!(verb, Verb::Write), 0))
    }

    pub(super) fn on_old_value(&mut self, value: u64) -> Result<(), Malformed> {
        self.answered(|verb| matches!(verb, Verb::Atomic(_)), value)
    }

    pub(super) fn on_read_data(&mut self, data: Raw<'_>) -> Result<(), Malformed> {
        let fits =
            |asked: &&mut Flight| matches!(asked.verb, Verb::Read) && data.len() <= asked.bytes;
        let asked = self.transfers.oldest_asked().filter(fits).ok_or_else(unasked)?;
        let Flight { op, piece, offset, .. } = *asked;
        let arrived = data.len() as u64;
        (asked.remote_addr, asked.local_addr) =
            (asked.remote_addr + arrived, asked.local_addr + arrived);
        (asked.offset, asked.bytes) = (offset + data.len(), asked.bytes - data.len());
        let finished = asked.bytes == 0;
        self.transfers.answer(|_| finished);
        // The destination of an operation that has ended is no longer ours to write.
        if let Some(State::Transfer(transfer)) = self.ops.live(op).map(|entry| &entry.state)
            && let Some(into) = &transfer.pieces[piece].local
            && let Err(error) = into.write(offset, data)
        {
            self.fail(op, error);
        }
        self.note_done(op, finished.into(), data.len(), 0);
        Ok(())
    }

    pub(super) fn on_immediates_done(&mut self, count: u32) -> Result<(), Malformed> {
        let open = &mut self.transfers.open_immediates;
        *open = open.checked_sub(count as usize).ok_or_else(unasked)?;
        Ok(())
    }
}

/// How many of `rest` bytes at `addr` to take, if `most` is the limit and no word may be cut.
#[inline]
pub(super) fn whole_words(addr: u64, rest: usize, most: usize) -> usize {
    match addr.wrapping_add(most as u64) % 8 {
        _ if rest <= most => rest,
        over if (over as usize) < most => most - over as usize,
        _ => most,
    }
}

/// Asks the peer's session for an access, and says whether there was room for the frame.
fn ask(
    output: &mut super::output::Output,
    link: &mut dyn Link,
    flight: &Flight,
    local: Option<Local<'_>>,
) -> Result<bool> {
    let Flight { region, remote_addr: addr, offset, bytes, .. } = *flight;
    Ok(match (flight.verb, local) {
        (Verb::Atomic(update), _) => {
            output.emit(link, Frame::Atomic { region, addr }, Raw::from(&update.encode()[..]))
        }
        (Verb::Write, Some(from)) => output.emit(
            link,
            Frame::Write { region, addr },
            from.span.read_checked(offset, bytes, &mut Vec::new())?,
        ),
        _ => output.emit(link, Frame::Read { region, addr, bytes: bytes as u32 }, Raw::EMPTY),
    })
}

fn unasked() -> Malformed {
    Malformed::new("an answer came to something that was not asked")
}
