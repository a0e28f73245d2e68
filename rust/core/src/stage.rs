//! Consecutive layers on one device: their memory, and how it is filled.

mod attempt;
mod run;
mod saving;

use crate::device::driver::Card;
use crate::device::{Cpu, Cuda, Device, Lane, Module, SharedPool, Virtual};
use crate::error::ensure;
use crate::experts::Office;
use crate::experts::clerk::Clerk;
use crate::host::Stored;
use crate::host::balance::{Balance, cpu_passes};
use crate::host::errands::Tray;
use crate::host::kv::{HostKv, PageTable};
use crate::kernels::{Addr, Rows, Span, slice};
use crate::layout::{Layout, Stream};
use crate::load::Loader;
use crate::lowering::{Addresses, Routes};
use crate::memory::pages::Pages;
use crate::memory::perches::Perches;
use crate::memory::slabs::Slabs;
use crate::placement::{DeviceSpec, MOST_DECODE_ROWS};
use crate::program::WeightId;
use crate::step::{Lowered, Shape, Site, kernels_needed};
use crate::sys::HostMemory;
use crate::{Error, Result};

use attempt::{Attempts, Room};
pub use saving::{Conveyor, End};

/// The most tokens whose misses the CPU takes unaided, when the link cannot read the arena.
const UNPINNED_ROWS_ON_DEMAND: usize = 32;

/// The tokens of one step.
pub struct Step {
    pub spans: Vec<Span>,
    pub shape: Shape,
    /// Whether a recorded step may stand in for launching each kernel.
    pub replay: bool,
}

/// What a stage holds now.
pub struct Usage {
    pub pool_bytes: usize,
    pub kv_bytes: usize,
    pub expert_cache_bytes: usize,
    pub held_weights_bytes: usize,
    pub arena_bytes: usize,
    pub pinned_bytes: usize,
    pub host_kv_committed_bytes: usize,
    /// For each cache: its layer, and its bytes on the device and on the host.
    pub caches: Vec<(usize, usize, usize)>,
}

/// Fields drop in order: first what still works on the memory, then the memory.
pub struct Stage {
    office: Office,
    pub device: Box<dyn Device>,
    staging: HostMemory,
    _arena: HostMemory,
    kv: HostKv,
    threads: SharedPool,
    pub layout: Layout,
    addresses: Addresses,
    mapped_staging: Addr,
    slabs: Slabs,
    pages: Pages,
    table: PageTable,
    /// Of each of the layout's `host_ops`.
    blobs: Vec<Stored>,
    perches: Perches,
    /// For decode steps, and then for attempts by their rows.
    balances: Vec<Balance>,
    pub attempts: Attempts,
    pool_bytes: usize,
    pinned_bytes: usize,
    /// Steps of more tokens stream their experts.
    rows_on_demand: usize,
    /// Logits that had to leave the staging memory, and the rows that are still there.
    collected: Vec<f32>,
    staged_logits: usize,
    /// The rows that the last step left in [`Self::residual`].
    pub residual_rows: usize,
}

fn open_device(
    layout: &Layout,
    bytes: usize,
    cubins: Vec<Vec<u8>>,
    threads: &SharedPool,
) -> Result<Box<dyn Device>> {
    let pace = layout.spec.device.pace_ns_per_byte();
    Ok(match layout.spec.device {
        DeviceSpec::Cpu => Box::new(Cpu::new(bytes, threads.clone())?),
        DeviceSpec::Virtual { delay_seed, .. } => {
            Box::new(Virtual::new(bytes, layout.settings.thread_pool(), pace, delay_seed)?)
        }
        DeviceSpec::Cuda { ordinal, force_sm75, .. } => {
            let card = Card::open(ordinal)?;
            let gpu = card.gpu(force_sm75)?;
            let units = kernels_needed(layout, &gpu)?;
            ensure!(units.len() == cubins.len(), Usage, "the stage needs {} cubins", units.len());
            let module =
                |((unit, kernels), cubin)| Module { unit, kernels: Vec::from_iter(kernels), cubin };
            let modules = units.into_iter().zip(cubins).map(module).collect();
            let mut device = Cuda::new(card, gpu, bytes, modules)?;
            device.clear(layout.clock, 16)?;
            device.pace_uploads(pace, device.pool() + layout.clock);
            Box::new(device)
        }
    })
}

impl Stage {
    pub fn load(
        mut layout: Layout,
        cubins: Vec<Vec<u8>>,
        threads: &SharedPool,
        loader: &mut Loader,
    ) -> Result<Self> {
        let (sizes, settings, spec) = (layout.sizes, layout.settings.clone(), layout.spec.clone());
        let count = spec.slabs.unwrap_or(sizes.min_slabs);
        ensure!(count >= sizes.min_slabs, Usage, "the stage needs {} slabs", sizes.min_slabs);
        let pool_bytes = sizes.fixed_bytes + count * sizes.slab_bytes;

        let (staging, arena) =
            (HostMemory::new(sizes.staging_bytes)?, HostMemory::new(sizes.arena_bytes)?);
        let kv = HostKv::new(&layout)?;
        let mut device = open_device(&layout, pool_bytes, cubins, threads)?;
        let mapped_staging = device.pin(staging.addr(), staging.bytes()).ok_or_else(|| {
            Error::OutOfMemory(
                "the system refused to pin any memory for the GPU; free some memory".into(),
            )
        })?;
        loader.fill_pool(&layout, device.as_mut())?;
        // Every token reads these, so they have the first claim on what can be pinned.
        let blobs = loader.fill_host_ops(&layout, &arena, device.as_mut())?;
        let layers = loader.fill_experts(&layout, &arena, device.as_mut())?;

        let experts = layers.iter().map(|layer| (layer.mapped, layer.spec.bytes()));
        let dense = blobs.iter().zip(&layout.host_ops).map(|(blob, op)| (blob.mapped, op.bytes));
        let pinned = experts.chain(dense).filter_map(|(mapped, bytes)| mapped.and(Some(bytes)));
        let pinned_bytes = staging.bytes() + pinned.sum::<usize>();
        let rows_on_demand = match layers.iter().all(|layer| layer.mapped.is_some()) {
            true => layout.rows_on_demand,
            false if settings.cpu_takes_misses() => {
                layout.rows_on_demand.min(UNPINNED_ROWS_ON_DEMAND)
            }
            false => 0,
        };
        ensure!(
            rows_on_demand > 0 || layout.stream_unplanned(count),
            OutOfMemory,
            "the system refused to pin the experts, and the GPU has no room to stream two layers of \
             them; free some memory, or drop --exact"
        );

        let mut addresses = layout.addresses(device.pool());
        addresses.weights.extend(layout.mapped.iter().map(|&id| (id, loader.weights.mapped(id))));
        addresses.weights.extend(loader.borrowed.iter().copied());
        let mut line = layout.line;
        line.mailbox += staging.addr();
        let cache_limit = spec.cache_limit_slabs.unwrap_or(count);
        let base = device.pool() + layout.decode_top;
        let slabs = Slabs::new(base, sizes.slab_bytes, count, cache_limit);
        // Idle slabs go to the experts, if there are any.
        let ring_bytes = layout.rings(|_| 0, false).dense_bytes.next_multiple_of(sizes.slab_bytes);
        let top = slabs.top() - ring_bytes as u64;
        let idle_slabs = if layout.cached.is_empty() { cache_limit.min(count) } else { 0 };
        let idle = base.max(top.saturating_sub((idle_slabs * sizes.slab_bytes) as u64))..top;
        let op_bytes: Vec<_> = layout.host_ops.iter().map(|op| op.bytes).collect();
        let kinds: Vec<_> = layout.caches.iter().map(|cache| cache.kind).collect();
        let balance = |rows| {
            Balance::new(settings.cpu_gbs / cpu_passes(rows), spec.link_gbs, spec.pageable_link_gbs)
        };
        let unstreamed = if layout.cached.is_empty() { usize::MAX } else { rows_on_demand };
        let room = Room::find(&layout, count, settings.attempt_rows().min(unstreamed))?;
        let mut stage = Self {
            office: Office::open(
                Clerk::new(layers, line, spec.link_gbs, settings.cpu_gbs),
                threads.clone(),
            ),
            slabs,
            pages: Pages::new(&kinds, settings.sequences),
            table: PageTable::new(&layout, device.pool(), staging.addr()),
            blobs,
            perches: Perches::new(&op_bytes, idle),
            balances: (0..=MOST_DECODE_ROWS).map(balance).collect(),
            attempts: Attempts { room, ..Attempts::default() },
            kv,
            threads: threads.clone(),
            device,
            staging,
            _arena: arena,
            layout,
            addresses,
            mapped_staging,
            pool_bytes,
            pinned_bytes,
            rows_on_demand,
            collected: Vec::new(),
            staged_logits: 0,
            residual_rows: 0,
        };
        stage.reset()?;
        stage.office.admit(stage.device.as_mut(), usize::MAX)?;
        stage.office.land(stage.device.as_mut())?;
        stage.record()?;
        stage.device.finish(Lane::Compute)?;
        Ok(stage)
    }

    /// Records the decode steps that need nothing from the host but experts, if there can be any.
    fn record(&mut self) -> Result<()> {
        let Some(perches) = self.perches.all() else { return Ok(()) };
        let route = |&(op, stream): &(usize, Stream)| match stream {
            Stream::Dense(index) => Some((op, self.layout.host_ops[index].route(perches[index]))),
            _ => None,
        };
        let routes: Routes = self.layout.streams.iter().filter_map(route).collect();
        for rows in 1..=self.layout.settings.decode_rows() {
            let step = self.lower(&Shape::decode(rows), self.decode_top(), &routes)?;
            self.device.record(step.kernels().cloned().collect(), step.context)?;
        }
        Ok(())
    }

    /// Returns to a known state with an empty cache, at load and after a failed step.
    pub fn reset(&mut self) -> Result<()> {
        self.office.abandon();
        self.device.finish(Lane::Compute).and(self.device.finish(Lane::Copy))?;
        self.device.clear(self.layout.line.desk, self.layout.line.desk_bytes())?;
        let mut clerk = self.office.clerk();
        clerk.reset();
        self.slabs.settle(&mut clerk.cache);
        self.perches.confine(0..0);
        self.table.pages_moved();
        (self.staged_logits, self.residual_rows, self.attempts.open) = (0, 0, None);
        self.collected.clear();
        Ok(())
    }

    fn decode_top(&self) -> Addr {
        self.device.pool() + self.layout.decode_top
    }

    fn tray(&self) -> Tray {
        let offset = self.layout.staging.tray;
        Tray::new(self.staged(offset), self.mapped_staging + offset)
    }

    fn lower(&self, shape: &Shape, top: Addr, routes: &Routes) -> Result<Lowered> {
        let (layout, addresses, pool) = (&self.layout, &self.addresses, self.device.pool());
        let (staging, tray, routes) = (self.mapped_staging, self.tray(), Some(routes));
        Site { layout, addresses, pool, staging, tray, routes }.lower(shape, top)
    }

    /// The address of a weight that is always on the device, and the stride of its experts.
    pub fn place_of(&self, weight: WeightId) -> Option<(Addr, u64)> {
        let resident = self.layout.resident.iter().any(|&(id, _)| id == weight);
        let stays = resident || self.layout.mapped.contains(&weight);
        self.addresses.weights.get(&weight).copied().filter(|_| stays)
    }

    /// The host address of a part of the staging memory.
    pub fn staged(&self, offset: u64) -> Addr {
        self.staging.addr() + offset
    }

    /// Host rows that hold a step's input, and afterwards its output if the stage has no head.
    pub fn residual(&self) -> Rows {
        Rows::packed(self.staged(self.layout.staging.residual), self.layout.program.width())
    }

    fn staged_logits(&self, rows: usize) -> &[f32] {
        // SAFETY: the device writes there only during `run`, which borrows the stage mutably.
        unsafe {
            slice(self.staged(self.layout.staging.logits), rows * self.layout.program.vocabulary())
        }
    }

    /// The last step's logits, a row at a time.
    pub fn logits(&self) -> impl Iterator<Item = &[f32]> {
        let width = self.layout.program.vocabulary();
        self.collected.chunks(width).chain(self.staged_logits(self.staged_logits).chunks(width))
    }

    /// Keeps only what a sequence of `length` tokens needs, and gives the rest to the cache.
    pub fn trim(&mut self, sequence: usize, length: usize) {
        self.pages.trim(sequence, length, &mut self.slabs);
        if !self.pages.any_on_host() {
            let rings = self.layout.rings(|_| 0, false);
            self.slabs.keep_lent(rings.bytes() + self.attempts.kept_bytes());
        }
        self.slabs.settle(&mut self.office.clerk().cache);
    }

    pub fn usage(&self) -> Usage {
        let (layout, (kv_bytes, expert_cache_bytes)) = (&self.layout, self.slabs.usage());
        let experts_bytes: usize = layout.cached.iter().map(|layer| layer.bytes()).sum();
        let caches = layout.caches.iter().enumerate().map(|(index, cache)| {
            let (resident, on_host) = self.pages.counts(index);
            (cache.layer, resident * cache.kind.page_bytes, on_host * cache.kind.page_bytes)
        });
        Usage {
            pool_bytes: self.pool_bytes,
            kv_bytes,
            expert_cache_bytes,
            held_weights_bytes: self.perches.filled().map(|m| (m.end - m.start) as usize).sum(),
            arena_bytes: experts_bytes + layout.sizes.host_weights_bytes,
            pinned_bytes: if layout.spec.on_cpu() {
                0
            } else {
                self.pinned_bytes + self.kv.pinned_bytes
            },
            host_kv_committed_bytes: self.kv.committed_bytes,
            caches: caches.collect(),
        }
    }
}
