//! A one-sided operation of this side: its pieces, and how far it has got.

use crate::error::{Error, Result};
use crate::memory::{Buffer, Span};
use crate::wire::{Access, Atomic, RemoteAddr};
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
    pub(super) fn right(self) -> Access {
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
    pub(super) verb: Verb,
    pub pieces: Pieces,
    pub(super) immediate: Option<u32>,
    /// The pieces are `Buffer`s, to be given back if nothing is sent.
    exclusive: bool,
    pub(super) reports_progress: bool,
    pub(super) started: bool,
    pub(super) next_piece: usize,
    pub(super) next_offset: usize,
    pub(super) in_flight: usize,
    /// The `Write` frames that it has sent.
    pub(super) write_frames: u32,
    pub done_bytes: u64,
    /// An atomic's result.
    pub value: u64,
}

impl Piece {
    pub fn len(&self) -> usize {
        self.local.as_ref().map_or(8, Span::len)
    }

    /// The remote address, if the descriptor allows the access.
    pub(super) fn locate(&self, verb: Verb) -> Result<u64> {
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

    pub(super) fn advance(&mut self, bytes: usize) {
        self.started = true;
        self.next_offset += bytes;
        if self.next_offset == self.pieces[self.next_piece].len() {
            (self.next_piece, self.next_offset) = (self.next_piece + 1, 0);
        }
    }

    pub(super) fn is_all_sent(&self) -> bool {
        self.next_piece == self.pieces.len() && self.immediate.is_none()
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
