//! Whose process is at the other end of a socket.

use crate::error::{Error, ErrorKind};
use crate::fork::PerProcess;
use std::fs::read_to_string;

/// The id under which the kernel shows every user that the reader's user namespace does not map.
static OVERFLOW_UID: PerProcess<u32> = PerProcess::with(|| {
    let text = read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
    text.trim().parse().unwrap_or(65_534)
});

fn maps_every_user() -> bool {
    let map = read_to_string("/proc/self/uid_map").unwrap_or_default();
    let counts = map.lines().filter_map(|line| line.split_whitespace().nth(2)?.parse::<u64>().ok());
    counts.sum::<u64>() == u64::from(u32::MAX)
}

/// Whether the peer's id may stand for any of several users.
fn is_unknown(peer: &libc::ucred) -> bool {
    peer.uid == *OVERFLOW_UID.get() && peer.pid as u32 != std::process::id() && !maps_every_user()
}

pub(super) fn is_own_user(peer: &libc::ucred) -> bool {
    peer.uid == rustix::process::geteuid().as_raw() && !is_unknown(peer)
}

/// The refusal of the end that is `whose`. Its credentials are known only at the other end.
pub(super) fn other_user(whose: &str, peer: Option<&libc::ucred>) -> Error {
    let fault = match peer.filter(|peer| is_unknown(peer)) {
        Some(peer) => format!("has uid {}, which in this user namespace may be any user", peer.uid),
        None => "belongs to another user".into(),
    };
    let fault = format!("the {whose} {fault}; both ends must set allow_other_users");
    Error::new(ErrorKind::Refused, fault)
}
