//! Work requests as the device holds them, checked and copied out of the program's structs.

use smallvec::{SmallVec, smallvec};

use crate::fault::{Result, require};
use crate::memory::dma::{self, Pieces, Span, Spans};
use crate::memory::{Bind, Remote};
use crate::sys::*;

#[derive(Clone, Copy)]
pub(super) enum Atomic {
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

#[derive(Clone, Copy)]
pub(super) enum Op {
    Send { imm: Option<u32> },
    Write { remote: Remote, imm: Option<u32> },
    Read(Remote),
    Atomic(Remote, Atomic),
    Bind(Bind),
    Invalidate { key: u32 },
}

impl Op {
    pub fn uses_receive(self) -> bool {
        matches!(self, Self::Send { .. } | Self::Write { imm: Some(_), .. })
    }

    /// Whether the peer sends data back. Such requests count against the read depth.
    pub fn has_response(self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }

    pub fn is_local(self) -> bool {
        matches!(self, Self::Bind(_) | Self::Invalidate { .. })
    }

    /// The peer's memory that it touches, and the right that it needs there.
    pub fn remote(self) -> Option<(Remote, ibv_access_flags)> {
        match self {
            Self::Write { remote, .. } => Some((remote, IBV_ACCESS_REMOTE_WRITE)),
            Self::Read(remote) => Some((remote, IBV_ACCESS_REMOTE_READ)),
            Self::Atomic(remote, _) => Some((remote, IBV_ACCESS_REMOTE_ATOMIC)),
            Self::Send { .. } | Self::Bind(_) | Self::Invalidate { .. } => None,
        }
    }

    pub fn completion_opcode(self) -> ibv_wc_opcode {
        match self {
            Self::Send { .. } => IBV_WC_SEND,
            Self::Write { .. } => IBV_WC_RDMA_WRITE,
            Self::Read(_) => IBV_WC_RDMA_READ,
            Self::Atomic(_, Atomic::FetchAdd(_)) => IBV_WC_FETCH_ADD,
            Self::Atomic(_, Atomic::CompareSwap { .. }) => IBV_WC_COMP_SWAP,
            Self::Bind(_) => IBV_WC_BIND_MW,
            Self::Invalidate { .. } => IBV_WC_LOCAL_INV,
        }
    }
}

/// A request's local memory. Its regions cannot be deregistered while the request has a slot.
#[derive(Default)]
pub(super) struct Buffers {
    pub spans: Spans,
    pub regions: SmallVec<[*mut ibv_mr; 2]>,
}

pub(super) struct Request {
    pub wr_id: u64,
    pub op: Op,
    pub signaled: bool,
    pub fenced: bool,
    pub solicited: bool,
    pub len: usize,
    /// Empty for an inline request.
    pub buffers: Buffers,
    /// The data as it was when posted: kept for inline requests, and to check a SEND's buffer.
    pub posted_bytes: Option<Vec<u8>>,
    pub pieces: Pieces,
    /// The word that an atomic found, on its way back.
    pub found: [u8; 8],
    pub outcome: Option<ibv_wc_status>,
    /// It has completed ahead of an earlier READ.
    pub overtook: bool,
}

impl Request {
    /// Where the data of a SEND or WRITE comes from.
    pub fn source(&self) -> Spans {
        match &self.posted_bytes {
            Some(bytes) => smallvec![Span::of(bytes)],
            None => self.buffers.spans.clone(),
        }
    }

    pub fn check_source_unchanged(&self) -> Result {
        if let Some(bytes) = &self.posted_bytes {
            // SAFETY: the request holds its regions, so they are still registered.
            let unchanged = unsafe { dma::holds(&self.buffers.spans, bytes) };
            require!(unchanged, SourceUnchanged, "the data of SEND {:#x} changed", self.wr_id);
        }
        Ok(())
    }
}

pub(super) struct Receive {
    pub wr_id: u64,
    pub buffers: Buffers,
}
