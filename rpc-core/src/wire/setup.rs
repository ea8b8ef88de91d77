//! What the transports exchange beneath the frames.

use super::bytes::{Malformed, Reader, VERSION, join};
use super::descriptor::Serial;
use super::limits::MESSAGE_BUFFER_BYTES;

const MAGIC: [u8; 4] = *b"cvrb";

fn check_preamble(fields: &mut Reader<'_>) -> Result<(), Malformed> {
    if fields.array() != Ok(MAGIC) {
        return Err(Malformed::new("the peer does not speak coverb"));
    }
    match fields.u32()? {
        VERSION => Ok(()),
        other => Err(Malformed::version(other)),
    }
}

/// Each RDMA SEND starts with the count of receives that its sender has posted anew.
pub(crate) const PACKET_HEADER_BYTES: usize = 4;

pub(crate) fn packet_header(credits: u32) -> [u8; PACKET_HEADER_BYTES] {
    credits.to_le_bytes()
}

#[inline]
pub(crate) fn returned_credits(header: [u8; PACKET_HEADER_BYTES]) -> u32 {
    u32::from_le_bytes(header)
}

/// The private data of an RDMA connect or accept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QueueSetup {
    pub message_buffer_bytes: usize,
    /// Receives that the other end may use from the start.
    pub credits: u32,
    /// This end's device delivers immediates.
    pub immediates: bool,
}

impl QueueSetup {
    pub fn encode(&self) -> [u8; 20] {
        join(&[
            &MAGIC,
            &VERSION.to_le_bytes(),
            &(self.message_buffer_bytes as u32).to_le_bytes(),
            &self.credits.to_le_bytes(),
            &u32::from(self.immediates).to_le_bytes(),
        ])
    }

    pub fn decode(bytes: &[u8]) -> Result<QueueSetup, Malformed> {
        let mut fields = Reader(bytes);
        check_preamble(&mut fields)?;
        let setup = QueueSetup {
            message_buffer_bytes: fields.u32()? as usize,
            credits: fields.u32()?,
            immediates: fields.u32()? & 1 != 0,
        };
        if !MESSAGE_BUFFER_BYTES.contains(&setup.message_buffer_bytes) || setup.credits == 0 {
            return Err(Malformed(format!("impossible queue sizes: {setup:?}")));
        }
        Ok(setup)
    }
}

/// A message on the Unix socket beside a pair of shm rings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ShmNotice {
    /// Look at the rings.
    Wake,
    /// The server's first message. The rings' memfd comes with it.
    Rings { ring_bytes: u32 },
    /// The server's only message, to a process of another user.
    WrongUser,
    /// The memfd that comes with this is a region, whose address is `addr`.
    Map { region: Serial, addr: u64, bytes: u64, writable: bool },
}

impl ShmNotice {
    pub const MAX_BYTES: usize = 64;

    pub fn encode(self) -> smallvec::SmallVec<[u8; 24]> {
        let fields: &[&[u8]] = match self {
            Self::Wake => &[&[0]],
            Self::Rings { ring_bytes } => {
                &[&[1], &MAGIC, &VERSION.to_le_bytes(), &ring_bytes.to_le_bytes()]
            }
            Self::WrongUser => &[&[2]],
            Self::Map { region, addr, bytes, writable } => &[
                &[3, writable.into()],
                &region.0.to_le_bytes(),
                &addr.to_le_bytes(),
                &bytes.to_le_bytes(),
            ],
        };
        fields.iter().flat_map(|field| field.iter().copied()).collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<ShmNotice, Malformed> {
        let mut fields = Reader(bytes);
        Ok(match fields.array()? {
            [0] => Self::Wake,
            [1] => {
                check_preamble(&mut fields)?;
                Self::Rings { ring_bytes: fields.u32()? }
            }
            [2] => Self::WrongUser,
            [3] => Self::Map {
                writable: fields.array()? != [0],
                region: Serial(fields.u64()?),
                addr: fields.u64()?,
                bytes: fields.u64()?,
            },
            _ => return Err(Malformed::new("the peer does not speak coverb")),
        })
    }
}
