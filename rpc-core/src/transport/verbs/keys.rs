//! The remote keys of one connection.
//!
//! A type 2 window gives a key that works on one queue pair alone, and costs no registration.
//! Without windows, for read-only mappings and above 2 GiB, the region gets a registration of its
//! own, whose key any peer on the device could use.
#![allow(unsafe_code)]

use super::device::{Domain, Mr, expect_released};
use super::library::created;
use super::sys;
use crate::error::Result;
use crate::memory::{Pool, Span};
use crate::wire::{Access, Serial};
use rustc_hash::FxHashMap;
use std::ptr::NonNull;

/// Allocating a window is a slow command on hardware, so some are kept for reuse.
const SPARE_WINDOWS: usize = 16;
/// A key has 8 bits that change with each bind. The window retires before a revoked key recurs.
const BINDS_PER_WINDOW: u8 = u8::MAX;

/// mlx5 refuses to bind more.
const WINDOW_BYTES: usize = 1 << 31;

struct Window {
    raw: NonNull<sys::ibv_mw>,
    domain: &'static Domain,
    rkey: u32,
    binds: u8,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for Window {}

impl Window {
    fn allocate(domain: &'static Domain) -> Result<Window> {
        let allocate = domain.operations().alloc_mw.expect("the device has windows");
        // SAFETY: the domain is live, and so is the window that comes back.
        unsafe {
            let raw = created("ibv_alloc_mw", allocate(domain.pd.as_ptr(), sys::IBV_MW_TYPE_2))?;
            Ok(Window { raw, domain, rkey: raw.as_ref().rkey, binds: 0 })
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let free = self.domain.operations().dealloc_mw.expect("the device has windows");
        // SAFETY: a window is dropped after its invalidation has completed or its queue pair has stopped.
        expect_released("ibv_dealloc_mw", unsafe { free(self.raw.as_ptr()) });
    }
}

enum Key {
    Window(Window),
    Own { _registration: Mr },
    Freed,
}

struct Opening {
    // The key drops before the memory.
    key: Key,
    _span: Span,
}

#[derive(Default)]
pub(super) struct Keys {
    open: FxHashMap<Serial, Opening>,
    spare: Vec<Window>,
}

/// The rights that the device must enforce. The owner's CPU serves host atomics.
pub(super) fn device_rights(access: Access) -> u32 {
    let atomic = access.contains(Access::ATOMIC) && !access.contains(Access::HOST_ATOMIC);
    (u32::from(access.contains(Access::READ)) * sys::IBV_ACCESS_REMOTE_READ)
        | (u32::from(access.contains(Access::WRITE)) * sys::IBV_ACCESS_REMOTE_WRITE)
        | (u32::from(atomic) * sys::IBV_ACCESS_REMOTE_ATOMIC)
}

impl Keys {
    /// The key for `span`, and the work request, if any, that must be posted to make it valid.
    pub fn open(
        &mut self,
        domain: &'static Domain,
        pool: &Pool,
        region: Serial,
        span: &Span,
        rights: u32,
    ) -> Result<(u32, Option<sys::ibv_send_wr>)> {
        let shared = (domain.limits.windows && span.len() <= WINDOW_BYTES)
            .then(|| domain.local_key(span.block(), pool))
            .transpose()?;
        let (key, rkey, bind) = match shared.and_then(|it| it.bindable) {
            Some(mr) => {
                let mut window = self.spare.pop().map_or_else(|| Window::allocate(domain), Ok)?;
                window.rkey = window.rkey & !0xff | window.rkey.wrapping_add(1) & 0xff;
                window.binds += 1;
                let mut bind =
                    sys::ibv_send_wr { opcode: sys::IBV_WR_BIND_MW, ..Default::default() };
                bind.__bindgen_anon_2.bind_mw = sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
                    mw: window.raw.as_ptr(),
                    rkey: window.rkey,
                    bind_info: sys::ibv_mw_bind_info {
                        mr: mr.as_ptr(),
                        addr: span.start().addr() as u64,
                        length: span.len() as u64,
                        mw_access_flags: rights,
                    },
                };
                let rkey = window.rkey;
                (Key::Window(window), rkey, Some(bind))
            }
            None => {
                let writes = rights != sys::IBV_ACCESS_REMOTE_READ;
                let access = rights | (u32::from(writes) * sys::IBV_ACCESS_LOCAL_WRITE);
                // SAFETY: the opening holds the span for longer than the registration.
                let mr = unsafe { domain.register(span.start(), span.len(), access) }?;
                let rkey = mr.rkey();
                (Key::Own { _registration: mr }, rkey, None)
            }
        };
        self.open.insert(region, Opening { key, _span: span.clone() });
        Ok((rkey, bind))
    }

    /// Ends the key at once, or returns the work request that will; then call [`Keys::closed`].
    pub fn close(&mut self, region: Serial) -> Option<sys::ibv_send_wr> {
        let Some(Opening { key: Key::Window(window), .. }) = self.open.get(&region) else {
            self.open.remove(&region);
            return None;
        };
        let mut invalidate =
            sys::ibv_send_wr { opcode: sys::IBV_WR_LOCAL_INV, ..Default::default() };
        invalidate.__bindgen_anon_1.invalidate_rkey = window.rkey;
        Some(invalidate)
    }

    /// Frees the windows of a queue pair that has stopped, which cannot be destroyed while one is
    /// bound to it. Their memory is kept until it has been.
    pub fn free_windows(&mut self) {
        self.open.values_mut().for_each(|opening| opening.key = Key::Freed);
    }

    pub fn closed(&mut self, region: Serial) {
        if let Some(Opening { key: Key::Window(window), _span }) = self.open.remove(&region) {
            if window.binds < BINDS_PER_WINDOW && self.spare.len() < SPARE_WINDOWS {
                // SAFETY: the window is live and idle. A bind names it by this field, and keeping
                // that up to date is left to the user of a type 2 window.
                unsafe { (*window.raw.as_ptr()).rkey = window.rkey };
                self.spare.push(window);
            } else {
                drop(window);
            }
        }
    }
}
