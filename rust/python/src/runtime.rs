//! A loaded model, and the sampler.

use std::sync::{Mutex, PoisonError};

use numpy::{IntoPyArray, PyArray2, PyArrayMethods, PyReadonlyArray1};
use orlop_core::runtime::{self, Append};
use orlop_core::sampler::{self, Sampling};
use orlop_core::{Error, Result};
use pyo3::prelude::*;

use crate::convert::{from_json, raise, to_python, usage};
use crate::program::Program;

type Spans = Vec<(usize, Vec<i64>, usize)>;

fn token(id: i64) -> PyResult<u32> {
    id.try_into().map_err(|_| usage(format!("token {id} is not in the vocabulary")))
}

fn appends(spans: Spans) -> PyResult<Vec<Append>> {
    let append = |(sequence, ids, outputs): (usize, Vec<i64>, usize)| {
        Ok(Append {
            sequence,
            tokens: ids.into_iter().map(token).collect::<PyResult<_>>()?,
            outputs,
        })
    };
    spans.into_iter().map(append).collect()
}

#[pyclass]
pub struct Sampler(sampler::Sampler);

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

    fn sample(&mut self, logits: PyReadonlyArray1<'_, f32>) -> PyResult<u32> {
        self.0.sample(logits.as_slice()?).map_err(raise)
    }
}

#[pyclass(frozen)]
pub struct Runtime(Mutex<Option<runtime::Runtime>>);

impl Runtime {
    /// Waits its turn and works, both without the GIL.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut runtime::Runtime) -> Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = py.detach(|| match self.0.lock().as_deref_mut() {
            Ok(Some(runtime)) => work(runtime),
            Ok(None) => Err(Error::Usage("the model is closed; load it again".into())),
            Err(_) => Err(Error::Device("an earlier step crashed; load the model again".into())),
        });
        outcome.map_err(raise)
    }
}

#[pymethods]
impl Runtime {
    #[new]
    fn new(
        py: Python<'_>,
        program: &Program,
        settings: &str,
        stages: Vec<String>,
        cubins: Vec<Vec<Vec<u8>>>,
        progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let settings = from_json(settings)?;
        let specs =
            stages.iter().zip(cubins).map(|(stage, cubins)| Ok((from_json(stage)?, cubins)));
        let specs = specs.collect::<PyResult<_>>()?;
        let mut interruption = None;
        let mut report = |done: usize, total: usize| {
            interruption = Python::attach(|py| {
                py.check_signals().and_then(|()| progress.call1(py, ("Loading", done, total))).err()
            });
            interruption.is_none()
        };
        let loaded =
            py.detach(|| runtime::Runtime::load(program.0.clone(), settings, specs, &mut report));
        let loaded = loaded.map_err(|error| interruption.unwrap_or_else(|| raise(error)))?;
        Ok(Self(Mutex::new(Some(loaded))))
    }

    fn step(&self, py: Python<'_>, spans: Spans) -> PyResult<()> {
        let appends = appends(spans)?;
        self.with(py, |runtime| runtime.step(&appends))
    }

    fn profile<'py>(&self, py: Python<'py>, spans: Spans) -> PyResult<Bound<'py, PyAny>> {
        let appends = appends(spans)?;
        to_python(py, &self.with(py, |runtime| runtime.profile(&appends))?)
    }

    fn logits<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let copy = |runtime: &mut runtime::Runtime| {
            Ok((runtime.logits().collect::<Vec<_>>().concat(), runtime.vocabulary()))
        };
        let (values, width) = self.with(py, copy)?;
        let rows = values.len() / width;
        values.into_pyarray(py).reshape([rows, width])
    }

    fn sample(&self, py: Python<'_>, output: usize, sampler: &mut Sampler) -> PyResult<u32> {
        self.with(py, |runtime| match runtime.logits().nth(output) {
            Some(logits) => sampler.0.sample(logits),
            None => Err(Error::Usage(format!("the last step had no output {output}"))),
        })
    }

    fn length(&self, py: Python<'_>, sequence: usize) -> PyResult<usize> {
        self.with(py, |runtime| runtime.length(sequence))
    }

    fn truncate(&self, py: Python<'_>, sequence: usize, length: usize) -> PyResult<usize> {
        self.with(py, |runtime| runtime.truncate(sequence, length))
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.with(py, |runtime| Ok(runtime.stats()))?)
    }

    fn reset_stats(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |runtime| {
            runtime.reset_stats();
            Ok(())
        })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None);
    }
}
