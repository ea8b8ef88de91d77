//! iWARP runs over TCP, so the two cannot listen on one port. The TCP listener keeps it, and answers
//! an iWARP client as an iWARP listener would refuse one, naming the port where RDMA is served.
#![allow(unsafe_code)]

use crate::link::Interest;
use rustix::net::{RecvFlags, SendFlags};
use std::ffi::c_int;
use std::os::fd::BorrowedFd;

/// The frames of MPA (RFC 5044): a key, flags, a revision, and the length of the private data.
const REQUEST_KEY: &[u8; 16] = b"MPA ID Req Frame";
const REPLY_KEY: &[u8; 16] = b"MPA ID Rep Frame";
const HEADER_BYTES: usize = 20;
const MOST_PRIVATE_BYTES: usize = 512;
const REJECTED: u8 = 0x20;
/// The private data starts with four bytes of read depths (RFC 6581).
const ENHANCED: u8 = 0x10;
/// What precedes the port. As the text of a refusal it is empty.
const MARK: &[u8] = b"\0port";

/// The port that a refusal names, if it does.
pub(super) fn named_port(private_data: &[u8]) -> Option<u16> {
    private_data.strip_prefix(MARK)?.first_chunk().copied().map(u16::from_le_bytes)
}

/// Makes a TCP listener hold each client back until its first bytes have come, for up to 3 s.
pub(super) fn accept_with_first_bytes(listener: Interest) {
    let seconds: c_int = 3;
    let (value, len) = ((&raw const seconds).cast(), size_of::<c_int>() as _);
    // SAFETY: the value is readable. Every TCP socket has this option.
    unsafe { libc::setsockopt(listener.fd, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, value, len) };
}

/// If an iWARP client is on this new socket, sends it to `port` and returns `true`.
pub(super) fn answer(socket: Interest, port: u16) -> bool {
    // SAFETY: an interest's descriptor is open while its link lives.
    let socket = unsafe { BorrowedFd::borrow_raw(socket.fd) };
    let mut request = [0; HEADER_BYTES + MOST_PRIVATE_BYTES];
    let peeked = rustix::net::recv(socket, &mut request, RecvFlags::PEEK | RecvFlags::DONTWAIT);
    if !(peeked.is_ok_and(|(len, _)| len >= HEADER_BYTES) && request.starts_with(REQUEST_KEY)) {
        return false;
    }
    let (flags, revision) = (request[16] & ENHANCED, request[17]);
    let depths = &[0; 4][..if flags == ENHANCED { 4 } else { 0 }];
    let data = [depths, MARK, &port.to_le_bytes()].concat();
    let reply =
        [&REPLY_KEY[..], &[flags | REJECTED, revision, 0, data.len() as u8], &data].concat();
    // Closing with unread bytes would reset the connection. If either call fails, the client is gone.
    let _ = rustix::net::recv(socket, &mut request, RecvFlags::DONTWAIT);
    let _ = rustix::net::send(socket, &reply, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    true
}
