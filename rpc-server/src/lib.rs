//! The server of coverb. Nothing here is supported except through the `coverb` crate.
//!
//! One thread accepts and, at the end, conducts the shutdown. Each connection then lives on one of
//! the receiver threads.

mod acceptor;
mod admission;
mod builder;
mod placement;
mod plan;
mod receiver;
mod server;

pub use builder::ServerBuilder;
pub use server::{Server, ServerHandle};
