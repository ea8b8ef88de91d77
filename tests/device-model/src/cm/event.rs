//! Connection events, from sending through fetching to acknowledgement. One id's events keep their
//! order; nothing else is ordered.

use std::ffi::c_int;
use std::ptr;

use super::{Cm, Depths};
use crate::device::Device;
use crate::event_queue::Fetched;
use crate::fault::{Result, violation};
use crate::schedule::Task;
use crate::sys::*;

pub(super) struct Event {
    pub id: *mut rdma_cm_id,
    pub kind: rdma_cm_event_type,
    pub status: c_int,
    pub private_data: Vec<u8>,
    pub depths: Depths,
}

impl Event {
    pub fn new(id: *mut rdma_cm_id, kind: rdma_cm_event_type) -> Self {
        Self { id, kind, status: 0, private_data: Vec::new(), depths: Depths::default() }
    }
}

pub(super) struct Unacked {
    /// The id that cannot be destroyed meanwhile. For a request, that is the listener.
    holds: *mut rdma_cm_id,
    private_data: Vec<u8>,
}

impl Cm {
    pub fn deliver_event(&mut self, id: *mut rdma_cm_id) {
        let state = &mut self.ids[id];
        let event = state.in_flight.pop_front().expect("each event has one task");
        self.channels[state.channel].push(event);
    }

    pub fn ack_event(&mut self, event: *mut rdma_cm_event) -> Result {
        let Unacked { holds, mut private_data } = (self.unacked.remove(event))
            .map_err(|_| violation!(AckEvents, "{event:p} is not an unacknowledged event"))?;
        // A program that kept the pointer must not find its data still there.
        private_data.fill(0xdd);
        std::hint::black_box(&private_data);
        self.ids[holds].unacked_events -= 1;
        Ok(())
    }

    /// Hands a request's id to the program, and returns its listener.
    fn hand_over(&mut self, id: *mut rdma_cm_id) -> Option<*mut rdma_cm_id> {
        let listener = self.ids[id].listener.take()?;
        self.ids[listener].requests.retain(|&request| request != id);
        // SAFETY: the table owns both structs, and has just been indexed by them.
        unsafe { (*id).context = (*listener).context };
        Some(listener)
    }
}

impl Device {
    pub(super) fn send_event(&mut self, event: Event) {
        self.schedule.add(self.chance.event_latency(), Task::DeliverCmEvent(event.id));
        self.cm.ids[event.id].in_flight.push_back(event);
    }

    pub fn get_cm_event(
        &mut self,
        channel: *mut rdma_event_channel,
    ) -> Result<Fetched<*mut rdma_cm_event>> {
        let events = self.cm.channels.get(channel)?;
        let Some(mut event) = events.pop() else { return Ok(Fetched::Empty(events.fd())) };
        let id = event.id;
        // librdmacm changes the queue pair's state while it fetches these two.
        match event.kind {
            RDMA_CM_EVENT_CONNECT_RESPONSE => self.take_response(&mut event)?,
            RDMA_CM_EVENT_REJECTED => {
                if let Some(qp) = self.cm.public_qp(id)? {
                    self.request_qp_error(qp)?;
                }
            }
            _ => {}
        }

        let listener = self.cm.hand_over(id);
        let holds = listener.unwrap_or(id);
        self.cm.ids[holds].unacked_events += 1;
        let Event { kind, status, private_data, depths, .. } = event;
        let mut public = rdma_cm_event {
            id,
            listen_id: listener.unwrap_or(ptr::null_mut()),
            event: kind,
            status,
            ..Default::default()
        };
        public.param.conn = rdma_conn_param {
            private_data: match private_data.as_slice() {
                [] => ptr::null(),
                bytes => bytes.as_ptr().cast(),
            },
            private_data_len: private_data.len() as u8,
            responder_resources: depths.responder,
            initiator_depth: depths.initiator,
            ..Default::default()
        };
        Ok(Fetched::Event(self.cm.unacked.insert(public, Unacked { holds, private_data })))
    }
}
