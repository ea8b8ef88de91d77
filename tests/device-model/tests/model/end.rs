//! One end of a connection: its queues, its memory and the requests posted on it.

use std::ffi::c_int;
use std::ptr::null_mut;

use coverb_device_model::ffi::*;
use coverb_device_model::sys::*;

use crate::rig::{Id, errno, read, set_nonblocking};

pub const MEMORY_BYTES: usize = 4096;
pub const ALL_RIGHTS: ibv_access_flags = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC
    | IBV_ACCESS_MW_BIND;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub queue_depth: u32,
    pub cq_entries: c_int,
    pub read_depth: u8,
}

impl Default for Sizes {
    fn default() -> Self {
        Self { queue_depth: 4, cq_entries: 8, read_depth: 2 }
    }
}

#[derive(Clone, Copy)]
pub struct Region {
    pub mr: *mut ibv_mr,
    pub key: u32,
    start: *mut u8,
}

impl Region {
    pub fn new(pd: *mut ibv_pd, len: usize, rights: ibv_access_flags) -> Self {
        let start: *mut u8 = vec![0u64; len.div_ceil(8)].leak().as_mut_ptr().cast();
        // SAFETY: the memory is never freed.
        let mr = unsafe { ibv_reg_mr(pd, start.cast(), len, rights as c_int) };
        Self { mr, key: if mr.is_null() { 0 } else { read(mr).lkey }, start }
    }

    pub fn sge(&self, offset: usize, len: usize) -> ibv_sge {
        ibv_sge { addr: (self.start as usize + offset) as u64, length: len as u32, lkey: self.key }
    }

    pub fn store(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the tests stay within the memory.
        unsafe { self.start.add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub fn load(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: the tests stay within the memory, and the device is not writing it now.
        unsafe { std::slice::from_raw_parts(self.start.add(offset), len) }.to_vec()
    }
}

/// A send work request. It starts out signalled.
#[derive(Clone)]
pub struct Work {
    wr: ibv_send_wr,
    pub sges: Vec<ibv_sge>,
}

impl Work {
    pub fn new(opcode: ibv_wr_opcode, sges: &[ibv_sge]) -> Self {
        let wr = ibv_send_wr { opcode, send_flags: IBV_SEND_SIGNALED, ..Default::default() };
        Self { wr, sges: sges.to_vec() }
    }

    pub fn send(sge: ibv_sge) -> Self {
        Self::new(IBV_WR_SEND, &[sge])
    }

    /// A read or write. The `lkey` of `remote` serves as the remote key.
    pub fn rdma(opcode: ibv_wr_opcode, local: ibv_sge, remote: ibv_sge) -> Self {
        let mut work = Self::new(opcode, &[local]);
        (work.wr.wr.rdma.remote_addr, work.wr.wr.rdma.rkey) = (remote.addr, remote.lkey);
        work
    }

    pub fn atomic(opcode: ibv_wr_opcode, local: ibv_sge, remote: ibv_sge, args: [u64; 2]) -> Self {
        let mut work = Self::new(opcode, &[local]);
        (work.wr.wr.atomic.remote_addr, work.wr.wr.atomic.rkey) = (remote.addr, remote.lkey);
        [work.wr.wr.atomic.compare_add, work.wr.wr.atomic.swap] = args;
        work
    }

    /// Binds `mw` to `span` of `mr` for writing, under the key in `span`.
    pub fn bind(mw: *mut ibv_mw, mr: *mut ibv_mr, span: ibv_sge) -> Self {
        let mut work = Self::new(IBV_WR_BIND_MW, &[]);
        let (addr, length, mw_access_flags) =
            (span.addr, span.length.into(), IBV_ACCESS_REMOTE_WRITE);
        let bind_info = ibv_mw_bind_info { mr, addr, length, mw_access_flags };
        work.wr.__bindgen_anon_2.bind_mw =
            ibv_send_wr__bindgen_ty_4__bindgen_ty_1 { mw, rkey: span.lkey, bind_info };
        work
    }

    pub fn invalidate(key: u32) -> Self {
        Self::new(IBV_WR_LOCAL_INV, &[]).imm(key)
    }

    pub fn imm(mut self, imm: u32) -> Self {
        self.wr.__bindgen_anon_1.imm_data = imm;
        self
    }

    pub fn flags(mut self, flags: ibv_send_flags) -> Self {
        self.wr.send_flags = flags;
        self
    }
}

pub struct End {
    pub id: Id,
    pub pd: *mut ibv_pd,
    pub channel: *mut ibv_comp_channel,
    pub cq: *mut ibv_cq,
    pub qp: *mut ibv_qp,
    pub memory: Region,
    ops: ibv_context_ops,
}

// SAFETY: the model's objects and the leaked memory belong to no thread.
unsafe impl Send for End {}

impl End {
    pub fn new(id: Id, pd: *mut ibv_pd, sizes: Sizes) -> Self {
        let context = read(id.0).verbs;
        let channel = ibv_create_comp_channel(context);
        set_nonblocking(read(channel).fd);
        let cq = ibv_create_cq(context, sizes.cq_entries, null_mut(), channel, 0);
        let cap = ibv_qp_cap {
            max_send_wr: sizes.queue_depth,
            max_recv_wr: sizes.queue_depth,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data: 64,
        };
        let mut init = ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            cap,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: `init` is live.
        unsafe { rdma_create_qp(id.0, pd, &mut init) };
        let memory = Region::new(pd, MEMORY_BYTES, ALL_RIGHTS);
        Self { id, pd, channel, cq, qp: read(id.0).qp, memory, ops: read(context).ops }
    }

    pub fn sge(&self, offset: usize, len: usize) -> ibv_sge {
        self.memory.sge(offset, len)
    }

    /// Posts a chain with one call, numbering its requests from zero.
    pub fn post(&self, chain: &[Work]) -> c_int {
        let mut wrs: Vec<_> = chain.iter().map(|work| work.wr).collect();
        let first = wrs.as_mut_ptr();
        // SAFETY: the indexes are within `wrs`, and the chain and its lists live through the call.
        unsafe {
            for (index, work) in chain.iter().enumerate() {
                let wr = first.add(index);
                (*wr).wr_id = index as u64;
                (*wr).sg_list = work.sges.as_ptr().cast_mut();
                (*wr).num_sge = work.sges.len() as c_int;
                (*wr).next = if index + 1 < chain.len() { wr.add(1) } else { null_mut() };
            }
            self.ops.post_send.unwrap()(self.qp, first, &mut null_mut())
        }
    }

    pub fn receive(&self, sges: &[ibv_sge]) -> c_int {
        let (sg_list, num_sge) = (sges.as_ptr().cast_mut(), sges.len() as c_int);
        let mut wr = ibv_recv_wr { wr_id: u64::MAX, next: null_mut(), sg_list, num_sge };
        // SAFETY: the request and its list live through the call.
        unsafe { self.ops.post_recv.unwrap()(self.qp, &mut wr, &mut null_mut()) }
    }

    pub fn poll(&self) -> Vec<ibv_wc> {
        let mut wcs = [ibv_wc::default(); 16];
        // SAFETY: the array has room for 16.
        let count = unsafe { self.ops.poll_cq.unwrap()(self.cq, 16, wcs.as_mut_ptr()) };
        wcs[..count.max(0) as usize].to_vec()
    }

    pub fn fd(&self) -> c_int {
        read(self.channel).fd
    }

    pub fn arm(&self) {
        // SAFETY: the queue is live.
        assert_eq!(unsafe { self.ops.req_notify_cq.unwrap()(self.cq, 0) }, 0);
    }

    /// Fetches a completion event without acknowledging it.
    pub fn fetch_event(&self) -> Result<(), c_int> {
        // SAFETY: both outputs are live.
        match unsafe { ibv_get_cq_event(self.channel, &mut null_mut(), &mut null_mut()) } {
            0 => Ok(()),
            _ => Err(errno()),
        }
    }

    pub fn alloc_window(&self) -> *mut ibv_mw {
        // SAFETY: the domain is live.
        unsafe { self.ops.alloc_mw.unwrap()(self.pd, IBV_MW_TYPE_2) }
    }

    pub fn dealloc_window(&self, mw: *mut ibv_mw) -> c_int {
        // SAFETY: the model looks the pointer up.
        unsafe { self.ops.dealloc_mw.unwrap()(mw) }
    }

    /// Posts the bind of a new window over bytes 64 to 128, and gives it with that span and key.
    pub fn open_window(&self) -> (*mut ibv_mw, ibv_sge) {
        let mw = self.alloc_window();
        let span = ibv_sge { lkey: read(mw).rkey + 1, ..self.sge(64, 64) };
        assert_eq!(self.post(&[Work::bind(mw, self.memory.mr, span)]), 0);
        (mw, span)
    }

    pub fn set_error(&self) {
        let mut attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        // SAFETY: `attr` is live.
        assert_eq!(unsafe { ibv_modify_qp(self.qp, &mut attr, IBV_QP_STATE as c_int) }, 0);
    }

    pub fn destroy_qp(&self) {
        assert_eq!(ibv_destroy_qp(self.qp), 0);
        // SAFETY: the id is live.
        unsafe { (*self.id.0).qp = null_mut() };
    }

    pub fn close(&self) {
        let events = read(self.id.0).channel;
        self.destroy_qp();
        assert_eq!(ibv_dereg_mr(self.memory.mr), 0);
        assert_eq!(ibv_destroy_cq(self.cq), 0);
        assert_eq!(ibv_destroy_comp_channel(self.channel), 0);
        assert_eq!(rdma_destroy_id(self.id.0), 0);
        rdma_destroy_event_channel(events);
    }
}

/// A write of the first 8 bytes of one end to the same place at the other.
pub fn write(from: &End, to: &End) -> Work {
    Work::rdma(IBV_WR_RDMA_WRITE, from.sge(0, 8), to.sge(0, 8))
}
