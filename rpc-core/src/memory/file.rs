//! Keeps the process alive when a mapped file shrinks or its file system is full.
//!
//! Linux reports both by `SIGBUS` in the middle of a copy. The handler marks the mapping as damaged
//! and puts plain memory in its place, so the copy ends, and its caller finds the mark and fails.
#![allow(unsafe_code)]

use crate::error::{Error, ErrorKind, Result};
use crate::fork::between_forks;
use rustix::mm::{MapFlags, ProtFlags};
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, RwLock};

/// Each mapping's length and mark, by its start. The handler may take the lock, because the signal
/// comes only from touching a mapping, and no holder of the lock does that. It is held only between
/// forks, since a child needs the entries of the mappings that it inherits.
static MAPPINGS: RwLock<BTreeMap<usize, (usize, Arc<AtomicBool>)>> = RwLock::new(BTreeMap::new());
static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

/// Watches one mapping. Drop it before that is unmapped.
pub(super) struct FaultGuard {
    start: usize,
    damaged: Arc<AtomicBool>,
}

pub(crate) fn damaged_file() -> Error {
    let fault = "the mapped file has shrunk, or its file system is full or failing; map it again";
    Error::new(ErrorKind::Io, fault)
}

fn install_handler() -> libc::sigaction {
    // SAFETY: zero is a valid `sigaction`, and the handler has the signature of `SA_SIGINFO`.
    unsafe {
        let (mut ours, mut earlier): (libc::sigaction, _) = std::mem::zeroed();
        ours.sa_sigaction = on_sigbus as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &ours, &mut earlier);
        earlier
    }
}

impl FaultGuard {
    pub fn new(start: *mut u8, len: usize) -> FaultGuard {
        let guard = FaultGuard { start: start.expose_provenance(), damaged: Arc::default() };
        between_forks(|| {
            EARLIER.get_or_init(install_handler);
            let mut mappings = MAPPINGS.write().expect("no holder panics");
            mappings.insert(guard.start, (len, guard.damaged.clone()));
        });
        guard
    }

    pub fn check(&self) -> Result<()> {
        if self.damaged.load(SeqCst) { Err(damaged_file()) } else { Ok(()) }
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        between_forks(|| MAPPINGS.write().expect("no holder panics").remove(&self.start));
    }
}

/// Replaces the mapping that holds `address`, and says whether there was one.
fn replace(address: usize) -> bool {
    let Ok(mappings) = MAPPINGS.read() else { return false };
    let holder =
        mappings.range(..=address).next_back().filter(|(start, it)| address - *start < it.0);
    holder.is_some_and(|(&start, (len, damaged))| {
        damaged.store(true, SeqCst);
        let start = std::ptr::with_exposed_provenance_mut(start);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range is a mapping of ours, whose bytes are never lent as a slice.
        unsafe {
            rustix::mm::mmap_anonymous(start, *len, ProtFlags::READ | ProtFlags::WRITE, flags)
        }
        .is_ok()
    })
}

extern "C" fn on_sigbus(
    signal: libc::c_int,
    info: *mut libc::siginfo_t,
    context: *mut libc::c_void,
) {
    type Handler = extern "C" fn(libc::c_int, *mut libc::siginfo_t, *mut libc::c_void);
    // SAFETY: the kernel passes a valid `info`, and the earlier action is used as its flags say.
    unsafe {
        if (*info).si_code > 0 && between_forks(|| replace((*info).si_addr().addr())) {
            return;
        }
        match EARLIER.get() {
            Some(it) if it.sa_flags & libc::SA_SIGINFO != 0 && it.sa_sigaction > libc::SIG_IGN => {
                std::mem::transmute::<usize, Handler>(it.sa_sigaction)(signal, info, context)
            }
            earlier => {
                libc::signal(signal, earlier.map_or(libc::SIG_DFL, |it| it.sa_sigaction));
                libc::raise(signal);
            }
        }
    }
}
