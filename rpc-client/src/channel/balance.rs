//! Which server a call goes to.

use super::endpoint::Endpoint;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// How a [`Channel`](crate::Channel) picks the server of a call that has no
/// [key](crate::Channel::with_key).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Balance {
    /// Each in turn.
    #[default]
    InTurn,
    /// The one with the fewest of this channel's calls in flight, out of the next in turn and a
    /// random other.
    LeastLoad,
}

/// The first that `fits`, from `start` on and round.
pub(super) fn next_from(
    endpoints: &[Endpoint],
    start: usize,
    fits: impl Fn(&Endpoint) -> bool,
) -> Option<usize> {
    let start = start.min(endpoints.len());
    (start..endpoints.len()).chain(0..start).find(|&index| fits(&endpoints[index]))
}

/// The one that `fits` and scores highest for `key`. A server's coming or going moves only its own keys.
pub(super) fn owner_of(
    endpoints: &[Endpoint],
    key: u64,
    fits: impl Fn(&Endpoint) -> bool,
) -> Option<usize> {
    let score = |&index: &usize| xxh3_64_with_seed(&key.to_le_bytes(), endpoints[index].hash);
    (0..endpoints.len()).filter(|&index| fits(&endpoints[index])).max_by_key(score)
}
