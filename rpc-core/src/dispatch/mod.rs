//! From what arrives on a connection to the application's handlers and hooks.

mod call;
mod dial;
mod directory;
mod driver;
mod executor;
mod routes;
mod service;
mod spawn;
mod watchdog;
mod worker;

#[cfg(fuzzing)]
pub use crate::session::sim::fuzz;
pub use call::{Call, Responder};
pub use dial::Dialer;
pub use directory::Directory;
pub use driver::{AdmissionPermit, accept};
pub use executor::{Executor, runs_handlers};
pub use service::Service;
pub use spawn::spawn;
pub use worker::Worker;
