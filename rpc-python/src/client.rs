//! The settings and handlers of outgoing connections.

use crate::error::Outcome;
use crate::functions::{self, Functions};
use crate::op::{Op, json};
use crate::process::Local;
use crate::settings;
use coverb::{CloseReason, Error};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;

#[pyclass(frozen, module = "coverb._native")]
pub struct Client(Local<Mutex<Option<coverb::Client>>>);

impl Client {
    pub fn inner(&self) -> Outcome<coverb::Client> {
        let closed = || Error::closed(&CloseReason::Local).context("the client is closed").into();
        self.0.get()?.lock().clone().ok_or_else(closed)
    }
}

#[pymethods]
impl Client {
    #[new]
    fn new(settings: &Bound<'_, PyDict>, functions: Functions<'_>) -> Outcome<Client> {
        let builder = settings::apply(coverb::Client::builder(), settings, settings::of_client)?;
        let client = functions::register_on_client(builder, functions)?.build()?;
        Ok(Client(Local::new(Mutex::new(Some(client)))))
    }

    fn connect(&self, py: Python<'_>, address: &str) -> Outcome<Op> {
        let client = self.inner()?;
        Ok(py.detach(|| client.connect(address)).into())
    }

    fn stats(&self) -> Outcome<String> {
        Ok(json(&self.inner()?.stats()))
    }

    /// Lets go of the handlers and threads, which go once the last connection has ended.
    fn close(&self, py: Python<'_>) -> Outcome<()> {
        let client = self.0.get()?.lock().take();
        py.detach(|| drop(client));
        Ok(())
    }
}
