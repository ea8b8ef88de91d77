//! A seeded workload in which every feature of coverb meets every other.

mod world;

pub use world::{Feature, Join, Process, Wire, World};
