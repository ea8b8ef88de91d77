//! The file of a listener whose address is a path.
//!
//! A lock on `PATH.lock` decides who owns the path, so two servers that start together cannot both
//! take the socket of a dead one for theirs. Nothing but a socket that nobody listens on is replaced.

use super::socket::{self, Socket};
use crate::error::{Error, ErrorKind, Result};
use rustix::fs::{FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use std::fs::{self, File, Metadata, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};

/// Dropping it removes the socket and the lock.
pub(super) struct SocketFile {
    path: String,
    /// The socket that was made at `path`, once there is one.
    made: Option<Metadata>,
    lock: File,
    /// A forked child must leave its parent's files alone.
    owner: u32,
}

fn in_use(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::AddrInUse, why)
}

fn is_at(path: &str, file: &Metadata) -> bool {
    fs::symlink_metadata(path).is_ok_and(|it| (it.dev(), it.ino()) == (file.dev(), file.ino()))
}

fn lock_path(path: &str) -> String {
    format!("{path}.lock")
}

fn lock(path: &str) -> Result<File> {
    let flags = OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    loop {
        let lock = rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)
            .map_err(|cause| Error::os(format_args!("cannot create {path}"), cause))?;
        match rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN) => return Err(in_use("another server listens there")),
            outcome => {
                outcome.map_err(|cause| Error::os(format_args!("cannot lock {path}"), cause))?
            }
        }
        let lock = File::from(lock);
        // Otherwise its last holder has removed it meanwhile, and it locks nothing.
        if is_at(path, &lock.metadata()?) {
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
        let (lock, owner) = (lock(&lock_path(path))?, std::process::id());
        let mut file = SocketFile { path: path.to_owned(), made: None, lock, owner };
        remove_if_stale(path)?;
        rustix::net::bind(&socket.0, &socket::address(path)?).map_err(std::io::Error::from)?;
        file.made = Some(fs::symlink_metadata(path)?);
        let mode = Permissions::from_mode(if for_all_users { 0o666 } else { 0o600 });
        fs::set_permissions(path, mode)
            .map_err(|cause| Error::os("cannot set the socket's mode", cause))?;
        Ok(file)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.owner != std::process::id() {
            return;
        }
        // A lock file with contents is somebody else's file of that name.
        let lock = self.lock.metadata().ok().filter(|it| it.is_file() && it.len() == 0);
        for (path, file) in [(&self.path, &self.made), (&lock_path(&self.path), &lock)] {
            if file.as_ref().is_some_and(|file| is_at(path, file)) {
                let _ = fs::remove_file(path);
            }
        }
        // A forked child shares the lock, which would otherwise last as long as it does.
        let _ = self.lock.unlock();
    }
}
