//! A protection domain, and the memory that is registered with it.
//!
//! If the device will not let go of an object, that object and all that it uses are leaked.
#![allow(unsafe_code)]

use super::device::Context;
use super::library::{api, created, released};
use super::sys;
use crate::error::Result;
use crate::fork::{forks, forks_so_far};
use crate::memory::Span;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// Whom a domain serves. A registration's key works on every queue pair of its domain.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// All connections of the device. Only windows grant remote rights.
    Device,
    Connection,
}

pub(super) struct Domain {
    pub pd: NonNull<sys::ibv_pd>,
    pub context: Arc<Context>,
    pub scope: Scope,
    /// Some block may have kept a registration with it.
    pub has_kept: AtomicBool,
    /// No block may keep one any more.
    pub is_closed: AtomicBool,
    /// The count of forks when it was made. A child shares it with its parent, and must leave it alone.
    forks: u32,
}

// SAFETY: libibverbs is thread-safe, and the pointer does not change.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn allocate(context: &Arc<Context>, scope: Scope) -> Result<Arc<Domain>> {
        // SAFETY: the context is open.
        let pd = created("ibv_alloc_pd", unsafe { api().ibv_alloc_pd(context.raw.as_ptr()) })?;
        let (has_kept, is_closed) = Default::default();
        Ok(Arc::new(Domain {
            pd,
            context: context.clone(),
            scope,
            has_kept,
            is_closed,
            forks: forks_so_far(),
        }))
    }

    /// Registers exactly `span`, which the registration keeps alive.
    pub fn register(self: &Arc<Self>, span: Span, access: u32) -> Result<Mr> {
        // SAFETY: the span is held until the registration has ended.
        unsafe { self.register_range(span.start(), span.len(), access, Owner::Span(span)) }
    }

    /// # Safety
    /// The range stays allocated until the result is dropped, and for good if that raises `stuck`.
    pub unsafe fn register_block(
        self: &Arc<Self>,
        (start, len): (*mut u8, usize),
        access: u32,
        stuck: Arc<AtomicBool>,
    ) -> Result<Mr> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.register_range(start, len, access, Owner::Block { stuck }) }
    }

    unsafe fn register_range(
        self: &Arc<Self>,
        start: *mut u8,
        len: usize,
        access: u32,
        owner: Owner,
    ) -> Result<Mr> {
        // Relaxed ordering lets the card's writes to memory pass each other, and is much faster on
        // some hosts. Only a peer's writes are promised an order, and they may come through a window.
        let peer_writes = sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_REMOTE_ATOMIC;
        let writable_windows = sys::IBV_ACCESS_MW_BIND | sys::IBV_ACCESS_LOCAL_WRITE;
        let is_ordered = access & peer_writes != 0 || access & writable_windows == writable_windows;
        let access = if is_ordered { access } else { access | sys::IBV_ACCESS_RELAXED_ORDERING };
        // SAFETY: the domain is live, and the caller vouches for the range.
        let raw = unsafe { api().ibv_reg_mr(self.pd.as_ptr(), start.cast(), len, access as _) };
        let raw = created("ibv_reg_mr", raw)
            .map_err(|it| it.context(format_args!("cannot register {len} bytes")))?;
        // SAFETY: the registration is live.
        let &sys::ibv_mr { lkey, rkey, .. } = unsafe { raw.as_ref() };
        let takes_windows = access & sys::IBV_ACCESS_MW_BIND != 0;
        Ok(Mr { raw, lkey, rkey, takes_windows, held: Some((self.clone(), owner)) })
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: whatever is created on a domain holds it.
        let release =
            || released("ibv_dealloc_pd", unsafe { api().ibv_dealloc_pd(self.pd.as_ptr()) });
        if self.forks != forks() || !release() {
            std::mem::forget(self.context.clone());
        }
    }
}

enum Owner {
    Span(#[expect(dead_code, reason = "it is only kept alive")] Span),
    Block { stuck: Arc<AtomicBool> },
}

/// A registration. Dropping it deregisters.
pub(super) struct Mr {
    pub raw: NonNull<sys::ibv_mr>,
    pub lkey: u32,
    pub rkey: u32,
    pub takes_windows: bool,
    /// Until it has ended.
    held: Option<(Arc<Domain>, Owner)>,
}

// SAFETY: libibverbs is thread-safe, and a registration does not change.
unsafe impl Send for Mr {}
// SAFETY: as above.
unsafe impl Sync for Mr {}

impl Mr {
    /// Deregisters, and says whether the keys have stopped working.
    pub fn release(mut self) -> bool {
        self.deregister()
    }

    fn deregister(&mut self) -> bool {
        let Some(held) = self.held.take().filter(|it| it.0.forks == forks()) else { return true };
        // SAFETY: work requests and windows hold what they use, so none uses this any more.
        let ended = released("ibv_dereg_mr", unsafe { api().ibv_dereg_mr(self.raw.as_ptr()) });
        if !ended {
            if let Owner::Block { stuck } = &held.1 {
                stuck.store(true, SeqCst);
            }
            std::mem::forget(held);
        }
        ended
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.deregister();
    }
}
