//! Reads and writes of an exact length that go on with nobody waiting.

use super::inbound::ReadId;
use super::outbound::BUFFER_BYTES;
use super::state::State;
use super::{Owner, Stream};
use crate::connection::{Op, Reporter, within};
use crate::error::{Error, ErrorKind, Result, check_range};
use crate::memory::{Body, Payload};
use crate::time::Time;
use crate::wire::MAX_MESSAGE_BYTES;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

/// Reads that may be posted on one end at once, and likewise writes.
const MAX_POSTED: usize = 1024;

fn check_count(posted: usize, what: &str) -> Result<()> {
    let full = || format!("{MAX_POSTED} {what} are posted on the stream already");
    if posted < MAX_POSTED { Ok(()) } else { Err(Error::new(ErrorKind::Overloaded, full())) }
}

/// Waits for the outcome that `look` gives, and reports the count of bytes that comes with it.
async fn follow(
    owner: &Owner,
    deadline: Time,
    reporter: Reporter,
    mut look: impl FnMut(&State) -> (u64, Option<Result<()>>),
) -> Result<()> {
    let mut reported = 0;
    let outcome = within(deadline, async {
        loop {
            let news = |state: &mut State| {
                Some(look(state)).filter(|(done, outcome)| *done > reported || outcome.is_some())
            };
            let (done, outcome) = owner.0.until(news).await;
            if done > reported {
                reported = done;
                reporter.report(done);
            }
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    });
    let outcome = outcome.await.flatten();
    outcome.map_err(|error| error.with_bytes_done(reported))
}

/// Dropping it hands back the read's bytes.
struct Reading {
    owner: Arc<Owner>,
    id: Option<ReadId>,
}

impl Reading {
    fn withdraw(&mut self) -> Option<Vec<u8>> {
        let (id, end) = (self.id.take()?, &self.owner.0);
        let bytes = end.with(|state| state.inbound.withdraw(id));
        if bytes.is_none() {
            end.announce();
        }
        bytes
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.owner.0.change(|state| state.inbound.give_back(id));
        }
    }
}

/// Dropping it before the peer has the bytes aborts the stream, which would otherwise have a gap.
struct Writing {
    owner: Arc<Owner>,
    range: Range<u64>,
}

impl Writing {
    fn outcome(&self, state: &State) -> Option<Result<()>> {
        state.written_when(self.range.is_empty() || state.outbound.taken >= self.range.end)
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        if self.owner.0.with(|state| self.outcome(state).is_none()) {
            let error =
                Error::new(ErrorKind::Cancelled, "a posted write was cancelled or too late");
            self.owner.0.change(|state| state.abort_for(&error));
        }
    }
}

/// Puts `body` behind what has been written, and says where it lies in the stream.
fn enqueue(state: &mut State, body: Body) -> Result<Range<u64>> {
    state.check_writable()?;
    check_count(state.outbound.segments(), "writes")?;
    let start = state.outbound.written;
    state.outbound.post(body);
    Ok(start..state.outbound.written)
}

impl Stream {
    /// Reads exactly `len` bytes, at most 2 GiB, after the reads that were posted before. Up to
    /// 1,024 can be posted at once.
    ///
    /// If the stream ends first, it fails with [`ErrorKind::UnexpectedEof`]. A read that fails or is
    /// cancelled leaves its bytes for the next one, unless a later read has gone past them.
    pub fn post_read(&self, len: usize) -> Op<Vec<u8>> {
        let posted = self.end().with(|state| {
            check_range("a posted read's length", len, 0..=MAX_MESSAGE_BYTES)?;
            check_count(state.inbound.posted_reads(), "reads").map(|()| state.inbound.post(len))
        });
        let id = match posted {
            Ok(id) => id,
            Err(error) => return Op::ready(Err(error)),
        };
        let look = move |state: &State| {
            let filled = state.inbound.filled(id);
            let short = |()| {
                let fault = format!("the stream ended after {filled} of {len} bytes");
                Err(Error::new(ErrorKind::UnexpectedEof, fault))
            };
            let ending = || state.read_ending().map(|ending| ending.and_then(short));
            (filled as u64, if filled == len { Some(Ok(())) } else { ending() })
        };
        let mut reading = Reading { owner: self.owner.clone(), id: Some(id) };
        let deadline = self.conn.deadline();
        Op::reporting(|reporter| async move {
            let outcome = follow(&reading.owner, deadline, reporter, look).await;
            // It may have filled up just as its time ran out.
            reading.withdraw().ok_or_else(|| outcome.expect_err("only a full read succeeds"))
        })
    }

    /// Writes all of `bytes`, after what was written or posted before. Up to 1,024 writes can be
    /// posted at once. The operation ends, with their count, when the peer's end has the bytes.
    ///
    /// A write that is cancelled or passes its deadline aborts the stream.
    pub fn post_write<'a>(&self, bytes: impl Into<Payload<'a>>) -> Op<usize> {
        let body = bytes.into().into_owned().into_body(self.conn.pool());
        let writing = match body.and_then(|body| self.end().with(|state| enqueue(state, body))) {
            Ok(range) => Writing { owner: self.owner.clone(), range },
            Err(error) => return Op::ready(Err(error)),
        };
        let deadline = self.conn.deadline();
        Op::reporting(|reporter| async move {
            let Range { start, end } = writing.range;
            let look = |state: &State| {
                (state.outbound.taken.clamp(start, end) - start, writing.outcome(state))
            };
            let outcome = follow(&writing.owner, deadline, reporter, look).await;
            outcome.map(|()| (end - start) as usize).map_err(|error| error.having_run(true))
        })
    }

    /// Takes all of `bytes` or none. The operation ends when they fit the send buffer, and they
    /// leave even if it is dropped.
    #[doc(hidden)]
    pub fn write_whole(&self, bytes: &[u8]) -> Op<()> {
        let written = self.end().with(|state| {
            match bytes.len() <= state.outbound.room() {
                true => state.write(&[IoSlice::new(bytes)]).transpose().map(drop)?,
                false => enqueue(state, Body::Bytes(bytes.to_vec().into())).map(drop)?,
            }
            Ok(state.outbound.written)
        });
        match written {
            Ok(end) => {
                self.until(move |it| it.written_when(it.outbound.sent + BUFFER_BYTES as u64 >= end))
            }
            Err(error) => Op::ready(Err(error)),
        }
    }
}
