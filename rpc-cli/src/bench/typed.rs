//! Echoes through a typed service: the service, and the cases that call it.

use super::pattern::{Pattern, resembles};
use super::work::{Kit, Work};
use anyhow::{Result, ensure};
use coverb::{Connection, Op, ServerBuilder, SharedBuffer};

#[coverb::service]
trait Mirror {
    fn bytes(&self, bytes: SharedBuffer) -> SharedBuffer {
        bytes
    }

    fn floats(&self, floats: Vec<f32>) -> Vec<f32> {
        floats
    }
}

impl Mirror for () {}

pub fn register(builder: ServerBuilder) -> ServerBuilder {
    builder.register_service(().into_service())
}

pub struct Bytes {
    mirror: MirrorClient,
    pattern: Pattern,
}

impl Work for Bytes {
    type Output = SharedBuffer;

    fn prepare(kit: &Kit<'_>) -> Result<Bytes> {
        let mirror = MirrorClient::new(kit.conn.clone());
        let mut bytes = Bytes { mirror, pattern: kit.pattern.clone() };
        let reply = bytes.start(kit.conn, 0).wait()?;
        ensure!(*reply == *kit.pattern.slice(0), "the reply differs from the request");
        Ok(bytes)
    }

    fn start(&mut self, _: &Connection, serial: u64) -> Op<SharedBuffer> {
        self.mirror.bytes(self.pattern.shared(serial))
    }

    fn finish(&mut self, serial: u64, reply: SharedBuffer) -> bool {
        resembles(&reply, self.pattern.slice(serial), serial)
    }
}

/// The first number of each list is its call's serial, so that a stale reply is wrong.
pub struct Floats {
    mirror: MirrorClient,
    numbers: Vec<f32>,
    /// Replies, which are sent again so that copying `numbers` is no part of a call.
    spare: Vec<Vec<f32>>,
}

impl Work for Floats {
    type Output = Vec<f32>;

    fn prepare(kit: &Kit<'_>) -> Result<Floats> {
        let count = kit.case.size_bytes / size_of::<f32>();
        // Square roots use all of a float's bits, so that no codec can shorten them.
        let numbers = Vec::from_iter((0..count).map(|it| (it as f32).sqrt()));
        let mirror = MirrorClient::new(kit.conn.clone());
        let mut floats = Floats { mirror, numbers, spare: Vec::new() };
        let reply = floats.start(kit.conn, 0).wait()?;
        ensure!(reply == floats.numbers, "the reply differs from the request");
        Ok(floats)
    }

    fn start(&mut self, _: &Connection, serial: u64) -> Op<Vec<f32>> {
        let mut request = self.spare.pop().unwrap_or_else(|| self.numbers.clone());
        if let Some(first) = request.first_mut() {
            *first = f32::from(serial as u16);
        }
        self.mirror.floats(request)
    }

    fn finish(&mut self, serial: u64, reply: Vec<f32>) -> bool {
        let len = self.numbers.len();
        let expected = |at| if at == 0 { f32::from(serial as u16) } else { self.numbers[at] };
        let is_same = |at: usize| reply[at] == expected(at);
        let is_right = reply.len() == len
            && (len == 0 || [0, serial as usize % len, len - 1].into_iter().all(is_same));
        self.spare.extend(is_right.then_some(reply));
        is_right
    }
}
