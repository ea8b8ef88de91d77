//! The client of coverb. Nothing here is supported except through the `coverb` crate.

mod channel;
mod client;
mod closing;
mod completion;
mod rails;
mod runtime;

pub use channel::{Balance, Channel, ChannelBuilder, ChannelState, EndpointStatus};
pub use client::{Client, ClientBuilder, connect};
pub use completion::{Completion, CompletionKind, CompletionSet, Outcome, Submission};
pub use rails::{RailStatus, Rails};
pub use runtime::Runtime;
