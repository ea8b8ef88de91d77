//! Python functions, registered with the builders of servers and clients.

use crate::error::{Outcome, invalid};
use crate::job::{Function, Input, Jobs};
use coverb::{ClientBuilder, ServerBuilder};
use pyo3::prelude::*;

/// What a function is registered for: an RPC's id, or the name of a hook.
#[derive(FromPyObject)]
pub enum Role {
    Rpc(u32),
    Hook(String),
}

/// The functions of a server or client, in the order of Python's list, each with its queue.
pub type Functions<'py> = Vec<(Role, Bound<'py, Jobs>)>;

macro_rules! registrar {
    ($name:ident, $builder:ty, $connect:expr) => {
        pub fn $name(mut builder: $builder, functions: Functions<'_>) -> Outcome<$builder> {
            for (index, (role, jobs)) in functions.into_iter().enumerate() {
                let function = jobs.get().function(index)?;
                builder = match role {
                    Role::Rpc(id) => builder
                        .register_async_rpc_func(id, async move |call| function.serve(call).await),
                    Role::Hook(name) if name == "on_write_imm" => {
                        builder.on_write_imm(move |conn, value| {
                            drop(function.run_hook(conn, Input::Immediate(value)))
                        })
                    }
                    Role::Hook(name) if name == "on_disconnect" => {
                        builder.on_disconnect(move |conn, reason| {
                            drop(function.run_hook(conn, Input::Disconnect(reason.to_string())))
                        })
                    }
                    Role::Hook(_) => $connect(builder, function)?,
                };
            }
            Ok(builder)
        }
    };
}

registrar!(register_on_server, ServerBuilder, on_connect);
registrar!(register_on_client, ClientBuilder, |_, _| Err(invalid("a client has no such hook")));

fn on_connect(builder: ServerBuilder, function: Function) -> Outcome<ServerBuilder> {
    Ok(builder.on_connect(move |conn| function.run_hook(conn, Input::Connect)))
}
