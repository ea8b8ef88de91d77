//! Connection setup, with librdmacm's blocking calls. The request's private data is the message size.

use std::net::SocketAddr;
use std::{io, mem, ptr};

use anyhow::{Context, Result, ensure};
use rdma_sys::*;
use socket2::SockAddr;

const RESOLVE_TIMEOUT_MS: i32 = 2000;

/// A live `rdma_cm_id` without an event channel of ours, so that calls on it block until they are done.
pub struct Id(*mut rdma_cm_id);

/// Checks the result of an `rdma_*` call.
pub fn check(verb: &'static str, result: i32) -> Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()).context(verb) }
}

impl Id {
    fn new() -> Result<Self> {
        let mut id = ptr::null_mut();
        // SAFETY: `id` is writable, and the channel and the context may be null.
        let result = unsafe {
            rdma_create_id(ptr::null_mut(), &mut id, ptr::null_mut(), rdma_port_space::RDMA_PS_TCP)
        };
        check("rdma_create_id", result).map(|()| Self(id))
    }

    pub fn listen(address: SocketAddr) -> Result<Self> {
        let (id, address) = (Self::new()?, SockAddr::from(address));
        // SAFETY: the id is live, and the address is only read, during the call.
        check("rdma_bind_addr", unsafe {
            rdma_bind_addr(id.0, address.as_ptr().cast_mut().cast())
        })?;
        // SAFETY: the id is live.
        check("rdma_listen", unsafe { rdma_listen(id.0, 1) })?;
        Ok(id)
    }

    pub fn resolve(address: SocketAddr) -> Result<Self> {
        let (id, address) = (Self::new()?, SockAddr::from(address));
        let target = address.as_ptr().cast_mut().cast();
        // SAFETY: the id is live, the source may be null, and the target is only read, during the call.
        check("rdma_resolve_addr", unsafe {
            rdma_resolve_addr(id.0, ptr::null_mut(), target, RESOLVE_TIMEOUT_MS)
        })?;
        // SAFETY: the id is live.
        check("rdma_resolve_route", unsafe { rdma_resolve_route(id.0, RESOLVE_TIMEOUT_MS) })?;
        Ok(id)
    }

    pub fn as_ptr(&self) -> *mut rdma_cm_id {
        self.0
    }

    pub fn port(&self) -> u16 {
        // SAFETY: the id is live.
        u16::from_be(unsafe { rdma_get_src_port(self.0) })
    }

    /// Waits for a client, and gives its id and message size.
    pub fn next_request(&self) -> Result<(Self, u32)> {
        let mut id = ptr::null_mut();
        // SAFETY: the listener is live and `id` is writable.
        check("rdma_get_request", unsafe { rdma_get_request(self.0, &mut id) })?;
        let id = Self(id);
        // SAFETY: the new id keeps its request event until it is accepted, and on a connected port space
        // the event's parameters are `conn`.
        let request = unsafe { &(*(*id.0).event).param.conn };
        ensure!(
            !request.private_data.is_null() && request.private_data_len >= 4,
            "the client stated no size"
        );
        // SAFETY: the event holds at least four bytes there, as just checked.
        let size = u32::from_be_bytes(unsafe { request.private_data.cast::<[u8; 4]>().read() });
        Ok((id, size))
    }

    pub fn accept(&self) -> Result<()> {
        // SAFETY: the id is live, and the parameters outlive the call.
        check("rdma_accept", unsafe { rdma_accept(self.0, &mut parameters()) })
    }

    pub fn connect(&self, size: u32) -> Result<()> {
        let size = size.to_be_bytes();
        let mut parameters = rdma_conn_param {
            private_data: size.as_ptr().cast(),
            private_data_len: 4,
            ..parameters()
        };
        // SAFETY: the id is live, and the parameters and their private data outlive the call.
        check("rdma_connect", unsafe { rdma_connect(self.0, &mut parameters) })
    }
}

fn parameters() -> rdma_conn_param {
    // SAFETY: the struct holds only integers and a pointer, for which zero is valid.
    rdma_conn_param { retry_count: 6, rnr_retry_count: 6, ..unsafe { mem::zeroed() } }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the id is live and is not used again. `Link` has already destroyed its queue pair.
        unsafe { rdma_destroy_id(self.0) };
    }
}
