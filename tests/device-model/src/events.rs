//! Asynchronous events, which the connection manager's context reports.

use crate::device::Device;
use crate::event_queue::{EventQueue, Fetched};
use crate::fault::{Result, require};
use crate::sys::*;

/// An event's type, and its queue pair or completion queue unless it is about the port or the
/// device. The two share their place in an event.
pub(crate) type Event = (ibv_event_type, Option<*mut ibv_qp>);

pub(crate) struct Events {
    pub waiting: EventQueue<Event>,
    unacked: Vec<Event>,
}

impl Events {
    pub fn new() -> Self {
        Self { waiting: EventQueue::new().expect("a descriptor is free"), unacked: Vec::new() }
    }

    pub fn fetch(&mut self) -> Fetched<Event> {
        match self.waiting.pop() {
            Some(event) => Fetched::Event(*self.unacked.push_mut(event)),
            None => Fetched::Empty(self.waiting.fd()),
        }
    }

    pub fn ack(&mut self, event: Event) -> Result {
        let at = self.unacked.iter().position(|&it| it == event);
        require!(at.is_some(), AckEvents, "acknowledged an event that was not fetched");
        self.unacked.remove(at.unwrap_or_default());
        Ok(())
    }

    /// Whether destroying `qp` must wait for an acknowledgement.
    pub fn hold(&self, qp: *mut ibv_qp) -> bool {
        self.unacked.iter().any(|event| event.1 == Some(qp))
    }
}

impl Device {
    /// Reports an event, which by itself stops nothing. One that concerns a queue pair or a
    /// completion queue is reported for the newest queue pair, or for its queue.
    pub fn raise(&mut self, kind: ibv_event_type) {
        let object = self.newest_qp.filter(|_| names_a_queue(kind)).map(|qp| match kind {
            IBV_EVENT_CQ_ERR => self.qps[qp].recv_cq.cast(),
            _ => qp,
        });
        self.events.waiting.push((kind, object));
    }
}

pub(crate) fn names_a_queue(kind: ibv_event_type) -> bool {
    (IBV_EVENT_CQ_ERR..=IBV_EVENT_PATH_MIG_ERR).contains(&kind)
}
