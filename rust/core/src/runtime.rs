//! A loaded model: its stages, and the sequences that run through them.

mod drafts;
mod pipeline;
mod sequences;

use std::sync::{Arc, Mutex};

use orlop_cpu::Pool;
use serde::Serialize;

use crate::device::{SharedPool, Timings};
use crate::error::ensure;
use crate::experts::clerk::Traffic;
use crate::experts::lock;
use crate::host::PinBudget;
use crate::kernels::Span;
use crate::layout::Layout;
use crate::load::Loader;
use crate::memory::lineage::Lineage;
use crate::memory::store::Store;
use crate::placement::{Settings, StageSpec};
use crate::program::Program;
use crate::sampler::Sampler;
use crate::stage::{Stage, Step, Usage};
use crate::step::Shape;
use crate::weights::Weights;
use crate::{Error, Result};

/// Loading waits on page faults and the disk, so it gains from more threads than arithmetic does.
const MOST_LOADING_THREADS: usize = 16;

/// Is told (done, total) bytes, and returns false to stop.
pub type Progress<'a> = &'a mut dyn FnMut(usize, usize) -> bool;

/// Tokens to append to a sequence, of which the last `outputs` get logits.
pub struct Append {
    pub sequence: usize,
    pub tokens: Vec<u32>,
    pub outputs: usize,
}

/// See `Stats` in `orlop/_core.pyi`.
#[derive(Debug, Serialize)]
pub struct Stats {
    decode_tokens: usize,
    expert_uses: usize,
    expert_hits: usize,
    link_bytes: usize,
    cpu_bytes: usize,
    pinned_bytes: usize,
    arena_bytes: usize,
    pool_bytes: Vec<usize>,
    expert_cache_bytes: Vec<usize>,
    kv_bytes: Vec<usize>,
    held_weights_bytes: Vec<usize>,
    host_kv_committed_bytes: usize,
    resident_kv_bytes: Vec<usize>,
    host_kv_bytes: Vec<usize>,
}

pub struct Runtime {
    /// Before `stages`, whose weights it may read.
    drafter: Option<Box<Runtime>>,
    /// Before `weights`, whose mappings they read, and `store`, which they unpin.
    stages: Vec<Stage>,
    weights: Weights,
    store: Store,
    program: Arc<Program>,
    settings: Settings,
    threads: SharedPool,
    pin_budget: PinBudget,
    /// Of each sequence.
    tokens: Vec<Vec<u32>>,
    lineage: Lineage,
    /// The spans of an attempt that has not been settled.
    attempted: Vec<Span>,
    /// The end of each row's residual, during a step that brings its own.
    carried: Vec<f32>,
    decode_tokens: usize,
    traffic: Traffic,
}

impl Runtime {
    /// Each stage comes with the cubins of its units.
    pub fn load(
        program: Arc<Program>,
        settings: Settings,
        specs: Vec<(StageSpec, Vec<Vec<u8>>)>,
        progress: Progress,
    ) -> Result<Self> {
        Self::open(program, settings, specs, None, progress)
    }

    /// A drafter names the `model` that it drafts for.
    fn open(
        program: Arc<Program>,
        settings: Settings,
        specs: Vec<(StageSpec, Vec<Vec<u8>>)>,
        model: Option<&Self>,
        progress: Progress,
    ) -> Result<Self> {
        ensure!(settings.threads > 0, Usage, "at least one thread is needed");
        let (mut layouts, mut next_layer, count) = (Vec::new(), 0, specs.len());
        for (index, (mut spec, cubins)) in specs.into_iter().enumerate() {
            ensure!(spec.layers().start == next_layer, Usage, "no stage has layer {next_layer}");
            (next_layer, spec.hands_off) = (spec.layers().end, index + 1 < count);
            layouts.push((Layout::new(program.clone(), settings.clone(), spec)?, cubins));
        }
        ensure!(
            count > 0 && next_layer == program.layers.len(),
            Usage,
            "no stage has layer {next_layer}"
        );

        let mut borrowed = Vec::new();
        for (layout, _) in &layouts {
            for &id in &layout.borrowed {
                let model =
                    model.ok_or(Error::Usage("only a drafter can borrow weights".into()))?;
                borrowed.push((id, model.lend(&program.weights[id], &layout.spec)?));
            }
        }
        let weights = Weights::open(program.clone())?;
        let lookups = layouts.iter().flat_map(|(layout, _)| &layout.lookups);
        lookups.for_each(|(rows, _)| weights.expect_lookups(rows.table));
        let total = layouts.iter().map(|(l, _)| l.sizes.weights_bytes + l.sizes.arena_bytes).sum();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut loader = Loader {
            weights: &weights,
            threads: Pool::new(cores.min(MOST_LOADING_THREADS)),
            progress: &mut |done| progress(done, total),
            loaded_bytes: 0,
            pin_budget: PinBudget::new(settings.pin_limit_bytes.unwrap_or(usize::MAX)),
            borrowed,
        };
        let own_threads = || Arc::new(Mutex::new(settings.thread_pool()));
        let threads = model.map_or_else(own_threads, |model| model.threads.clone());
        let load = |(layout, cubins)| Stage::load(layout, cubins, &threads, &mut loader);
        let stages = layouts.into_iter().map(load).collect::<Result<_>>()?;
        let Loader { pin_budget, .. } = loader;
        ensure!(progress(total, total), Usage, "loading was stopped");
        let tokens = vec![Vec::new(); settings.sequences];
        Ok(Self {
            drafter: None,
            attempted: Vec::new(),
            carried: Vec::new(),
            stages,
            weights,
            store: Store::default(),
            lineage: Lineage::new(settings.sequences),
            program,
            settings,
            threads,
            pin_budget,
            tokens,
            decode_tokens: 0,
            traffic: Traffic::default(),
        })
    }

    pub fn step(&mut self, appends: &[Append]) -> Result<()> {
        let step = self.prepare(appends, true)?;
        self.run(step, appends)
    }

    /// Runs a step with each kernel launched and timed by itself. Beside other stages, the names
    /// of the CPU's kernels start with `cpu/`.
    pub fn profile(&mut self, appends: &[Append]) -> Result<Timings> {
        let step = self.prepare(appends, false)?;
        self.stages.iter_mut().for_each(|stage| stage.device.start_timing());
        let outcome = self.run(step, appends);
        let mut total = Timings::new();
        let several = self.stages.len() > 1;
        for stage in &mut self.stages {
            let prefix = if several && stage.layout.spec.on_cpu() { "cpu/" } else { "" };
            for (name, seconds) in stage.device.stop_timing()? {
                *total.entry(format!("{prefix}{name}")).or_default() += seconds;
            }
        }
        outcome.map(|()| total)
    }

    fn prepare(&self, appends: &[Append], replay: bool) -> Result<Step> {
        self.check_settled()?;
        let chunk = match appends {
            [only] if only.outputs <= self.settings.chunk => self.longest_span(),
            _ => self.settings.chunk,
        };
        let vocabulary = self.program.token_ids();
        let (mut spans, mut outputs, mut rows) = (Vec::<Span>::new(), Vec::new(), 0);
        for &Append { sequence, ref tokens, outputs: wanted } in appends {
            let first_position = self.length(sequence)?;
            ensure!(
                spans.iter().all(|s| s.sequence != sequence),
                Usage,
                "sequence {sequence} is named twice"
            );
            ensure!(
                !tokens.is_empty() && wanted <= tokens.len(),
                Usage,
                "a span needs a token for each output"
            );
            let largest = tokens.iter().max().map_or(0, |&token| token as usize);
            ensure!(
                largest < vocabulary,
                Usage,
                "token {largest} is not in the vocabulary of {vocabulary}"
            );
            spans.push(Span { first_row: rows, rows: tokens.len(), sequence, first_position });
            rows += tokens.len();
            outputs.push(rows - wanted..rows);
        }
        ensure!((1..=chunk).contains(&rows), Usage, "a step takes 1 to {chunk} tokens, not {rows}");
        self.check_room(rows, None)?;

        let one_each = rows == spans.len() && outputs.iter().all(|rows| rows.len() == 1);
        let shape = match one_each && rows <= self.settings.decode_rows() {
            true => Shape::decode(rows),
            false => Shape { spans: spans.clone(), outputs, ..Shape::decode(rows) },
        };
        Ok(Step { spans, shape, replay })
    }

    /// The last step's logits, a row at a time.
    pub fn logits(&self) -> impl Iterator<Item = &[f32]> {
        self.stages.last().into_iter().flat_map(Stage::logits)
    }

    /// Draws a token from each of the last step's outputs that has a sampler. None stands for an
    /// error, which sampling that output alone reports.
    pub fn sample_all(&self, samplers: Vec<Option<&mut Sampler>>) -> Vec<Option<u32>> {
        let draws = samplers.into_iter().zip(self.logits());
        let draws: Vec<_> = draws.map(|draw| Mutex::new((draw, None))).collect();
        lock(&self.threads).for_each(draws.len(), |index| {
            let ((sampler, logits), token) = &mut *lock(&draws[index]);
            *token = sampler.as_mut().and_then(|sampler| sampler.sample(logits).ok());
        });
        draws.iter().map(|draw| lock(draw).1).collect()
    }

    pub fn vocabulary(&self) -> usize {
        self.program.vocabulary()
    }

    pub fn length(&self, sequence: usize) -> Result<usize> {
        ensure!(sequence < self.tokens.len(), Usage, "there is no sequence {sequence}; raise -np");
        Ok(self.tokens[sequence].len())
    }

    /// Forgets a sequence's end and returns the length left: zero if the state there is gone.
    pub fn truncate(&mut self, sequence: usize, length: usize) -> Result<usize> {
        self.check_settled()?;
        if length < self.earliest(sequence)?.max(1) {
            self.forget(sequence);
        } else if length < self.length(sequence)? {
            self.share(sequence, sequence, length, None)?;
        }
        self.length(sequence)
    }

    pub fn stats(&self) -> Stats {
        let usages: Vec<_> = self.stages.iter().map(Stage::usage).collect();
        let each = |value: fn(&Usage) -> usize| usages.iter().map(value).collect::<Vec<_>>();
        let [mut resident_kv_bytes, mut host_kv_bytes] =
            [(); 2].map(|()| vec![0; self.program.layers.len()]);
        for &(layer, resident_bytes, host_bytes) in usages.iter().flat_map(|usage| &usage.caches) {
            resident_kv_bytes[layer] += resident_bytes;
            host_kv_bytes[layer] += host_bytes;
        }
        Stats {
            decode_tokens: self.decode_tokens,
            expert_uses: self.traffic.uses,
            expert_hits: self.traffic.hits,
            link_bytes: self.traffic.link_bytes,
            cpu_bytes: self.traffic.cpu_bytes,
            pinned_bytes: each(|usage| usage.pinned_bytes).iter().sum(),
            arena_bytes: each(|usage| usage.arena_bytes).iter().sum(),
            pool_bytes: each(|usage| usage.pool_bytes),
            expert_cache_bytes: each(|usage| usage.expert_cache_bytes),
            kv_bytes: each(|usage| usage.kv_bytes),
            held_weights_bytes: each(|usage| usage.held_weights_bytes),
            host_kv_committed_bytes: each(|usage| usage.host_kv_committed_bytes).iter().sum(),
            resident_kv_bytes,
            host_kv_bytes,
        }
    }

    pub fn reset_stats(&mut self) {
        (self.decode_tokens, self.traffic) = (0, Traffic::default());
    }
}
