//! A request or reply that the session keeps: on its way out, or just arrived.

use crate::error::{Error, ErrorKind};
use crate::memory::{Body, Hold, Message, Raw};
use crate::wire::{Extension, Malformed};

/// A message to send: the application's bytes, and then the extension section.
pub(super) struct Content {
    pub body: Body,
    pub extension: Vec<u8>,
}

impl Content {
    pub fn len(&self) -> usize {
        self.body.raw().len() + self.extension.len()
    }

    /// The bytes from `offset` on that lie in one piece.
    pub fn piece_at(&self, offset: usize) -> Raw<'_> {
        match offset.checked_sub(self.body.raw().len()) {
            Some(offset) => self.extension[offset..].into(),
            None => self.body.raw().skip(offset),
        }
    }
}

/// A message that has come whole.
pub(super) struct Received {
    pub message: Message,
    pub extension: Extension,
    /// The part of the budget that it takes.
    pub hold: Option<Hold>,
}

impl Received {
    /// Takes the extension section off `message`, if that is `extended`.
    pub fn new(
        mut message: Message,
        extended: bool,
        hold: Option<Hold>,
    ) -> Result<Received, Malformed> {
        let (len, extension) = match extended {
            true => Extension::split(&message)?,
            false => (message.len(), Extension::default()),
        };
        message.truncate(len);
        Ok(Received { message, extension, hold })
    }
}

#[cold]
pub(crate) fn too_large(what: &str, bytes: usize, limit: usize) -> Error {
    let fault = format!("a {what} of {bytes} bytes is over the limit of {limit} bytes");
    Error::new(ErrorKind::TooLarge, fault)
}
