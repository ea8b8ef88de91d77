//! The file of a listener whose address is a path.
//!
//! A lock on `PATH.lock` decides who owns the path, so two servers that start together cannot both
//! take the socket of a dead one for theirs. Nothing but a socket that nobody listens on is replaced.

use super::socket::{self, Socket};
use crate::error::{Error, ErrorKind, Result};
use crate::fork::Fd;
use rustix::fs::{FileType, FlockOperation, Mode, OFlags, Stat, fstat, lstat};
use rustix::io::Errno;
use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};

/// Dropping it removes the socket and the lock.
pub(super) struct SocketFile {
    path: String,
    /// The socket that was made at `path`, once there is one.
    made: Option<Stat>,
    lock: Fd,
}

fn in_use(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::AddrInUse, why)
}

fn is_at(path: &str, file: &Stat) -> bool {
    lstat(path).is_ok_and(|it| (it.st_dev, it.st_ino) == (file.st_dev, file.st_ino))
}

fn lock_path(path: &str) -> String {
    format!("{path}.lock")
}

fn lock(path: &str) -> Result<Fd> {
    let flags = OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    loop {
        let lock = Fd::open(|| rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR))
            .map_err(|cause| Error::os(format_args!("cannot create {path}"), cause))?;
        match rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN) => return Err(in_use("another server listens there")),
            outcome => {
                outcome.map_err(|cause| Error::os(format_args!("cannot lock {path}"), cause))?
            }
        }
        // Otherwise its last holder has removed it meanwhile, and it locks nothing.
        if is_at(path, &fstat(&lock).map_err(std::io::Error::from)?) {
            return Ok(lock);
        }
    }
}

fn remove_if_stale(path: &str) -> Result<()> {
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    if !found.file_type().is_socket() {
        return Err(in_use("that path is taken by something that is not a socket"));
    }
    match rustix::net::connect(&Socket::open()?.0, &socket::address(path)?) {
        Err(Errno::CONNREFUSED) => fs::remove_file(path)
            .map_err(|cause| Error::os("cannot remove the socket that a dead server left", cause)),
        Err(Errno::ACCESS) => Err(in_use("another user's socket is there")),
        _ => Err(in_use("another program listens there")),
    }
}

impl SocketFile {
    /// Binds `socket`, which does not listen yet, so nobody connects before the mode is set.
    pub fn bind(socket: &Socket, path: &str, for_all_users: bool) -> Result<SocketFile> {
        let lock = lock(&lock_path(path))?;
        let mut file = SocketFile { path: path.to_owned(), made: None, lock };
        remove_if_stale(path)?;
        rustix::net::bind(&socket.0, &socket::address(path)?).map_err(std::io::Error::from)?;
        file.made = Some(lstat(path).map_err(std::io::Error::from)?);
        let mode = Permissions::from_mode(if for_all_users { 0o666 } else { 0o600 });
        fs::set_permissions(path, mode)
            .map_err(|cause| Error::os("cannot set the socket's mode", cause))?;
        Ok(file)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // A forked child must leave its parent's files alone.
        if self.lock.is_inherited() {
            return;
        }
        // A lock file with contents is somebody else's file of that name.
        let is_ours = |it: &Stat| FileType::from_raw_mode(it.st_mode).is_file() && it.st_size == 0;
        let lock = fstat(&self.lock).ok().filter(is_ours);
        for (path, file) in [(&self.path, &self.made), (&lock_path(&self.path), &lock)] {
            if file.as_ref().is_some_and(|file| is_at(path, file)) {
                let _ = fs::remove_file(path);
            }
        }
    }
}
