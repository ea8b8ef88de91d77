//! Metadata, which comes from Python as a list of pairs and goes there as a dictionary.

use coverb::Metadata;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict};

pub type Pairs<'py> = Vec<(String, Bound<'py, PyBytes>)>;

pub fn of_pairs(pairs: &Pairs<'_>) -> coverb::Result<Metadata> {
    Metadata::from_pairs(pairs.iter().map(|(key, value)| (key, value.as_bytes())))
}

/// A key's case does not count, which a dictionary cannot know.
pub fn to_dict<'py>(py: Python<'py>, metadata: &Metadata) -> PyResult<Bound<'py, PyDict>> {
    metadata.iter().map(|(key, value)| (key.to_ascii_lowercase(), value)).into_py_dict(py)
}
