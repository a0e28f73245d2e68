//! Fills a stage's memory: resident weights into the pool, and the others into the arena.

use orlop_cpu::Pool;

use crate::device::{Device, Lane};
use crate::experts::clerk::HostLayer;
use crate::host::{PinBudget, Stored};
use crate::kernels::Addr;
use crate::layout::{Layout, expert_stride};
use crate::program::WeightId;
use crate::sys::{HostMemory, PAGE_BYTES};
use crate::weights::{Read, Weights};
use crate::{Error, Result};

/// Resident weights pass through a pinned buffer of this size.
const BOUNCE_BYTES: usize = 64 << 20;

/// One thread's share of a read.
const READ_BYTES: usize = 2 << 20;

pub struct Loader<'a> {
    pub weights: &'a Weights,
    pub threads: Pool,
    /// Told the bytes loaded so far; returns false to stop.
    pub progress: &'a mut dyn FnMut(usize) -> bool,
    pub loaded_bytes: usize,
    pub pin_budget: PinBudget,
    /// Each weight that a drafter borrows, with its address and the stride of its experts.
    pub borrowed: Vec<(WeightId, (Addr, u64))>,
}

/// The reads that put a whole weight at `to`, in rising order.
fn reads_of(layout: &Layout, id: WeightId, to: Addr) -> impl Iterator<Item = Read> {
    let weight = &layout.program.weights[id];
    let bytes = weight.loaded_bytes();
    (0..weight.experts).flat_map(move |expert| {
        (0..bytes).step_by(READ_BYTES).map(move |start| Read {
            weight: id,
            expert,
            bytes: start..bytes.min(start + READ_BYTES),
            to: to + (expert * expert_stride(bytes) + start) as u64,
        })
    })
}

impl Loader<'_> {
    /// # Safety
    /// As for [`Weights::read`].
    unsafe fn read(&mut self, layout: &Layout, reads: &[Read]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.weights.read(reads, &mut self.threads, layout.settings.drop_file_cache)? };
        self.loaded_bytes += reads.iter().map(|read| read.bytes.len()).sum::<usize>();
        (self.progress)(self.loaded_bytes).then_some(()).ok_or(Error::Cancelled)
    }

    pub fn fill_pool(&mut self, layout: &Layout, device: &mut dyn Device) -> Result<()> {
        // Until they are batched, reads go to offsets in the pool. They come in rising order.
        let resident = layout.resident.iter();
        let mut reads: Vec<_> =
            resident.flat_map(|&(id, offset)| reads_of(layout, id, offset)).collect();
        let bounce = HostMemory::new(BOUNCE_BYTES.min(layout.sizes.fixed_bytes))?;
        device.pin(bounce.addr(), bounce.bytes());
        let outcome = self.upload(layout, &mut reads, &bounce, device);
        device.unpin(bounce.addr());
        outcome
    }

    fn upload(
        &mut self,
        layout: &Layout,
        mut reads: &mut [Read],
        bounce: &HostMemory,
        device: &mut dyn Device,
    ) -> Result<()> {
        while let Some(start) = reads.first().map(|read| read.to) {
            let end = |read: &Read| (read.to - start) as usize + read.bytes.len();
            let batch;
            (batch, reads) =
                reads.split_at_mut(reads.partition_point(|read| end(read) <= bounce.bytes()));
            let bytes = batch.last().map_or(0, end);
            batch.iter_mut().for_each(|read| read.to = read.to - start + bounce.addr());
            // SAFETY: the reads lie side by side in the bounce buffer, whose last copy has finished.
            unsafe { self.read(layout, batch)? };
            device.upload(Lane::Compute, device.pool() + start, bounce.addr(), bytes)?;
            device.finish(Lane::Compute)?;
        }
        Ok(())
    }

    /// Reading touches the arena from many threads, after which pinning it is quick.
    pub fn fill_host_ops(
        &mut self,
        layout: &Layout,
        arena: &HostMemory,
        device: &mut dyn Device,
    ) -> Result<Vec<Stored>> {
        let mut blobs = Vec::new();
        for op in &layout.host_ops {
            let (host, parts) = (arena.addr() + op.arena_offset as u64, op.parts.iter());
            let reads = parts.flat_map(|&(id, (offset, _))| reads_of(layout, id, host + offset));
            // SAFETY: the layout gives each part of each blob its own bytes of the arena.
            unsafe { self.read(layout, &reads.collect::<Vec<_>>())? };
            blobs.push(self.pin_budget.pin(device, host, op.bytes.next_multiple_of(PAGE_BYTES)));
        }
        Ok(blobs)
    }

    pub fn fill_experts(
        &mut self,
        layout: &Layout,
        arena: &HostMemory,
        device: &mut dyn Device,
    ) -> Result<Vec<HostLayer>> {
        let mut layers = Vec::new();
        for spec in &layout.cached {
            let mut layer = HostLayer {
                spec: spec.clone(),
                host: arena.addr() + spec.arena_offset as u64,
                mapped: None,
            };
            let mut reads = Vec::new();
            // Neighbours in the list run at the same time, so they should not share a huge page.
            for &(weight, offset) in &spec.parts {
                reads.extend((0..spec.usage.experts).map(|expert| Read {
                    weight,
                    expert,
                    bytes: 0..layout.program.weights[weight].loaded_bytes(),
                    to: layer.host + layer.offset(expert) + offset as u64,
                }));
            }
            // SAFETY: the layout gives each part of each blob its own bytes of the arena.
            unsafe { self.read(layout, &reads)? };
            layer.mapped = self.pin_budget.pin(device, layer.host, spec.arena_bytes()).mapped;
            layers.push(layer);
        }
        Ok(layers)
    }
}
