//! An open device with its protection domain, and the registration of memory with it.
#![allow(unsafe_code)]

use super::cm::Id;
use super::library::{api, created, text, verbs_result};
use super::sys;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Block, Pool, Registration};
use parking_lot::Mutex;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};

/// What a device can do.
pub(super) struct Limits {
    pub name: String,
    pub attributes: sys::ibv_device_attr,
    pub iwarp: bool,
    /// It has type 2 memory windows.
    pub windows: bool,
}

impl Limits {
    /// # Safety
    /// `context` is open.
    pub unsafe fn query(context: NonNull<sys::ibv_context>) -> Result<Limits> {
        const TYPE_2: u32 = sys::IBV_DEVICE_MEM_WINDOW_TYPE_2A | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let mut attributes = sys::ibv_device_attr::default();
        // SAFETY: the context is open, so its device and its table of operations are valid.
        unsafe {
            verbs_result(
                "ibv_query_device",
                api().ibv_query_device(context.as_ptr(), &mut attributes),
            )?;
            let (device, operations) = (context.as_ref().device, &context.as_ref().ops);
            Ok(Limits {
                name: text(api().ibv_get_device_name(device)),
                iwarp: (*device).transport_type == sys::IBV_TRANSPORT_IWARP,
                windows: attributes.device_cap_flags & TYPE_2 != 0
                    && attributes.max_mw > 0
                    && operations.alloc_mw.is_some(),
                attributes,
            })
        }
    }

    pub fn is_soft_roce(&self) -> bool {
        self.attributes.vendor_id == 0xff_ffff
    }

    /// Whether it is Soft-RoCE or Soft-iWARP.
    pub fn is_software(&self) -> bool {
        self.is_soft_roce() || self.attributes.vendor_id == 0x62_6d74
    }

    pub fn has_atomics(&self) -> bool {
        self.attributes.atomic_cap != sys::IBV_ATOMIC_NONE
    }
}

/// # Safety
/// `context` is open.
pub(super) unsafe fn query_port(
    context: NonNull<sys::ibv_context>,
    port: u8,
) -> Result<sys::ibv_port_attr> {
    let mut attributes = sys::ibv_port_attr::default();
    // SAFETY: the exported function fills the older layout, which is a prefix of this one.
    let code =
        unsafe { api().ibv_query_port(context.as_ptr(), port, (&raw mut attributes).cast()) };
    verbs_result("ibv_query_port", code).map(|()| attributes)
}

/// A device as librdmacm opened it. It lasts as long as the process.
pub(super) struct Domain {
    pub context: NonNull<sys::ibv_context>,
    pub pd: NonNull<sys::ibv_pd>,
    pub limits: Limits,
    /// librdmacm closes a removed device once no id is bound to it, which would leave our
    /// registrations dangling.
    _keeper: Option<Mutex<Id>>,
}

// SAFETY: libibverbs is thread-safe, and these fields do not change.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    /// The device that `id` is bound to.
    pub fn of(id: &Id) -> Result<&'static Domain> {
        static OPEN: Mutex<Vec<&'static Domain>> = Mutex::new(Vec::new());
        let context = id
            .context()
            .ok_or_else(|| Error::new(ErrorKind::Unreachable, "no RDMA device leads there"))?;
        let mut open = OPEN.lock();
        if let Some(domain) = open.iter().find(|domain| domain.context == context) {
            return Ok(domain);
        }
        let mut local: SocketAddr = id.local_addr();
        local.set_port(0);
        let keeper =
            Id::new().and_then(|mut keeper| keeper.bind(local).map(|()| Mutex::new(keeper)));
        // SAFETY: the context is open while `id` is bound to it.
        let (limits, pd) =
            unsafe { (Limits::query(context)?, api().ibv_alloc_pd(context.as_ptr())) };
        let mut domain =
            Domain { context, pd: created("ibv_alloc_pd", pd)?, limits, _keeper: keeper.ok() };
        // Some drivers advertise windows that their provider cannot allocate.
        domain.limits.windows = domain.limits.windows && domain.can_allocate_window();
        Ok(open.push_mut(Box::leak(Box::new(domain))))
    }

    fn can_allocate_window(&self) -> bool {
        let Some((allocate, free)) = self.operations().alloc_mw.zip(self.operations().dealloc_mw)
        else {
            return false;
        };
        // SAFETY: the domain is live, and the window is freed once, unbound.
        unsafe {
            NonNull::new(allocate(self.pd.as_ptr(), sys::IBV_MW_TYPE_2))
                .is_some_and(|it| free(it.as_ptr()) == 0)
        }
    }

    pub fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context stays open, and its table of operations does not change.
        unsafe { &(*self.context.as_ptr()).ops }
    }

    /// # Safety
    /// The range stays allocated until the result is dropped.
    pub unsafe fn register(&'static self, start: *mut u8, len: usize, access: u32) -> Result<Mr> {
        // SAFETY: the domain is live, and the caller vouches for the range.
        let raw = unsafe { api().ibv_reg_mr(self.pd.as_ptr(), start.cast(), len, access as _) };
        let raw = created("ibv_reg_mr", raw)
            .map_err(|it| it.context(format_args!("cannot register {len} bytes")))?;
        Ok(Mr { raw, domain: self, bindable: access & sys::IBV_ACCESS_MW_BIND != 0 })
    }

    /// The block's one registration with this device, which grants no remote right.
    pub fn local_key(&'static self, block: &Block, pool: &Pool) -> Result<LocalKey> {
        let pick = |registration: &dyn Registration| {
            (registration as &dyn std::any::Any)
                .downcast_ref::<Mr>()
                .filter(|mr| ptr::eq(mr.domain, self))
                .map(Mr::local)
        };
        let write = if block.is_writable() { sys::IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let bind = if self.limits.windows { sys::IBV_ACCESS_MW_BIND } else { 0 };
        // SAFETY: a block drops its registrations before it frees its memory.
        let register = |access| unsafe { self.register(block.start(), block.len(), access) };
        let attempt = || {
            // Linux counts the right to bind windows as a right to write, which a read-only mapping lacks.
            let mr = register(write | bind)
                .or_else(|error| if write == 0 { register(0) } else { Err(error) });
            mr.map(|mr| Box::new(mr) as Box<dyn Registration>)
        };
        block.registered(pick, attempt).or_else(|_| {
            // Idle blocks of the pool may be what fills the locked-memory limit.
            pool.trim();
            block.registered(pick, attempt)
        })
    }
}

/// A registration. Dropping it deregisters.
pub(super) struct Mr {
    raw: NonNull<sys::ibv_mr>,
    domain: &'static Domain,
    bindable: bool,
}

// SAFETY: libibverbs is thread-safe, and a registration does not change.
unsafe impl Send for Mr {}
// SAFETY: as above.
unsafe impl Sync for Mr {}

/// What work requests need of a registration. It is valid as long as that is.
#[derive(Clone, Copy)]
pub(super) struct LocalKey {
    pub lkey: u32,
    /// The registration, if windows can be bound to it.
    pub bindable: Option<NonNull<sys::ibv_mr>>,
}

impl Mr {
    pub fn local(&self) -> LocalKey {
        // SAFETY: the registration is live.
        let lkey = unsafe { self.raw.as_ref().lkey };
        LocalKey { lkey, bindable: self.bindable.then_some(self.raw) }
    }

    pub fn rkey(&self) -> u32 {
        // SAFETY: the registration is live.
        unsafe { self.raw.as_ref().rkey }
    }
}

impl Registration for Mr {
    fn release(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: work requests and windows hold what they use, so none uses this any more.
        let code = unsafe { api().ibv_dereg_mr(self.raw.as_ptr()) };
        expect_released("ibv_dereg_mr", code);
    }
}

/// Checks a call that ends the device's access to memory. After a device's removal such calls give
/// EIO, though the object is gone. Any other failure leaves the NIC able to write memory that is
/// about to be reused, and nothing can go on safely from there.
pub(super) fn expect_released(verb: &str, code: i32) {
    if let Err(error) = verbs_result(verb, code)
        && ![libc::EIO, libc::ENODEV, libc::ENXIO].contains(&code.abs())
    {
        eprintln!(
            "coverb: the RDMA device will not let go of memory, so the process must end: {error}"
        );
        std::process::abort();
    }
}
