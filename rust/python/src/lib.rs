//! The `orlop._core` module. `python/orlop/_core.pyi` documents it.

mod convert;
mod machine;
mod program;
mod runtime;
mod saved;

#[pyo3::pymodule]
mod _core {
    #[pymodule_export]
    use super::machine::{
        driver_version, gpu, gpu_count, instruction_set, kernel_sources, measure_cpu, measure_gpu,
    };
    #[pymodule_export]
    use super::program::{Program, dequantize, set_table, weight_types};
    #[pymodule_export]
    use super::runtime::{Runtime, Sampler};
    #[pymodule_export]
    use super::saved::Saved;
}
