//! Tests of the model, through the same C functions that coverb calls.

mod connections;
mod end;
mod library;
mod ordering;
mod remote_access;
mod rig;
mod violations;
mod wakeups;
