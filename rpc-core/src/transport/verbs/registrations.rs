//! The registrations that blocks keep between uses. None grants a remote right.
//!
//! A block has one for each domain that has used it, until the block or the domain ends. Every one
//! counts against the locked-memory limit anew, so those of connections' own domains share a
//! budget, and give way when anything else cannot be registered. A large block is registered by a
//! thread of its own.
#![allow(unsafe_code)]

use super::domain::{Domain, Mr, Scope};
use super::sys;
use crate::error::{Error, ErrorKind, Result};
use crate::fork::PerProcess;
use crate::memory::{
    Allowance, Block, Hold, LARGE_BLOCK_BYTES, Pool, Registration, Span, locked_memory_limit,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// Without a locked-memory limit, this keeps a card's page tables to about 512 MiB.
const MOST_KEPT_BYTES: usize = 256 << 30;
/// Counting each as at least this share of the budget bounds their number.
const MOST_KEPT: usize = 1 << 15;

/// Long enough for all who wait for a registration to learn of its failure.
const FAILURE_KEPT: Duration = Duration::from_millis(500);

static BUDGET: PerProcess<Allowance> = PerProcess::with(|| {
    Allowance::new(locked_memory_limit().map_or(usize::MAX, |all| all / 2).min(MOST_KEPT_BYTES))
});

/// Every registered block, by [`address`].
static BLOCKS: PerProcess<Mutex<FxHashMap<usize, Arc<OfBlock>>>> = PerProcess::new();

fn address<T>(shared: &Arc<T>) -> usize {
    Arc::as_ptr(shared).addr()
}

enum Kept {
    /// It takes of the budget only in a connection's own domain.
    Done(Arc<Mr>, Option<Hold>),
    UnderWay,
    Failed(Error, Instant),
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
        BLOCKS.get().lock().remove(&address(&self.0));
        self.0.kept.lock().clear();
        match self.0.stuck.load(SeqCst) {
            true => Err(Error::new(ErrorKind::Io, "ibv_dereg_mr failed")),
            false => Ok(()),
        }
    }
}

fn of_block(block: &Block) -> Result<Arc<OfBlock>> {
    let pick = |it: &dyn Registration| Some((it as &dyn Any).downcast_ref::<Entry>()?.0.clone());
    block.registered(pick, || Ok(Box::new(Entry(Arc::default()))))
}

fn for_each_block(change: impl Fn(&mut FxHashMap<usize, Kept>)) {
    let blocks = Vec::from_iter(BLOCKS.get().lock().values().cloned());
    blocks.iter().for_each(|block| change(&mut block.kept.lock()));
}

/// Runs `register`, and after a failure once more with idle registrations out of the way.
pub(super) fn making_room<T>(pool: Option<&Pool>, register: impl Fn() -> Result<T>) -> Result<T> {
    register().or_else(|_| {
        pool.into_iter().for_each(Pool::trim);
        for_each_block(|all| all.retain(|_, kept| !matches!(kept, Kept::Done(_, Some(_)))));
        register()
    })
}

fn local_rights(block: &Block) -> u32 {
    if block.is_writable() { sys::IBV_ACCESS_LOCAL_WRITE } else { 0 }
}

/// Registers the block, which its caller keeps alive, and notes the outcome unless the domain has closed.
fn keep(
    domain: &Arc<Domain>,
    (block, of_block): (&Block, &OfBlock),
    budget: Option<Hold>,
    pool: Option<&Pool>,
) {
    let (range, rights) = ((block.start(), block.len()), local_rights(block));
    // SAFETY: the block releases its entry before it frees its memory, and heeds a failure. Whoever
    // holds a clone of the registration holds a span of the block for longer.
    let register = |access| unsafe { domain.register_block(range, access, of_block.stuck.clone()) };
    let mr = match domain.scope {
        Scope::Connection => register(rights),
        // Linux counts the right to bind windows as a right to write, which a read-only mapping lacks.
        Scope::Device => making_room(pool, || {
            register(rights | sys::IBV_ACCESS_MW_BIND)
                .or_else(|error| if rights == 0 { register(0) } else { Err(error) })
        }),
    };
    let outcome = mr.map_or_else(
        |error| Kept::Failed(error, Instant::now()),
        |mr| Kept::Done(mr.into(), budget),
    );
    if let Some(kept @ Kept::UnderWay) = of_block.kept.lock().get_mut(&address(domain)) {
        *kept = outcome;
    }
}

/// A registration of local memory, with the span that must outlive it.
pub(super) struct Registered {
    pub mr: Arc<Mr>,
    _span: Span,
}

pub(super) enum Whole {
    Registered(Registered),
    /// Another thread is at it.
    Later,
    /// The block cannot keep a registration.
    Unkept,
}

impl Registered {
    /// The registration of the whole block of `span`.
    pub fn whole(domain: &Arc<Domain>, span: &Span, pool: Option<&Pool>) -> Result<Whole> {
        let (block, is_shared) = (span.block(), domain.scope == Scope::Device);
        let of_block = of_block(block)?;
        let mut all = of_block.kept.lock();
        match all.get(&address(domain)) {
            Some(Kept::Done(mr, _)) => {
                return Ok(Whole::Registered(Registered { mr: mr.clone(), _span: span.clone() }));
            }
            Some(Kept::UnderWay) => return Ok(Whole::Later),
            Some(Kept::Failed(..)) if !is_shared => return Ok(Whole::Unkept),
            Some(Kept::Failed(error, at)) if at.elapsed() < FAILURE_KEPT => {
                return Err(error.duplicate());
            }
            _ => domain.has_kept.store(true, SeqCst),
        }
        // Each time, since a forked child does not list the blocks that it has inherited.
        BLOCKS.get().lock().insert(address(&of_block), of_block.clone());
        let bytes = block.len().max(BUDGET.get().limit_bytes() / MOST_KEPT);
        let budget = (!is_shared && bytes <= BUDGET.get().limit_bytes())
            .then(|| BUDGET.get().try_hold(bytes))
            .flatten();
        if domain.is_closed.load(SeqCst) || !(is_shared || budget.is_some()) {
            return Ok(Whole::Unkept);
        }
        all.insert(address(domain), Kept::UnderWay);
        drop(all);
        if block.len() < LARGE_BLOCK_BYTES {
            keep(domain, (block, &of_block), budget, pool);
            // Trying again is cheap, so no failure is kept.
            let failed = of_block
                .kept
                .lock()
                .extract_if(|key, it| *key == address(domain) && matches!(it, Kept::Failed(..)))
                .next();
            return match failed {
                Some((_, Kept::Failed(error, _))) => {
                    if is_shared {
                        Err(error)
                    } else {
                        Ok(Whole::Unkept)
                    }
                }
                _ => Registered::whole(domain, span, pool),
            };
        }
        let (own_domain, span, own, pool) =
            (domain.clone(), span.clone(), of_block.clone(), pool.cloned());
        let register = move || keep(&own_domain, (span.block(), &own), budget, pool.as_ref());
        let started = crate::spawn_thread("register", register);
        started
            .inspect_err(|_| drop(of_block.kept.lock().remove(&address(domain))))
            .map(|_| Whole::Later)
    }

    /// A registration of `span` alone, with these remote rights, that ends when this is dropped.
    pub fn exactly(
        domain: &Arc<Domain>,
        span: Span,
        rights: u32,
        pool: &Pool,
    ) -> Result<Registered> {
        let access = local_rights(span.block()) | rights;
        let mr = Arc::new(making_room(Some(pool), || domain.register(span.clone(), access))?);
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
