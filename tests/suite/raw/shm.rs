//! The client's end of a pair of rings, for their first lap.

use super::{Wire, word};
use crate::support::eventually;
use coverb::Server;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use std::fs::File;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

const CONTROL_BYTES: u64 = 4096;
const FIRST_LAP: u64 = 1;

pub struct Rings {
    socket: OwnedFd,
    pub memory: File,
    /// Offsets in `memory`.
    write_at: u64,
    read_at: u64,
}

fn span(frame_bytes: usize) -> u64 {
    (8 + frame_bytes).next_multiple_of(64) as u64
}

impl Rings {
    pub fn open(server: &Server) -> Rings {
        let name = server.local_addr().to_string().replace("shm://", "coverb/");
        let (family, kind) = (net::AddressFamily::UNIX, net::SocketType::SEQPACKET);
        let socket = net::socket_with(family, kind, net::SocketFlags::CLOEXEC, None).unwrap();
        let address = net::SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
        net::connect(&socket, &address).unwrap();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut notice, mut control) = ([0; 64], RecvAncillaryBuffer::new(&mut space));
        let slices = &mut [IoSliceMut::new(&mut notice)];
        net::recvmsg(&socket, slices, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut passed)) = control.drain().next() else {
            panic!("no rings")
        };
        let ring_bytes = u64::from(word(&notice, 9));
        let read_at = CONTROL_BYTES + ring_bytes + ring_bytes / 4;
        Rings { socket, memory: passed.next().unwrap().into(), write_at: CONTROL_BYTES, read_at }
    }

    /// Writes a packet that claims to hold `claimed` bytes.
    pub fn publish(&mut self, claimed: u32, bytes: &[u8]) {
        self.memory.write_all_at(bytes, self.write_at + 8).unwrap();
        let word = FIRST_LAP << 32 | u64::from(claimed);
        self.memory.write_all_at(&word.to_ne_bytes(), self.write_at).unwrap();
        self.write_at += span(bytes.len());
        let _ = net::send(&self.socket, &[0], net::SendFlags::NOSIGNAL);
    }

    fn next_word(&self) -> u64 {
        let mut word = [0; 8];
        self.memory.read_exact_at(&mut word, self.read_at).unwrap();
        u64::from_ne_bytes(word)
    }

    fn has_packet(&self) -> bool {
        self.next_word() >> 32 == FIRST_LAP
    }

    fn is_hung_up(&self) -> bool {
        let outcome = net::recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT);
        matches!(outcome, Ok((0, _)) | Err(rustix::io::Errno::CONNRESET))
    }
}

impl Wire for Rings {
    fn send(&mut self, frames: &[u8]) {
        self.publish(frames.len() as u32, frames);
    }

    fn receive(&mut self) -> Option<Vec<u8>> {
        eventually("the server writes or hangs up", || self.has_packet() || self.is_hung_up());
        let mut frames = self.has_packet().then(|| vec![0; self.next_word() as u32 as usize])?;
        self.memory.read_exact_at(&mut frames, self.read_at + 8).unwrap();
        self.read_at += span(frames.len());
        Some(frames)
    }
}
