//! A saved part of a sequence.

use orlop_core::memory::saved;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::convert::raise;

#[pyclass]
pub struct Saved(pub saved::Saved);

#[pymethods]
impl Saved {
    #[new]
    fn new(size_bytes: usize) -> PyResult<Self> {
        saved::Saved::loose(size_bytes).map(Self).map_err(raise)
    }

    #[getter]
    fn size_bytes(&self) -> usize {
        self.0.bytes()
    }

    fn read<'py>(
        &self,
        py: Python<'py>,
        start: usize,
        count: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let count = count.min(self.0.bytes().saturating_sub(start));
        PyBytes::new_with(py, count, |out| py.detach(|| self.0.read(start, out)).map_err(raise))
    }

    fn write(&mut self, py: Python<'_>, start: usize, data: &[u8]) -> PyResult<()> {
        py.detach(|| self.0.write(start, data)).map_err(raise)
    }
}
