//! The functions of the C library for sockets.
//!
//! The kernel's TCP runs on real time, so an IPv4 socket is really a Unix one, whose abstract name holds
//! its address. Every abstract name starts with this process's id, so that runs do not meet.

use crate::calls::{poll_until, replace};
use crate::scheduler::{NEVER, Turn};
use libc::{
    AF_INET, AF_UNIX, c_int, c_void, msghdr, pollfd, sockaddr, sockaddr_in, sockaddr_un, socklen_t,
};
use std::slice;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

const UNIX_FAMILY: [u8; 2] = (AF_UNIX as u16).to_ne_bytes();
const INET_FAMILY: [u8; 2] = (AF_INET as u16).to_ne_bytes();

fn prefix() -> Vec<u8> {
    [&UNIX_FAMILY[..], b"\0coverb-simulation", &std::process::id().to_ne_bytes()].concat()
}

/// The kernel's name for what the program calls `address`. Port 0 stands for a new port.
fn kernel_name(address: &[u8]) -> Vec<u8> {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(40_000);
    let mut name = [&prefix(), address].concat();
    if address.starts_with(&INET_FAMILY) && address[2..4] == [0, 0] {
        name[prefix().len()..][2..4]
            .copy_from_slice(&NEXT_PORT.fetch_add(1, Relaxed).to_be_bytes());
    }
    name
}

/// Gives `call` the kernel's name for an address.
///
/// # Safety
/// The address is readable.
unsafe fn give_name(
    (address, len): (*const sockaddr, socklen_t),
    call: impl FnOnce(*const sockaddr, socklen_t) -> c_int,
) -> c_int {
    // SAFETY: the caller vouches for it.
    let name = kernel_name(unsafe { slice::from_raw_parts(address.cast(), len as usize) });
    call(name.as_ptr().cast(), name.len() as socklen_t)
}

/// Takes a name from `call`, and gives the program the address that it stands for.
///
/// # Safety
/// The address is null, or writable for as many bytes as `len` says.
unsafe fn take_name(
    (address, len): (*mut sockaddr, *mut socklen_t),
    call: impl FnOnce(*mut sockaddr, &mut socklen_t) -> c_int,
) -> c_int {
    let mut name = [0u8; size_of::<sockaddr_un>()];
    let mut name_len = name.len() as socklen_t;
    let result = call(name.as_mut_ptr().cast(), &mut name_len);
    if result >= 0 && !address.is_null() {
        let name = &name[..name_len as usize];
        let name = name.strip_prefix(&prefix()[..]).unwrap_or(name);
        // SAFETY: the caller vouches for both.
        unsafe {
            address.cast::<u8>().copy_from(name.as_ptr(), name.len().min(*len as usize));
            *len = name.len() as socklen_t;
        }
    }
    result
}

/// Takes a step. If the socket is one that blocks, it then waits for `events`.
fn before_call(turn: &mut Turn, fd: c_int, events: i16) {
    // SAFETY: the call takes no pointers.
    if unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_NONBLOCK == 0 {
        poll_until(turn, &mut [pollfd { fd, events, revents: 0 }], NEVER);
    } else {
        turn.step();
    }
}

replace! {
    fn socket(_, family: c_int, kind: c_int, protocol: c_int) -> c_int {
        assert!([AF_INET, AF_UNIX].contains(&family), "the simulation lacks the family {family}");
        socket(AF_UNIX, kind, 0)
    }

    fn setsockopt(
        _, fd: c_int, level: c_int, option: c_int, value: *const c_void, len: socklen_t
    ) -> c_int {
        if level == libc::SOL_SOCKET { setsockopt(fd, level, option, value, len) } else { 0 }
    }

    fn bind(_, fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
        give_name((address, len), |name, len| bind(fd, name, len))
    }

    fn connect(turn, fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
        if c_int::from((*address).sa_family) == AF_INET {
            let own = sockaddr_in { sin_port: 0, ..*address.cast() };
            give_name(((&raw const own).cast(), len), |name, len| bind(fd, name, len));
            // A small buffer cuts frames into pieces, and makes the sender wait for room.
            let bytes: c_int = turn.random.choice([4 << 10, 32 << 10, 200 << 10]).unwrap();
            setsockopt(fd, libc::SOL_SOCKET, libc::SO_SNDBUF, (&raw const bytes).cast(), 4);
        }
        turn.step();
        give_name((address, len), |name, len| connect(fd, name, len))
    }

    fn accept4(turn, fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int {
        before_call(turn, fd, libc::POLLIN);
        take_name((address, len), |name, len| accept4(fd, name, len, flags))
    }

    fn getsockname(_, fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
        take_name((address, len), |name, len| getsockname(fd, name, len))
    }

    fn getpeername(_, fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
        take_name((address, len), |name, len| getpeername(fd, name, len))
    }

    fn send(turn, fd: c_int, bytes: *const c_void, len: usize, flags: c_int) -> isize {
        before_call(turn, fd, libc::POLLOUT);
        send(fd, bytes, len, flags | libc::MSG_DONTWAIT)
    }

    fn sendmsg(turn, fd: c_int, message: *const msghdr, flags: c_int) -> isize {
        before_call(turn, fd, libc::POLLOUT);
        sendmsg(fd, message, flags | libc::MSG_DONTWAIT)
    }

    fn recv(turn, fd: c_int, bytes: *mut c_void, len: usize, flags: c_int) -> isize {
        before_call(turn, fd, libc::POLLIN);
        recv(fd, bytes, len, flags | libc::MSG_DONTWAIT)
    }

    fn recvmsg(turn, fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
        before_call(turn, fd, libc::POLLIN);
        recvmsg(fd, message, flags | libc::MSG_DONTWAIT)
    }
}
