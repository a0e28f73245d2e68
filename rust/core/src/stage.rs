//! Consecutive layers on one device: their memory, and running a step through them.

use std::time::Instant;

use crate::device::driver::Card;
use crate::device::{Cpu, Cuda, Device, Lane, Module, SharedPool, Virtual};
use crate::error::ensure;
use crate::experts::clerk::{Clerk, Traffic};
use crate::experts::stream::{REMEMBERED_ROWS, Ring};
use crate::experts::{Office, stalled};
use crate::kernels::{Addr, Rows, Span, slice, slice_mut};
use crate::layout::Layout;
use crate::load::Loader;
use crate::lowering::{Action, Addresses};
use crate::memory::pages::Pages;
use crate::memory::slabs::Slabs;
use crate::placement::DeviceSpec;
use crate::step::{Lowered, Shape, Site, kernels_needed};
use crate::sys::HostMemory;
use crate::{Error, Result};

/// The share of the link's idle time that background copies may take.
const BACKGROUND_SHARE: f64 = 0.5;

/// The most tokens whose misses the CPU takes unaided, when the link cannot read the arena.
const UNPINNED_ROWS_ON_DEMAND: usize = 32;

/// The tokens of one step.
pub struct Step {
    pub spans: Vec<Span>,
    pub shape: Shape,
    /// Whether a recorded step may stand in for launching each kernel.
    pub replay: bool,
}

/// Fields drop in order: first what still works on the memory, then the memory.
pub struct Stage {
    office: Office,
    pub device: Box<dyn Device>,
    staging: HostMemory,
    _arena: HostMemory,
    pub layout: Layout,
    addresses: Addresses,
    mapped_staging: Addr,
    slabs: Slabs,
    pages: Pages,
    pub pool_bytes: usize,
    pub pinned_bytes: usize,
    /// Steps of more tokens stream their experts.
    rows_on_demand: usize,
    /// Logits that had to leave the staging memory, and the rows that are still there.
    collected: Vec<f32>,
    staged_logits: usize,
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
            device.clear(layout.clock, 8)?;
            device.pace_uploads(pace, device.pool() + layout.clock);
            Box::new(device)
        }
    })
}

impl Stage {
    pub fn load(
        layout: Layout,
        cubins: Vec<Vec<u8>>,
        threads: &SharedPool,
        loader: &mut Loader,
    ) -> Result<Self> {
        let (sizes, settings, spec) = (layout.sizes, &layout.settings, &layout.spec);
        let count = spec.slabs.unwrap_or(sizes.min_slabs);
        ensure!(count >= sizes.min_slabs, Usage, "the stage needs {} slabs", sizes.min_slabs);
        let pool_bytes = sizes.fixed_bytes + count * sizes.slab_bytes;

        let (staging, arena) =
            (HostMemory::new(sizes.staging_bytes)?, HostMemory::new(sizes.arena_bytes)?);
        let mut device = open_device(&layout, pool_bytes, cubins, threads)?;
        let mapped_staging = device.pin(staging.addr(), staging.bytes()).ok_or_else(|| {
            Error::OutOfMemory(
                "the system refused to pin any memory for the GPU; free some memory".into(),
            )
        })?;
        loader.fill_pool(&layout, device.as_mut())?;
        let layers = loader.fill_arena(&layout, &arena, device.as_mut())?;

        let pinned = layers.iter().filter(|layer| layer.mapped.is_some());
        let pinned_bytes = staging.bytes() + pinned.map(|layer| layer.spec.bytes()).sum::<usize>();
        let rows_on_demand = match layers.iter().all(|layer| layer.mapped.is_some()) {
            true => layout.rows_on_demand,
            false if settings.cpu_takes_misses() => {
                layout.rows_on_demand.min(UNPINNED_ROWS_ON_DEMAND)
            }
            false => 0,
        };
        ensure!(
            rows_on_demand > 0 || layout.can_stream,
            OutOfMemory,
            "the system refused to pin the experts; free some memory, or drop --exact"
        );

        let mut addresses = layout.addresses(device.pool());
        addresses.weights.extend(layout.mapped.iter().map(|&id| (id, loader.weights.mapped(id))));
        let mut line = layout.line;
        line.mailbox += staging.addr();
        let cache_limit = spec.cache_limit_slabs.unwrap_or(count);
        let mut stage = Self {
            office: Office::open(
                Clerk::new(layers, line, spec.link_gbs, settings.cpu_gbs),
                threads.clone(),
            ),
            slabs: Slabs::new(
                device.pool() + layout.decode_top,
                sizes.slab_bytes,
                count,
                cache_limit,
            ),
            pages: Pages::new(layout.page_kinds(), settings.sequences, settings.context),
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
        };
        stage.reset()?;
        stage.office.admit(stage.device.as_mut(), usize::MAX)?;
        stage.office.land(stage.device.as_mut())?;
        for rows in 1..=stage.layout.settings.decode_rows() {
            let step =
                stage.lower(&Shape::decode(rows), stage.device.pool() + stage.layout.decode_top)?;
            stage.device.record(step.kernels().cloned().collect(), step.context)?;
        }
        stage.device.finish(Lane::Compute)?;
        Ok(stage)
    }

    /// Returns to a known state with an empty cache, at load and after a failed step.
    pub fn reset(&mut self) -> Result<()> {
        self.office.abandon();
        self.device.finish(Lane::Compute).and(self.device.finish(Lane::Copy))?;
        self.device.clear(self.layout.line.desk, self.layout.line.desk_bytes())?;
        let mut clerk = self.office.clerk();
        clerk.reset();
        self.slabs.settle(&mut clerk.cache);
        self.staged_logits = 0;
        self.collected.clear();
        Ok(())
    }

    fn lower(&self, shape: &Shape, top: Addr) -> Result<Lowered> {
        let (layout, addresses) = (&self.layout, &self.addresses);
        Site { layout, addresses, pool: self.device.pool(), staging: self.mapped_staging }
            .lower(shape, top)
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

    /// Runs a step whose input is in [`Self::residual`]. After an error, call [`Self::reset`].
    pub fn run(&mut self, step: &Step) -> Result<Traffic> {
        let (start, rows) = (Instant::now(), step.shape.rows);
        // SAFETY: the device is idle between steps, and the layout has room for a chunk.
        let batch = unsafe { slice_mut::<u32>(self.staged(self.layout.staging.batch), 2 * rows) };
        for span in &step.spans {
            for index in 0..span.rows {
                batch[span.first_row + index] = (span.first_position + index) as u32;
                batch[rows + span.first_row + index] = span.sequence as u32;
            }
            self.grow(span.sequence, span.first_position + span.rows)?;
        }
        self.collected = Vec::new();

        let streamed = self.layout.can_stream && rows > self.rows_on_demand;
        let on_demand = !self.layout.cached.is_empty() && !streamed;
        let replay = step.replay && step.shape.spans.is_empty() && !streamed;
        let lowered = match replay {
            true => None,
            false => Some(self.borrow(&Shape { streamed, ..step.shape.clone() })?),
        };
        if on_demand {
            self.office.begin(rows);
        }
        match &lowered {
            None => self.device.replay(rows - 1)?,
            Some(lowered) => self.launch(lowered, streamed)?,
        }
        let mut traffic = Traffic::default();
        if on_demand {
            traffic = self.office.end(self.device.as_mut())?;
        }
        // Only the output layer is left to run by now, so this costs the step no time.
        if on_demand && replay && self.layout.settings.cpu_takes_misses() {
            let capacity = start.elapsed().as_secs_f64() * self.layout.spec.link_gbs * 1e9;
            let budget = (capacity - traffic.link_bytes as f64) * BACKGROUND_SHARE;
            traffic.link_bytes += self.office.admit(self.device.as_mut(), budget as usize)?;
        }
        self.device.finish(Lane::Compute)?;
        if self.office.clerk().device_gave_up() {
            return Err(stalled());
        }

        self.staged_logits =
            lowered.as_ref().map_or(rows * self.layout.has_head() as usize, |l| l.staged_logits);
        if streamed {
            self.remember_choices(rows);
        }
        if let Some(lowered) = lowered {
            self.device.discard(lowered.context.scratch..self.slabs.top());
        }
        for span in &step.spans {
            self.trim(span.sequence, span.first_position + span.rows);
        }
        Ok(traffic)
    }

    fn grow(&mut self, sequence: usize, length: usize) -> Result<()> {
        if self.pages.needs_slab(sequence, length, &self.slabs) {
            self.office.land(self.device.as_mut())?;
        }
        let changed =
            self.pages.grow(sequence, length, &mut self.slabs, &mut self.office.clerk().cache);
        let changed = changed.ok_or_else(outgrown)?;
        if changed.is_empty() {
            return Ok(());
        }
        let (offset, entries) = (changed.start as u64 * 8, &self.pages.table()[changed]);
        let staged = self.staged(self.layout.staging.page_table + offset);
        // SAFETY: the staging memory mirrors the whole table, and no queued copy reads these entries.
        unsafe { slice_mut(staged, entries.len()).copy_from_slice(entries) };
        let to = self.device.pool() + self.layout.page_table + offset;
        self.device.upload(Lane::Compute, to, staged, size_of_val(entries))
    }

    /// Lowers a step into the top of the pool, and takes that memory from the cache.
    fn borrow(&mut self, shape: &Shape) -> Result<Lowered> {
        let lowered = self.lower(shape, self.slabs.top())?;
        self.office.land(self.device.as_mut())?;
        let lent = self.slabs.lend(lowered.frame_bytes, &mut self.office.clerk().cache);
        self.device.discard(lent.ok_or_else(outgrown)?);
        Ok(lowered)
    }

    fn launch(&mut self, lowered: &Lowered, streamed: bool) -> Result<()> {
        let ring: &Ring = &lowered.ring;
        if streamed {
            let entries = self.layout.cached.len() * ring.table_entries;
            // SAFETY: the layout has room for the tables, and the last step's upload has finished.
            let tables =
                unsafe { slice_mut(self.staged(self.layout.staging.expert_tables), entries) };
            ring.start(&self.office.clerk(), self.device.as_mut(), tables)?;
        }
        for action in &lowered.actions {
            let device = self.device.as_mut();
            match *action {
                Action::Run(ref kernel) => device.run(kernel, lowered.context)?,
                Action::AwaitExperts { layer } => ring.await_layer(layer, device)?,
                Action::ReleaseExperts { layer } => {
                    ring.release(layer, &self.office.clerk(), device)?
                }
                Action::CollectLogits { rows } => {
                    device.finish(Lane::Compute)?;
                    let mut collected = std::mem::take(&mut self.collected);
                    collected.extend_from_slice(self.staged_logits(rows));
                    self.collected = collected;
                }
            }
        }
        Ok(())
    }

    fn remember_choices(&mut self, rows: usize) {
        let (staging, cache) = (self.layout.staging, &mut self.office.clerk().cache);
        cache.age(rows.min(REMEMBERED_ROWS));
        for (index, layer) in self.layout.cached.iter().enumerate() {
            let addr = self.staged(staging.choices + index as u64 * staging.choices_stride);
            // SAFETY: the step has finished, and wrote this many choices there.
            let choices = unsafe { slice(addr, rows.min(REMEMBERED_ROWS) * layer.usage.used) };
            cache.request(index, choices, layer.usage.used);
        }
    }

    /// Whether a sequence could be cut back to `length` tokens and go on from there.
    pub fn can_rewind(&self, sequence: usize, length: usize) -> bool {
        !self.layout.has_state() && self.pages.reaches(sequence, length)
    }

    /// Keeps only what a sequence of `length` tokens needs, and gives the rest to the cache.
    pub fn trim(&mut self, sequence: usize, length: usize) {
        self.pages.trim(sequence, length, &mut self.slabs);
        self.slabs.settle(&mut self.office.clerk().cache);
    }

    /// Bytes of the pool that hold (KV, experts).
    pub fn usage(&self) -> (usize, usize) {
        self.slabs.usage()
    }
}

fn outgrown() -> Error {
    Error::Device("a step outgrew its plan; please report this, and try a smaller -ub".into())
}
