//! How each operation is started and how its result is checked.

use super::case::Case;
use super::pattern::{Pattern, resembles, spoil};
use crate::service::{MEMCPY, REGISTER, SLEEP};
use anyhow::{Context, Result, ensure};
use coverb::{
    Buffer, Channel, Connection, Message, Op, Pool, RemoteAddr, RemoteRegion, SharedBuffer,
};

/// What one thread or task has for its work on one connection.
pub struct Kit<'a> {
    pub conn: &'a Connection,
    /// Stands in for `conn` in the cases that measure channels.
    pub channel: Option<&'a Channel>,
    pub pattern: &'a Pattern,
    pub pool: &'a Pool,
    pub thread: usize,
    pub case: Case,
    /// The most operations that it will have in flight there.
    pub depth: usize,
}

/// One thread's operations on one connection. They are numbered from 0 and finish in order.
pub trait Work: Sized + Send + 'static {
    type Output: Send + 'static;

    /// Sets up, with one operation whose every byte is checked.
    fn prepare(kit: &Kit<'_>) -> Result<Self>;

    fn start(&mut self, conn: &Connection, serial: u64) -> Op<Self::Output>;

    /// Whether `output` is right.
    fn finish(&mut self, serial: u64, output: Self::Output) -> bool;

    /// Whether an operation ended as it should. An error is one that the work did not expect.
    #[inline]
    fn check(&mut self, serial: u64, ending: coverb::Result<Self::Output>) -> coverb::Result<bool> {
        ending.map(|output| self.finish(serial, output))
    }
}

impl Kit<'_> {
    fn region(&self) -> Result<RemoteRegion> {
        let reply = self.conn.call(REGISTER, &[]).wait().context("RPC 1")?;
        RemoteRegion::from_bytes(&reply).context("the reply to RPC 1")
    }

    fn buffer(&self) -> Result<Buffer> {
        Ok(self.pool.try_alloc(self.pattern.slice(0).len())?)
    }

    fn expect_pattern(&self, at: RemoteAddr) -> Result<()> {
        let found = self.conn.read(self.buffer()?, at).wait()?;
        ensure!(*found == *self.pattern.slice(0), "the server's region holds the wrong bytes");
        Ok(())
    }

    /// Writes the pattern to the start of the connection's region, and reads it back.
    fn filled_region(&self) -> Result<RemoteRegion> {
        let region = self.region()?;
        self.conn.write(self.pattern.shared(0), region.at(0)).wait()?;
        self.expect_pattern(region.at(0)).map(|()| region)
    }
}

pub struct Memcpy {
    request: [[u8; 8]; 2],
}

impl Work for Memcpy {
    type Output = Message;

    fn prepare(kit: &Kit<'_>) -> Result<Memcpy> {
        let (region, len) = (kit.filled_region()?, kit.pattern.slice(0).len());
        let mut memcpy = Memcpy { request: [0, len as u64].map(u64::to_le_bytes) };
        memcpy.start(kit.conn, 0).wait()?;
        kit.expect_pattern(region.at(len)).map(|()| memcpy)
    }

    #[inline]
    fn start(&mut self, conn: &Connection, _: u64) -> Op<Message> {
        conn.call(MEMCPY, self.request.as_flattened())
    }

    #[inline]
    fn finish(&mut self, _: u64, reply: Message) -> bool {
        reply.is_empty()
    }
}

pub struct Sleep;

impl Work for Sleep {
    type Output = Message;

    fn prepare(kit: &Kit<'_>) -> Result<Sleep> {
        ensure!(Sleep.start(kit.conn, 0).wait()?.is_empty(), "the reply is not empty");
        Ok(Sleep)
    }

    #[inline]
    fn start(&mut self, conn: &Connection, _: u64) -> Op<Message> {
        conn.call(SLEEP, &[])
    }

    #[inline]
    fn finish(&mut self, _: u64, reply: Message) -> bool {
        reply.is_empty()
    }
}

pub struct Write<const IMMEDIATE: bool> {
    source: SharedBuffer,
    /// Handles to the source that writes gave back. Using them again saves counting references.
    spare: Vec<SharedBuffer>,
    to: RemoteAddr,
}

impl<const IMMEDIATE: bool> Work for Write<IMMEDIATE> {
    type Output = SharedBuffer;

    fn prepare(kit: &Kit<'_>) -> Result<Self> {
        let (source, to) = (kit.pattern.shared(0), kit.region()?.at(0));
        // An earlier case may have left the pattern there.
        kit.conn.write(kit.buffer()?, to).wait()?;
        let mut write = Write { spare: Vec::with_capacity(kit.depth), source, to };
        write.start(kit.conn, 0).wait()?;
        kit.expect_pattern(to).map(|()| write)
    }

    #[inline]
    fn start(&mut self, conn: &Connection, serial: u64) -> Op<SharedBuffer> {
        let source = self.spare.pop().unwrap_or_else(|| self.source.clone());
        match IMMEDIATE {
            true => conn.write_with_imm(source, self.to, serial as u32),
            false => conn.write(source, self.to),
        }
    }

    #[inline]
    fn finish(&mut self, _: u64, source: SharedBuffer) -> bool {
        self.spare.push(source);
        true
    }
}

pub struct Read {
    expected: SharedBuffer,
    spare: Vec<Buffer>,
    pool: Pool,
    from: RemoteAddr,
}

impl Work for Read {
    type Output = Buffer;

    fn prepare(kit: &Kit<'_>) -> Result<Read> {
        let from = kit.filled_region()?.at(0);
        let spare = (0..kit.depth).map(|_| kit.buffer()).collect::<Result<_>>()?;
        Ok(Read { expected: kit.pattern.shared(0), spare, pool: kit.pool.clone(), from })
    }

    #[inline]
    fn start(&mut self, conn: &Connection, serial: u64) -> Op<Buffer> {
        // Only a read that failed keeps its buffer.
        match self.spare.pop().map_or_else(|| self.pool.try_alloc(self.expected.len()), Ok) {
            Ok(mut buffer) => {
                spoil(&mut buffer, serial);
                conn.read(buffer, self.from)
            }
            Err(error) => Op::ready(Err(error)),
        }
    }

    #[inline]
    fn finish(&mut self, serial: u64, buffer: Buffer) -> bool {
        let right = resembles(&buffer, &self.expected, serial);
        self.spare.push(buffer);
        right
    }
}

/// Counts a word up by fetch-add or, with `SWAP`, by compare-swap. Each thread has its own word, so
/// it knows every old value.
pub struct Atomic<const SWAP: bool> {
    word: RemoteAddr,
}

impl<const SWAP: bool> Work for Atomic<SWAP> {
    type Output = u64;

    fn prepare(kit: &Kit<'_>) -> Result<Self> {
        let mut atomic = Atomic { word: kit.region()?.at(kit.thread * 64) };
        // One more makes it 0, which is what the first numbered operation must find.
        kit.conn.write(kit.conn.buffer_from(&u64::MAX.to_ne_bytes())?, atomic.word).wait()?;
        ensure!(atomic.start(kit.conn, u64::MAX).wait()? == u64::MAX, "the old value is wrong");
        Ok(atomic)
    }

    #[inline]
    fn start(&mut self, conn: &Connection, serial: u64) -> Op<u64> {
        match SWAP {
            true => conn.compare_swap(self.word, serial, serial.wrapping_add(1)),
            false => conn.fetch_add(self.word, 1),
        }
    }

    #[inline]
    fn finish(&mut self, serial: u64, old: u64) -> bool {
        old == serial
    }
}
