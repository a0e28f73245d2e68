//! The sampler.

use std::sync::Arc;

use numpy::PyReadonlyArray1;
use orlop_core::exec::sampler;
use pyo3::prelude::*;

use crate::convert::{from_json, raise, token};

#[pyclass(frozen)]
pub struct Pieces(Arc<sampler::Pieces>);

#[pymethods]
impl Pieces {
    #[new]
    fn new(texts: Vec<Vec<u8>>, end_ids: Vec<u32>) -> Self {
        Self(Arc::new(sampler::Pieces { texts, end_ids }))
    }
}

#[pyclass]
pub struct Sampler(pub sampler::Sampler);

#[pymethods]
impl Sampler {
    #[new]
    #[pyo3(signature = (settings, pieces = None))]
    fn new(settings: &str, pieces: Option<PyRef<'_, Pieces>>) -> PyResult<Self> {
        let pieces = pieces.map(|pieces| pieces.0.clone()).unwrap_or_default();
        Ok(Self(sampler::Sampler::new(from_json(settings)?, pieces)))
    }

    fn accept(&mut self, tokens: Vec<i64>) -> PyResult<()> {
        tokens.into_iter().try_for_each(|id| token(id).map(|token| self.0.accept(token)))
    }

    fn set_bias(&mut self, bias: Vec<(u32, f32)>) {
        self.0.bias = bias.into_iter().collect();
    }

    fn allow(&mut self, mask: Option<PyReadonlyArray1<'_, u32>>) {
        self.0.mask = mask.map(|mask| mask.as_array().to_vec());
    }

    #[pyo3(signature = (likeliest, after_sampling = false))]
    fn report(&mut self, likeliest: Option<usize>, after_sampling: bool) {
        self.0.reports_after_sampling = after_sampling;
        self.0.reported = likeliest;
    }

    fn logprobs(&self) -> (f32, Vec<(u32, f32)>) {
        (self.0.logprobs.chosen, self.0.logprobs.top.clone())
    }

    fn sample(&mut self, logits: PyReadonlyArray1<'_, f32>) -> PyResult<u32> {
        self.0.sample(logits.as_slice()?).map_err(raise)
    }
}
