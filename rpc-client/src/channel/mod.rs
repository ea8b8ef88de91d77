//! Calls that outlive connections.
//!
//! A [`reconnect`] task for each address connects and reconnects, and posts the result among the
//! [`endpoints`]. A [`call`] takes a connection from there for each of its attempts. Every attempt is
//! an operation of one connection, so a reply cannot reach any other.

mod backoff;
mod builder;
mod call;
mod endpoints;
mod handle;
mod reconnect;
mod shared;

pub use builder::ChannelBuilder;
pub use endpoints::{ChannelState, EndpointStatus};
pub use handle::Channel;
