//! The client of coverb. Nothing here is supported except through the `coverb` crate.

mod client;

pub use client::{Client, ClientBuilder, connect};
