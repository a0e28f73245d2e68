//! Errors and plain data, between Rust and Python.

use orlop_core::Error;
use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The exception of `orlop.errors` that stands for `error`.
pub fn raise(error: Error) -> PyErr {
    let class = match error {
        Error::File(_) => "FileError",
        Error::Unsupported(_) => "UnsupportedError",
        Error::Usage(_) => "UsageError",
        Error::Context(_) => "ContextError",
        Error::Device(_) => "DeviceError",
        Error::OutOfMemory(_) => "OutOfMemoryError",
        Error::Stalled => "StalledError",
        Error::Cancelled => "Error",
    };
    Python::attach(|py| {
        let raised =
            py.import("orlop.errors").and_then(|m| m.call_method1(class, (error.to_string(),)));
        raised.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub fn usage(message: impl ToString) -> PyErr {
    raise(Error::Usage(message.to_string()))
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> PyResult<T> {
    serde_json::from_str(text).map_err(usage)
}

pub fn to_json(value: &impl Serialize) -> PyResult<String> {
    serde_json::to_string(value).map_err(usage)
}

/// As dictionaries, lists and numbers.
pub fn to_python<'py>(py: Python<'py>, value: &impl Serialize) -> PyResult<Bound<'py, PyAny>> {
    py.import("json")?.call_method1("loads", (to_json(value)?,))
}
