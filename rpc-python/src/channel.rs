//! Calls to any of several servers.

use crate::client::Client;
use crate::error::{Outcome, unsigned};
use crate::job::{Input, Jobs};
use crate::memory::{payload, sized};
use crate::op::Op;
use crate::process::Local;
use crate::settings::{self, Setting};
use coverb::ChannelBuilder;
use pyo3::prelude::*;
use pyo3::types::PyDict;

fn set(builder: ChannelBuilder, setting: Setting<'_, '_>) -> Outcome<ChannelBuilder> {
    Ok(match setting.0 {
        "max_attempts" => builder.max_attempts(setting.number()?),
        "max_waiting_calls" => builder.max_waiting_calls(setting.number()?),
        "backoff" => {
            let (first, longest) = setting.pair()?;
            builder.backoff(
                Setting("backoff", &first).seconds()?,
                Setting("backoff", &longest).seconds()?,
            )
        }
        _ => return Err(setting.unknown("a channel")),
    })
}

/// An address, its state, its connections so far and its last error.
type Endpoint = (String, String, u64, Option<String>);

#[pyclass(frozen, module = "coverb._native")]
pub struct Channel(Local<coverb::Channel>);

#[pymethods]
impl Channel {
    #[new]
    fn new(
        client: &Client,
        addresses: Vec<String>,
        settings: &Bound<'_, PyDict>,
        on_connect: Option<&Jobs>,
    ) -> Outcome<Channel> {
        let mut builder =
            settings::apply(coverb::Channel::builder(client.0.get()?, addresses), settings, set)?;
        if let Some(jobs) = on_connect {
            let hook = jobs.function(0)?;
            builder = builder.on_connect(move |conn| hook.run_hook(conn, Input::Connect));
        }
        Ok(Channel(Local::new(builder.build()?)))
    }

    fn with_timeout(&self, timeout: &Bound<'_, PyAny>) -> Outcome<Channel> {
        Ok(Channel(Local::new(
            self.0.get()?.with_timeout(Setting("timeout", timeout).seconds_or_none()?),
        )))
    }

    fn call(
        &self,
        id: &Bound<'_, PyAny>,
        request: &Bound<'_, PyAny>,
        idempotent: bool,
    ) -> Outcome<Op> {
        let (py, channel, id, request) =
            (id.py(), self.0.get()?, unsigned("id", id)?, payload(request)?);
        let op = sized(py, request.len(), || match idempotent {
            true => channel.call_idempotent(id, request),
            false => channel.call(id, request),
        });
        Ok(op.into())
    }

    fn connection(&self) -> Outcome<Op> {
        Ok(self.0.get()?.connection().into())
    }

    fn state(&self) -> Outcome<String> {
        Ok(format!("{:?}", self.0.get()?.state()))
    }

    fn endpoints(&self) -> Outcome<Vec<Endpoint>> {
        let row = |it: coverb::EndpointStatus| {
            let error = it.last_error().map(ToString::to_string);
            (it.address.to_string(), format!("{:?}", it.state), it.connections, error)
        };
        Ok(self.0.get()?.endpoints().into_iter().map(row).collect())
    }

    fn close(&self) -> Outcome<Op> {
        Ok(self.0.get()?.close().into())
    }
}
