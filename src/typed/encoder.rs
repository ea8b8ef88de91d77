//! The bytes of a typed message while it is being built.

use coverb_core::Payload;

/// A message up to this size is built on the stack.
const INLINE_BYTES: usize = 512;
/// In place of the inline length: no room is left, and the message is on the heap.
const SPILLED: usize = INLINE_BYTES + 1;

/// A message that is being built.
pub struct Encoder {
    inline: [u8; INLINE_BYTES],
    inline_len: usize,
    heap: Vec<u8>,
}

impl Default for Encoder {
    #[inline(always)]
    fn default() -> Encoder {
        Encoder { inline: [0; INLINE_BYTES], inline_len: 0, heap: Vec::new() }
    }
}

impl Encoder {
    #[inline(always)]
    pub(super) fn extend(&mut self, bytes: &[u8]) {
        // A fixed length for each of the short varints, since `memcpy` takes longer to call than
        // one takes to encode.
        match *bytes {
            [a] => self.extend_array([a]),
            [a, b] => self.extend_array([a, b]),
            [a, b, c] => self.extend_array([a, b, c]),
            [a, b, c, d] => self.extend_array([a, b, c, d]),
            [a, b, c, d, e] => self.extend_array([a, b, c, d, e]),
            _ => self.extend_long(bytes),
        }
    }

    #[inline(always)]
    pub(super) fn extend_array<const N: usize>(&mut self, bytes: [u8; N]) {
        let at = self.inline_len;
        if N > INLINE_BYTES || at > INLINE_BYTES - N {
            return self.extend_long(&{ bytes });
        }
        self.inline[at..at + N].copy_from_slice(&bytes);
        self.inline_len = at + N;
    }

    #[inline(never)]
    fn extend_long(&mut self, bytes: &[u8]) {
        match self.inline_room(bytes.len()) {
            Some(room) => room.copy_from_slice(bytes),
            None => self.spill().extend_from_slice(bytes),
        }
    }

    /// Adds `len` bytes for the caller to fill.
    #[cfg(feature = "prost")]
    pub(super) fn grow(&mut self, len: usize) -> &mut [u8] {
        let start = self.bytes().len();
        if self.inline_room(len).is_none() {
            self.spill().resize(start + len, 0);
        }
        &mut self.bytes()[start..]
    }

    fn inline_room(&mut self, len: usize) -> Option<&mut [u8]> {
        let room = self.inline.get_mut(self.inline_len..)?.get_mut(..len)?;
        self.inline_len += len;
        Some(room)
    }

    fn spill(&mut self) -> &mut Vec<u8> {
        if let Some(bytes) = self.inline.get(..std::mem::replace(&mut self.inline_len, SPILLED)) {
            self.heap.extend_from_slice(bytes);
        }
        &mut self.heap
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        self.inline.get_mut(..self.inline_len).unwrap_or(&mut self.heap)
    }

    pub(super) fn into_vec(mut self) -> Vec<u8> {
        std::mem::take(self.spill())
    }

    /// Gives up what is on the heap, so that a large message is not copied.
    #[inline(always)]
    pub(super) fn payload(&mut self) -> Payload<'_> {
        match self.inline.get(..self.inline_len) {
            Some(bytes) => bytes.into(),
            None => std::mem::take(&mut self.heap).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_any_length_add_up_on_either_side_of_the_spill() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut encoder, mut expected) = (Encoder::default(), Vec::new());
            while expected.len() < 2 * INLINE_BYTES {
                let most = random.choice([12, 12, 12, 600]).unwrap();
                let piece: Vec<_> = (0..random.usize(..most)).map(|_| random.u8(..)).collect();
                encoder.extend(&piece);
                expected.extend(piece);
                assert_eq!(encoder.bytes(), expected);
                assert_eq!(encoder.heap.is_empty(), expected.len() <= INLINE_BYTES);
            }
            assert_eq!(encoder.into_vec(), expected);
        }
    }
}
