//! Ending a connection at the server, by way of another.

use super::{Connection, Op};
use crate::error::{Error, Result};
use crate::memory::Payload;
use crate::wire::{FENCE, FENCE_TOKEN};
use std::fmt;

/// A secret that names one connection at its server.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FenceToken {
    pub(crate) server: u64,
    pub(crate) secret: u128,
}

impl FenceToken {
    /// Whether both are from one server, which has not restarted between them.
    pub fn has_server_of(&self, other: &FenceToken) -> bool {
        self.server == other.server
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        [&self.server.to_le_bytes()[..], &self.secret.to_le_bytes()].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<FenceToken> {
        let fields = bytes
            .split_first_chunk()
            .and_then(|(server, rest)| Some((*server, rest.try_into().ok()?)));
        let (server, secret) =
            fields.ok_or_else(|| Error::invalid("a fence token has 24 bytes"))?;
        Ok(FenceToken { server: u64::from_le_bytes(server), secret: u128::from_le_bytes(secret) })
    }
}

impl fmt::Debug for FenceToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FenceToken").finish_non_exhaustive()
    }
}

impl Connection {
    /// Asks the server for the token with which [`Connection::fence`] can end this connection.
    pub fn fence_token(&self) -> Op<FenceToken> {
        let reply = self.call_as((FENCE_TOKEN, None), Payload::from(&[]), &[]);
        Op::new(async { FenceToken::decode(&reply.await?) })
    }

    /// Has the server end the connection of `token`, and ends once nothing that was sent on that
    /// can land there. This settles a write whose link was cut. It fails with
    /// [`NotFound`](crate::ErrorKind::NotFound) if the token is another server's.
    pub fn fence(&self, token: FenceToken) -> Op<()> {
        let reply = self.call_as((FENCE, None), token.encode().into(), &[]);
        Op::new(async {
            match reply.await?[..] {
                [1] => Ok(()),
                _ => Err(Error::new(
                    crate::ErrorKind::NotFound,
                    "the fence token is another server's",
                )),
            }
        })
    }
}
