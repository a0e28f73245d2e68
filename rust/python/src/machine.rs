//! Facts and measurements of this machine.

use std::collections::HashMap;

use orlop_core::device::driver::{self, Card};
use orlop_core::device::probe;
use pyo3::prelude::*;
use serde_json::json;

use crate::convert::{raise, to_python};

#[pyfunction]
pub fn driver_version() -> Option<i32> {
    driver::version()
}

#[pyfunction]
pub fn gpu_count(py: Python<'_>) -> PyResult<usize> {
    py.detach(driver::gpu_count).map_err(raise)
}

#[pyfunction]
pub fn gpu(py: Python<'_>, ordinal: usize) -> PyResult<Bound<'_, PyAny>> {
    to_python(py, &py.detach(|| Card::open(ordinal)?.facts()).map_err(raise)?)
}

#[pyfunction]
pub fn measure_gpu(py: Python<'_>, ordinal: usize) -> PyResult<Bound<'_, PyAny>> {
    to_python(py, &py.detach(|| probe::measure(ordinal)).map_err(raise)?)
}

#[pyfunction]
pub fn measure_cpu(py: Python<'_>, threads: usize) -> PyResult<Bound<'_, PyAny>> {
    let orlop_cpu::Rates { read_gbs, matvec_gbs, matmul_gflops } =
        py.detach(|| orlop_cpu::measure(threads.max(1)));
    to_python(
        py,
        &json!({"read_gbs": read_gbs, "matvec_gbs": matvec_gbs, "matmul_gflops": matmul_gflops}),
    )
}

#[pyfunction]
pub fn measure_disk(py: Python<'_>, path: std::path::PathBuf) -> PyResult<f64> {
    py.detach(|| orlop_core::offload::drive::measure(&path)).map_err(raise)
}

#[pyfunction]
pub fn instruction_set() -> &'static str {
    orlop_cpu::instruction_set()
}

#[pyfunction]
pub fn kernel_sources() -> HashMap<&'static str, &'static str> {
    orlop_core::kernels::SOURCES.iter().copied().collect()
}
