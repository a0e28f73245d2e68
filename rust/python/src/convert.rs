//! Errors and plain data, between Rust and Python.

use orlop_core::Error;
use orlop_core::base::ErrorKind;
use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The exception of `orlop.errors` that stands for `error`.
pub fn raise(error: Error) -> PyErr {
    let class = match error.kind {
        ErrorKind::Cancelled => "Error".into(),
        kind => format!("{kind:?}Error"),
    };
    Python::attach(|py| {
        let raised = to_python(py, &error).and_then(|fields| {
            py.import("orlop.errors")?.call_method(class, (), Some(fields.cast()?))
        });
        raised.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub fn usage(cause: impl ToString) -> PyErr {
    raise(Error::new(ErrorKind::Usage, cause, ""))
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

pub fn token(id: i64) -> PyResult<u32> {
    id.try_into().map_err(|_| usage(format!("token {id} is not in the vocabulary")))
}
