//! A queue pair with a ring of receive slots and a ring of send slots.
//!
//! A send slot is rewritten only after a completion has shown that the device is done with it. Reposting
//! a receive and polling for sends both wait until the next message has left, so they overlap its flight.

use std::time::Instant;
use std::{io, mem, ptr, slice};

use anyhow::{Context, Result, ensure};
use rdma_sys::*;

use crate::cm::{Id, check};

const SLOTS: u64 = 64;
const SIGNAL_EVERY: u64 = SLOTS / 4;
const MAX_MESSAGE_BYTES: u32 = 64 << 10;
/// Within the limit of the common devices.
const INLINE_BYTES: u32 = 64;

pub struct Link {
    id: Id,
    /// The receive slots, then the send slots. The device writes here, so only raw pointers reach it.
    slots: *mut [u8],
    /// Null only while `new` runs.
    region: *mut ibv_mr,
    slot_bytes: u32,
    inline_bytes: u32,
    sends_posted: u64,
    sends_done: u64,
    receives_posted: u64,
    receives_done: u64,
}

impl Link {
    /// Gives `id` a queue pair for messages of up to `slot_bytes`, with its receives posted.
    pub fn new(id: Id, slot_bytes: u32) -> Result<Self> {
        ensure!(
            (1..=MAX_MESSAGE_BYTES).contains(&slot_bytes),
            "the size must be from 1 to {MAX_MESSAGE_BYTES}"
        );
        let depth = SLOTS as u32;
        let mut attributes = ibv_qp_init_attr {
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: INLINE_BYTES,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            // SAFETY: the struct holds only integers and pointers, for which zero is valid.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: the id is live. Given no protection domain and no completion queues, the library makes them.
        check("rdma_create_qp", unsafe {
            rdma_create_qp(id.as_ptr(), ptr::null_mut(), &mut attributes)
        })?;
        let mut link = Self {
            id,
            slots: Box::into_raw(vec![0; (2 * depth * slot_bytes) as usize].into_boxed_slice()),
            region: ptr::null_mut(),
            slot_bytes,
            inline_bytes: attributes.cap.max_inline_data,
            sends_posted: 0,
            sends_done: 0,
            receives_posted: 0,
            receives_done: 0,
        };
        // SAFETY: the id has a protection domain by now, and `drop` deregisters the slots before freeing them.
        link.region =
            unsafe { rdma_reg_msgs(link.id.as_ptr(), link.slots.cast(), link.slots.len()) };
        if link.region.is_null() {
            return Err(io::Error::last_os_error()).context("ibv_reg_mr");
        }
        link.post_receives()?;
        Ok(link)
    }

    pub fn id(&self) -> &Id {
        &self.id
    }

    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        assert!(message.len() <= self.slot_bytes as usize);
        let slot = self.slot(SLOTS + self.sends_posted % SLOTS);
        // SAFETY: the message fits. Fewer than `SLOTS` sends are unconfirmed, so this slot's last one is done.
        unsafe { slot.copy_from_nonoverlapping(message.as_ptr(), message.len()) };
        let mut flags = ibv_send_flags(0);
        if message.len() <= self.inline_bytes as usize {
            flags |= ibv_send_flags::IBV_SEND_INLINE;
        }
        if (self.sends_posted + 1).is_multiple_of(SIGNAL_EVERY) {
            flags |= ibv_send_flags::IBV_SEND_SIGNALED;
        }
        // SAFETY: the id has a queue pair, and the slot lies in the region, which outlives that.
        check("ibv_post_send", unsafe {
            rdma_post_send(
                self.id.as_ptr(),
                ptr::null_mut(),
                slot.cast(),
                message.len(),
                self.region,
                flags.0 as i32,
            )
        })?;
        self.sends_posted += 1;

        self.post_receives()?;
        while self.sends_posted - self.sends_done >= SLOTS / 2 {
            if self.poll(|id| id.send_cq)?.is_some() {
                self.sends_done += SIGNAL_EVERY;
            }
        }
        Ok(())
    }

    /// Spins until a message arrives, and copies it into `message`.
    pub fn receive(&mut self, message: &mut Vec<u8>, deadline: Option<Instant>) -> Result<()> {
        let completion = loop {
            if let Some(completion) =
                (0..1 << 16).find_map(|_| self.poll(|id| id.recv_cq).transpose())
            {
                break completion?;
            }
            ensure!(
                deadline.is_none_or(|deadline| Instant::now() < deadline),
                "the peer does not answer"
            );
        };
        let slot = self.slot(self.receives_done % SLOTS);
        self.receives_done += 1;
        message.clear();
        // SAFETY: receives complete in order, so this is the slot that was filled, with no more bytes than it
        // holds. The device leaves it alone until it is posted again.
        message.extend_from_slice(unsafe {
            slice::from_raw_parts(slot, completion.byte_len as usize)
        });
        Ok(())
    }

    fn slot(&self, index: u64) -> *mut u8 {
        self.slots.cast::<u8>().wrapping_add(index as usize * self.slot_bytes as usize)
    }

    fn post_receives(&mut self) -> Result<()> {
        while self.receives_posted - self.receives_done < SLOTS {
            let slot = self.slot(self.receives_posted % SLOTS);
            // SAFETY: the id has a queue pair, the slot lies in the region, and its last message has been copied.
            check("ibv_post_recv", unsafe {
                rdma_post_recv(
                    self.id.as_ptr(),
                    ptr::null_mut(),
                    slot.cast(),
                    self.slot_bytes as usize,
                    self.region,
                )
            })?;
            self.receives_posted += 1;
        }
        Ok(())
    }

    fn poll(&self, queue: impl Fn(&rdma_cm_id) -> *mut ibv_cq) -> Result<Option<ibv_wc>> {
        // SAFETY: the struct holds only integers, for which zero is valid.
        let mut completion: ibv_wc = unsafe { mem::zeroed() };
        // SAFETY: the id and its completion queues are live, and there is room for one completion.
        let count = unsafe { ibv_poll_cq(queue(&*self.id.as_ptr()), 1, &mut completion) };
        ensure!(count >= 0, "ibv_poll_cq failed");
        ensure!(
            completion.status == ibv_wc_status::IBV_WC_SUCCESS,
            "a request failed: status {}",
            completion.status
        );
        Ok((count == 1).then_some(completion))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // SAFETY: each is released once, and the queue pair goes first, so the device no longer reaches the slots.
        unsafe {
            rdma_destroy_qp(self.id.as_ptr());
            if !self.region.is_null() {
                ibv_dereg_mr(self.region);
            }
            drop(Box::from_raw(self.slots));
        }
    }
}
