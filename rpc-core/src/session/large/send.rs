//! Sending a message, whole or announced.

use crate::link::Link;
use crate::memory::{Body, Busy, Hold, Raw, hold_locked_memory};
use crate::session::Session;
use crate::session::output::Step;
use crate::wire::{Access, EAGER_BYTES, Frame, Offer, Part, Serial, Size};

pub(super) struct Outgoing {
    body: Body,
    sent_bytes: usize,
    /// It is in `to_stream`.
    streaming: bool,
    /// It stays exposed until the receiver says that its reads have ended.
    offered: Option<(Serial, Option<Hold>)>,
    /// Its call has ended early.
    busy: Option<Busy>,
}

impl Outgoing {
    pub(super) fn mark_busy(&self) -> Option<Busy> {
        match (&self.body, &self.offered) {
            (Body::Span(span), Some(_)) if !span.is_pooled() => Some(span.mark_busy()),
            _ => None,
        }
    }
}

impl Session {
    /// Sends or announces `body` in the frame that `frame` makes. Without room it comes back.
    pub(in crate::session) fn send_message(
        &mut self,
        link: &mut dyn Link,
        part: Part,
        body: Body,
        frame: impl FnOnce(Size) -> Frame,
    ) -> Result<Size, Body> {
        let bytes = body.raw().len();
        if bytes <= self.peer.message_buffer_bytes {
            let sent = self.output.emit(link, frame(Size::Whole), body.raw());
            return if sent { Ok(Size::Whole) } else { Err(body) };
        }
        // An offer is costly to make, so it is made only once the announcement is sure to fit.
        if !link.has_room(Offer::BYTES) {
            return Err(body);
        }
        let mut outgoing = Outgoing {
            body,
            sent_bytes: 0,
            streaming: bytes <= EAGER_BYTES,
            offered: None,
            busy: None,
        };
        let offer = self.offer(link, &mut outgoing).map(Offer::encode);
        let payload = offer.as_ref().map_or(Raw::EMPTY, |offer| Raw::from(&offer[..]));
        let size = Size::Announced(bytes as u32);
        let sent = self.output.emit(link, frame(size), payload);
        debug_assert!(sent, "the link said that it had room");
        if outgoing.streaming {
            self.large.to_stream.push_back(part);
        }
        self.large.outgoing.insert(part, outgoing);
        Ok(size)
    }

    fn offer(&mut self, link: &mut dyn Link, outgoing: &mut Outgoing) -> Option<Offer> {
        if outgoing.streaming || !self.abilities.device_reads {
            return None;
        }
        let span = outgoing.body.to_span(&self.settings.pool).ok()?;
        let stays_registered = span.is_pooled() || matches!(outgoing.body, Body::Span(_));
        let locked = match stays_registered && self.abilities.has_windows {
            true => None,
            false => Some(hold_locked_memory(span.len())?),
        };
        self.large.last_offer.0 += 1;
        let region = self.large.last_offer;
        let keys = link.expose(region, &span, Access::READ).ok()?;
        let [only] = keys[..] else {
            self.regions.to_withdraw.push(region);
            return None;
        };
        outgoing.offered = Some((region, locked));
        Some(Offer { addr: only.from, key: only.key })
    }

    pub(in crate::session) fn on_pull(&mut self, part: Part) {
        let Some(outgoing) = self.large.outgoing.get_mut(&part) else { return };
        if outgoing.busy.is_some() {
            self.drop_outgoing(part);
            return;
        }
        if let Some((region, _)) = outgoing.offered.take() {
            self.regions.to_withdraw.push(region);
        }
        if !std::mem::replace(&mut outgoing.streaming, true) {
            self.large.to_stream.push_back(part);
        }
        self.output.note_backlog();
    }

    /// The receiver has all of the message, or will have once what is sent arrives.
    pub(in crate::session) fn message_left(&mut self, part: Part) {
        if let (true, Part::Reply(slot)) = (self.drop_outgoing(part), part) {
            self.reply_left(slot);
        }
    }

    /// Gives up a message, but leaves it readable if the peer may be reading it.
    pub(in crate::session) fn stop_streaming(&mut self, part: Part) {
        match self.large.outgoing.get_mut(&part) {
            Some(outgoing) if outgoing.offered.is_some() => outgoing.busy = outgoing.mark_busy(),
            _ => drop(self.drop_outgoing(part)),
        }
    }

    /// Forgets a message, and says whether there was one.
    pub(in crate::session) fn drop_outgoing(&mut self, part: Part) -> bool {
        let Some(outgoing) = self.large.outgoing.remove(&part) else { return false };
        if outgoing.streaming {
            self.large.to_stream.retain(|&it| it != part);
        }
        if let Some((region, _)) = outgoing.offered {
            self.regions.to_withdraw.push(region);
        }
        if let Part::Reply(_) = part {
            self.callee.unsent_bytes -= outgoing.body.raw().len();
        }
        self.output.note_backlog();
        true
    }

    pub(super) fn step_streams(&mut self, link: &mut dyn Link) -> Step {
        let Some(&part) = self.large.to_stream.front() else { return Step::Idle };
        let outgoing = self.large.outgoing.get_mut(&part).expect("only live messages stream");
        let rest = outgoing.body.raw().skip(outgoing.sent_bytes);
        let (rest_bytes, bytes) = (rest.len(), rest.front(self.abilities.chunk_bytes).len());
        if !self.output.emit(link, Frame::Data(part), rest.slice(0, bytes)) {
            return Step::Blocked;
        }
        outgoing.sent_bytes += bytes;
        self.large.to_stream.pop_front();
        if bytes == rest_bytes {
            outgoing.streaming = false;
            self.message_left(part);
        } else {
            self.large.to_stream.push_back(part);
        }
        Step::Moved
    }
}
