//! The experts that are in neither memory: reads into the host's tier, and what they cost.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::{Store, outgrown};
use crate::Result;
use crate::base::HostAddr;
use crate::offload::blocks::ExpertLayer;
use crate::offload::drive::{Drive, Pending, Urgency};

/// Background copies may hold half of the host's slots, and a step has to find room for its own reads
/// in the rest.
pub const SLOTS_PER_READ: usize = 2;

#[derive(Default)]
pub struct FileTier {
    /// None if the host has room for every expert.
    pub drive: Option<Arc<Drive>>,
    /// The reads in flight, by layer and expert.
    reads: HashMap<(usize, usize), (HostAddr, Pending)>,
    /// How many reads may be in flight when the device posts a request.
    spare_reads: usize,
    pub read_bytes: usize,
    pub waited_s: f64,
}

impl FileTier {
    pub fn new(drive: Option<Drive>) -> Self {
        Self { drive: drive.map(Arc::new), ..Self::default() }
    }

    pub fn reset_counts(&mut self) {
        (self.read_bytes, self.waited_s) = (0, 0.0);
    }

    pub fn is_idle(&self) -> bool {
        self.reads.is_empty()
    }
}

impl Store {
    fn start_read(&mut self, (layer, expert): (usize, usize), slot: HostAddr, urgency: Urgency) {
        let (drive, spec) = (self.file.drive.as_ref(), &self.blocks.experts[layer]);
        // SAFETY: the cache keeps the slot for this read, and the store drops its drive before its arena.
        let pending =
            unsafe { drive.expect("the stage is tiered").read(spec, expert, slot.host, urgency) };
        self.file.reads.insert((layer, expert), (slot, pending));
        self.file.read_bytes += spec.block_bytes;
    }

    /// Makes sure that each request of a step of `rows` tokens finds host slots at once: the device's
    /// wait for an answer has a timeout, which the drive could outlast. Background copies hold at most
    /// half of the slots, and earlier reads may hold what a request leaves of the other half.
    pub fn reserve_reads(&mut self, rows: usize) {
        let spare = |layer: &ExpertLayer| {
            let reads = self.blocks.host_slots(layer) / SLOTS_PER_READ;
            reads.saturating_sub(layer.experts.min(rows * layer.used))
        };
        let tiered = self.blocks.experts.iter().filter(|layer| layer.host_slots < layer.experts);
        self.file.spare_reads = tiered.map(spare).min().unwrap_or(0);
        self.finish_reads(self.file.reads.len() > self.file.spare_reads);
    }

    /// Where an expert that is only in the file will be after [`Self::await_read`].
    pub fn read_now(&mut self, layer: usize, expert: usize) -> Result<HostAddr> {
        if !self.file.reads.contains_key(&(layer, expert)) {
            let slot = self.experts.start_read(layer, expert).ok_or_else(outgrown)?;
            self.start_read((layer, expert), slot, Urgency::Needed);
        }
        Ok(self.file.reads[&(layer, expert)].0)
    }

    /// The same for an expert that may be needed soon, if a slot can be spared.
    pub fn read_soon(&mut self, layer: usize, expert: usize) {
        if self.file.reads.len() < self.file.spare_reads {
            self.read_now(layer, expert).ok();
        }
    }

    pub fn is_read(&self, layer: usize, expert: usize) -> bool {
        self.file.reads.get(&(layer, expert)).is_none_or(|(_, read)| read.is_done())
    }

    /// Waits until an expert that was asked for is in its host slot.
    pub fn await_read(&mut self, layer: usize, expert: usize) -> Result<()> {
        let Some((_, pending)) = self.file.reads.remove(&(layer, expert)) else { return Ok(()) };
        let (start, outcome) = (Instant::now(), pending.wait());
        self.file.waited_s += start.elapsed().as_secs_f64();
        self.experts.end_read(layer, expert, outcome.is_ok());
        outcome
    }

    pub fn await_reads(&mut self) -> Result<()> {
        let reads: Vec<_> = self.file.reads.keys().copied().collect();
        reads.into_iter().try_for_each(|(layer, expert)| self.await_read(layer, expert))
    }

    /// Takes in the reads that are complete. One that failed stays listed, so that a step that counts
    /// on it learns of that, until [`Self::finish_reads`].
    pub fn land_reads(&mut self) {
        let complete = |_: &_, (_, read): &mut (_, Pending)| read.is_done() && read.wait().is_ok();
        for ((layer, expert), _) in self.file.reads.extract_if(complete) {
            self.experts.end_read(layer, expert, true);
        }
    }

    /// Takes in the reads that have ended, or with `wait` all of them. No step may be counting on any.
    pub fn finish_reads(&mut self, wait: bool) {
        for ((layer, expert), (_, read)) in
            self.file.reads.extract_if(|_, (_, read)| wait || read.is_done())
        {
            self.experts.end_read(layer, expert, read.wait().is_ok());
        }
    }

    /// Starts reading up to `budget_bytes` of experts into host slots that nothing else needs.
    pub fn refill(&mut self, budget_bytes: usize) {
        for (layer, expert, slot) in self.experts.refill(budget_bytes) {
            self.start_read((layer, expert), slot, Urgency::Background);
        }
    }
}
