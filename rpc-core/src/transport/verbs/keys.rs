//! The remote keys of one connection, which work on no other.
//!
//! In a device's shared domain a key is a type 2 window, which is tied to one queue pair and costs
//! no registration. In a connection's own domain it is a registration, which regions of the same bytes
//! and rights share.
#![allow(unsafe_code)]

use super::domain::{Domain, Mr, Scope};
use super::library::{created, released};
use super::registrations::{Registered, Whole, making_room};
use super::sys;
use crate::error::{Error, Result};
use crate::link;
use crate::memory::{LARGE_BLOCK_BYTES, Pool, Span};
use crate::wire::{Access, Key, Serial};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::collections::hash_map::Entry;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

/// Allocating a window is a slow command on hardware, so some are kept for reuse.
const SPARE_WINDOWS: usize = 16;
/// A key has 8 bits that change with each bind. The window retires before a revoked key recurs.
const BINDS_PER_WINDOW: u8 = u8::MAX;
/// mlx5 refuses to bind more.
const WINDOW_BYTES: u64 = 1 << 31;

/// Work requests that must be posted, in order.
pub(super) type Requests = SmallVec<[sys::ibv_send_wr; 1]>;

struct Window {
    raw: NonNull<sys::ibv_mw>,
    /// Until the window is freed.
    domain: Option<Arc<Domain>>,
    rkey: u32,
    binds: u8,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for Window {}

impl Window {
    fn allocate(domain: &Arc<Domain>) -> Result<Window> {
        let allocate = domain.context.operations().alloc_mw.expect("the device has windows");
        // SAFETY: the domain is live, and so is the window that comes back.
        unsafe {
            let raw = created("ibv_alloc_mw", allocate(domain.pd.as_ptr(), sys::IBV_MW_TYPE_2))?;
            Ok(Window { raw, domain: Some(domain.clone()), rkey: raw.as_ref().rkey, binds: 0 })
        }
    }

    fn bind(&mut self, mr: &Mr, addr: u64, length: u64, rights: u32) -> sys::ibv_send_wr {
        self.rkey = self.rkey & !0xff | self.rkey.wrapping_add(1) & 0xff;
        self.binds += 1;
        let bind_info =
            sys::ibv_mw_bind_info { mr: mr.raw.as_ptr(), addr, length, mw_access_flags: rights };
        let (mw, rkey) = (self.raw.as_ptr(), self.rkey);
        let mut bind = sys::ibv_send_wr { opcode: sys::IBV_WR_BIND_MW, ..Default::default() };
        bind.__bindgen_anon_2.bind_mw =
            sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 { mw, rkey, bind_info };
        bind
    }

    fn invalidate(&self) -> sys::ibv_send_wr {
        let mut request = sys::ibv_send_wr { opcode: sys::IBV_WR_LOCAL_INV, ..Default::default() };
        request.__bindgen_anon_1.invalidate_rkey = self.rkey;
        request
    }

    /// Says whether the device has let go of it.
    fn free(&mut self) -> bool {
        let Some(domain) = self.domain.take() else { return true };
        let free = domain.context.operations().dealloc_mw.expect("the device has windows");
        // SAFETY: a window is freed after its invalidation has completed or its queue pair has stopped.
        let freed = released("ibv_dealloc_mw", unsafe { free(self.raw.as_ptr()) });
        if !freed {
            std::mem::forget(domain);
        }
        freed
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.free();
    }
}

/// Some drivers advertise windows that their provider cannot allocate.
pub(super) fn can_allocate(domain: &Arc<Domain>) -> bool {
    Window::allocate(domain).is_ok()
}

enum Opening {
    Windows { windows: SmallVec<[Window; 1]>, _memory: Registered },
    Registration(Rights),
}

/// A start, a length and the device's access flags.
type Rights = (usize, usize, u32);

struct Registration {
    /// Another thread may have yet to set it.
    mr: Arc<OnceLock<Result<Mr>>>,
    regions: usize,
}

impl Registration {
    fn start(domain: &Arc<Domain>, pool: &Pool, span: &Span, access: u32) -> Result<Registration> {
        let (mr, is_large) = (Arc::<OnceLock<_>>::default(), span.len() >= LARGE_BLOCK_BYTES);
        let (slot, domain, pool, span) =
            (Arc::downgrade(&mr), domain.clone(), pool.clone(), span.clone());
        let register = move || {
            let outcome = making_room(Some(&pool), || domain.register(span.clone(), access));
            drop(slot.upgrade().map(|slot| slot.set(outcome)));
        };
        if is_large {
            drop(crate::spawn_thread("register", register)?)
        } else {
            register()
        }
        Ok(Registration { mr, regions: 0 })
    }
}

#[derive(Default)]
pub(super) struct Keys {
    open: FxHashMap<Serial, Opening>,
    registrations: FxHashMap<Rights, Registration>,
    spare: Vec<Window>,
}

pub(super) enum Closing {
    Done,
    /// Call [`Keys::closed`] once these have completed.
    After(Requests),
    /// The key still works.
    Failed,
}

/// The rights that the device must enforce. The owner's CPU serves host atomics.
fn device_rights(access: Access) -> u32 {
    let atomic = access.contains(Access::ATOMIC) && !access.contains(Access::HOST_ATOMIC);
    (u32::from(access.contains(Access::READ)) * sys::IBV_ACCESS_REMOTE_READ)
        | (u32::from(access.contains(Access::WRITE)) * sys::IBV_ACCESS_REMOTE_WRITE)
        | (u32::from(atomic) * sys::IBV_ACCESS_REMOTE_ATOMIC)
}

impl Keys {
    /// The keys for `span`, if it can have any, and the requests that make them valid. There is
    /// nothing yet while another thread registers it.
    pub fn open(
        &mut self,
        domain: &Arc<Domain>,
        pool: &Pool,
        region: Serial,
        span: &Span,
        access: Access,
    ) -> Result<Option<(link::Keys, Requests)>> {
        let (mut keys, mut binds) = <(link::Keys, Requests)>::default();
        let (rights, mut from) = (device_rights(access), span.start().expose_provenance() as u64);
        if rights == 0 || span.len() == 0 {
            return Ok(Some((keys, binds)));
        }
        if domain.scope == Scope::Connection {
            let writes = rights != sys::IBV_ACCESS_REMOTE_READ;
            let access = rights | (u32::from(writes) * sys::IBV_ACCESS_LOCAL_WRITE);
            let wanted = (from as usize, span.len(), access);
            let registration = match self.registrations.entry(wanted) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(Registration::start(domain, pool, span, access)?)
                }
            };
            registration.regions +=
                usize::from(self.open.insert(region, Opening::Registration(wanted)).is_none());
            let Some(outcome) = registration.mr.get() else { return Ok(None) };
            let key = outcome.as_ref().map(|mr| mr.rkey).map_err(Error::duplicate);
            keys.push(Key { from, key: key.inspect_err(|_| drop(self.close(region, true)))? });
            return Ok(Some((keys, binds)));
        }
        let memory = match Registered::whole(domain, span, Some(pool))? {
            Whole::Later => return Ok(None),
            Whole::Registered(memory) => Some(memory).filter(|it| it.mr.takes_windows),
            Whole::Unkept => None,
        };
        if let Some(memory) = memory {
            let (end, mut windows) = (from + span.len() as u64, SmallVec::new());
            while from < end {
                // No aligned word may lie in two windows.
                let to = if end - from <= WINDOW_BYTES { end } else { (from + WINDOW_BYTES) & !7 };
                let mut window = self.spare.pop().map_or_else(|| Window::allocate(domain), Ok)?;
                binds.push(window.bind(&memory.mr, from, to - from, rights));
                keys.push(Key { from, key: window.rkey });
                windows.push(window);
                from = to;
            }
            self.open.insert(region, Opening::Windows { windows, _memory: memory });
        }
        Ok(Some((keys, binds)))
    }

    /// A key that other regions share goes on working, which does only if the peer has `confirmed`.
    pub fn close(&mut self, region: Serial, confirmed: bool) -> Closing {
        if let Some(Opening::Windows { windows, .. }) = self.open.get(&region) {
            return Closing::After(windows.iter().map(Window::invalidate).collect());
        }
        let Some(Opening::Registration(rights)) = self.open.remove(&region) else {
            return Closing::Done;
        };
        let Entry::Occupied(mut entry) = self.registrations.entry(rights) else {
            return Closing::Done;
        };
        entry.get_mut().regions -= 1;
        let has_ended = match entry.get().regions {
            0 => Arc::into_inner(entry.remove().mr)
                .and_then(OnceLock::into_inner)
                .is_none_or(|mr| mr.map_or(true, Mr::release)),
            _ => confirmed,
        };
        if has_ended { Closing::Done } else { Closing::Failed }
    }

    pub fn closed(&mut self, region: Serial) {
        let Some(Opening::Windows { windows, .. }) = self.open.remove(&region) else { return };
        for window in windows {
            if window.binds < BINDS_PER_WINDOW && self.spare.len() < SPARE_WINDOWS {
                // SAFETY: the window is live and idle. A bind names it by this field, and keeping
                // that up to date is left to the user of a type 2 window.
                unsafe { (*window.raw.as_ptr()).rkey = window.rkey };
                self.spare.push(window);
            }
        }
    }

    /// Frees the windows of a queue pair that has stopped, which cannot be destroyed while one is
    /// bound to it, and says whether all are gone. Their memory is kept.
    pub fn free_windows(&mut self) -> bool {
        let bound = self.open.values_mut().flat_map(|opening| match opening {
            Opening::Windows { windows, .. } => &mut windows[..],
            Opening::Registration(_) => &mut [],
        });
        bound.map(Window::free).filter(|freed| !freed).count() == 0
    }
}
