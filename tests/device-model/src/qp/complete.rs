//! Turns finished requests into completions, and polled completions into free slots.
//! Every field that the verbs leave undefined holds garbage.

use super::queue::Serial;
use super::request::{Op, Request};
use super::{Slot, State};
use crate::cq::{Completion, Urgency};
use crate::device::Device;
use crate::fault::Result;
use crate::sys::*;

impl Device {
    pub(super) fn complete(&mut self, qp: *mut ibv_qp) -> Result {
        while let Some(status) = self.next_send_status(qp) {
            let serial = self.qps[qp].sends.completed;
            self.qps[qp].sends.completed += 1;
            self.complete_send(qp, serial, status)?;
            if status != IBV_WC_SUCCESS {
                self.enter_error(qp, false);
            }
        }
        if self.profile.iwarp {
            self.overtake_reads(qp)?;
        }
        let state = &self.qps[qp];
        if state.is_in_error() {
            for serial in state.receives.completed..state.receives.end() {
                let wr_id = self.qps[qp].receives[serial].wr_id;
                let wc = self.bare_completion(qp, wr_id, IBV_WC_WR_FLUSH_ERR);
                self.push_receive_completion(qp, wc, self.error_urgency(qp))?;
            }
        }
        Ok(())
    }

    /// Reports what has entered the socket behind a READ that still awaits its data.
    fn overtake_reads(&mut self, qp: *mut ibv_qp) -> Result {
        for serial in self.qps[qp].sends.completed..self.qps[qp].issued {
            let request = &self.qps[qp].sends[serial];
            if !request.op.has_response() && request.outcome == Some(IBV_WC_SUCCESS) {
                self.complete_send(qp, serial, IBV_WC_SUCCESS)?;
                self.qps[qp].sends[serial].overtook = true;
            }
        }
        Ok(())
    }

    /// In the error state even a request that took effect is flushed, if it was not yet reported.
    fn next_send_status(&self, qp: *mut ibv_qp) -> Option<ibv_wc_status> {
        let state = &self.qps[qp];
        if state.sends.completed == state.sends.end() {
            None
        } else if state.is_in_error() {
            Some(IBV_WC_WR_FLUSH_ERR)
        } else {
            state.sends[state.sends.completed].outcome
        }
    }

    fn complete_send(&mut self, qp: *mut ibv_qp, serial: Serial, status: ibv_wc_status) -> Result {
        let state = &self.qps[qp];
        let cq = state.send_cq;
        let request = &state.sends[serial];
        let (wr_id, op, len) = (request.wr_id, request.op, request.len);
        if request.overtook || (status == IBV_WC_SUCCESS && !request.signaled) {
            return Ok(());
        }

        let mut wc = self.bare_completion(qp, wr_id, status);
        let mut urgency = self.error_urgency(qp);
        if status == IBV_WC_SUCCESS {
            (wc.opcode, wc.wc_flags, urgency) = (op.completion_opcode(), 0, Urgency::Normal);
            if op.has_response() {
                wc.byte_len = len as u32;
            }
        }
        self.totals.send_completions += 1;
        let alone = self.profile.iwarp && status == IBV_WC_SUCCESS && !op.has_response();
        let slot = if alone { Slot::SendOnly(serial) } else { Slot::Send(serial) };
        self.push_completion(cq, Completion { wc, frees: Some((qp, slot)) }, urgency)
    }

    /// Reports that `op` has wholly arrived at `qp`.
    pub(super) fn complete_receive(
        &mut self,
        qp: *mut ibv_qp,
        op: Op,
        len: usize,
        solicited: bool,
    ) -> Result {
        let receives = &self.qps[qp].receives;
        let mut wc = self.bare_completion(qp, receives[receives.completed].wr_id, IBV_WC_SUCCESS);
        wc.opcode = match op {
            Op::Send { .. } => IBV_WC_RECV,
            _ => IBV_WC_RECV_RDMA_WITH_IMM,
        };
        wc.byte_len = len as u32;
        wc.wc_flags &= IBV_WC_GRH;
        if let Op::Send { imm: Some(imm) } | Op::Write { imm: Some(imm), .. } = op {
            wc.wc_flags |= IBV_WC_WITH_IMM;
            wc.__bindgen_anon_1.imm_data = imm;
        }
        let urgency = if solicited { Urgency::Solicited } else { Urgency::Normal };
        self.push_receive_completion(qp, wc, urgency)
    }

    fn push_receive_completion(&mut self, qp: *mut ibv_qp, wc: ibv_wc, urgency: Urgency) -> Result {
        let state = &mut self.qps[qp];
        let (cq, frees) = (state.recv_cq, Some((qp, Slot::Receive(state.receives.completed))));
        state.receives.completed += 1;
        self.totals.receive_completions += 1;
        self.push_completion(cq, Completion { wc, frees }, urgency)
    }

    /// Some iWARP providers carry out a requested flush in software, which raises no event.
    fn error_urgency(&self, qp: *mut ibv_qp) -> Urgency {
        match self.qps[qp].state {
            State::Error { requested: true } if self.profile.iwarp => Urgency::Silent,
            _ => Urgency::Solicited,
        }
    }

    /// A completion with only the fields that are valid whatever the status.
    fn bare_completion(&mut self, qp: *mut ibv_qp, wr_id: u64, status: ibv_wc_status) -> ibv_wc {
        // The wrong opcodes are plausible ones, which mislead a program that trusts them.
        const OPCODES: [ibv_wc_opcode; 4] = [0xff, IBV_WC_SEND, IBV_WC_RECV, IBV_WC_RDMA_READ];
        let garbage = self.chance.garbage();
        ibv_wc {
            wr_id,
            status,
            vendor_err: 0,
            qp_num: self.qps[qp].number,
            opcode: OPCODES[self.chance.pick(0..=OPCODES.len() - 1)],
            byte_len: garbage,
            __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: !garbage },
            src_qp: garbage,
            wc_flags: garbage >> 8,
            pkey_index: garbage as u16,
            slid: garbage as u16,
            sl: garbage as u8,
            dlid_path_bits: garbage as u8,
        }
    }

    /// Frees a slot and all before it, and gives their buffers back to the program.
    pub fn retire_through(&mut self, qp: *mut ibv_qp, slot: Slot) -> Result {
        let state = &mut self.qps[qp];
        match slot {
            Slot::Send(last) | Slot::SendOnly(last) => {
                state.unpolled = state.unpolled.max(last.saturating_add(1));
                if let Slot::Send(_) = slot {
                    state.unpolled_read = last.saturating_add(1);
                }
                let is_free = |serial, request: &Request| match request.op.has_response() {
                    true => serial < state.unpolled_read,
                    false => serial < state.unpolled,
                };
                while let Some(request) = state.sends.pop_if(is_free) {
                    self.memory.release(&request.buffers.regions);
                    request.check_source_unchanged()?;
                }
            }
            Slot::Receive(last) => {
                while let Some(receive) = state.receives.pop_if(|serial, _| serial <= last) {
                    self.memory.release(&receive.buffers.regions);
                }
            }
        }
        Ok(())
    }
}
