//! Completion queues and their channels. Arming is one-shot and fires for new entries only.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};

use crate::device::Device;
use crate::event_queue::{EventQueue, Fetched};
use crate::fault::{Result, ensure, require};
use crate::qp::Slot;
use crate::schedule::Task;
use crate::sys::*;

pub(crate) struct CompChannel {
    pub context: *mut ibv_context,
    events: EventQueue<*mut ibv_cq>,
}

/// Which kinds of arming an entry fires.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Urgency {
    Silent,
    Normal,
    Solicited,
}

pub(crate) struct Completion {
    pub wc: ibv_wc,
    /// What polling this entry frees. Nothing, once the queue pair is gone.
    pub frees: Option<(*mut ibv_qp, Slot)>,
}

pub(crate) struct Cq {
    pub context: *mut ibv_context,
    user_context: *mut c_void,
    channel: Option<*mut ibv_comp_channel>,
    capacity: usize,
    entries: VecDeque<Completion>,
    /// The least urgency that raises an event.
    armed: Option<Urgency>,
    unacked_events: u32,
}

impl Cq {
    /// Erases a destroyed queue pair's entries, or leaves them to be polled.
    pub fn forget(&mut self, qp: *mut ibv_qp, erase: bool) {
        self.entries.retain_mut(|entry| {
            let orphaned = entry.frees.take_if(|(owner, _)| *owner == qp).is_some();
            !(orphaned && erase)
        });
    }
}

impl Device {
    pub fn create_comp_channel(
        &mut self,
        context: *mut ibv_context,
    ) -> Result<*mut ibv_comp_channel> {
        self.contexts.open.get(context)?;
        let events = EventQueue::new()?;
        let public = ibv_comp_channel { context, fd: events.fd(), refcnt: 0 };
        Ok(self.comp_channels.insert(public, CompChannel { context, events }))
    }

    pub fn destroy_comp_channel(&mut self, channel: *mut ibv_comp_channel) -> Result {
        let in_use = self.cqs.values().any(|cq| cq.channel == Some(channel));
        require!(!in_use, DestroyOrder, "destroyed a completion channel before its queue");
        self.comp_channels.remove(channel).map(drop)
    }

    pub fn create_cq(
        &mut self,
        context: *mut ibv_context,
        cqe: c_int,
        user_context: *mut c_void,
        channel: *mut ibv_comp_channel,
    ) -> Result<*mut ibv_cq> {
        self.contexts.open.get(context)?;
        ensure((1..=self.profile.max_cq_entries as c_int).contains(&cqe), libc::EINVAL)?;
        if !channel.is_null() {
            let same = self.comp_channels.get(channel)?.context == context;
            require!(same, SameContext, "a completion queue and its channel differ");
        }
        let public =
            ibv_cq { context, channel, cq_context: user_context, cqe, ..Default::default() };
        let cq = Cq {
            context,
            user_context,
            channel: (!channel.is_null()).then_some(channel),
            capacity: cqe as usize,
            entries: VecDeque::new(),
            armed: None,
            unacked_events: 0,
        };
        Ok(self.cqs.insert(public, cq))
    }

    pub fn destroy_cq(&mut self, cq: *mut ibv_cq) -> Result {
        let unacked = self.cqs.get(cq)?.unacked_events;
        require!(unacked == 0, AckEvents, "ibv_destroy_cq would wait for {unacked} events");
        let in_use = self.qps.values().any(|qp| qp.send_cq == cq || qp.recv_cq == cq);
        require!(!in_use, DestroyOrder, "destroyed a completion queue before its queue pair");
        self.schedule.cancel(|task| task == Task::EmptyCqEvent(cq));
        if let Some(channel) = self.cqs.remove(cq)?.channel {
            self.comp_channels[channel].events.extract(|&source| source == cq);
        }
        Ok(())
    }

    pub fn arm_cq(&mut self, cq: *mut ibv_cq, least: Urgency) -> Result {
        let armed = &mut self.cqs.get(cq)?.armed;
        if *armed != Some(Urgency::Normal) {
            *armed = Some(least);
        }
        if self.chance.one_in(16) {
            self.schedule.add(self.chance.latency(), Task::EmptyCqEvent(cq));
        }
        Ok(())
    }

    /// Raises an event if the queue is armed, and disarms it.
    pub fn raise_cq_event(&mut self, cq: *mut ibv_cq) {
        let state = &mut self.cqs[cq];
        if let (Some(_), Some(channel)) = (state.armed.take(), state.channel) {
            self.comp_channels[channel].events.push(cq);
        }
    }

    pub fn get_cq_event(
        &mut self,
        channel: *mut ibv_comp_channel,
    ) -> Result<Fetched<(*mut ibv_cq, *mut c_void)>> {
        let events = &mut self.comp_channels.get(channel)?.events;
        let Some(cq) = events.pop() else { return Ok(Fetched::Empty(events.fd())) };
        let state = &mut self.cqs[cq];
        state.unacked_events += 1;
        Ok(Fetched::Event((cq, state.user_context)))
    }

    pub fn ack_cq_events(&mut self, cq: *mut ibv_cq, count: u32) -> Result {
        let unacked = &mut self.cqs.get(cq)?.unacked_events;
        require!(count <= *unacked, AckEvents, "acknowledged {count} of {unacked} events");
        *unacked -= count;
        Ok(())
    }

    pub fn push_completion(
        &mut self,
        cq: *mut ibv_cq,
        completion: Completion,
        urgency: Urgency,
    ) -> Result {
        let state = &mut self.cqs[cq];
        let capacity = state.capacity;
        require!(state.entries.len() < capacity, CqRoom, "overran a queue of {capacity} entries");
        state.entries.push_back(completion);
        if state.armed.is_some_and(|least| urgency >= least) {
            self.raise_cq_event(cq);
        }
        Ok(())
    }

    /// Takes the oldest entry, and frees the slots and buffers that it stands for.
    pub fn pop_completion(&mut self, cq: *mut ibv_cq) -> Result<Option<ibv_wc>> {
        let Some(entry) = self.cqs.get(cq)?.entries.pop_front() else { return Ok(None) };
        if let Some((qp, slot)) = entry.frees {
            self.retire_through(qp, slot)?;
        }
        Ok(Some(entry.wc))
    }
}
