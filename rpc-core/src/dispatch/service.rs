//! The handlers and hooks of one server or client.

use super::call::{Accepted, Call, run_async};
use super::executor::Executor;
use super::worker::Visit;
use crate::connection::Connection;
use crate::error::{CloseReason, Error, Result};
use crate::reactor::Task;
use crate::wire::Rpc;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

pub(super) type Function = dyn Fn(&mut Call<'_>) -> Result<()> + Send + Sync;
/// Starts an `async` handler on the thread that made this.
pub(super) type Starter = Box<dyn Fn(Visit, Accepted) -> Task>;
type ConnectHook = dyn Fn(&Connection) -> Result<()> + Send + Sync;
type DisconnectHook = dyn Fn(&Connection, &CloseReason) + Send + Sync;
type ImmediateHook = dyn Fn(&Connection, u32) + Send + Sync;

#[derive(Clone)]
pub(super) enum Handler {
    Coroutine(Arc<Function>),
    /// Each thread makes its own starter, so that no count is shared between threads per call.
    Async(Arc<dyn Fn() -> Starter + Send + Sync>),
    Elsewhere(Executor, Arc<Function>),
}

/// A table of handlers, and the hooks.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub struct Service {
    pub(super) handlers: Vec<(Rpc, Handler)>,
    pub(super) index: FxHashMap<Rpc, usize>,
    clash: Option<Rpc>,
    pub on_connect: Option<Arc<ConnectHook>>,
    pub on_disconnect: Option<Arc<DisconnectHook>>,
    pub on_write_imm: Option<Arc<ImmediateHook>>,
}

impl Service {
    fn insert(&mut self, rpc: Rpc, handler: Handler) {
        if self.index.insert(rpc, self.handlers.len()).is_some() {
            self.clash.get_or_insert(rpc);
        }
        self.handlers.push((rpc, handler));
    }

    /// Adds a handler that runs as a coroutine, or on `executor`.
    pub fn add(
        &mut self,
        rpc: Rpc,
        executor: Option<&Executor>,
        handler: impl Fn(&mut Call<'_>) -> Result<()> + Send + Sync + 'static,
    ) {
        let function = Arc::new(handler);
        let handler = match executor {
            Some(executor) => Handler::Elsewhere(executor.clone(), function),
            None => Handler::Coroutine(function),
        };
        self.insert(rpc, handler);
    }

    /// Adds a handler that runs as a task.
    pub fn add_async(
        &mut self,
        rpc: Rpc,
        handler: impl AsyncFn(&mut Call<'_>) -> Result<()> + Send + Sync + 'static,
    ) {
        let shared = Arc::new(handler);
        let make_starter = move || -> Starter {
            #[allow(clippy::redundant_allocation)]
            let local = Rc::new(shared.clone());
            Box::new(move |visit, accepted| {
                let handler = local.clone();
                Box::pin(async move { run_async(&**handler, visit, accepted).await })
            })
        };
        self.insert(rpc, Handler::Async(Arc::new(make_starter)));
    }

    /// Refuses a table in which an id was registered twice.
    pub fn check(&self) -> Result<()> {
        self.clash.map_or(Ok(()), |rpc| Err(Error::invalid(format!("{rpc} is registered twice"))))
    }
}

/// The registration methods that the server's and the client's builder share. The builder has a
/// field `service: Service`.
#[macro_export]
macro_rules! service_setters {
    () => {
        /// Registers the handler of calls to `id`. An id that is registered twice is an error when
        /// the builder finishes.
        ///
        /// The handler runs as a coroutine on the thread that owns the connection, and stays
        /// there. While it waits or sleeps through coverb, that thread serves other calls. It
        /// must not block the thread, nor hold a `std` lock across a wait.
        pub fn register_rpc_func(
            mut self,
            id: u32,
            handler: impl Fn(&mut $crate::Call<'_>) -> $crate::Result<()> + Send + Sync + 'static,
        ) -> Self {
            self.service.add($crate::Rpc::App(id), None, handler);
            self
        }

        /// Like [`Self::register_rpc_func`], for a handler that runs on `executor`.
        pub fn register_rpc_func_on(
            mut self,
            executor: &$crate::Executor,
            id: u32,
            handler: impl Fn(&mut $crate::Call<'_>) -> $crate::Result<()> + Send + Sync + 'static,
        ) -> Self {
            self.service.add($crate::Rpc::App(id), Some(executor), handler);
            self
        }

        /// Like [`Self::register_rpc_func`], for an `async` closure. It runs on the same thread,
        /// needs no stack of its own, and its future need not be `Send`.
        pub fn register_async_rpc_func(
            mut self,
            id: u32,
            handler: impl AsyncFn(&mut $crate::Call<'_>) -> $crate::Result<()> + Send + Sync + 'static,
        ) -> Self {
            self.service.add_async($crate::Rpc::App(id), handler);
            self
        }

        /// Runs `hook` as a coroutine for each immediate from a peer, once the data is in place.
        pub fn on_write_imm(mut self, hook: impl Fn(&$crate::Connection, u32) + Send + Sync + 'static) -> Self {
            self.service.on_write_imm = Some(::std::sync::Arc::new(hook));
            self
        }

        /// Runs `hook` as a coroutine, exactly once for each connection that was admitted, when
        /// it has ended. The connection's context is still there.
        pub fn on_disconnect(
            mut self,
            hook: impl Fn(&$crate::Connection, &$crate::CloseReason) + Send + Sync + 'static,
        ) -> Self {
            self.service.on_disconnect = Some(::std::sync::Arc::new(hook));
            self
        }
    };
}
