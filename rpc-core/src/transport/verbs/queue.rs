//! A queue pair with its completion queue and that queue's channel.
#![allow(unsafe_code)]

use super::cm::Id;
use super::domain::Domain;
use super::events;
use super::library::{api, cm_result, created, released, unblock, verbs_result};
use super::registry::OpenDevice;
use super::sys;
use crate::error::{CloseReason, Result};
use crate::link::Interest;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;

/// No attribute gives a device's limit, so these are tried in turn.
const INLINE_BYTES: [u32; 3] = [128, 64, 0];
const COMPLETIONS_PER_POLL: usize = 16;

struct CompletionChannel(NonNull<sys::ibv_comp_channel>);

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its completion queue is dropped first.
        unsafe { api().ibv_destroy_comp_channel(self.0.as_ptr()) };
    }
}

struct CompletionQueue(NonNull<sys::ibv_cq>);

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pair is destroyed first, and every event was acknowledged when taken.
        unsafe { api().ibv_destroy_cq(self.0.as_ptr()) };
    }
}

/// What must outlive a queue pair. The fields drop in this order.
pub(super) struct Parts {
    cq: CompletionQueue,
    channel: CompletionChannel,
    pub id: Id,
    pub domain: Arc<Domain>,
    pub device: Arc<OpenDevice>,
}

type Post<Request> =
    unsafe extern "C" fn(*mut sys::ibv_qp, *mut Request, *mut *mut Request) -> c_int;

#[derive(PartialEq)]
enum Fate {
    Live,
    Destroyed,
    Leaked,
}

/// Dropping it ends all access to memory through it, by either end.
pub(super) struct Queue {
    parts: ManuallyDrop<Parts>,
    qp: *mut sys::ibv_qp,
    fate: Fate,
    post_send: Post<sys::ibv_send_wr>,
    post_recv: Post<sys::ibv_recv_wr>,
    poll_cq: unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int,
    pub inline_bytes: usize,
    armed: bool,
    completions: [sys::ibv_wc; COMPLETIONS_PER_POLL],
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for Queue {}

impl std::ops::Deref for Queue {
    type Target = Parts;

    #[inline]
    fn deref(&self) -> &Parts {
        &self.parts
    }
}

impl std::ops::DerefMut for Queue {
    fn deref_mut(&mut self) -> &mut Parts {
        &mut self.parts
    }
}

impl Queue {
    /// Gives `id` a queue pair. On failure the id comes back, so that a request can be rejected.
    pub fn create(
        id: Id,
        domain: Arc<Domain>,
        device: Arc<OpenDevice>,
        sends: usize,
        receives: usize,
    ) -> Result<Queue, (Id, crate::Error)> {
        let (cq, channel, inline_bytes) = match Queue::create_parts(&id, &domain, sends, receives) {
            Ok(parts) => parts,
            Err(error) => return Err((id, error)),
        };
        // SAFETY: the id has its queue pair, and is forgotten before either is destroyed.
        let qp = unsafe {
            device.events.watch(&id);
            (*id.raw()).qp
        };
        let operations = device.context.operations();
        Ok(Queue {
            qp,
            fate: Fate::Live,
            post_send: operations.post_send.expect("every provider can send"),
            post_recv: operations.post_recv.expect("every provider can receive"),
            poll_cq: operations.poll_cq.expect("every provider can poll"),
            inline_bytes,
            armed: false,
            completions: Default::default(),
            parts: ManuallyDrop::new(Parts { cq, channel, id, domain, device }),
        })
    }

    fn create_parts(
        id: &Id,
        domain: &Domain,
        sends: usize,
        receives: usize,
    ) -> Result<(CompletionQueue, CompletionChannel, usize)> {
        let context = domain.context.raw.as_ptr();
        // SAFETY: the context is open, and each object is passed on only once it exists.
        unsafe {
            let channel =
                created("ibv_create_comp_channel", api().ibv_create_comp_channel(context))?;
            let channel = CompletionChannel(channel);
            unblock(channel.0.as_ref().fd)?;
            // Unsignalled sends complete too when they fail, so every slot needs an entry.
            let entries = (sends + receives) as _;
            let vector = domain.context.next_completion_vector();
            let cq =
                api().ibv_create_cq(context, entries, ptr::null_mut(), channel.0.as_ptr(), vector);
            let cq = CompletionQueue(created("ibv_create_cq", cq)?);
            let mut outcome = Ok(0);
            for max_inline_data in INLINE_BYTES {
                let mut attributes = sys::ibv_qp_init_attr {
                    send_cq: cq.0.as_ptr(),
                    recv_cq: cq.0.as_ptr(),
                    cap: sys::ibv_qp_cap {
                        max_send_wr: sends as _,
                        max_recv_wr: receives as _,
                        max_send_sge: 1,
                        max_recv_sge: 1,
                        max_inline_data,
                    },
                    qp_type: sys::IBV_QPT_RC,
                    ..Default::default()
                };
                let code = api().rdma_create_qp(id.raw(), domain.pd.as_ptr(), &mut attributes);
                outcome =
                    cm_result("rdma_create_qp", code).map(|()| attributes.cap.max_inline_data);
                if outcome.is_ok() {
                    break;
                }
            }
            let inline_bytes = outcome? as usize;
            Ok((cq, channel, inline_bytes))
        }
    }

    /// # Safety
    /// The chain is valid, and the memory that it names stays registered and is left to the device
    /// until its completion is polled or this queue is dropped.
    #[inline(always)]
    pub unsafe fn post_sends(&mut self, chain: *mut sys::ibv_send_wr) -> Result<()> {
        // SAFETY: the queue pair is live, and the caller vouches for the chain.
        verbs_result("ibv_post_send", unsafe {
            (self.post_send)(self.qp, chain, &mut ptr::null_mut())
        })
    }

    /// # Safety
    /// As for [`Queue::post_sends`].
    #[inline(always)]
    pub unsafe fn post_receive(&mut self, wr_id: u64, mut buffer: sys::ibv_sge) -> Result<()> {
        let mut request =
            sys::ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: &mut buffer, num_sge: 1 };
        // SAFETY: the queue pair is live, and the caller vouches for the buffer.
        verbs_result("ibv_post_recv", unsafe {
            (self.post_recv)(self.qp, &mut request, &mut ptr::null_mut())
        })
    }

    /// Takes some completions, and says how many. [`Queue::completion`] has them until the next poll.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<usize> {
        let (cq, space) = (self.cq.0.as_ptr(), &mut self.completions);
        // SAFETY: the completion queue is live, and `space` has room for as many entries as we ask for.
        let count = unsafe { (self.poll_cq)(cq, space.len() as _, space.as_mut_ptr()) };
        verbs_result("ibv_poll_cq", count.min(0)).map(|()| count as usize)
    }

    #[inline(always)]
    pub fn completion(&self, index: usize) -> &sys::ibv_wc {
        &self.completions[index]
    }

    /// Asks for one event, at the next new completion.
    pub fn arm(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.armed, true) {
            return Ok(());
        }
        let notify =
            self.device.context.operations().req_notify_cq.expect("every provider can notify");
        // SAFETY: the completion queue is live.
        verbs_result("ibv_req_notify_cq", unsafe { notify(self.cq.0.as_ptr(), 0) })
    }

    /// Takes the event if it has come, and says whether it had.
    pub fn take_event(&mut self) -> bool {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and the event that it returns is for our live queue.
        unsafe {
            let came = api().ibv_get_cq_event(self.channel.0.as_ptr(), &mut cq, &mut context) == 0;
            if came {
                api().ibv_ack_cq_events(cq, 1);
                self.armed = false;
            }
            came
        }
    }

    pub fn interest(&self) -> Interest {
        // SAFETY: the channel is live.
        Interest::readable(unsafe { self.channel.0.as_ref().fd })
    }

    /// Why the device has ended the queue pair, if it has said.
    pub fn device_reason(&self) -> Option<CloseReason> {
        self.device.events.reason(&self.device.context, &self.id)
    }

    /// Makes the queue pair fail, which wakes both ends.
    pub fn stop(&mut self) {
        // SAFETY: the queue pair is live.
        unsafe { events::stop(self.qp) };
        self.id.disconnect();
    }

    /// Stops the queue pair and tells the peer. If `unbind` then succeeds it destroys the queue pair,
    /// and says whether the device has let go. Nothing but dropping the queue may follow.
    pub fn destroy(&mut self, unbind: impl FnOnce() -> bool) -> bool {
        self.device.events.forget(&self.id);
        self.stop();
        // SAFETY: the queue pair is live, and the id forgets it. `rdma_destroy_qp` would hide a failure.
        unsafe {
            self.fate = Fate::Leaked;
            if unbind() && released("ibv_destroy_qp", api().ibv_destroy_qp(self.qp)) {
                (*self.id.raw()).qp = ptr::null_mut();
                self.fate = Fate::Destroyed;
            }
        }
        self.fate == Fate::Destroyed
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.fate == Fate::Live {
            self.destroy(|| true);
        }
        if self.fate == Fate::Destroyed {
            // SAFETY: the parts are not used again.
            unsafe { ManuallyDrop::drop(&mut self.parts) };
        }
    }
}
