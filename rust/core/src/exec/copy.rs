//! Moving a stage's share of a sequence in bulk: to the host, from it, and to another sequence.

use std::sync::Arc;

use super::stage::Stage;
use crate::Result;
use crate::base::{Addr, HostAddr, ensure, lock, slice_mut};
use crate::device::Stream;
use crate::kernels::transfer::{Transfer, Transfers};
use crate::kernels::{Context, Kernel};
use crate::memory::pages::{NewPage, Place, Sources};
use crate::offload::store::{Block, Location, outgrown};

/// A block of the kernel takes a transfer at a time, so long ones are cut up to spread the work.
const MAX_TRANSFER_BYTES: usize = 256 << 10;
const LINE_BYTES: usize = 128;

/// Collects copies, and launches as many at a time as the staging memory can list.
///
/// It works between steps, in the rows for a step's input. Their first quarter holds the list, and
/// bytes that a kernel cannot reach pass through the rest.
pub struct BatchedCopy<'a> {
    stage: &'a mut Stage,
    list_bytes: usize,
    passage_bytes: usize,
    passage_used: usize,
    before: Vec<Transfer>,
    by_device: Vec<Transfer>,
    after: Vec<Transfer>,
}

impl<'a> BatchedCopy<'a> {
    pub fn new(stage: &'a mut Stage) -> Result<Self> {
        let bytes = stage.layout.settings.chunk * stage.layout.program.width() * 4;
        ensure!(bytes >= 2 * LINE_BYTES, Usage, "the chunk is too small to copy KV"; "use a larger one");
        let list_bytes = (bytes / 4).next_multiple_of(LINE_BYTES);
        let passage_bytes = (bytes - list_bytes) / LINE_BYTES * LINE_BYTES;
        let [before, by_device, after] = Default::default();
        Ok(Self { stage, list_bytes, passage_bytes, passage_used: 0, before, by_device, after })
    }

    /// No copy may write where another reads or writes. It is done only after [`Self::flush`].
    pub fn copy(&mut self, to: Location, from: Location, bytes: usize) -> Result<()> {
        let max_bytes = MAX_TRANSFER_BYTES.min(self.passage_bytes);
        (0..bytes).step_by(max_bytes).try_for_each(|at| {
            self.copy_piece(to.skip(at), from.skip(at), max_bytes.min(bytes - at))
        })
    }

    fn copy_piece(&mut self, to: Location, from: Location, bytes: usize) -> Result<()> {
        if let (Location::Host(to), Location::Host(from)) = (to, from) {
            self.before.push(Transfer::new(to.host, from.host, bytes));
            return Ok(());
        }
        if (self.by_device.len() + 1) * size_of::<Transfer>() > self.list_bytes
            || self.passage_used + bytes > self.passage_bytes
        {
            self.flush()?;
        }
        let (to, from) = (self.reach(to, bytes, true), self.reach(from, bytes, false));
        self.by_device.push(Transfer::new(to, from, bytes));
        Ok(())
    }

    /// The address at which the kernel finds, or leaves, an end's bytes.
    fn reach(&mut self, end: Location, bytes: usize, written: bool) -> Addr {
        let host = match end {
            Location::Vram(addr) | Location::Host(HostAddr { mapped: Some(addr), .. }) => {
                return addr;
            }
            Location::Host(HostAddr { host, .. }) if self.stage.layout.spec.on_cpu() => {
                return host;
            }
            Location::Host(HostAddr { host, .. }) => host,
            Location::File => unreachable!("a sequence is always in memory"),
        };
        let at = self.stage.layout.staging.residual + (self.list_bytes + self.passage_used) as u64;
        self.passage_used += bytes.next_multiple_of(LINE_BYTES);
        match written {
            true => self.after.push(Transfer::new(host, self.stage.staged(at), bytes)),
            false => self.before.push(Transfer::new(self.stage.staged(at), host, bytes)),
        }
        self.stage.mapped(at)
    }

    pub fn flush(&mut self) -> Result<()> {
        let stage = &mut *self.stage;
        stage.copy_on_host(&mut self.before);
        if !self.by_device.is_empty() {
            let (list, count) = (stage.layout.staging.residual, self.by_device.len());
            // SAFETY: the device is idle, and `copy_piece` keeps the list within its part.
            unsafe { slice_mut(stage.staged(list), count) }.copy_from_slice(&self.by_device);
            let kernel: Arc<dyn Kernel> =
                Arc::new(Transfers::new(&self.by_device, stage.mapped(list)));
            stage.device.run(&kernel, Context::NONE).and(stage.device.finish(Stream::Compute))?;
        }
        stage.copy_on_host(&mut self.after);
        self.by_device.clear();
        self.passage_used = 0;
        Ok(())
    }
}

impl Stage {
    fn copy_on_host(&self, list: &mut Vec<Transfer>) {
        let all = Transfers::new(list, list.as_ptr() as Addr);
        // SAFETY: a batched copy lists only live host memory here, and the device is idle.
        unsafe { all.cpu(Context::NONE, &mut lock(&self.threads)) };
        list.clear();
    }

    /// Gives a sequence the pages of `length` tokens, and the state of `sources.windows`. After an
    /// error, trim it to nothing.
    pub fn rebuild(&mut self, sequence: usize, length: usize, sources: Sources) -> Result<()> {
        let (mut guard, mut copies) = (lock(&self.store), Vec::new());
        let (store, device) = (&mut *guard, self.device.as_mut());
        store.finish_copies(device)?;
        let new_pages =
            store.pages.rebuild(sequence, length, sources, &mut store.slabs, &mut store.experts);
        store.save_displaced(device)?;
        store.end_loan();
        store.table.pages_moved();
        store.weights.confine(store.slabs.kv_end()..store.slabs.top());
        for NewPage { cache, place, from } in new_pages.ok_or_else(outgrown)? {
            if let Place::Host { slot } = place {
                store.host_kv.commit(cache, slot, &mut store.pinner, device);
            }
            let locate = |place| store.locate(Block::Page { cache, place });
            let bytes = store.blocks.caches[cache].kind.page_bytes;
            copies.extend(from.map(|from| (locate(place), locate(from), bytes)));
        }
        drop(guard);
        if let Some(source) = sources.windows.filter(|&source| source != sequence) {
            let pairs = self.states(sequence).zip(self.states(source));
            copies.extend(pairs.map(|((_, to, bytes), (_, from, _))| (to, from, bytes)));
        }
        let mut batch = BatchedCopy::new(self)?;
        copies.into_iter().try_for_each(|(to, from, bytes)| batch.copy(to, from, bytes))?;
        batch.flush()
    }

    fn mapped(&self, offset: u64) -> Addr {
        self.staging.mapped.expect("the staging memory is pinned") + offset
    }

    /// A sequence's recurrent states, as (id, start, bytes).
    pub fn states(&self, sequence: usize) -> impl Iterator<Item = (usize, Location, usize)> {
        self.layout.states.iter().map(move |&(id, offset)| {
            let bytes = self.layout.program.states[id] * 4;
            (id, Location::Vram(self.device.pool() + offset).skip(sequence * bytes), bytes)
        })
    }

    pub fn can_map(&self, bytes: usize) -> bool {
        self.device.can_map(bytes)
    }

    /// Pins memory for saved sequences, unless that would be at the cost of `reserved_bytes`.
    pub fn pin(&mut self, host: Addr, bytes: usize, reserved_bytes: usize) -> Option<Addr> {
        let pinner = &mut lock(&self.store).pinner;
        lock(&pinner.budget).checked_sub(reserved_bytes + bytes)?;
        pinner.pin(self.device.as_mut(), host, bytes).mapped
    }
}
