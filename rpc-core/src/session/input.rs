//! Splits input into frames and routes each to the part of the session that owns it.

use super::Session;
use super::lifecycle::Phase;
use crate::error::CloseReason;
use crate::link::Sink;
use crate::memory::Raw;
use crate::time::Timeout;
use crate::wire::{
    Failure, Frame, HEADER_BYTES, MESSAGE_BUFFER_BYTES, Malformed, Ping, Probe, Serial,
};

impl Session {
    /// The largest payload that `frame` may have.
    fn payload_limit(&self, frame: &Frame) -> usize {
        match frame {
            _ if self.phase == Phase::Handshake => *MESSAGE_BUFFER_BYTES.start(),
            Frame::Data(_) | Frame::Write { .. } | Frame::ReadData | Frame::StreamData(_) => {
                self.abilities.payload_bytes
            }
            _ => self.own.message_buffer_bytes,
        }
    }

    /// Takes the frames of small calls at the start of `bytes`, and returns the rest. It does what
    /// [`Session::take_frames`] would, with little enough in view to stay in registers.
    #[inline(always)]
    fn take_plain_frames<'a>(&mut self, bytes: Raw<'a>) -> Result<Raw<'a>, Malformed> {
        if self.phase != Phase::Open {
            return Ok(bytes);
        }
        let (mut rest, mut arrived) = (bytes, None);
        while let Some(head) = rest.first()
            && let Some((frame, payload_bytes)) = Frame::decode_plain(&head)
            && payload_bytes <= self.own.message_buffer_bytes.min(rest.len() - HEADER_BYTES)
        {
            let payload = rest.slice(HEADER_BYTES, payload_bytes);
            match frame {
                Frame::Request { slot, kind, size, time_left } => {
                    let deadline = self.clock.shared_deadline(time_left, &mut arrived);
                    self.on_request(slot, kind, size, deadline, payload)?
                }
                Frame::Reply { slot, verdict, size, code } => {
                    self.on_reply(slot, verdict, size, code, payload)?
                }
                _ => break,
            }
            self.active = true;
            rest = rest.skip(HEADER_BYTES + payload_bytes);
        }
        self.output.bytes_received += (bytes.len() - rest.len()) as u64;
        Ok(rest)
    }

    /// Takes the whole frames at the start of `rest`, and returns how many bytes are left.
    #[inline(never)]
    fn take_frames(&mut self, mut rest: Raw<'_>) -> Result<usize, CloseReason> {
        while self.phase < Phase::Parting || self.parts_in_peace() {
            let Some(head) = rest.first() else { return Ok(rest.len()) };
            let (frame, payload_bytes) = Frame::decode(&head)?;
            let limit = self.payload_limit(&frame);
            if payload_bytes > limit {
                let fault = format!("a frame claims {payload_bytes} bytes; the limit is {limit}");
                return Err(Malformed(fault).into());
            }
            if rest.len() - HEADER_BYTES < payload_bytes {
                return Ok(rest.len());
            }
            self.on_frame(frame, rest.slice(HEADER_BYTES, payload_bytes))?;
            self.output.bytes_received += (HEADER_BYTES + payload_bytes) as u64;
            rest = rest.skip(HEADER_BYTES + payload_bytes);
        }
        Ok(0)
    }

    fn on_frame(&mut self, frame: Frame, payload: Raw<'_>) -> Result<(), CloseReason> {
        self.active |= !matches!(frame, Frame::Ping(Ping { probe: Probe::None, .. }));
        match frame {
            Frame::Goodbye(farewell) => self.on_goodbye(farewell, &payload.to_vec()),
            // Its sender has been told that it arrived.
            Frame::Immediate { value, writes: 0 }
                if self.phase == Phase::Parting && self.abilities.flush_delivers =>
            {
                self.on_immediate(Some(value))?
            }
            _ if self.phase == Phase::Parting => {}
            _ if self.phase == Phase::Handshake => self.on_handshake(frame, &payload.to_vec())?,
            Frame::Ping(ping) => self.on_ping(ping),
            Frame::Request { slot, kind, size, time_left } => {
                let timeout = if kind.one_way { Timeout::NONE } else { time_left };
                self.on_request(slot, kind, size, self.clock.deadline(timeout), payload)?
            }
            Frame::Reply { slot, verdict, size, code } => {
                self.on_reply(slot, verdict, size, code, payload)?
            }
            Frame::Cancel(slot) => self.on_cancel(slot),
            Frame::Accepted(slot) => self.on_accepted(slot)?,
            Frame::Deadline(slot, time_left) => self.on_deadline(slot, time_left),
            Frame::Pull(part) => self.on_pull(part),
            Frame::Data(part) => self.on_data(part, payload)?,
            Frame::Taken(part) => self.message_left(part),
            Frame::Write { region, addr } => self.serve_write(region, addr, payload)?,
            Frame::Read { region, addr, bytes } => self.serve_read(region, addr, bytes as usize)?,
            Frame::Atomic { region, addr } => self.serve_atomic(region, addr, payload)?,
            Frame::Written { frames } => self.on_written(frames)?,
            Frame::ReadData => self.on_read_data(payload)?,
            Frame::OldValue(value) => self.on_old_value(value)?,
            Frame::Denied(why) => self.on_denied(why)?,
            Frame::Immediate { value, writes } => self.serve_immediate(value, writes)?,
            Frame::ImmediatesDone(count) => self.on_immediates_done(count)?,
            Frame::Revoke(region) => self.on_revoke(region)?,
            Frame::Revoked(region) => self.on_revoked(region),
            Frame::Key(region, key) => self.peer_regions.add_key(region, key)?,
            Frame::StreamOpen(key, id) => self.on_stream_open(key, id)?,
            // A stream that is gone has told its peer, whose frames may still be on their way.
            Frame::StreamData(key) => {
                self.stream(key, |it| it.on_data(payload)).unwrap_or(Ok(()))?
            }
            Frame::StreamReport(key, report) => {
                self.stream(key, |it| it.on_report(report)).unwrap_or(Ok(()))?
            }
            Frame::StreamAbort(key, verdict, code) => {
                self.stream(key, |it| {
                    it.on_abort(Failure::received(verdict, code, &payload.to_vec()))
                });
            }
            Frame::Hello | Frame::Challenge | Frame::Proof | Frame::Welcome => {
                return Err(Malformed(format!("{frame:?} came after the handshake")).into());
            }
        }
        Ok(())
    }
}

impl Sink for Session {
    #[inline(always)]
    fn frames(&mut self, bytes: Raw<'_>) -> Result<usize, CloseReason> {
        self.life.heard = true;
        let rest = self.take_plain_frames(bytes)?;
        let unread = if rest.len() == 0 { 0 } else { self.take_frames(rest)? };
        Ok(bytes.len() - unread)
    }

    fn completed(&mut self, value: u64) {
        (self.active, self.life.progressed) = (true, true);
        self.on_completion(value);
    }

    fn immediate(&mut self, value: u32) -> Result<(), CloseReason> {
        self.life.heard = true;
        if self.phase == Phase::Handshake {
            return Err(Malformed::new("an immediate is out of place in the handshake").into());
        }
        self.active = true;
        Ok(self.on_immediate(Some(value))?)
    }

    fn withdrawn(&mut self, region: Serial) {
        self.active = true;
        self.on_withdrawn(region);
    }
}
