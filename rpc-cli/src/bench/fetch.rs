//! Long replies to short requests: the handler, and the cases that call it.

use super::echo::Echo;
use super::pattern::{Pattern, resembles};
use super::work::{Kit, Work};
use crate::units::KIB;
use anyhow::{Result, ensure};
use coverb::{Connection, Message, Op, Pool, ServerBuilder, Status};
use std::collections::VecDeque;
use std::sync::OnceLock;

/// Replies with the pattern. The request is a length and a serial, each 8 bytes, little-endian.
const FETCH: u32 = 19;
const BAD_REQUEST: u32 = 400;
pub const MAX_BYTES: usize = 16 * KIB * KIB;
/// With two long replies asked for, the server starts on one as soon as the other has left.
const BESIDE_DEPTH: u64 = 2;

pub fn register(builder: ServerBuilder) -> ServerBuilder {
    // Made by the first call, so that the other benchmarks do not wait for it.
    let longest = OnceLock::new();
    builder.register_rpc_func(FETCH, move |call| {
        let (&[len, serial], []) = call.request().as_chunks() else {
            let fault = "expected a length and a serial of 8 bytes each";
            return Err(Status::new(BAD_REQUEST, fault).into());
        };
        let [len, serial] = [len, serial].map(u64::from_le_bytes);
        if len > MAX_BYTES as u64 {
            return Err(Status::new(BAD_REQUEST, "the length must be at most 16 MiB").into());
        }
        let longest = longest.get_or_init(|| Pattern::new(&Pool::new(4 * MAX_BYTES), MAX_BYTES));
        let longest = longest.as_ref().map_err(|it| coverb::Error::unavailable(it.to_string()))?;
        call.reply(longest.shortened(len as usize).shared(serial))
    })
}

pub struct Fetch(Pattern);

impl Work for Fetch {
    type Output = Message;

    fn prepare(kit: &Kit<'_>) -> Result<Fetch> {
        let mut fetch = Fetch(kit.pattern.clone());
        let reply = fetch.start(kit.conn, 0).wait()?;
        ensure!(reply == *kit.pattern.slice(0), "the reply holds the wrong bytes");
        Ok(fetch)
    }

    fn start(&mut self, conn: &Connection, serial: u64) -> Op<Message> {
        let request = [self.0.slice(0).len() as u64, serial].map(u64::to_le_bytes);
        conn.call(FETCH, request.as_flattened())
    }

    fn finish(&mut self, serial: u64, reply: Message) -> bool {
        resembles(&reply, self.0.slice(serial), serial)
    }
}

/// Echoes on a connection that is kept busy with long replies. One thread does both, because two
/// that share a core would measure the scheduler.
pub struct Beside {
    echo: Echo,
    fetch: Fetch,
    conn: Connection,
    /// Each with its serial, the oldest first.
    fetches: VecDeque<(u64, Op<Message>)>,
}

impl Work for Beside {
    type Output = Message;

    fn prepare(kit: &Kit<'_>) -> Result<Beside> {
        let pattern = &Pattern::new(kit.pool, kit.case.beside_bytes)?;
        let (echo, mut fetch) = (Echo::prepare(kit)?, Fetch::prepare(&Kit { pattern, ..*kit })?);
        let fetches = (0..BESIDE_DEPTH).map(|it| (it, fetch.start(kit.conn, it))).collect();
        Ok(Beside { echo, fetch, conn: kit.conn.clone(), fetches })
    }

    fn start(&mut self, conn: &Connection, serial: u64) -> Op<Message> {
        self.echo.start(conn, serial)
    }

    fn finish(&mut self, serial: u64, reply: Message) -> bool {
        self.echo.finish(serial, reply)
    }

    /// Also replaces the long replies that have come, which is thus no part of an echo's latency.
    fn check(&mut self, serial: u64, ending: coverb::Result<Message>) -> coverb::Result<bool> {
        let mut is_right = self.finish(serial, ending?);
        for _ in 0..BESIDE_DEPTH {
            let Some((ended, op)) = self.fetches.pop_front_if(|(_, op)| op.has_ended()) else {
                break;
            };
            let next = ended + BESIDE_DEPTH;
            self.fetches.push_back((next, self.fetch.start(&self.conn, next)));
            is_right &= self.fetch.check(ended, op.wait())?;
        }
        Ok(is_right)
    }
}
