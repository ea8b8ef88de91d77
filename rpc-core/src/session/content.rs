//! A request or reply that the session keeps: on its way out, or just arrived.

use crate::error::{Error, ErrorKind};
use crate::memory::{Hold, Message, Parts};
use crate::wire::{Extension, Malformed, RemoteRegion};

/// A message to send. If it is `extended`, its tail ends in an extension section.
pub(super) struct Content {
    pub parts: Parts,
    pub extended: bool,
}

impl Content {
    pub fn new(mut parts: Parts, extension: Extension<'_>) -> Content {
        extension.append_to(&mut parts.tail);
        Content { parts, extended: !extension.is_empty() }
    }

    pub fn len(&self) -> usize {
        self.parts.len()
    }
}

/// A message that has come whole.
pub(super) struct Received {
    pub message: Message,
    pub lent: Vec<RemoteRegion>,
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
        let mut lent = Vec::new();
        if extended {
            message.take_extension(&mut lent)?;
        }
        Ok(Received { message, lent, hold })
    }
}

#[cold]
pub(crate) fn too_large(what: &str, bytes: usize, limit: usize) -> Error {
    let fault = format!("a {what} of {bytes} bytes is over the limit of {limit} bytes");
    Error::new(ErrorKind::TooLarge, fault)
}
