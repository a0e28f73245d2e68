//! Where everything of one stage lies. The loader allocates by it, and the planner reads its sizes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;

use crate::Result;
use crate::error::ensure;
use crate::experts::mailbox::Line;
use crate::experts::stream::REMEMBERED_ROWS;
use crate::lowering::{ALIGNMENT, Addresses, ExpertUsage, Lowering, NOWHERE, Supply, Usage};
use crate::memory::pages::{PageKind, Pages};
use crate::memory::slabs::best_slab_bytes;
use crate::ops::{Op, TableRows};
use crate::placement::{Settings, StageSpec};
use crate::program::{Program, WeightId};
use crate::step::{HEAD_ROWS, Shape, Site};
use crate::sys::PAGE_BYTES;

/// Small enough that the last, partly used slab matters little; large enough to cut up evenly.
const MOST_SLAB_BYTES: usize = 48 << 20;
const LEAST_SLABS_PER_MODEL: usize = 128;

/// Kernels may read this far past a matrix.
const OVERREAD_BYTES: usize = 16;

/// Bounds the mailbox, and the time that a device waits for the CPU.
const MOST_ROWS_ON_DEMAND: usize = 256;

/// See `orlop/runtime/dry_run.py`.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Sizes {
    pub fixed_bytes: usize,
    pub weights_bytes: usize,
    pub slab_bytes: usize,
    pub kv_slabs: usize,
    pub prompt_slabs: usize,
    pub min_slabs: usize,
    pub all_experts_slabs: usize,
    pub arena_bytes: usize,
    pub staging_bytes: usize,
    pub mapped_bytes: usize,
}

/// A layer whose experts live in the arena. Each expert is one *blob* of all its weights, so that
/// it moves in one copy.
#[derive(Clone)]
pub struct CachedLayer {
    pub index: usize,
    /// Its kernel's addresses are offsets into a blob.
    pub usage: ExpertUsage,
    pub parts: Vec<(WeightId, usize)>,
    pub blob_bytes: usize,
    pub arena_offset: usize,
}

impl CachedLayer {
    pub fn bytes(&self) -> usize {
        self.usage.experts * self.blob_bytes
    }
}

/// Offsets into the pinned memory that steps pass their inputs and outputs through.
#[derive(Clone, Copy, Default)]
pub struct Staging {
    /// The positions of a step's rows, then their sequences.
    pub batch: u64,
    pub residual: u64,
    pub logits: u64,
    pub page_table: u64,
    pub mailbox: u64,
    pub expert_tables: u64,
    /// For each cached layer, the last choices of a streamed step.
    pub choices: u64,
    pub choices_stride: u64,
}

/// Hands out offsets.
#[derive(Default)]
struct Counter(usize);

impl Counter {
    fn take(&mut self, bytes: usize) -> u64 {
        let offset = self.0;
        self.0 += bytes.next_multiple_of(ALIGNMENT);
        offset as u64
    }
}

pub struct Layout {
    pub program: Arc<Program>,
    pub settings: Settings,
    pub spec: StageSpec,
    /// Weights in the pool, with their offsets.
    pub resident: Vec<(WeightId, u64)>,
    /// Weights that a CPU stage reads in the file's mapping.
    pub mapped: Vec<WeightId>,
    pub cached: Vec<CachedLayer>,
    pub caches: Vec<usize>,
    states: Vec<(usize, u64)>,
    /// What the host looks up for each token, with its offset in the staging memory.
    pub lookups: Vec<(TableRows, u64)>,
    pub page_table: u64,
    /// The word in which an emulated link keeps its time.
    pub clock: u64,
    /// Its `desk` is an offset into the pool, and its `mailbox` one into the staging memory.
    pub line: Line,
    /// The end of the decode steps' working memory.
    pub decode_top: u64,
    pub staging: Staging,
    /// Larger steps stream their experts.
    pub rows_on_demand: usize,
    /// Whether the prompt slabs have room for streaming.
    pub can_stream: bool,
    pub sizes: Sizes,
}

/// What `ops` need for one token, found by lowering them.
pub fn survey<'a>(
    program: &'a Program,
    settings: &'a Settings,
    addresses: &'a Addresses,
    ops: &[Op],
) -> Result<(Usage, Lowering<'a>)> {
    let mut step =
        Lowering::new(program, settings, addresses, Shape::decode(1).batch(settings), NOWHERE);
    let mut usage = step.layer(ops, Supply::Resident)?;
    usage.weights.sort_unstable();
    usage.weights.dedup();
    Ok((usage, step))
}

impl Layout {
    pub fn new(program: Arc<Program>, settings: Settings, spec: StageSpec) -> Result<Self> {
        let Settings { context, chunk, sequences, .. } = settings;
        ensure!(
            (1..1 << 30).contains(&context)
                && (1..=1 << 15).contains(&chunk)
                && (1..=1024).contains(&sequences),
            Usage,
            "the context, chunk or number of sequences is out of range"
        );
        let layers = spec.layers();
        ensure!(
            layers.start <= layers.end && layers.end <= program.layers.len(),
            Usage,
            "no layers {layers:?}"
        );
        let mut layout = Self {
            program,
            settings,
            spec,
            resident: Vec::new(),
            mapped: Vec::new(),
            cached: Vec::new(),
            caches: Vec::new(),
            states: Vec::new(),
            lookups: Vec::new(),
            page_table: 0,
            clock: 0,
            line: Line::default(),
            decode_top: 0,
            staging: Staging::default(),
            rows_on_demand: 0,
            can_stream: false,
            sizes: Sizes::default(),
        };
        let mut pool = Counter::default();
        layout.place_layers(&mut pool)?;
        layout.place_tables(&mut pool);
        let decode = Shape::decode(layout.settings.decode_rows());
        pool.take(Site::nowhere(&layout).lower(&decode, NOWHERE)?.frame_bytes);
        layout.decode_top = pool.take(0);
        layout.sizes.fixed_bytes = pool.0;
        layout.size_slabs()?;
        Ok(layout)
    }

    pub fn has_head(&self) -> bool {
        self.spec.layers().end == self.program.layers.len() && !self.spec.hands_off
    }

    pub fn has_state(&self) -> bool {
        !self.states.is_empty()
    }

    fn place_layers(&mut self, pool: &mut Counter) -> Result<()> {
        let (program, nowhere) = (self.program.clone(), Addresses::default());
        let layers = self.spec.layers().map(|index| (index, &program.layers[index]));
        let head = self.has_head().then_some((program.layers.len(), &program.head));
        let mut weights = BTreeSet::new();
        for (index, ops) in layers.chain(head) {
            let (mut usage, _) = survey(&program, &self.settings, &nowhere, ops)?;
            if usage.experts.is_some()
                && self.spec.cached_layers.contains(&index)
                && !self.spec.on_cpu()
            {
                let layer = self.cache_layer(index, &usage)?;
                usage.weights.retain(|&id| layer.parts.iter().all(|&(part, _)| part != id));
                self.cached.push(layer);
            }
            weights.extend(usage.weights);
            self.caches.extend(usage.owned_caches);
            ensure!(
                usage.read_caches.iter().all(|cache| self.caches.contains(cache)),
                Usage,
                "layer {index} must be on the same device as the layer whose KV it shares"
            );
            for rows in usage.lookups {
                ensure!(index < program.layers.len(), Usage, "the output layer has a lookup");
                if self.lookups.iter().all(|(known, _)| *known != rows) {
                    self.lookups.push((rows, 0));
                }
            }
            for id in usage.states {
                self.states.push((id, pool.take(self.settings.sequences * program.states[id] * 4)));
            }
        }
        for id in weights {
            let weight = &program.weights[id];
            let bytes = weight.experts * weight.loaded_bytes();
            if self.spec.on_cpu() && !weight.as_floats {
                self.mapped.push(id);
                self.sizes.mapped_bytes += bytes;
            } else {
                let bytes = weight.experts * expert_stride(weight.loaded_bytes());
                self.resident.push((id, pool.take(bytes + OVERREAD_BYTES)));
                self.sizes.weights_bytes += bytes;
            }
        }
        Ok(())
    }

    fn cache_layer(&mut self, index: usize, usage: &Usage) -> Result<CachedLayer> {
        let mut blob = Counter::default();
        let ids = usage.experts.iter().flat_map(|experts| experts.block.weights());
        let parts: Vec<_> = ids
            .map(|id| (id, blob.take(self.program.weights[id].loaded_bytes()) as usize))
            .collect();
        let mut addresses = Addresses::default();
        addresses.weights.extend(parts.iter().map(|&(id, offset)| (id, (offset as u64, 0))));
        let (usage, _) =
            survey(&self.program, &self.settings, &addresses, &self.program.layers[index])?;
        let usage = usage.experts.expect("the layer has experts");
        let arena_offset = self.sizes.arena_bytes;
        let layer = CachedLayer { index, usage, parts, blob_bytes: blob.0, arena_offset };
        // Layers are pinned one by one, so each has pages of its own.
        self.sizes.arena_bytes += (layer.bytes() + OVERREAD_BYTES).next_multiple_of(PAGE_BYTES);
        Ok(layer)
    }

    fn place_tables(&mut self, pool: &mut Counter) {
        let Settings { context, chunk, sequences, .. } = self.settings;
        let most = |count: fn(&ExpertUsage) -> usize| {
            self.cached.iter().map(|l| count(&l.usage)).max().unwrap_or(0)
        };
        let (experts, used) = (most(|usage| usage.experts), most(|usage| usage.used));
        let width = most(|usage| usage.kernel.up.columns.max(usage.kernel.down.rows));
        // Alone, the link gains from asking only while many experts go unused. With the CPU's help
        // it gains until the CPU has a good many tokens for each.
        let picks_per_expert = if self.settings.cpu_takes_misses() { 16 } else { 2 };
        let rows = (picks_per_expert * experts / used.max(1)).min(MOST_ROWS_ON_DEMAND);
        self.rows_on_demand = rows.max(self.settings.decode_rows()).min(chunk);
        self.line = Line::new(experts, used, self.rows_on_demand, width);
        self.line.cpu_share = self.settings.cpu_takes_misses().into();
        self.line.desk = pool.take(self.line.desk_bytes());
        self.clock = pool.take(8);
        let table_bytes = 8 * Pages::table_entries(self.caches.len(), sequences, context);
        self.page_table = pool.take(table_bytes);

        let mut staging = Counter::default();
        let choices_stride = (REMEMBERED_ROWS.min(chunk) * used * 4) as u64;
        self.staging = Staging {
            batch: staging.take(2 * chunk * 4),
            residual: staging.take(chunk * self.program.width() * 4),
            logits: staging
                .take(self.has_head() as usize * HEAD_ROWS * self.program.vocabulary() * 4),
            page_table: staging.take(table_bytes),
            mailbox: staging.take(self.line.mailbox_bytes()),
            expert_tables: staging.take(self.cached.len() * experts * 8),
            choices: staging.take(self.cached.len() * choices_stride as usize),
            choices_stride,
        };
        for (rows, offset) in &mut self.lookups {
            *offset = staging.take(chunk * rows.width() * 4);
        }
        self.line.mailbox = self.staging.mailbox;
        self.sizes.staging_bytes = staging.0.next_multiple_of(PAGE_BYTES);
    }

    fn size_slabs(&mut self) -> Result<()> {
        let (mut pages, mut slots) =
            (BTreeMap::<usize, usize>::new(), BTreeMap::<usize, usize>::new());
        for cache in self.caches.iter().map(|&id| &self.program.caches[id]) {
            *pages.entry(cache.page_bytes(&self.settings)).or_default() +=
                cache.most_pages(&self.settings);
        }
        let mut least_slots = BTreeMap::new();
        for layer in &self.cached {
            *slots.entry(layer.blob_bytes).or_default() += layer.usage.experts;
            least_slots.insert(layer.blob_bytes, layer.usage.used);
        }
        // The context has no say in the slab size, so that sizes grow steadily with it.
        let demands = pages
            .keys()
            .map(|&bytes| (bytes, 1))
            .chain(slots.iter().map(|(&bytes, &n)| (bytes, bytes * n)));
        let model_bytes =
            self.sizes.weights_bytes + self.sizes.mapped_bytes + self.sizes.arena_bytes;
        let most_bytes = (model_bytes / LEAST_SLABS_PER_MODEL).min(MOST_SLAB_BYTES);
        let slab_bytes = best_slab_bytes(&demands.collect::<Vec<_>>(), most_bytes, ALIGNMENT);
        let slabs = |items: &BTreeMap<usize, usize>| -> usize {
            items.iter().map(|(bytes, count)| count.div_ceil(slab_bytes / bytes)).sum()
        };

        let unpinned =
            self.settings.pin_limit_bytes.is_some_and(|limit| limit < self.sizes.arena_bytes);
        self.can_stream =
            !self.cached.is_empty() && (self.settings.chunk > self.rows_on_demand || unpinned);
        let site = Site::nowhere(self);
        let frame_bytes = |rows, streamed| -> Result<usize> {
            Ok(site.lower(&Shape::prompt(rows, &self.settings, streamed), NOWHERE)?.frame_bytes)
        };
        let on_demand =
            if self.cached.is_empty() { 0 } else { frame_bytes(self.rows_on_demand, false)? };
        let prompt_bytes = frame_bytes(self.settings.chunk, self.can_stream)?.max(on_demand);

        let (kv_slabs, prompt_slabs) = (slabs(&pages), prompt_bytes.div_ceil(slab_bytes));
        self.sizes = Sizes {
            slab_bytes,
            kv_slabs,
            prompt_slabs,
            min_slabs: kv_slabs + prompt_slabs.max(slabs(&least_slots)),
            all_experts_slabs: slabs(&slots),
            // The last slot may be read a little past its end.
            fixed_bytes: self.sizes.fixed_bytes + ALIGNMENT,
            ..self.sizes
        };
        Ok(())
    }

    pub fn page_kinds(&self) -> Vec<PageKind> {
        let caches = self.caches.iter().map(|&id| &self.program.caches[id]);
        caches
            .map(|c| PageKind { page_bytes: c.page_bytes(&self.settings), window: c.window })
            .collect()
    }

    /// The addresses for a pool at `base`, with mapped weights left out.
    pub fn addresses(&self, base: u64) -> Addresses {
        let resident = self.resident.iter().map(|&(id, offset)| {
            (id, (base + offset, expert_stride(self.program.weights[id].loaded_bytes()) as u64))
        });
        let parts = self.cached.iter().flat_map(|layer| &layer.parts);
        let columns = self.caches.iter().zip(0..);
        Addresses {
            weights: resident.chain(parts.map(|&(id, offset)| (id, (offset as u64, 0)))).collect(),
            caches: columns
                .map(|(&id, column)| (id, base + self.page_table + column * 8))
                .collect(),
            sequence_stride: Pages::table_entries(self.caches.len(), 1, self.settings.context),
            page_stride: self.caches.len(),
            states: self.states.iter().map(|&(id, offset)| (id, base + offset)).collect(),
        }
    }
}

/// Each resident expert's matrix starts on a 16-byte boundary.
pub fn expert_stride(bytes: usize) -> usize {
    bytes.next_multiple_of(16)
}
