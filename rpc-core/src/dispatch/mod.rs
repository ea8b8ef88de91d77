//! From what arrives on a connection to the application's handlers and hooks.

mod call;
mod census;
mod context;
mod dial;
mod directory;
mod driver;
mod executor;
mod fences;
mod peer;
mod routes;
mod screen;
mod service;
mod spawn;
#[cfg(feature = "tokio")]
mod tokio_pool;
mod watchdog;
mod worker;

#[cfg(fuzzing)]
pub use crate::session::sim::fuzz;
pub use call::{Call, Responder};
pub use census::Census;
pub use context::AdmissionPermit;
pub use dial::{Dialer, look_up};
pub use directory::Directory;
pub use driver::accept;
pub use executor::{Executor, runs_handlers};
pub use fences::serve_fences;
pub use service::Service;
pub use spawn::{end_spawned, spawn};
pub use worker::Worker;
