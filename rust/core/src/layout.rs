//! Where everything of one stage lies. The loader allocates by it, and the planner reads its sizes.

mod elastic;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

use crate::error::ensure;
use crate::experts::REMEMBERED_ROWS;
use crate::experts::mailbox::Line;
use crate::host::errands::Tray;
use crate::host::kv::{PageTable, Rack};
use crate::kernels::Addr;
use crate::lowering::{
    ALIGNMENT, Addresses, ExpertUsage, Lowering, NOWHERE, OpUsage, Reads, Route, Supply, Usage,
};
use crate::memory::pages::PageKind;
use crate::ops::{Op, TableRows};
use crate::placement::{Settings, StageSpec};
use crate::program::{Program, WeightId};
use crate::step::{HEAD_ROWS, Shape, Site};
use crate::sys::PAGE_BYTES;
use crate::{Error, Result};

pub use elastic::RingSizes;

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
    pub all_kv_slabs: usize,
    pub least_kv_slabs: usize,
    pub host_kv_bytes: usize,
    pub host_weights_bytes: usize,
    pub ring_slabs: usize,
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

    /// Layers are pinned one by one, so each has pages of its own.
    pub fn arena_bytes(&self) -> usize {
        (self.bytes() + OVERREAD_BYTES).next_multiple_of(PAGE_BYTES)
    }
}

/// An operation whose weights live in the arena, as one blob.
pub struct HostOp {
    /// Each weight's offset in the blob, and the stride of its experts.
    pub parts: Vec<(WeightId, (u64, u64))>,
    pub bytes: usize,
    pub arena_offset: usize,
    pub cpu_can_help: bool,
}

impl HostOp {
    /// For the blob at `addr`.
    pub fn route(&self, addr: Addr) -> Route {
        let parts = self.parts.iter().map(|&(id, (offset, stride))| (id, (addr + offset, stride)));
        Route { weights: parts.collect(), ..Route::default() }
    }
}

/// A cache of KV, or of an indexer's keys.
pub struct StageCache {
    pub id: usize,
    /// The one that owns it.
    pub layer: usize,
    pub kind: PageKind,
    pub rack: Rack,
    /// The operations that read it.
    pub readers: usize,
    /// Whether all of those read only the blocks that they pick.
    pub sparse: bool,
    pub cpu_can_help: bool,
}

/// What an operation may have to fetch: an index into `host_ops`, `cached` or `caches`.
#[derive(Clone, Copy)]
pub enum Stream {
    Dense(usize),
    Experts(usize),
    Pages(usize),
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
    pub tray: u64,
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
    /// Weights that a drafter reads where its model has them.
    pub borrowed: Vec<WeightId>,
    pub cached: Vec<CachedLayer>,
    pub host_ops: Vec<HostOp>,
    pub caches: Vec<StageCache>,
    /// With the number of the first operation that reads each, in rising order.
    pub streams: Vec<(usize, Stream)>,
    /// The most that a row of any errand takes in the tray.
    errand_floats: usize,
    pub states: Vec<(usize, u64)>,
    /// What the host looks up for each token, with its offset in the staging memory.
    pub lookups: Vec<(TableRows, u64)>,
    pub page_table: u64,
    /// For each cached layer, the address of each expert in a streamed step.
    pub expert_tables: u64,
    pub expert_table_entries: usize,
    /// The words in which an emulated link keeps each lane's time.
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
            borrowed: Vec::new(),
            cached: Vec::new(),
            host_ops: Vec::new(),
            caches: Vec::new(),
            streams: Vec::new(),
            errand_floats: 0,
            states: Vec::new(),
            lookups: Vec::new(),
            page_table: 0,
            expert_tables: 0,
            expert_table_entries: 0,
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

    /// Whether a step leaves its residual in the staging memory.
    pub fn stages_residual(&self) -> bool {
        !self.has_head() || self.settings.keeps_residuals
    }

    pub fn cpu_runs_errands(&self) -> bool {
        let on_host = self.sizes.host_kv_bytes + self.sizes.host_weights_bytes > 0;
        on_host && self.settings.cpu_takes_misses()
    }

    fn place_layers(&mut self, pool: &mut Counter) -> Result<()> {
        let (program, nowhere) = (self.program.clone(), Addresses::default());
        let layers = self.spec.layers().map(|index| (index, &program.layers[index]));
        let head = self.has_head().then_some((program.layers.len(), &program.head));
        let (mut weights, mut ops_before) = (BTreeSet::new(), 0);
        for (index, ops) in layers.chain(head) {
            let (usage, _) = survey(&program, &self.settings, &nowhere, ops)?;
            for &id in &usage.owned_caches {
                self.add_cache(id, index);
            }
            for (op, number) in usage.ops.iter().zip(ops_before..) {
                weights.extend(self.place_op(index, &usage, op, number)?);
            }
            ops_before += usage.ops.len();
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
            if self.spec.borrowed_weights.contains(&weight.name) {
                self.borrowed.push(id);
            } else if self.spec.on_cpu() && !weight.as_floats {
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

    fn names(&self, layers: &[usize], index: usize) -> bool {
        layers.contains(&index) && index < self.program.layers.len() && !self.spec.on_cpu()
    }

    /// Its quota and rack are left for when the slabs have a size.
    fn add_cache(&mut self, id: usize, layer: usize) {
        let shape = &self.program.caches[id];
        let (page_bytes, leaves) =
            (shape.page_bytes(&self.settings), self.names(&self.spec.host_kv_layers, layer));
        self.caches.push(StageCache {
            id,
            layer,
            kind: PageKind { page_bytes, window: shape.window, quota: 0, leaves },
            rack: Rack { offset: 0, page_bytes, slots: 0 },
            readers: 0,
            sparse: true,
            cpu_can_help: false,
        });
    }

    /// Notes what an operation of layer `index` may fetch, and returns the weights that stay.
    fn place_op(
        &mut self,
        index: usize,
        layer: &Usage,
        op: &OpUsage,
        number: usize,
    ) -> Result<Vec<WeightId>> {
        let mut staying = op.weights.clone();
        self.errand_floats = self.errand_floats.max(op.errand_floats);
        match op.reads {
            Reads::Matrices if self.names(&self.spec.host_layers, index) => {
                self.streams.push((number, Stream::Dense(self.host_ops.len())));
                self.add_host_op(op);
                staying.clear();
            }
            Reads::Experts if self.names(&self.spec.cached_layers, index) => {
                self.streams.push((number, Stream::Experts(self.cached.len())));
                let layer = self.cache_layer(index, layer)?;
                staying.retain(|&id| layer.parts.iter().all(|&(part, _)| part != id));
                self.cached.push(layer);
            }
            Reads::Pages { cache: id, sparse } => {
                let column = self.caches.iter().position(|cache| cache.id == id).ok_or_else(|| {
                    Error::Usage(format!("layer {index} must be on the same device as the layer whose KV it shares"))
                })?;
                let cache = &mut self.caches[column];
                let first = cache.readers == 0;
                self.streams.extend(first.then_some((number, Stream::Pages(column))));
                // The link brings shared pages once, where the CPU would read them for each layer.
                cache.cpu_can_help = first && op.errand_floats > 0;
                cache.sparse &= sparse;
                cache.readers += 1;
            }
            _ => {}
        }
        Ok(staying)
    }

    fn add_host_op(&mut self, op: &OpUsage) {
        let (mut blob, mut parts) = (Counter::default(), Vec::new());
        for &id in BTreeSet::from_iter(&op.weights) {
            let weight = &self.program.weights[id];
            let stride = expert_stride(weight.loaded_bytes());
            parts.push((id, (blob.take(weight.experts * stride + OVERREAD_BYTES), stride as u64)));
        }
        let (bytes, arena_offset) = (blob.0, self.sizes.arena_bytes);
        self.host_ops.push(HostOp {
            parts,
            bytes,
            arena_offset,
            cpu_can_help: op.errand_floats > 0,
        });
        self.sizes.host_weights_bytes += bytes;
        // Blobs are pinned one by one, so each has pages of its own.
        self.sizes.arena_bytes += bytes.next_multiple_of(PAGE_BYTES);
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
        self.sizes.arena_bytes += layer.arena_bytes();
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
        self.clock = pool.take(16);
        self.expert_table_entries = experts;
        self.expert_tables = pool.take(self.cached.len() * experts * 8);
        let table_bytes = 8 * PageTable::entries(self.caches.len(), sequences, context);
        self.page_table = pool.take(table_bytes);

        let mut staging = Counter::default();
        let tray_rows = usize::from(!self.spec.on_cpu()) * self.settings.attempt_rows();
        let choices_stride = (REMEMBERED_ROWS.min(chunk) * used * 4) as u64;
        self.staging = Staging {
            batch: staging.take(2 * chunk * 4),
            residual: staging.take(chunk * self.program.width() * 4),
            logits: staging
                .take(self.has_head() as usize * HEAD_ROWS * self.program.vocabulary() * 4),
            page_table: staging.take(table_bytes),
            mailbox: staging.take(self.line.mailbox_bytes()),
            tray: staging.take(Tray::bytes(tray_rows, self.errand_floats)),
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
                .map(|(cache, column)| (cache.id, base + self.page_table + column * 8))
                .collect(),
            sequence_stride: PageTable::entries(self.caches.len(), 1, self.settings.context),
            page_stride: self.caches.len(),
            states: self.states.iter().map(|&(id, offset)| (id, base + offset)).collect(),
        }
    }
}

/// Each resident expert's matrix starts on a 16-byte boundary.
pub fn expert_stride(bytes: usize) -> usize {
    bytes.next_multiple_of(16)
}
