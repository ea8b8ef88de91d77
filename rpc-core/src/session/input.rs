//! Splits input into frames and routes each to the part of the session that owns it.

use super::Session;
use super::lifecycle::Phase;
use crate::error::CloseReason;
use crate::link::Sink;
use crate::memory::Raw;
use crate::wire::{Frame, HEADER_BYTES, Head, MESSAGE_BUFFER_BYTES, Malformed, Serial};

impl Session {
    /// The largest payload that `frame` may have.
    #[inline(always)]
    fn payload_limit(&self, frame: &Frame) -> usize {
        match frame {
            _ if self.phase == Phase::Handshake => *MESSAGE_BUFFER_BYTES.start(),
            Frame::Data(_) | Frame::Write { .. } | Frame::ReadData => self.abilities.payload_bytes,
            _ => self.own.message_buffer_bytes,
        }
    }

    #[inline(always)]
    fn on_frame(
        &mut self,
        (frame, head): (Frame, &Head),
        payload: Raw<'_>,
    ) -> Result<(), CloseReason> {
        let is_open = matches!(self.phase, Phase::Open | Phase::Draining);
        match frame {
            Frame::Request { slot, kind, size, time_left } if is_open => {
                self.on_request(slot, kind, size, time_left, payload)?
            }
            Frame::Reply { slot, verdict, size, code } if is_open => {
                self.on_reply(slot, verdict, size, code, payload)?
            }
            Frame::Ping if is_open => return Ok(()),
            _ => self.on_other_frame(head, payload)?,
        }
        self.active = true;
        Ok(())
    }

    /// It decodes the header again, so that the frames of calls can stay in registers.
    #[inline(never)]
    fn on_other_frame(&mut self, head: &Head, payload: Raw<'_>) -> Result<(), CloseReason> {
        let (frame, _) = Frame::decode(head)?;
        match frame {
            Frame::Goodbye(farewell) => self.on_goodbye(farewell, &payload.to_vec()),
            _ if self.phase == Phase::Parting => {}
            _ if self.phase == Phase::Handshake => self.on_handshake(frame, &payload.to_vec())?,
            Frame::Request { .. } | Frame::Reply { .. } | Frame::Ping => {
                unreachable!("the caller takes these")
            }
            Frame::Cancel(slot) => self.on_cancel(slot),
            Frame::Pull(part) => self.on_pull(part),
            Frame::Data(part) => self.on_data(part, payload)?,
            Frame::Taken(part) => self.message_left(part),
            Frame::Write { region, addr } => self.serve_write(region, addr, payload)?,
            Frame::Read { region, addr, bytes } => self.serve_read(region, addr, bytes as usize)?,
            Frame::Atomic { region, addr } => self.serve_atomic(region, addr, payload)?,
            Frame::Written { frames } => self.on_written(frames)?,
            Frame::ReadData => self.on_read_data(payload)?,
            Frame::OldValue(value) => self.on_old_value(value)?,
            Frame::Immediate(value) => self.on_immediate(value)?,
            Frame::ImmediatesDone(count) => self.on_immediates_done(count)?,
            Frame::Revoke(region) => self.on_revoke(region)?,
            Frame::Revoked(region) => self.on_revoked(region),
            Frame::Hello | Frame::Challenge | Frame::Proof | Frame::Welcome => {
                return Err(Malformed(format!("{frame:?} came after the handshake")).into());
            }
        }
        Ok(())
    }
}

impl Sink for Session {
    fn frames(&mut self, bytes: Raw<'_>) -> Result<usize, CloseReason> {
        self.life.heard = true;
        let mut rest = bytes;
        while self.phase < Phase::Parting || self.parts_in_peace() {
            let Some(head) = rest.first() else { return Ok(bytes.len() - rest.len()) };
            let (frame, payload_bytes) = Frame::decode(&head)?;
            let limit = self.payload_limit(&frame);
            if payload_bytes > limit {
                let fault = format!("a frame claims {payload_bytes} bytes; the limit is {limit}");
                return Err(Malformed(fault).into());
            }
            if rest.len() - HEADER_BYTES < payload_bytes {
                return Ok(bytes.len() - rest.len());
            }
            self.on_frame((frame, &head), rest.slice(HEADER_BYTES, payload_bytes))?;
            self.output.bytes_received += (HEADER_BYTES + payload_bytes) as u64;
            rest = rest.skip(HEADER_BYTES + payload_bytes);
        }
        Ok(bytes.len())
    }

    fn completed(&mut self, value: u64) {
        self.active = true;
        self.on_completion(value);
    }

    fn immediate(&mut self, value: u32) -> Result<(), CloseReason> {
        self.life.heard = true;
        if self.has_ended() {
            return Ok(());
        }
        self.active = true;
        self.on_other_frame(&Frame::Immediate(value).encode(0), Raw::EMPTY)
    }

    fn withdrawn(&mut self, region: Serial) {
        self.active = true;
        self.on_withdrawn(region);
    }
}
