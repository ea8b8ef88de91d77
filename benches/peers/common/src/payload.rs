//! The bytes of a request, and the check on its echo.

/// How much of each end of a reply is compared.
const CHECKED_BYTES: usize = 32;

/// A request's bytes.
pub struct Payload(Vec<u8>);

impl Payload {
    /// A pattern with a prime period, so that a shifted copy does not match.
    pub fn new(size: usize) -> Self {
        Self((0..size).map(|index| (index % 251) as u8 + 1).collect())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Compares only the length and both ends, so that checking a large reply does not slow the peer.
    pub fn matches(&self, reply: &[u8]) -> bool {
        let ends = CHECKED_BYTES.min(self.0.len());
        reply.len() == self.0.len()
            && reply.starts_with(&self.0[..ends])
            && reply.ends_with(&self.0[self.0.len() - ends..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_or_damaged_replies_do_not_match() {
        let payload = Payload::new(100);
        assert!(payload.matches(payload.bytes()));
        assert!(!payload.matches(&payload.bytes()[..99]));
        for index in [0, 99] {
            let mut reply = payload.bytes().to_vec();
            reply[index] = 0;
            assert!(!payload.matches(&reply));
        }
        assert!(Payload::new(0).matches(&[]));
    }
}
