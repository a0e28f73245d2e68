//! The sampler.

use numpy::PyReadonlyArray1;
use orlop_core::exec::sampler::{self, Sampling};
use pyo3::prelude::*;

use crate::convert::{raise, token};

#[pyclass]
pub struct Sampler(pub sampler::Sampler);

#[pymethods]
impl Sampler {
    #[new]
    #[pyo3(signature = (*, temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n, presence_penalty, frequency_penalty, seed))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        temperature: f32,
        top_k: usize,
        top_p: f32,
        min_p: f32,
        repeat_penalty: f32,
        repeat_last_n: usize,
        presence_penalty: f32,
        frequency_penalty: f32,
        seed: u64,
    ) -> Self {
        let options = Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            repeat_penalty,
            repeat_last_n,
            presence_penalty,
            frequency_penalty,
        };
        Self(sampler::Sampler::new(options, seed))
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

    fn report(&mut self, likeliest: Option<usize>) {
        self.0.reported = likeliest;
    }

    fn logprobs(&self) -> (f32, Vec<(u32, f32)>) {
        (self.0.logprobs.chosen, self.0.logprobs.top.clone())
    }

    fn sample(&mut self, logits: PyReadonlyArray1<'_, f32>) -> PyResult<u32> {
        self.0.sample(logits.as_slice()?).map_err(raise)
    }
}
