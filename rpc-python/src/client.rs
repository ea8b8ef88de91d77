//! The settings and handlers of outgoing connections.

use crate::error::Outcome;
use crate::functions::{self, Functions};
use crate::op::{Op, json};
use crate::process::Local;
use crate::settings;
use pyo3::prelude::*;
use pyo3::types::PyDict;

#[pyclass(frozen, module = "coverb._native")]
pub struct Client(pub Local<coverb::Client>);

#[pymethods]
impl Client {
    #[new]
    fn new(settings: &Bound<'_, PyDict>, functions: Functions<'_>) -> Outcome<Client> {
        let builder = settings::apply(coverb::Client::builder(), settings, settings::of_client)?;
        Ok(Client(Local::new(functions::register_on_client(builder, functions)?.build()?)))
    }

    fn connect(&self, py: Python<'_>, address: &str) -> Outcome<Op> {
        let client = self.0.get()?;
        Ok(py.detach(|| client.connect(address)).into())
    }

    fn stats(&self) -> Outcome<String> {
        Ok(json(&self.0.get()?.stats()))
    }
}
