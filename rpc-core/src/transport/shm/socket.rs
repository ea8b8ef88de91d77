//! The Unix socket beside the rings. It carries memfds and wake-ups, and tells of the peer's death.
//!
//! A name is abstract, so it vanishes with the listener's process. A path is a file, which reaches
//! across network namespaces.

use crate::error::{CloseReason, Error, Result};
use crate::fork::Fd;
use crate::wire::ShmNotice;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Socket(pub Fd);

pub(super) fn is_path(name: &str) -> bool {
    name.starts_with('/')
}

pub(super) fn address(name: &str) -> Result<SocketAddrUnix> {
    match is_path(name) {
        true => SocketAddrUnix::new(name),
        false => SocketAddrUnix::new_abstract_name(format!("coverb/{name}").as_bytes()),
    }
    .map_err(|cause| Error::os("bad shm name", cause))
}

impl Socket {
    pub fn open() -> Result<Socket> {
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        Fd::open(open).map(Socket).map_err(|cause| Error::os("socket", cause))
    }

    /// The peer's process. Its pid is 0 in another pid namespace, which rustix's type cannot hold.
    #[allow(unsafe_code)]
    pub fn peer(&self) -> Result<libc::ucred> {
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (socket, place) = (self.0.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: `place` points to `len` writable bytes, which are three integers.
        match unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
        } {
            0 => Ok(peer),
            _ => Err(Error::os("SO_PEERCRED", std::io::Error::last_os_error())),
        }
    }

    pub fn send(&self, notice: ShmNotice, memfd: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if memfd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(memfd.as_slice()));
        }
        let bytes = notice.encode();
        net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// The caller maps a passed memfd and closes it at once. That is no [`Fd`], so that a wake-up
    /// never waits for another thread's `fork`.
    pub fn receive(&self) -> Result<Option<(ShmNotice, Option<OwnedFd>)>, CloseReason> {
        let mut bytes = [0; ShmNotice::MAX_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let len = match net::recvmsg(&self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(received) if received.bytes > 0 => received.bytes,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Ok(_) | Err(Errno::CONNRESET) => {
                return Err(CloseReason::Lost("its process closed the socket or ended".into()));
            }
            Err(cause) => return Err(CloseReason::Lost(cause.to_string())),
        };
        let memfd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut passed) => passed.next(),
            _ => None,
        });
        Ok(Some((ShmNotice::decode(&bytes[..len])?, memfd)))
    }
}
