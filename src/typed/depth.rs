//! Refuses nesting that the stack would not hold, so that a peer cannot overflow it.

use super::fault::{Coded, Fault};
use coverb_core::event_loop::stack_left;

/// Kept free for the innermost value, the allocator and the making of an error.
const RESERVE_BYTES: usize = 8 << 10;
/// A value that takes no more than this is decoded without asking what is left.
const UNCHECKED_BYTES: usize = 4 << 10;
/// How much further than needed one question looks.
const LOOKAHEAD_BYTES: usize = 16 << 10;
/// The most that a value may take on any stack.
const MOST_BYTES: usize = 1 << 20;
/// What serde is taken to need for a level of a value that it has buffered, besides copies of it.
const REPLAY_BYTES: usize = if cfg!(debug_assertions) { 4 << 10 } else { 2 << 10 };
const REPLAY_COPIES: usize = 4;
/// That is a guess, whose error adds up, so it is counted once more for every so many levels.
const REPLAY_MARGIN_LEVELS: usize = 8;

/// The stack that the decoding of one message uses.
pub(super) struct Depth {
    start: usize,
    /// The stack is known to reach down to here.
    floor: usize,
    last: usize,
    /// The most that one level has taken. The next may take as much.
    stride: usize,
    /// The size of the largest type so far.
    widest: usize,
    /// The levels around this one that serde may be buffering, as for `untagged` and `flatten`. It
    /// then goes through them a second time, where nothing can be checked.
    pub buffered: usize,
}

#[inline(always)]
fn position() -> usize {
    let marker = 0u8;
    (&raw const marker).addr()
}

impl Depth {
    #[inline(always)]
    pub fn new() -> Depth {
        let start = position();
        let floor = start - UNCHECKED_BYTES - RESERVE_BYTES;
        Depth { start, floor, last: start, stride: 0, widest: 0, buffered: 0 }
    }

    /// Notes that a `T` is about to be decoded.
    #[inline(always)]
    pub fn expect<T>(&mut self) {
        self.widest = self.widest.max(size_of::<T>());
    }

    /// Fails unless there is room for another level.
    #[inline]
    pub fn check(&mut self) -> Coded {
        let here = position();
        self.stride = self.stride.max(self.last.saturating_sub(here));
        self.last = here;
        let levels = self.buffered + self.buffered.pow(2) / REPLAY_MARGIN_LEVELS;
        let replay = levels * (REPLAY_BYTES + REPLAY_COPIES * self.widest);
        let needed = RESERVE_BYTES + self.stride + replay;
        if here >= self.floor + needed { Ok(()) } else { self.look_further(needed) }
    }

    #[cold]
    fn look_further(&mut self, needed: usize) -> Coded {
        let allowed = MOST_BYTES.saturating_sub(self.start.saturating_sub(self.last));
        let left = stack_left(needed + LOOKAHEAD_BYTES);
        self.floor = self.last - left.min(allowed);
        if left < needed {
            let remedy = "send a flatter value, or raise the receiver's `stack_size`";
            Err(Fault::new("it nests too deeply for the stack that is left", remedy))
        } else if allowed < needed {
            Err(Fault::new("it nests too deeply for 1 MiB of stack", "send a flatter value"))
        } else {
            Ok(())
        }
    }
}
