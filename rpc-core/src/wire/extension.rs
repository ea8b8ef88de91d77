//! The extension section: what a request or reply carries beside the application's bytes.
//!
//! It ends the message. It is a list of entries, each `type u16, length u32, bytes`, and then the
//! length of that list as u32. An entry of an unknown type is skipped.

use super::bytes::{Malformed, Reader};
use super::descriptor::RemoteRegion;
use super::limits::MAX_EXTENSION_BYTES;
use super::metadata::Metadata;

const LENT: u16 = 1;
const METADATA: u16 = 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Extension {
    /// The buffers that the caller lends to the call.
    pub lent: Vec<RemoteRegion>,
    pub metadata: Metadata,
}

impl Extension {
    /// The section, which is empty if there is nothing to say.
    pub fn encode(&self) -> Vec<u8> {
        let lent: Vec<_> = self.lent.iter().flat_map(RemoteRegion::to_bytes).collect();
        let mut section = Vec::new();
        for (kind, value) in [(LENT, lent), (METADATA, self.metadata.encode())] {
            if !value.is_empty() {
                section.extend(kind.to_le_bytes());
                section.extend((value.len() as u32).to_le_bytes());
                section.extend(value);
            }
        }
        if !section.is_empty() {
            section.extend((section.len() as u32).to_le_bytes());
        }
        section
    }

    /// The length of the application's part of `message`, and the section that follows it.
    pub fn split(message: &[u8]) -> Result<(usize, Extension), Malformed> {
        let bad_length = || Malformed::new("an extension section is cut short or too long");
        let (rest, length) = message.split_last_chunk().ok_or_else(bad_length)?;
        let start = (rest.len().checked_sub(u32::from_le_bytes(*length) as usize))
            .filter(|start| message.len() - start <= MAX_EXTENSION_BYTES)
            .ok_or_else(bad_length)?;
        let (mut entries, mut extension) = (Reader(&rest[start..]), Extension::default());
        while !entries.0.is_empty() {
            let (kind, length) = (entries.u16()?, entries.u32()? as usize);
            let value = entries.0.split_off(..length).ok_or_else(bad_length)?;
            if kind == LENT {
                let lent = value.chunks(RemoteRegion::BYTES).map(RemoteRegion::decode);
                extension.lent = lent.collect::<Result<_, _>>()?;
            } else if kind == METADATA {
                extension.metadata = Metadata::decode(value)?;
            }
        }
        Ok((start, extension))
    }
}
