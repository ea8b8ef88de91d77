//! This side's one-sided operations.
//!
//! Each piece goes to the link if that reaches the region, and otherwise to the peer's session as
//! frames. Both ways answer in order. A piece for the link waits until all frames are answered,
//! so the two ways keep the order of submission between them.

use super::Session;
use super::ops::{Milestone, OpId, Output, State, Terms};
use super::output::Step;
use crate::error::{Error, Result};
use crate::link::{Link, Local, Posted, Work};
use crate::memory::{Buffer, Raw, Span};
use crate::wire::{
    Access, Atomic, Frame, Malformed, Part, RemoteAddr, SERVED_WINDOW, Serial, Target,
};
use smallvec::SmallVec;
use std::collections::VecDeque;

/// The most pieces in one scatter or gather.
pub(crate) const MAX_PIECES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Verb {
    Write,
    Read,
    Atomic(Atomic),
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
    in_flight: usize,
    pub done_bytes: u64,
    /// An atomic's result.
    pub value: u64,
}

impl Piece {
    pub fn len(&self) -> usize {
        self.local.as_ref().map_or(8, Span::len)
    }

    fn target(&self, verb: Verb) -> Result<Target> {
        let right = match verb {
            Verb::Write => Access::WRITE,
            Verb::Read => Access::READ,
            Verb::Atomic(_) => Access::ATOMIC,
        };
        self.remote.region.target(self.remote.offset, self.len(), right)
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

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Op(OpId),
    Message(Part),
}

struct PostedWork {
    purpose: Purpose,
    region: Serial,
    bytes: usize,
}

/// A frame that the peer's session has yet to answer.
struct Asked {
    op: OpId,
    verb: Verb,
    region: Serial,
    piece: usize,
    offset: usize,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Transfers {
    posted: VecDeque<PostedWork>,
    asked: VecDeque<Asked>,
    /// Those whose hooks the peer has not reported finished.
    pub open_immediates: usize,
}

impl Transfers {
    pub fn awaits_answers(&self) -> bool {
        !self.asked.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.posted.is_empty() && self.asked.is_empty()
    }

    pub fn touches(&self, region: Serial) -> bool {
        self.posted.iter().any(|it| it.region == region)
            || self.asked.iter().any(|it| it.region == region)
    }

    pub fn note_posted(&mut self, purpose: Purpose, region: Serial, bytes: usize) {
        self.posted.push_back(PostedWork { purpose, region, bytes });
    }
}

impl Session {
    pub fn transfer(&mut self, mut transfer: Transfer, terms: Terms) -> Result<OpId> {
        let checked = self.admit_op(terms).and_then(|at| self.check(&transfer).map(|()| at));
        let deadline = checked.map_err(|error| transfer.explain(error))?;
        let op = self.ops.insert(deadline, State::Transfer(Box::new(transfer)));
        self.submit(op, terms);
        Ok(op)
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
            self.regions.check_not_revoked(piece.target(transfer.verb)?.region)?;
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
            if let Some(value) = transfer.immediate {
                // The hook may reuse the memory, so reads must have ended.
                let reading = transfer.fetches() && transfer.in_flight > 0;
                if reading
                    || !may_signal
                    || !self.output.emit(link, Frame::Immediate(value), Raw::EMPTY)
                {
                    return Ok(Step::Blocked);
                }
                (transfer.immediate, transfer.started) = (None, true);
                self.transfers.open_immediates += 1;
            }
            return Ok(Step::Idle);
        };
        let (verb, offset) = (transfer.verb, transfer.next_offset);
        let target = piece.target(verb)?.advanced(offset);
        self.regions.check_not_revoked(target.region)?;
        let rest = piece.len() - offset;
        let local = |len| piece.local.as_ref().map(|span| Local { span, offset, len });

        let bytes = if rest == 0 {
            0
        } else if !target.by_host && link.reaches(&target) {
            if self.transfers.awaits_answers() {
                return Ok(Step::Blocked);
            }
            let bytes = rest.min(self.abilities.work_bytes);
            let last = bytes == rest && transfer.next_piece + 1 == transfer.pieces.len();
            let carries = last && may_signal && self.abilities.immediates && !transfer.fetches();
            let immediate = transfer.immediate.filter(|_| carries);
            let work = match (verb, local(bytes)) {
                (Verb::Atomic(update), _) => Work::Atomic(update),
                (Verb::Write, Some(from)) => Work::Write { from, immediate },
                (Verb::Read, Some(into)) => Work::Read { into },
                (_, None) => unreachable!("only atomics have no local bytes"),
            };
            match link.post(work, &target)? {
                Posted::Full => return Ok(Step::Blocked),
                Posted::Done(value) => {
                    transfer.done_bytes += bytes as u64;
                    transfer.value = value;
                }
                Posted::Pending => {
                    transfer.in_flight += 1;
                    self.transfers.note_posted(Purpose::Op(op), target.region, bytes);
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
            bytes
        } else {
            let most = match verb {
                Verb::Read => self.abilities.work_bytes,
                _ => self.abilities.chunk_bytes,
            };
            let bytes = rest.min(most);
            let data = local(bytes).map_or(Raw::EMPTY, Local::raw);
            if self.transfers.asked.len() == SERVED_WINDOW
                || !ask(&mut self.output, link, verb, &target, data)
            {
                return Ok(Step::Blocked);
            }
            let (region, piece) = (target.region, transfer.next_piece);
            self.transfers.asked.push_back(Asked { op, verb, region, piece, offset, bytes });
            transfer.in_flight += 1;
            bytes
        };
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
        let Some(PostedWork { purpose, bytes, .. }) = self.transfers.posted.pop_front() else {
            return;
        };
        match purpose {
            Purpose::Op(op) => self.note_done(op, 1, bytes, value),
            Purpose::Message(part) => self.on_message_read(part, bytes),
        }
    }

    fn answered(&mut self, fits: fn(Verb) -> bool, value: u64) -> Result<(), Malformed> {
        let asked =
            self.transfers.asked.pop_front_if(|asked| fits(asked.verb)).ok_or_else(unasked)?;
        self.note_done(asked.op, 1, asked.bytes, value);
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
            |asked: &&mut Asked| matches!(asked.verb, Verb::Read) && data.len() <= asked.bytes;
        let asked = self.transfers.asked.front_mut().filter(fits).ok_or_else(unasked)?;
        // The destination of an operation that has ended is no longer ours to write.
        if let Some(State::Transfer(transfer)) = self.ops.live(asked.op).map(|entry| &entry.state)
            && let Some(into) = &transfer.pieces[asked.piece].local
        {
            into.write(asked.offset, data).expect("the piece was checked when it was submitted");
        }
        asked.offset += data.len();
        asked.bytes -= data.len();
        let (op, finished) = (asked.op, asked.bytes == 0);
        self.transfers.asked.pop_front_if(|_| finished);
        self.note_done(op, finished.into(), data.len(), 0);
        Ok(())
    }

    pub(super) fn on_immediates_done(&mut self, count: u32) -> Result<(), Malformed> {
        let open = &mut self.transfers.open_immediates;
        *open = open.checked_sub(count as usize).ok_or_else(unasked)?;
        Ok(())
    }
}

/// Asks the peer's session for an access to `data`'s length, if there is room for the frame.
fn ask(
    output: &mut super::output::Output,
    link: &mut dyn Link,
    verb: Verb,
    target: &Target,
    data: Raw<'_>,
) -> bool {
    let (region, addr) = (target.region, target.grant.addr);
    match verb {
        Verb::Write => output.emit(link, Frame::Write { region, addr }, data),
        Verb::Read => {
            output.emit(link, Frame::Read { region, addr, bytes: data.len() as u32 }, Raw::EMPTY)
        }
        Verb::Atomic(update) => {
            let operands = update.encode();
            output.emit(link, Frame::Atomic { region, addr }, Raw::from(&operands[..]))
        }
    }
}

fn unasked() -> Malformed {
    Malformed::new("an answer came to something that was not asked")
}
