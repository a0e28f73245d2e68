//! A loaded model, and the sampler.

use std::sync::{Arc, Mutex, PoisonError};

use numpy::{IntoPyArray, PyArray2, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2};
use orlop_core::placement::StageSpec;
use orlop_core::runtime::{self, Append, Progress};
use orlop_core::sampler::{self, Sampling};
use orlop_core::{Error, Result};
use pyo3::prelude::*;

use crate::convert::{from_json, raise, to_python, usage};
use crate::program::Program;
use crate::saved::Saved;

type Spans = Vec<(usize, Vec<i64>, usize)>;
type Cubins = Vec<Vec<u8>>;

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

/// Runs `load` without the GIL. Signals and errors of the progress callback stop it.
fn loading<T: Send>(
    py: Python<'_>,
    progress: Py<PyAny>,
    load: impl FnOnce(Progress) -> Result<T> + Send,
) -> PyResult<T> {
    let mut interruption = None;
    let mut report = |done: usize, total: usize| {
        interruption = Python::attach(|py| {
            py.check_signals().and_then(|()| progress.call1(py, ("Loading", done, total))).err()
        });
        interruption.is_none()
    };
    let loaded = py.detach(|| load(&mut report));
    loaded.map_err(|error| interruption.unwrap_or_else(|| raise(error)))
}

fn specs(stages: Vec<String>, cubins: Vec<Cubins>) -> PyResult<Vec<(StageSpec, Cubins)>> {
    stages.iter().zip(cubins).map(|(stage, cubins)| Ok((from_json(stage)?, cubins))).collect()
}

fn matrix(py: Python<'_>, values: Vec<f32>, width: usize) -> PyResult<Bound<'_, PyArray2<f32>>> {
    let rows = values.len() / width;
    values.into_pyarray(py).reshape([rows, width])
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

type Samplers<'py> = Vec<Option<PyRefMut<'py, Sampler>>>;

fn borrowed<'a>(samplers: &'a mut Samplers<'_>) -> Vec<Option<&'a mut sampler::Sampler>> {
    samplers.iter_mut().map(|s| s.as_mut().map(|s| &mut s.0)).collect()
}

#[pyclass(frozen)]
pub struct Runtime {
    model: Arc<Mutex<Option<runtime::Runtime>>>,
    /// Whether this stands for the model's drafter.
    drafts: bool,
}

impl Runtime {
    fn in_turn<T>(&self, work: impl FnOnce(&mut runtime::Runtime) -> Result<T>) -> Result<T> {
        let crashed = |_| Error::Device("an earlier step crashed; load the model again".into());
        let mut model = self.model.lock().map_err(crashed)?;
        let runtime = match model.as_mut() {
            Some(model) if self.drafts => model.drafter().as_deref_mut(),
            model => model,
        };
        work(runtime.ok_or_else(|| Error::Usage("the model is closed; load it again".into()))?)
    }

    /// Waits its turn and works, both without the GIL.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut runtime::Runtime) -> Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| self.in_turn(work)).map_err(raise)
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
        cubins: Vec<Cubins>,
        progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let (settings, specs) = (from_json(settings)?, specs(stages, cubins)?);
        let model = loading(py, progress, |report| {
            runtime::Runtime::load(program.0.clone(), settings, specs, report)
        })?;
        Ok(Self { model: Arc::new(Mutex::new(Some(model))), drafts: false })
    }

    fn add_drafter(
        &self,
        py: Python<'_>,
        program: &Program,
        settings: &str,
        stages: Vec<String>,
        cubins: Vec<Cubins>,
        progress: Py<PyAny>,
    ) -> PyResult<Self> {
        if self.drafts {
            return Err(usage("a drafter cannot have a drafter"));
        }
        let (settings, specs) = (from_json(settings)?, specs(stages, cubins)?);
        loading(py, progress, |report| {
            self.in_turn(|model| model.add_drafter(program.0.clone(), settings, specs, report))
        })?;
        Ok(self.drafter())
    }

    fn drafter(&self) -> Self {
        Self { model: self.model.clone(), drafts: true }
    }

    #[pyo3(signature = (spans, carried=None))]
    fn step(
        &self,
        py: Python<'_>,
        spans: Spans,
        carried: Option<PyReadonlyArray2<'_, f32>>,
    ) -> PyResult<()> {
        let appends = appends(spans)?;
        match carried.map(|rows| rows.as_array().iter().copied().collect()) {
            Some(carried) => self.with(py, |runtime| runtime.step_carrying(&appends, carried)),
            None => self.with(py, |runtime| runtime.step(&appends)),
        }
    }

    fn attempt_rows(&self, py: Python<'_>) -> PyResult<usize> {
        self.with(py, |runtime| Ok(runtime.attempt_rows()))
    }

    fn attempt(&self, py: Python<'_>, spans: Spans) -> PyResult<()> {
        let appends = appends(spans)?;
        self.with(py, |runtime| runtime.attempt(&appends))
    }

    fn settle(&self, py: Python<'_>, kept: Vec<usize>) -> PyResult<()> {
        self.with(py, |runtime| runtime.settle(&kept))
    }

    fn residuals<'py>(&self, py: Python<'py>, most: usize) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let (values, width) = self.with(py, |runtime| {
            let (all, width) = (runtime.residuals(), runtime.width());
            Ok((all[all.len().saturating_sub(most.saturating_mul(width))..].to_vec(), width))
        })?;
        matrix(py, values, width)
    }

    fn advance(
        &self,
        py: Python<'_>,
        spans: Spans,
        mut samplers: Samplers<'_>,
    ) -> PyResult<Vec<Option<u32>>> {
        let (appends, samplers) = (appends(spans)?, borrowed(&mut samplers));
        self.with(py, |runtime| runtime.step(&appends).map(|()| runtime.sample_all(samplers)))
    }

    fn sample_all(&self, py: Python<'_>, mut samplers: Samplers<'_>) -> PyResult<Vec<Option<u32>>> {
        let samplers = borrowed(&mut samplers);
        self.with(py, |runtime| Ok(runtime.sample_all(samplers)))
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
        matrix(py, values, width)
    }

    fn sample(&self, py: Python<'_>, output: usize, sampler: &mut Sampler) -> PyResult<u32> {
        self.with(py, |runtime| match runtime.logits().nth(output) {
            Some(logits) => sampler.0.sample(logits),
            None => Err(Error::Usage(format!("the last step had no output {output}"))),
        })
    }

    fn longest_span(&self, py: Python<'_>) -> PyResult<usize> {
        self.with(py, |runtime| Ok(runtime.longest_span()))
    }

    fn length(&self, py: Python<'_>, sequence: usize) -> PyResult<usize> {
        self.with(py, |runtime| runtime.length(sequence))
    }

    fn truncate(&self, py: Python<'_>, sequence: usize, length: usize) -> PyResult<usize> {
        self.with(py, |runtime| runtime.truncate(sequence, length))
    }

    fn earliest(&self, py: Python<'_>, sequence: usize) -> PyResult<usize> {
        self.with(py, |runtime| runtime.earliest(sequence))
    }

    fn used_tokens(&self, py: Python<'_>, sequences: Vec<usize>) -> PyResult<usize> {
        self.with(py, |runtime| runtime.used_tokens(&sequences))
    }

    fn shareable_tokens(&self, py: Python<'_>, length: u32) -> PyResult<usize> {
        self.with(py, |runtime| Ok(runtime.shareable_tokens(length as usize)))
    }

    fn share(
        &self,
        py: Python<'_>,
        source: usize,
        target: usize,
        length: usize,
        state: Option<&Saved>,
    ) -> PyResult<()> {
        self.with(py, |runtime| runtime.share(source, target, length, state.map(|s| &s.0)))
    }

    fn open_store(&self, py: Python<'_>, budget_bytes: usize) -> PyResult<()> {
        self.with(py, |runtime| runtime.open_store(budget_bytes))
    }

    fn prepare_store(&self, py: Python<'_>, free_bytes: usize) -> PyResult<bool> {
        self.with(py, |runtime| Ok(runtime.prepare_store(free_bytes)))
    }

    fn stored_bytes(&self, py: Python<'_>) -> PyResult<usize> {
        self.with(py, |runtime| Ok(runtime.stored_bytes()))
    }

    fn saved_bytes(&self, py: Python<'_>, length: u32) -> PyResult<(usize, usize)> {
        self.with(py, |runtime| Ok(runtime.saved_bytes(length as usize)))
    }

    #[pyo3(signature = (sequence, base=None, base_tokens=0, loose=false))]
    fn save_pages(
        &self,
        py: Python<'_>,
        sequence: usize,
        base: Option<&Saved>,
        base_tokens: usize,
        loose: bool,
    ) -> PyResult<Option<Saved>> {
        let base = base.map(|base| (&base.0, base_tokens));
        Ok(self.with(py, |runtime| runtime.save_pages(sequence, base, loose))?.map(Saved))
    }

    #[pyo3(signature = (sequence, loose=false))]
    fn save_state(&self, py: Python<'_>, sequence: usize, loose: bool) -> PyResult<Option<Saved>> {
        Ok(self.with(py, |runtime| runtime.save_state(sequence, loose))?.map(Saved))
    }

    fn adopt(&self, py: Python<'_>, saved: &Saved) -> PyResult<Option<Saved>> {
        Ok(self.with(py, |runtime| runtime.adopt(&saved.0))?.map(Saved))
    }

    fn restore(
        &self,
        py: Python<'_>,
        sequence: usize,
        tokens: Vec<u32>,
        pages: &Saved,
        state: Option<&Saved>,
    ) -> PyResult<()> {
        self.with(py, |runtime| runtime.restore(sequence, tokens, &pages.0, state.map(|s| &s.0)))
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
        py.detach(|| match &mut *self.model.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(model) if self.drafts => *model.drafter() = None,
            model => *model = None,
        });
    }
}
