//! Buffers in size classes, cut from blocks that are allocated on demand and registered once.
//!
//! `reserved_bytes` never passes the limit. Empty blocks are kept until another class needs room.
//! Tasks that wait for room are served in turn, and nobody passes them.

use super::{Block, Buffer, Span, locked_memory_limit};
use crate::error::{Error, ErrorKind, Result};

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

const SMALLEST_CLASS_BYTES: usize = 64;
/// Classes double up to this size and then grow by it.
const CLASS_STEP_BYTES: usize = 2 << 20;
const FIRST_BLOCK_BYTES: usize = 64 << 10;
const LARGEST_BLOCK_BYTES: usize = 32 << 20;

/// A source of [`Buffer`]s. It grows on demand up to its limit, and clones share it.
#[derive(Clone)]
pub struct Pool(Arc<Mutex<State>>);

/// How much of a [`Pool`] is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct PoolStats {
    /// The most that the pool will allocate.
    pub limit_bytes: usize,
    /// What it has allocated.
    pub reserved_bytes: usize,
    /// What live buffers take of that, each rounded up to its size class.
    pub used_bytes: usize,
}

#[derive(Default)]
struct State {
    classes: BTreeMap<usize, Vec<Slab>>,
    stats: PoolStats,
    /// The size class and the task of each [`Waiter`], by its turn.
    waiting: BTreeMap<u64, (usize, Waker)>,
    /// What has been set aside for waiters whose turn has come.
    granted: BTreeMap<u64, Result<Item>>,
    last_turn: u64,
}

/// A block, and the offset of an item in it.
type Item = (Arc<Block>, usize);

struct Slab {
    block: Arc<Block>,
    free_offsets: Vec<usize>,
}

/// One item of a slab. Dropping it gives the item back.
pub(super) struct Loan {
    pool: Pool,
    block: Arc<Block>,
    class_bytes: usize,
    pub offset: usize,
}

impl Loan {
    #[inline]
    pub fn block(&self) -> &Block {
        &self.block
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut state = self.pool.0.lock();
        state.stats.used_bytes -= self.class_bytes;
        let slabs = state.classes.get_mut(&self.class_bytes).into_iter().flatten();
        for slab in slabs.filter(|slab| Arc::ptr_eq(&slab.block, &self.block)) {
            slab.free_offsets.push(self.offset);
        }
        let served = state.serve_waiters();
        drop(state);
        served.into_iter().for_each(Waker::wake);
    }
}

/// A place in the queue for a buffer.
struct Waiter {
    pool: Pool,
    len: usize,
    turn: Option<u64>,
}

impl Future for Waiter {
    type Output = Result<Span>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Span>> {
        let (Waiter { pool, len, turn }, mut waker) = (&mut *self, context.waker().clone());
        let mut state = pool.0.lock();
        let turn = *turn.get_or_insert_with(|| {
            state.last_turn += 1;
            let turn = state.last_turn;
            state.waiting.insert(turn, (class_of(*len), waker.clone()));
            turn
        });
        if let Some((_, known)) = state.waiting.get_mut(&turn) {
            std::mem::swap(known, &mut waker);
        }
        let (served, item) = (state.serve_waiters(), state.granted.remove(&turn));
        drop(state);
        served.into_iter().for_each(Waker::wake);
        item.map_or(Poll::Pending, |item| Poll::Ready(item.map(|item| pool.lend(item, *len))))
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let (Some(turn), mut state) = (self.turn, self.pool.0.lock()) else { return };
        let (_place, item) = (state.waiting.remove(&turn), state.granted.remove(&turn));
        let served = state.serve_waiters();
        drop(state);
        drop(item.map(|item| item.map(|item| self.pool.lend(item, self.len))));
        served.into_iter().for_each(Waker::wake);
    }
}

fn class_of(len: usize) -> usize {
    match len {
        ..=CLASS_STEP_BYTES => len.max(SMALLEST_CLASS_BYTES).next_power_of_two(),
        _ => len.checked_next_multiple_of(CLASS_STEP_BYTES).unwrap_or(usize::MAX),
    }
}

impl State {
    fn trim(&mut self) -> Vec<Slab> {
        let mut empty = Vec::new();
        self.classes.retain(|class_bytes, slabs| {
            let unused =
                |slab: &mut Slab| slab.free_offsets.len() * class_bytes == slab.block.len();
            empty.extend(slabs.extract_if(.., unused));
            !slabs.is_empty()
        });
        self.stats.reserved_bytes -= empty.iter().map(|slab| slab.block.len()).sum::<usize>();
        empty
    }

    /// Adds a block to a class, as large as the class already is, if that stays within `limit_bytes`.
    fn grow(&mut self, class_bytes: usize, limit_bytes: usize) -> Result<bool> {
        if limit_bytes.saturating_sub(self.stats.reserved_bytes) < class_bytes {
            self.trim();
        }
        let room = limit_bytes.saturating_sub(self.stats.reserved_bytes);
        if room < class_bytes {
            return Ok(false);
        }
        let slabs = self.classes.entry(class_bytes).or_default();
        let held: usize = slabs.iter().map(|slab| slab.block.len()).sum();
        // A whole block is locked when one item is used, so blocks stay small beside both limits.
        let most = (limit_bytes / 8).min(locked_memory_limit().map_or(usize::MAX, |all| all / 16));
        let wanted = held.clamp(FIRST_BLOCK_BYTES, LARGEST_BLOCK_BYTES).min(most).min(room);
        let items = (wanted / class_bytes).max(1);
        let block = Arc::new(Block::private(items * class_bytes)?);
        self.stats.reserved_bytes += block.len();
        let free_offsets = (0..items).rev().map(|item| item * class_bytes).collect();
        slabs.push(Slab { block, free_offsets });
        Ok(true)
    }

    /// A free item, if the pool has or can make one within `share_bytes`.
    fn take(&mut self, class_bytes: usize, share_bytes: usize) -> Result<Option<Item>> {
        let limit_bytes = self.stats.limit_bytes.min(share_bytes);
        while self.stats.used_bytes.saturating_add(class_bytes) <= limit_bytes {
            let mut slabs = self.classes.get_mut(&class_bytes).into_iter().flatten();
            let item = slabs.find_map(|it| it.free_offsets.pop().map(|at| (it.block.clone(), at)));
            if item.is_some() {
                self.stats.used_bytes += class_bytes;
                return Ok(item);
            }
            if !self.grow(class_bytes, limit_bytes)? {
                break;
            }
        }
        Ok(None)
    }

    /// Sets items aside for the first waiters, and returns their tasks to wake.
    fn serve_waiters(&mut self) -> Vec<Waker> {
        let mut served = Vec::new();
        while let Some((&turn, &(class_bytes, _))) = self.waiting.first_key_value()
            && let Some(item) = self.take(class_bytes, usize::MAX).transpose()
        {
            self.granted.insert(turn, item);
            served.extend(self.waiting.remove(&turn).map(|it| it.1));
        }
        served
    }
}

impl Pool {
    /// A pool that allocates at most `limit_bytes`. It starts empty.
    pub fn new(limit_bytes: usize) -> Pool {
        let stats = PoolStats { limit_bytes, ..PoolStats::default() };
        Pool(Arc::new(Mutex::new(State { stats, ..State::default() })))
    }

    /// A zeroed buffer of `len` bytes, or an error at once if the pool is exhausted or others
    /// wait for it.
    pub fn try_alloc(&self, len: usize) -> Result<Buffer> {
        let mut buffer = Buffer(self.unzeroed(len)?);
        buffer.fill(0);
        Ok(buffer)
    }

    /// How much of the pool is in use.
    pub fn stats(&self) -> PoolStats {
        self.0.lock().stats
    }

    /// Gives the blocks that hold no live buffer back to the system.
    pub fn trim(&self) {
        let empty = self.0.lock().trim();
        drop(empty);
    }

    /// Bytes that may hold what an earlier user left, for a caller that overwrites them all.
    pub(crate) fn unzeroed(&self, len: usize) -> Result<Span> {
        self.take(len, usize::MAX)?.ok_or_else(|| {
            let PoolStats { limit_bytes, used_bytes, .. } = self.stats();
            let message = format!(
                "the pool is exhausted: {len} bytes are needed, {used_bytes} of its {limit_bytes} \
                 are in use; drop buffers or give it a larger limit"
            );
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }

    /// Like [`Pool::unzeroed`], for coverb's own use. It leaves the application half of the pool
    /// and most of the locked memory, and allocates outside the pool instead.
    pub(crate) fn scratch(&self, len: usize) -> Result<Span> {
        let lockable = locked_memory_limit().map_or(usize::MAX, |all| all / 4);
        match self.take(len, lockable.min(self.stats().limit_bytes / 2))? {
            Some(span) => Ok(span),
            None => Block::private(len).map(Span::whole),
        }
    }

    fn take(&self, len: usize, share_bytes: usize) -> Result<Option<Span>> {
        let mut state = self.0.lock();
        let item = state.waiting.is_empty().then(|| state.take(class_of(len), share_bytes));
        drop(state);
        Ok(item.transpose()?.flatten().map(|item| self.lend(item, len)))
    }

    fn lend(&self, (block, offset): Item, len: usize) -> Span {
        Span::pooled(Loan { pool: self.clone(), block, class_bytes: class_of(len), offset }, len)
    }

    /// Waits for a buffer, unless it could never fit.
    pub(crate) async fn alloc_when_free(self, len: usize) -> Result<Buffer> {
        if class_of(len) > self.stats().limit_bytes {
            return self.try_alloc(len);
        }
        let mut buffer = Buffer(Waiter { pool: self, len, turn: None }.await?);
        buffer.fill(0);
        Ok(buffer)
    }
}

impl Default for Pool {
    /// A pool of 256 MiB.
    fn default() -> Pool {
        Pool::new(256 << 20)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.stats()).finish()
    }
}
