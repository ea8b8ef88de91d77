//! The registrations that blocks keep between uses. None grants a remote right.
//!
//! A block has one for each domain that has used it, until the block or the domain ends. Every one
//! counts against the locked-memory limit anew, so those of connections' own domains share a
//! budget, and give way when anything else cannot be registered.
#![allow(unsafe_code)]

use super::domain::{Domain, Mr, Scope};
use super::sys;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Allowance, Block, Hold, Pool, Registration, Span, locked_memory_limit};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};

/// Without a locked-memory limit, this keeps a card's page tables to about 512 MiB.
const MOST_KEPT_BYTES: usize = 256 << 30;
/// Counting each as at least this share of the budget bounds their number.
const MOST_KEPT: usize = 1 << 15;

static BUDGET: LazyLock<Allowance> = LazyLock::new(|| {
    Allowance::new(locked_memory_limit().map_or(usize::MAX, |all| all / 2).min(MOST_KEPT_BYTES))
});

/// Every registered block, by [`address`].
static BLOCKS: LazyLock<Mutex<FxHashMap<usize, Arc<OfBlock>>>> = LazyLock::new(Mutex::default);

fn address<T>(shared: &Arc<T>) -> usize {
    Arc::as_ptr(shared).addr()
}

struct Kept {
    mr: Arc<Mr>,
    /// Only in a connection's own domain.
    budget: Option<Hold>,
}

#[derive(Default)]
struct OfBlock {
    /// By the domain's [`address`]. Deregistering happens under this lock, which the block takes
    /// before it frees its memory.
    kept: Mutex<FxHashMap<usize, Kept>>,
    stuck: Arc<AtomicBool>,
}

struct Entry(Arc<OfBlock>);

impl Registration for Entry {
    fn release(self: Box<Self>) -> Result<()> {
        BLOCKS.lock().remove(&address(&self.0));
        self.0.kept.lock().clear();
        match self.0.stuck.load(SeqCst) {
            true => Err(Error::new(ErrorKind::Io, "ibv_dereg_mr failed")),
            false => Ok(()),
        }
    }
}

fn of_block(block: &Block) -> Result<Arc<OfBlock>> {
    let pick = |it: &dyn Registration| Some((it as &dyn Any).downcast_ref::<Entry>()?.0.clone());
    block.registered(pick, || {
        let new = Arc::<OfBlock>::default();
        BLOCKS.lock().insert(address(&new), new.clone());
        Ok(Box::new(Entry(new)))
    })
}

fn for_each_block(change: impl Fn(&mut FxHashMap<usize, Kept>)) {
    let blocks = Vec::from_iter(BLOCKS.lock().values().cloned());
    blocks.iter().for_each(|block| change(&mut block.kept.lock()));
}

/// Runs `register`, and after a failure once more with idle registrations out of the way.
pub(super) fn making_room<T>(pool: &Pool, register: impl Fn() -> Result<T>) -> Result<T> {
    register().or_else(|_| {
        pool.trim();
        for_each_block(|all| all.retain(|_, kept| kept.budget.is_none()));
        register()
    })
}

fn local_rights(block: &Block) -> u32 {
    if block.is_writable() { sys::IBV_ACCESS_LOCAL_WRITE } else { 0 }
}

fn keep(domain: &Arc<Domain>, block: &Block) -> Result<Option<Arc<Mr>>> {
    let of_block = of_block(block)?;
    let mut all = of_block.kept.lock();
    if let Some(kept) = all.get(&address(domain)) {
        return Ok(Some(kept.mr.clone()));
    }
    domain.has_kept.store(true, SeqCst);
    let bytes = block.len().max(BUDGET.limit_bytes() / MOST_KEPT);
    let budget = match domain.scope {
        _ if domain.is_closed.load(SeqCst) => return Ok(None),
        Scope::Device => None,
        Scope::Connection if bytes > BUDGET.limit_bytes() => return Ok(None),
        Scope::Connection => match BUDGET.try_hold(bytes) {
            None => return Ok(None),
            hold => hold,
        },
    };
    let (range, rights) = ((block.start(), block.len()), local_rights(block));
    // SAFETY: the block releases its entry before it frees its memory, and heeds a failure. Whoever
    // holds a clone of the registration holds a span of the block for longer.
    let register = |access| unsafe { domain.register_block(range, access, of_block.stuck.clone()) };
    let mr = match domain.scope {
        Scope::Connection => register(rights),
        // Linux counts the right to bind windows as a right to write, which a read-only mapping lacks.
        Scope::Device => register(rights | sys::IBV_ACCESS_MW_BIND)
            .or_else(|error| if rights == 0 { register(0) } else { Err(error) }),
    };
    let mr = Arc::new(mr?);
    all.insert(address(domain), Kept { mr: mr.clone(), budget });
    Ok(Some(mr))
}

/// A registration of local memory, with the span that must outlive it.
pub(super) struct Registered {
    pub mr: Arc<Mr>,
    _span: Span,
}

impl Registered {
    /// The registration of the whole block of `span`, unless the block cannot keep one.
    pub fn whole(domain: &Arc<Domain>, span: &Span, pool: &Pool) -> Result<Option<Registered>> {
        let mr = match domain.scope {
            Scope::Device => making_room(pool, || keep(domain, span.block()))?,
            Scope::Connection => keep(domain, span.block()).unwrap_or(None),
        };
        Ok(mr.map(|mr| Registered { mr, _span: span.clone() }))
    }

    /// A registration of `span` alone, with these remote rights, that ends when this is dropped.
    pub fn exactly(
        domain: &Arc<Domain>,
        span: Span,
        rights: u32,
        pool: &Pool,
    ) -> Result<Registered> {
        let access = local_rights(span.block()) | rights;
        let mr = Arc::new(making_room(pool, || domain.register(span.clone(), access))?);
        Ok(Registered { mr, _span: span })
    }
}

/// Ends the registrations that blocks keep with `domain`, and lets them keep no more.
pub(super) fn close(domain: &Arc<Domain>) {
    domain.is_closed.store(true, SeqCst);
    if domain.has_kept.load(SeqCst) {
        for_each_block(|all| drop(all.remove(&address(domain))));
    }
}
