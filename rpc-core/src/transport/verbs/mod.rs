//! RDMA: reliable queue pairs through librdmacm and libibverbs, which are opened at run time.
//!
//! Each connection has its own event channel, completion queue and message buffers, so whichever
//! thread holds it can drive it. One protection domain per device serves the whole process, so
//! that memory is registered once.

mod buffers;
mod cm;
mod credits;
mod device;
mod inventory;
mod keys;
mod library;
mod link;
mod queue;
mod sender;
mod setup;
#[allow(unsafe_code, missing_docs, dead_code, non_camel_case_types, non_snake_case)]
#[allow(non_upper_case_globals, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys;
pub mod timing;

pub(super) use inventory::has_own_ports;
pub use inventory::{Device, LinkLayer, Port, devices};
pub(super) use setup::{dial, listen};
