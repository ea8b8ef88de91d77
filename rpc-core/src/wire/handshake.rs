//! The payloads of the handshake's frames.

use super::bytes::{Malformed, Reader, join};
use super::descriptor::Tag;
use super::limits::{MAX_CREDENTIAL_BYTES, MESSAGE_BUFFER_BYTES};
use std::time::Duration;

pub(crate) type Nonce = [u8; 16];
pub(crate) type Proof = [u8; 32];

/// The limits that one end tells the other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Greeting {
    pub tag: Tag,
    pub message_buffer_bytes: usize,
    pub max_message_bytes: usize,
    pub silence_limit: Duration,
    pub call_slots: usize,
    /// This end demands proof of the shared key.
    pub keyed: bool,
}

impl Greeting {
    pub fn encode(&self) -> [u8; 20] {
        join(&[
            &self.tag.0.to_le_bytes(),
            &(self.message_buffer_bytes as u32).to_le_bytes(),
            &(self.max_message_bytes as u32).to_le_bytes(),
            &(self.silence_limit.as_millis() as u32).to_le_bytes(),
            &(self.call_slots as u16).to_le_bytes(),
            &u16::from(self.keyed).to_le_bytes(),
        ])
    }

    fn decode(fields: &mut Reader<'_>) -> Result<Greeting, Malformed> {
        let greeting = Greeting {
            tag: Tag(fields.u32()?),
            message_buffer_bytes: fields.u32()? as usize,
            max_message_bytes: fields.u32()? as usize,
            silence_limit: Duration::from_millis(fields.u32()?.into()),
            call_slots: fields.u16()?.into(),
            keyed: fields.u16()? & 1 != 0,
        };
        let possible = MESSAGE_BUFFER_BYTES.contains(&greeting.message_buffer_bytes)
            && greeting.max_message_bytes >= *MESSAGE_BUFFER_BYTES.start()
            && greeting.silence_limit >= Duration::from_millis(100)
            && greeting.call_slots > 0;
        if !possible {
            return Err(Malformed(format!("impossible limits in the handshake: {greeting:?}")));
        }
        Ok(greeting)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Hello {
    pub greeting: Greeting,
    pub nonce: Nonce,
    /// Empty with a shared key: it then follows the proof, sealed.
    pub credential: Vec<u8>,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        [&self.greeting.encode()[..], &self.nonce, &self.credential].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Hello, Malformed> {
        let mut fields = Reader(bytes);
        let (greeting, nonce) = (Greeting::decode(&mut fields)?, fields.array()?);
        Ok(Hello { greeting, nonce, credential: fields.credential()? })
    }
}

impl Reader<'_> {
    /// The rest of a payload.
    pub fn credential(self) -> Result<Vec<u8>, Malformed> {
        let fits = self.0.len() <= MAX_CREDENTIAL_BYTES;
        fits.then(|| self.0.to_vec()).ok_or_else(|| Malformed::new("the credential is too long"))
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Welcome {
    pub greeting: Greeting,
    /// Zeros without a shared key.
    pub proof: Proof,
}

impl Welcome {
    pub fn encode(&self) -> Vec<u8> {
        [&self.greeting.encode()[..], &self.proof].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Welcome, Malformed> {
        let mut fields = Reader(bytes);
        Ok(Welcome { greeting: Greeting::decode(&mut fields)?, proof: fields.array()? })
    }
}
