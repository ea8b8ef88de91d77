//! A device's asynchronous events, and the queue pairs that they end.
//!
//! Such a queue pair is stopped and disconnected. That wakes whoever drives its link, who then
//! finds the reason here.
#![allow(unsafe_code)]

use super::cm::Id;
use super::device::Context;
use super::library::{api, text};
use super::sys;
use crate::error::CloseReason;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// What a queue pair needs to know of its completion queue.
#[derive(Clone)]
pub(super) struct Attachment {
    pub cq: NonNull<sys::ibv_cq>,
    /// The device has reported that the completion queue is of no more use.
    pub is_ruined: Arc<AtomicBool>,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for Attachment {}
// SAFETY: the pointer does not change.
unsafe impl Sync for Attachment {}

struct Watched {
    id: *mut sys::rdma_cm_id,
    qp: *mut sys::ibv_qp,
    attachment: Attachment,
    port: u8,
    reason: Option<CloseReason>,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for Watched {}

/// By [`Id::key`]. The application may share the context, so an event's pointers are only compared.
#[derive(Default)]
pub(super) struct Events(Mutex<FxHashMap<usize, Watched>>);

impl Events {
    /// # Safety
    /// The id and its queue pair stay live until [`Events::forget`].
    pub unsafe fn watch(&self, id: &Id, attachment: Attachment) {
        // SAFETY: the caller vouches for the id.
        let qp = unsafe { (*id.raw()).qp };
        let watched = Watched { id: id.raw(), qp, attachment, port: id.port(), reason: None };
        self.0.lock().insert(id.key(), watched);
    }

    pub fn forget(&self, id: &Id) {
        self.0.lock().remove(&id.key());
    }

    /// What the device has said against the queue pair of `id`, up to now.
    pub fn reason(&self, context: &Context, id: &Id) -> Option<CloseReason> {
        self.read(context);
        self.0.lock().get(&id.key())?.reason.clone()
    }

    /// Acts on the events that wait.
    pub fn read(&self, context: &Context) {
        let (mut watched, mut event) = (self.0.lock(), sys::ibv_async_event::default());
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { api().ibv_get_async_event(context.raw.as_ptr(), &mut event) } == 0 {
            // SAFETY: `ibv_event_type_str` returns a static string for any number.
            let name = unsafe { text(api().ibv_event_type_str(event.event_type)) };
            let cause = format!("{} reports: {name}", context.limits.name);
            for queue in watched.values_mut().filter(|it| ends(&event, it)) {
                if [sys::IBV_EVENT_CQ_ERR, sys::IBV_EVENT_DEVICE_FATAL].contains(&event.event_type)
                {
                    queue.attachment.is_ruined.store(true, Relaxed);
                }
                if queue.reason.is_some() {
                    continue;
                }
                queue.reason = Some(match event.event_type {
                    sys::IBV_EVENT_QP_ACCESS_ERR => CloseReason::AccessRefused(cause.clone()),
                    _ => CloseReason::Lost(cause.clone()),
                });
                // SAFETY: both are live while they are watched, and rdma-core locks what it changes.
                unsafe {
                    stop(queue.qp);
                    api().rdma_disconnect(queue.id);
                }
            }
            // SAFETY: the event is as it was fetched.
            unsafe { api().ibv_ack_async_event(&mut event) };
            crate::effects::log!(debug, "{cause}");
        }
    }
}

fn ends(event: &sys::ibv_async_event, queue: &Watched) -> bool {
    // SAFETY: the event's type selects the member.
    unsafe {
        match event.event_type {
            sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
                event.element.qp == queue.qp
            }
            sys::IBV_EVENT_CQ_ERR => event.element.cq == queue.attachment.cq.as_ptr(),
            sys::IBV_EVENT_PORT_ERR => event.element.port_num == i32::from(queue.port),
            sys::IBV_EVENT_DEVICE_FATAL => true,
            _ => false,
        }
    }
}

/// Moves a queue pair to the error state. This fails only if the device is gone.
///
/// # Safety
/// `qp` is live.
pub(super) unsafe fn stop(qp: *mut sys::ibv_qp) {
    let mut stopped = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
    // SAFETY: the caller vouches for the queue pair.
    unsafe { api().ibv_modify_qp(qp, &mut stopped, sys::IBV_QP_STATE as _) };
}
