//! The pieces of a scattered transfer.

use crate::error::{Error, Result};
use std::fmt;
use std::sync::Arc;

/// So many bytes, by their offsets on both sides.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub local: usize,
    pub remote: usize,
    pub len: usize,
}

/// Which bytes a transfer moves, as offsets into local memory and into a remote region.
///
/// A list names no memory, so it can be used again on any connection. Clones share it.
#[derive(Clone, Default)]
pub struct TransferList {
    pieces: Arc<Vec<Piece>>,
    bytes: u64,
    /// The least lengths that both sides need.
    local_end: usize,
    remote_end: usize,
}

impl TransferList {
    /// The most pieces in one list.
    pub const MAX_PIECES: usize = 1 << 20;

    /// A list of `(local offset, remote offset, length)`, in bytes.
    pub fn new(pieces: impl IntoIterator<Item = (usize, usize, usize)>) -> Result<TransferList> {
        // One more than the limit is enough to be refused, and an endless iterator must end.
        let some = pieces.into_iter().take(Self::MAX_PIECES + 1);
        let pieces = Vec::from_iter(some.map(|(local, remote, len)| Piece { local, remote, len }));
        Self::check_count(pieces.len()).map(|()| TransferList::of(pieces))
    }

    /// A list that pairs the local and the remote page numbers, in order.
    pub fn pages(
        local: impl IntoIterator<Item = usize>,
        remote: impl IntoIterator<Item = usize>,
        page_bytes: usize,
    ) -> Result<TransferList> {
        let (mut local, mut remote, mut longer) = (local.into_iter(), remote.into_iter(), None);
        let offset = |page: usize| page.saturating_mul(page_bytes);
        let list = TransferList::new(std::iter::from_fn(|| match (local.next(), remote.next()) {
            (Some(local), Some(remote)) => Some((offset(local), offset(remote), page_bytes)),
            (local, remote) => {
                longer = local.map(|_| "local").or(remote.map(|_| "remote"));
                None
            }
        }))?;
        match longer {
            None => Ok(list),
            Some(side) => Err(Error::invalid(format!(
                "the list of {side} pages is longer than the other, which has {}",
                list.len()
            ))),
        }
    }

    pub(crate) fn check_count(pieces: usize) -> Result<()> {
        let fault = || format!("a transfer can have {} pieces at most", Self::MAX_PIECES);
        if pieces > Self::MAX_PIECES { Err(Error::invalid(fault())) } else { Ok(()) }
    }

    pub(crate) fn of(pieces: Vec<Piece>) -> TransferList {
        let (mut bytes, mut local_end, mut remote_end) = (0u64, 0, 0);
        for Piece { local, remote, len } in &pieces {
            bytes = bytes.saturating_add(*len as u64);
            local_end = local.saturating_add(*len).max(local_end);
            remote_end = remote.saturating_add(*len).max(remote_end);
        }
        TransferList { pieces: pieces.into(), bytes, local_end, remote_end }
    }

    pub(crate) fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The number of pieces.
    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    /// Whether there are no pieces.
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// The length of all pieces together.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The pieces, as [`TransferList::new`] takes them.
    pub fn iter(&self) -> impl Iterator<Item = (usize, usize, usize)> + Send + use<> {
        let pieces = self.pieces.clone();
        (0..pieces.len()).map(move |at| (pieces[at].local, pieces[at].remote, pieces[at].len))
    }

    pub(crate) fn fits(&self, local_len: usize, remote_len: usize) -> bool {
        self.local_end <= local_len && self.remote_end <= remote_len
    }

    /// Fails with the index of the first piece that is out of bounds of these lengths, as every
    /// transfer does before anything moves.
    pub fn check(&self, local_len: usize, remote_len: usize) -> Result<()> {
        let suspects = if self.fits(local_len, remote_len) { &[] } else { self.pieces() };
        for (index, &Piece { local, remote, len }) in suspects.iter().enumerate() {
            for (offset, all, side) in
                [(local, local_len, "local memory"), (remote, remote_len, "a region")]
            {
                if offset.saturating_add(len) > all {
                    let fault = format!(
                        "{len} bytes at offset {offset} are out of bounds of {side} of {all} bytes"
                    );
                    return Err(Error::bad_access(fault).of_piece(index));
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for TransferList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TransferList({} pieces, {} bytes)", self.len(), self.bytes)
    }
}
