//! A stage's KV: the host memory for pages that leave the device, the copies that move them, and
//! the table by which kernels find a page wherever it is.

use std::ops::Range;

use orlop_cpu::PAGE_TOKENS;

use super::feed::{Run, Runs};
use super::{PinBudget, Stored};
use crate::Result;
use crate::device::{Device, Lane, SharedPool};
use crate::experts::lock;
use crate::kernels::{Addr, Span, slice_mut};
use crate::layout::Layout;
use crate::memory::pages::{Move, Pages, Place};
use crate::sys::{HostMemory, PAGE_BYTES};

/// Host memory is touched and pinned this much at a time: enough for a copy to fill the link, and
/// little enough that a long context costs nothing until it is used.
const SHELF_BYTES: usize = 16 << 20;

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Where one cache's slots lie in the host memory, as a row of *shelves* that are pinned one by one.
#[derive(Clone, Copy, Debug)]
pub struct Rack {
    pub offset: usize,
    pub page_bytes: usize,
    pub slots: usize,
}

impl Rack {
    fn shelf_slots(&self) -> usize {
        (SHELF_BYTES / self.page_bytes).max(1)
    }

    fn bytes_of(&self, slots: usize) -> usize {
        (slots * self.page_bytes).next_multiple_of(PAGE_BYTES)
    }

    /// Offsets into the host memory.
    fn shelf(&self, index: usize) -> Range<usize> {
        let each = self.shelf_slots();
        let start = self.offset + index * self.bytes_of(each);
        start..start + self.bytes_of(each.min(self.slots - index * each))
    }

    pub fn end(&self) -> usize {
        self.shelf(self.slots / self.shelf_slots()).end
    }
}

pub struct HostKv {
    memory: HostMemory,
    /// Each cache's rack, and its shelves so far.
    racks: Vec<(Rack, Vec<Stored>)>,
    pub committed_bytes: usize,
    pub pinned_bytes: usize,
}

impl HostKv {
    pub fn new(layout: &Layout) -> Result<Self> {
        Ok(Self {
            memory: HostMemory::new(layout.sizes.host_kv_bytes)?,
            racks: layout.caches.iter().map(|cache| (cache.rack, Vec::new())).collect(),
            committed_bytes: 0,
            pinned_bytes: 0,
        })
    }

    pub fn page(&self, cache: usize, slot: usize) -> Stored {
        let (rack, shelves) = &self.racks[cache];
        shelves[slot / rack.shelf_slots()].skip(slot % rack.shelf_slots() * rack.page_bytes)
    }

    /// Adds the copy between a slot and `device` to `runs`.
    pub fn copy(&self, cache: usize, slot: usize, device: Addr, runs: &mut Runs) {
        let rack = self.racks[cache].0;
        let run = Run { device, host: self.page(cache, slot).host, bytes: rack.page_bytes };
        runs.push(run, slot.is_multiple_of(rack.shelf_slots()));
    }

    /// Makes the moves, and waits for them: the copy lane and the CPU read their results.
    pub fn make(
        &mut self,
        moves: &[Move],
        device: &mut dyn Device,
        budget: &PinBudget,
        threads: &SharedPool,
    ) -> Result<()> {
        for moves in moves.chunk_by(|a, b| (a.cache, a.to_host) == (b.cache, b.to_host)) {
            let (Move { cache, to_host, .. }, mut runs) = (moves[0], Runs::default());
            for &Move { slot, addr, .. } in moves {
                self.commit(cache, slot, device, budget, threads);
                self.copy(cache, slot, addr, &mut runs);
            }
            for run in runs.0 {
                match to_host {
                    true => device.download(Lane::Compute, run.host, run.device, run.bytes)?,
                    false => device.upload(Lane::Compute, run.device, run.host, run.bytes)?,
                }
            }
        }
        device.finish(Lane::Compute)
    }

    /// Makes a slot usable. The threads are free during driver calls: pinning may wait for another
    /// stage's kernel, which may be waiting for them.
    pub fn commit(
        &mut self,
        cache: usize,
        slot: usize,
        device: &mut dyn Device,
        budget: &PinBudget,
        threads: &SharedPool,
    ) {
        let (rack, shelves) = &mut self.racks[cache];
        while shelves.len() <= slot / rack.shelf_slots() {
            let shelf = rack.shelf(shelves.len());
            let (start, bytes) = (self.memory.addr() + shelf.start as u64, shelf.len());
            // The driver would fault the pages in on one thread, which is far slower.
            lock(threads).for_each(bytes.div_ceil(HUGE_PAGE_BYTES), |part| {
                let offset = part * HUGE_PAGE_BYTES;
                let len = HUGE_PAGE_BYTES.min(bytes - offset);
                // SAFETY: no page is on this shelf yet, and each task has its own part of it.
                let memory = unsafe { slice_mut::<u8>(start + offset as u64, len) };
                memory.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 1);
            });
            let stored = budget.pin(device, start, bytes);
            self.committed_bytes += bytes;
            self.pinned_bytes += stored.mapped.map_or(0, |_| bytes);
            shelves.push(stored);
        }
    }
}

/// The device's table of page addresses, as `[sequence][page][cache]` so that a step's new pages are
/// one run of entries. The entry of a page on the host holds only for one step.
pub struct PageTable {
    device: Addr,
    /// A copy in the staging memory.
    staged: Addr,
    caches: usize,
    pages_per_sequence: usize,
    /// By sequence: whether pages may have moved since its entries were written.
    stale: Vec<bool>,
    /// By sequence: the entries that the device has not seen.
    changed: Vec<Option<Range<usize>>>,
}

impl PageTable {
    pub fn new(layout: &Layout, pool: Addr, staging: Addr) -> Self {
        let sequences = layout.settings.sequences;
        Self {
            device: pool + layout.page_table,
            staged: staging + layout.staging.page_table,
            caches: layout.caches.len(),
            pages_per_sequence: layout.settings.context.div_ceil(PAGE_TOKENS),
            stale: vec![false; sequences],
            changed: vec![None; sequences],
        }
    }

    pub fn entries(caches: usize, sequences: usize, context: usize) -> usize {
        sequences * context.div_ceil(PAGE_TOKENS) * caches
    }

    pub fn pages_moved(&mut self) {
        self.stale.fill(true);
    }

    /// The device must be idle.
    pub fn set(&mut self, sequence: usize, page: usize, cache: usize, addr: Addr) {
        assert!(page < self.pages_per_sequence && cache < self.caches);
        let (entry, changed) = (
            (sequence * self.pages_per_sequence + page) * self.caches + cache,
            &mut self.changed[sequence],
        );
        // SAFETY: the staging memory mirrors the whole table, and no copy is reading it.
        let staged = unsafe { &mut slice_mut(self.staged + entry as u64 * 8, 1)[0] };
        if std::mem::replace(staged, addr) != addr {
            let range = changed.take().unwrap_or(entry..entry);
            *changed = Some(range.start.min(entry)..range.end.max(entry + 1));
        }
    }

    /// Enters the pages that a span finds on the device.
    pub fn enter(&mut self, pages: &Pages, span: &Span) {
        let stale = std::mem::take(&mut self.stale[span.sequence]);
        let first = if stale { 0 } else { span.first_position / PAGE_TOKENS };
        for cache in 0..self.caches {
            for (page, place) in pages.places(cache, span.sequence, first) {
                if let Place::Device(addr) = place {
                    self.set(span.sequence, page, cache, addr);
                }
            }
        }
    }

    /// Entries whose copy is refused stay due: [`Self::set`] would find nothing new in them.
    pub fn upload(&mut self, device: &mut dyn Device) -> Result<()> {
        for changed in &mut self.changed {
            let Some(entries) = changed else { continue };
            let (offset, bytes) = (entries.start as u64 * 8, entries.len() * 8);
            device.upload(Lane::Compute, self.device + offset, self.staged + offset, bytes)?;
            *changed = None;
        }
        Ok(())
    }
}
