//! The calls whose request is the pattern: echoes, and the call that fails.

use super::case::Operation;
use super::handlers::STATUS_CODE;
use super::pattern::{Pattern, resembles};
use super::work::{Kit, Work};
use crate::units::KIB;
use anyhow::{Result, ensure};
use coverb::{Channel, Connection, Message, Op, Payload};

pub struct Echo {
    rpc: u32,
    pattern: Pattern,
}

impl Echo {
    fn new(kit: &Kit<'_>) -> Echo {
        let rpc = kit.case.operation.rpc().expect("this case sends the pattern");
        Echo { rpc, pattern: kit.pattern.clone() }
    }

    #[inline(always)]
    fn send(&self, serial: u64, call: impl Fn(u32, Payload<'_>) -> Op<Message>) -> Op<Message> {
        match self.pattern.slice(serial) {
            // One frame is copied to the transport either way, and a slice needs no counting.
            request if request.len() <= 8 * KIB => call(self.rpc, request.into()),
            _ => call(self.rpc, self.pattern.shared(serial).into()),
        }
    }
}

/// Makes the first call of `work`, and compares every byte of the reply.
fn echoes<W: Work<Output = Message>>(mut work: W, kit: &Kit<'_>) -> Result<W> {
    let reply = work.start(kit.conn, 0).wait()?;
    ensure!(reply == *kit.pattern.slice(0), "the reply differs from the request");
    Ok(work)
}

impl Work for Echo {
    type Output = Message;

    fn prepare(kit: &Kit<'_>) -> Result<Echo> {
        echoes(Echo::new(kit), kit)
    }

    #[inline(always)]
    fn start(&mut self, conn: &Connection, serial: u64) -> Op<Message> {
        self.send(
            serial,
            #[inline(always)]
            |rpc, request| conn.call(rpc, request),
        )
    }

    #[inline]
    fn finish(&mut self, serial: u64, reply: Message) -> bool {
        resembles(&reply, self.pattern.slice(serial), serial)
    }
}

pub struct ChannelEcho {
    channel: Channel,
    is_keyed: bool,
    echo: Echo,
}

impl Work for ChannelEcho {
    type Output = Message;

    fn prepare(kit: &Kit<'_>) -> Result<ChannelEcho> {
        let channel = kit.channel.expect("this case has channels").clone();
        let is_keyed = kit.case.operation == Operation::Keyed;
        echoes(ChannelEcho { channel, is_keyed, echo: Echo::new(kit) }, kit)
    }

    #[inline]
    fn start(&mut self, _: &Connection, serial: u64) -> Op<Message> {
        self.echo.send(serial, |rpc, request| match self.is_keyed {
            true => self.channel.with_key(serial.to_le_bytes()).call(rpc, request),
            false => self.channel.call(rpc, request),
        })
    }

    #[inline]
    fn finish(&mut self, serial: u64, reply: Message) -> bool {
        self.echo.finish(serial, reply)
    }
}

/// A call that ends well if it fails with the handler's `Status`.
pub struct Failure(Echo);

impl Work for Failure {
    type Output = Message;

    fn prepare(kit: &Kit<'_>) -> Result<Failure> {
        let mut failure = Failure(Echo::new(kit));
        let ending = failure.start(kit.conn, 0).wait();
        ensure!(failure.check(0, ending)?, "the call did not fail");
        Ok(failure)
    }

    #[inline]
    fn start(&mut self, conn: &Connection, serial: u64) -> Op<Message> {
        self.0.start(conn, serial)
    }

    fn finish(&mut self, _: u64, _: Message) -> bool {
        false
    }

    #[inline]
    fn check(&mut self, serial: u64, ending: coverb::Result<Message>) -> coverb::Result<bool> {
        match ending {
            Err(error) if error.status().is_some_and(|it| it.code() == STATUS_CODE) => Ok(true),
            other => other.map(|reply| self.finish(serial, reply)),
        }
    }
}
