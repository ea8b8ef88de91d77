//! The TCP connection beneath an iWARP queue pair. A SEND or WRITE is finished once it is in here,
//! and the peer places it, or refuses it, later.

use super::request::Op;
use super::{Stage, State};
use crate::device::Device;
use crate::fault::Result;
use crate::memory::dma::{self, Pieces, Span};
use crate::qp::queue::Serial;
use crate::sys::*;

/// A socket takes no further message while it holds this much.
const SOCKET_BYTES: usize = 2 << 20;

pub(super) struct Message {
    op: Op,
    bytes: Vec<u8>,
    pieces: Pieces,
    solicited: bool,
}

impl Device {
    /// Copies a SEND or WRITE into the socket, and says whether there was room.
    pub(super) fn enter_socket(&mut self, qp: *mut ibv_qp, serial: Serial) -> Result<bool> {
        let state = &mut self.qps[qp];
        if state.socket.iter().map(|message| message.bytes.len()).sum::<usize>() >= SOCKET_BYTES {
            return Ok(false);
        }
        let request = &state.sends[serial];
        request.check_source_unchanged()?;
        // SAFETY: the request owns its source or holds its regions.
        let bytes = unsafe { dma::gather(&request.source()) };
        let (op, solicited) = (request.op, request.solicited);
        let pieces = Pieces::new(bytes.len(), &mut self.chance);
        state.socket.push_back(Message { op, bytes, pieces, solicited });
        self.wake(qp, Stage::Place);
        Ok(true)
    }

    /// Lands one piece of the oldest message. With no peer to take it, it is lost.
    pub(super) fn place(&mut self, qp: *mut ibv_qp) -> Result {
        let Some(mut message) = self.qps[qp].socket.pop_front() else { return Ok(()) };
        let (op, len) = (message.op, message.bytes.len());
        match self.qps[qp].peer.map(|peer| (peer, self.qps[peer].state)) {
            Some((peer, State::Ready | State::Stalled)) => {
                let Some(target) = self.far_end(peer, op, len) else {
                    self.terminate(qp, peer);
                    return Ok(());
                };
                self.qps[peer].must_listen = false;
                // SAFETY: the message owns its bytes, and `far_end` has just checked the target.
                unsafe { dma::copy(&[Span::of(&message.bytes)], &target, message.pieces.take()) };
                if !message.pieces.all_taken() {
                    self.qps[qp].socket.push_front(message);
                } else if op.uses_receive() {
                    self.complete_receive(peer, op, len, message.solicited)?;
                }
            }
            _ => self.qps[qp].socket.clear(),
        }
        let gap = self.chance.gap();
        self.wake_after(gap, qp, Stage::Place);
        self.wake_after(gap, qp, Stage::Issue);
        Ok(())
    }

    /// The peer refuses an access. The sender is not told which, and only sees its queues flush.
    pub(super) fn terminate(&mut self, qp: *mut ibv_qp, peer: *mut ibv_qp) {
        self.qps[qp].socket.clear();
        self.enter_error(qp, false);
        self.fail_qp(peer, IBV_EVENT_QP_ACCESS_ERR);
    }
}
