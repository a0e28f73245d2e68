//! Moving a stage's share of a sequence in bulk: to the host, from it, and to another sequence.

use std::sync::Arc;

use super::Stage;
use super::run::outgrown;
use crate::Result;
use crate::device::Lane;
use crate::error::ensure;
use crate::experts::lock;
use crate::host::{PinBudget, Stored};
use crate::kernels::transfer::{Transfer, Transfers};
use crate::kernels::{Addr, Context, Kernel, slice_mut};
use crate::memory::pages::{NewPage, Place, Sources};

/// A block of the kernel takes a transfer at a time, so long ones are cut up to spread the work.
const MOST_TRANSFER_BYTES: usize = 256 << 10;
const LINE_BYTES: usize = 128;
const NO_CONTEXT: Context = Context { scratch: 0, exact: false };

/// One end of a copy.
#[derive(Clone, Copy)]
pub enum End {
    Device(Addr),
    Host(Stored),
}

impl End {
    pub fn skip(self, bytes: usize) -> Self {
        match self {
            Self::Device(addr) => Self::Device(addr + bytes as u64),
            Self::Host(stored) => Self::Host(stored.skip(bytes)),
        }
    }
}

/// Collects copies, and launches as many at a time as the staging memory can list.
///
/// It works between steps, in the rows for a step's input. Their first quarter holds the list, and
/// bytes that a kernel cannot reach pass through the rest.
pub struct Conveyor<'a> {
    stage: &'a mut Stage,
    list_bytes: usize,
    passage_bytes: usize,
    passage_used: usize,
    before: Vec<Transfer>,
    by_device: Vec<Transfer>,
    after: Vec<Transfer>,
}

impl<'a> Conveyor<'a> {
    pub fn new(stage: &'a mut Stage) -> Result<Self> {
        let bytes = stage.layout.settings.chunk * stage.layout.program.width() * 4;
        ensure!(bytes >= 2 * LINE_BYTES, Usage, "the chunk is too small to copy KV; raise -ub");
        let list_bytes = (bytes / 4).next_multiple_of(LINE_BYTES);
        let passage_bytes = (bytes - list_bytes) / LINE_BYTES * LINE_BYTES;
        let [before, by_device, after] = Default::default();
        Ok(Self { stage, list_bytes, passage_bytes, passage_used: 0, before, by_device, after })
    }

    /// No copy may write where another reads or writes. It is done only after [`Self::flush`].
    pub fn copy(&mut self, to: End, from: End, bytes: usize) -> Result<()> {
        let most_bytes = MOST_TRANSFER_BYTES.min(self.passage_bytes);
        (0..bytes).step_by(most_bytes).try_for_each(|at| {
            self.copy_piece(to.skip(at), from.skip(at), most_bytes.min(bytes - at))
        })
    }

    fn copy_piece(&mut self, to: End, from: End, bytes: usize) -> Result<()> {
        if let (End::Host(to), End::Host(from)) = (to, from) {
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
    fn reach(&mut self, end: End, bytes: usize, written: bool) -> Addr {
        let host = match end {
            End::Device(addr) | End::Host(Stored { mapped: Some(addr), .. }) => return addr,
            End::Host(Stored { host, .. }) if self.stage.layout.spec.on_cpu() => return host,
            End::Host(Stored { host, .. }) => host,
        };
        let at = self.stage.layout.staging.residual + (self.list_bytes + self.passage_used) as u64;
        self.passage_used += bytes.next_multiple_of(LINE_BYTES);
        match written {
            true => self.after.push(Transfer::new(host, self.stage.staged(at), bytes)),
            false => self.before.push(Transfer::new(self.stage.staged(at), host, bytes)),
        }
        self.stage.mapped_staging + at
    }

    pub fn flush(&mut self) -> Result<()> {
        let stage = &mut *self.stage;
        stage.copy_on_host(&mut self.before);
        if !self.by_device.is_empty() {
            let (list, count) = (stage.layout.staging.residual, self.by_device.len());
            // SAFETY: the device is idle, and `copy_piece` keeps the list within its part.
            unsafe { slice_mut(stage.staged(list), count) }.copy_from_slice(&self.by_device);
            let kernel: Arc<dyn Kernel> =
                Arc::new(Transfers { list: stage.mapped_staging + list, count: count as u64 });
            stage.device.run(&kernel, NO_CONTEXT).and(stage.device.finish(Lane::Compute))?;
        }
        stage.copy_on_host(&mut self.after);
        self.by_device.clear();
        self.passage_used = 0;
        Ok(())
    }
}

impl Stage {
    fn copy_on_host(&self, list: &mut Vec<Transfer>) {
        let all = Transfers { list: list.as_ptr() as Addr, count: list.len() as u64 };
        // SAFETY: the conveyor lists only live host memory here, and the device is idle.
        unsafe { all.cpu(NO_CONTEXT, &mut lock(&self.threads)) };
        list.clear();
    }

    /// Gives a sequence the pages of `length` tokens, and the state of `sources.windows`. After an
    /// error, trim it to nothing.
    pub fn rebuild(
        &mut self,
        sequence: usize,
        length: usize,
        sources: Sources,
        pin_budget: &PinBudget,
    ) -> Result<()> {
        self.office.land(self.device.as_mut())?;
        let (slabs, mut clerk) = (&mut self.slabs, self.office.clerk());
        let new_pages = self.pages.rebuild(sequence, length, sources, slabs, &mut clerk.cache);
        slabs.settle(&mut clerk.cache);
        drop(clerk);
        self.table.pages_moved();
        self.perches.confine(self.slabs.kv_end()..self.slabs.top());

        let mut copies = Vec::new();
        for NewPage { cache, place, from } in new_pages.ok_or_else(outgrown)? {
            if let Place::Host { slot } = place {
                self.kv.commit(cache, slot, self.device.as_mut(), pin_budget, &self.threads);
            }
            let bytes = self.layout.caches[cache].kind.page_bytes;
            copies.extend(from.map(|from| (self.end(cache, place), self.end(cache, from), bytes)));
        }
        if let Some(source) = sources.windows.filter(|&source| source != sequence) {
            let pairs = self.states(sequence).zip(self.states(source));
            copies.extend(pairs.map(|((_, to, bytes), (_, from, _))| (to, from, bytes)));
        }
        let mut conveyor = Conveyor::new(self)?;
        copies.into_iter().try_for_each(|(to, from, bytes)| conveyor.copy(to, from, bytes))?;
        conveyor.flush()
    }

    fn end(&self, cache: usize, place: Place) -> End {
        match place {
            Place::Device(addr) => End::Device(addr),
            Place::Host { slot } => End::Host(self.kv.page(cache, slot)),
        }
    }

    /// A sequence's recurrent states, as (id, start, bytes).
    pub fn states(&self, sequence: usize) -> impl Iterator<Item = (usize, End, usize)> {
        self.layout.states.iter().map(move |&(id, offset)| {
            let bytes = self.layout.program.states[id] * 4;
            (id, End::Device(self.device.pool() + offset).skip(sequence * bytes), bytes)
        })
    }

    /// A sequence's pages of one of the stage's own caches, in order.
    pub fn pages(&self, cache: usize, sequence: usize) -> impl Iterator<Item = End> {
        self.pages.places(cache, sequence, 0).map(move |(_, place)| self.end(cache, place))
    }

    pub fn earliest(&self, sequence: usize) -> usize {
        self.pages.earliest(sequence)
    }

    pub fn can_map(&self, bytes: usize) -> bool {
        self.device.can_map(bytes)
    }

    /// Pins a piece of the store, unless that would be at the cost of `reserved_bytes`.
    pub fn pin(
        &mut self,
        memory: (Addr, usize),
        budget: &PinBudget,
        reserved_bytes: usize,
    ) -> Option<Addr> {
        let (host, bytes) = memory;
        budget.left_bytes().checked_sub(reserved_bytes + bytes)?;
        let mapped = budget.pin(self.device.as_mut(), host, bytes).mapped;
        mapped.inspect(|_| self.pinned_bytes += bytes)
    }
}
