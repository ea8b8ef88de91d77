//! RPC and one-sided operations over RDMA, shared memory and TCP.

#[doc(hidden)]
#[path = "typed/mod.rs"]
pub mod __private;

#[doc(inline)]
pub use __private::{Replies, ReplySender};
pub use coverb_client::*;
pub use coverb_core::meters::{PeerStats, RpcStats, ServerStats, ThreadStats};
pub use coverb_core::reactor::{spawn_local, wait};
pub use coverb_core::transport::SetupStep;
pub use coverb_core::transport::verbs::{Device, LinkLayer, Port, devices};
pub use coverb_core::{
    Access, Address, Buffer, Call, CloseReason, Connection, ConnectionStats, Destination, Error,
    ErrorKind, Executor, Lent, Memory, Message, Op, Payload, PollMode, Pool, PoolStats, Region,
    RegionName, RemoteAddr, RemoteRegion, Responder, Result, SharedBuffer, Source, Status, Stream,
    Transport, TypedService, sleep, yield_now,
};
pub use coverb_macros::service;
pub use coverb_server::{Server, ServerBuilder, ServerHandle, pin_this_thread};
