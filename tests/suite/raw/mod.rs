//! A second client, written from docs/wire-format.md, which sends whatever a test tells it to.

pub mod rdma;
pub mod shm;

use coverb::{Server, Transport};
use std::io::{Read, Write};
use std::net::TcpStream;

pub const VERSION: u32 = 3;
const HEADER_BYTES: usize = 24;
const WELCOME: u8 = 4;
const GOODBYE: u8 = 5;
const MESSAGE_BUFFER_BYTES: u32 = 8192;

pub fn frame(kind: u8, flags: u8, slot: u16, [a, b]: [u32; 2], c: u64, payload: &[u8]) -> Vec<u8> {
    let words = [payload.len() as u32, a, b].map(u32::to_le_bytes).concat();
    [&[kind, flags][..], &slot.to_le_bytes(), &words, &c.to_le_bytes(), payload].concat()
}

pub fn hello(version: u32) -> Vec<u8> {
    let limits = [7, MESSAGE_BUFFER_BYTES, 1 << 26, 600_000, 16].map(u32::to_le_bytes).concat();
    let magic = u64::from_le_bytes(*b"coverb\r\n");
    frame(1, 0, 0, [version, 0], magic, &[&limits[..], &[0; 16]].concat())
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap())
}

/// The lengths of the payloads of the frames of one `kind` in a recording.
pub fn payload_lengths(mut recording: &[u8], kind: u8) -> Vec<usize> {
    let mut lengths = Vec::new();
    while recording.len() >= HEADER_BYTES {
        let len = word(recording, 4) as usize;
        lengths.extend((recording[0] == kind).then_some(len));
        recording = recording.get(HEADER_BYTES + len..).unwrap_or_default();
    }
    lengths
}

/// A transport beneath the frames.
pub trait Wire {
    /// Sends `frames` together.
    fn send(&mut self, frames: &[u8]);
    /// Waits for more of the server's frames, or for it to hang up.
    fn receive(&mut self) -> Option<Vec<u8>>;
}

impl<S: Read + Write> Wire for S {
    fn send(&mut self, frames: &[u8]) {
        self.write_all(frames).unwrap();
    }

    fn receive(&mut self) -> Option<Vec<u8>> {
        let mut bytes = [0; 4096];
        self.read(&mut bytes).ok().filter(|&len| len > 0).map(|len| bytes[..len].to_vec())
    }
}

pub fn encrypted(
    server: std::net::SocketAddr,
) -> rustls::StreamOwned<rustls::ClientConnection, TcpStream> {
    use rustls::pki_types::{CertificateDer, pem::PemObject};
    let (mut roots, file) =
        (rustls::RootCertStore::empty(), crate::support::pki::folder().join("ca.pem"));
    roots.add(CertificateDer::from_pem_file(file).unwrap()).unwrap();
    #[allow(deprecated, reason = "this provider is the one that coverb builds with")]
    let config =
        rustls::ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let session = rustls::ClientConnection::new(config.into(), server.ip().into()).unwrap();
    rustls::StreamOwned::new(session, TcpStream::connect(server).unwrap())
}

pub struct Peer<W: ?Sized = dyn Wire> {
    unread: Vec<u8>,
    pub wire: Box<W>,
}

impl Peer {
    /// Connects on the server's transport, and says nothing yet.
    pub fn open(server: &Server) -> Peer {
        let address = server.local_addr();
        Peer::over(match address.transport() {
            Some(Transport::Shm) => Box::new(shm::Rings::open(server)) as Box<dyn Wire>,
            Some(Transport::Rdma) => Box::new(rdma::QueuePair::open(server, VERSION).unwrap()),
            Some(Transport::Tls) => Box::new(encrypted(address.socket_addr().unwrap())),
            _ => Box::new(TcpStream::connect(address.socket_addr().unwrap()).unwrap()),
        })
    }
}

impl<W: Wire + ?Sized> Peer<W> {
    pub fn over(wire: Box<W>) -> Peer<W> {
        Peer { unread: Vec::new(), wire }
    }

    pub fn admitted(mut self) -> Peer<W> {
        self.wire.send(&hello(VERSION));
        assert_eq!(self.next_frame().map(|frame| frame.0), Some(WELCOME));
        self
    }

    /// The kind and the payload of the next frame, unless the server hangs up first.
    pub fn next_frame(&mut self) -> Option<(u8, Vec<u8>)> {
        let is_whole = |bytes: &[u8]| {
            bytes.len() >= HEADER_BYTES && bytes.len() - HEADER_BYTES >= word(bytes, 4) as usize
        };
        while !is_whole(&self.unread) {
            self.unread.extend(self.wire.receive()?);
        }
        let len = HEADER_BYTES + word(&self.unread, 4) as usize;
        let frame: Vec<_> = self.unread.drain(..len).collect();
        Some((frame[0], frame[HEADER_BYTES..].to_vec()))
    }

    /// Skips frames up to one of `kind`, and returns its payload, unless the server hangs up first.
    pub fn next_of(&mut self, kind: u8) -> Option<Vec<u8>> {
        std::iter::from_fn(|| self.next_frame()).find(|frame| frame.0 == kind).map(|it| it.1)
    }

    /// Waits for the server's goodbye, and hangs up. The text is empty if there was none.
    pub fn goodbye(mut self) -> String {
        String::from_utf8(self.next_of(GOODBYE).unwrap_or_default()).unwrap()
    }
}
