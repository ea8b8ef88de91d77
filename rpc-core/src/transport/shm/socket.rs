//! The Unix socket beside the rings. It carries memfds and wake-ups, and tells of the peer's death.
//!
//! A name is abstract, so it vanishes with the listener's process. A path is a file, which reaches
//! across network namespaces.

use crate::error::{CloseReason, Error, Result};
use crate::wire::ShmNotice;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Socket(pub OwnedFd);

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
        let opened = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        opened.map(Socket).map_err(|cause| Error::os("socket", cause))
    }

    /// # Safety
    /// Every bit pattern is a `T`.
    #[allow(unsafe_code)]
    unsafe fn option<T>(&self, name: libc::c_int, mut value: T) -> std::io::Result<T> {
        let mut len = size_of::<T>() as libc::socklen_t;
        let (socket, place) = (self.0.as_raw_fd(), (&raw mut value).cast());
        // SAFETY: `place` points to `len` writable bytes.
        match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, name, place, &mut len) } {
            0 => Ok(value),
            _ => Err(std::io::Error::last_os_error()),
        }
    }

    /// The peer's process. Its pid is 0 in another pid namespace, which rustix's type cannot hold.
    #[allow(unsafe_code)]
    pub fn peer(&self) -> Result<libc::ucred> {
        let nobody = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
        // SAFETY: a `ucred` is three integers.
        unsafe { self.option(libc::SO_PEERCRED, nobody) }.map_err(|it| Error::os("SO_PEERCRED", it))
    }

    /// Whether the peer's process is known to have ended. A child of its may still hold the socket.
    /// Across pid namespaces that takes Linux 6.5.
    #[allow(unsafe_code)]
    pub fn peer_has_ended(&self) -> bool {
        let process = match self.peer().map(|it| Pid::from_raw(it.pid)) {
            Ok(Some(pid)) => pidfd_open(pid, PidfdFlags::empty()).map_err(Into::into),
            // SAFETY: the value is an integer, and a new descriptor.
            _ => unsafe { self.option(libc::SO_PEERPIDFD, -1).map(|it| OwnedFd::from_raw_fd(it)) },
        };
        match process {
            Ok(process) => {
                let (ended, now) = (PollFd::new(&process, PollFlags::IN), Default::default());
                poll(&mut [ended], Some(&now)) == Ok(1)
            }
            // It has been reaped, too.
            Err(cause) => matches!(cause.raw_os_error(), Some(libc::ESRCH | libc::EINVAL)),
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
