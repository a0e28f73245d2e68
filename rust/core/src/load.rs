//! Fills a stage's memory: resident weights into the pool, and cached experts into the arena.

use orlop_cpu::Pool;

use crate::device::{Device, Lane};
use crate::experts::clerk::HostLayer;
use crate::layout::{Layout, expert_stride};
use crate::sys::HostMemory;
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
    /// What the pin limit still allows.
    pub pinnable_bytes: usize,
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
        let mut reads = Vec::new();
        for &(id, offset) in &layout.resident {
            let weight = &layout.program.weights[id];
            let bytes = weight.loaded_bytes();
            for expert in 0..weight.experts {
                reads.extend((0..bytes).step_by(READ_BYTES).map(|start| Read {
                    weight: id,
                    expert,
                    bytes: start..bytes.min(start + READ_BYTES),
                    to: offset + (expert * expert_stride(bytes) + start) as u64,
                }));
            }
        }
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
    pub fn fill_arena(
        &mut self,
        layout: &Layout,
        arena: &HostMemory,
        device: &mut dyn Device,
    ) -> Result<Vec<HostLayer>> {
        let ends = layout
            .cached
            .iter()
            .skip(1)
            .map(|next| next.arena_offset)
            .chain([layout.sizes.arena_bytes]);
        let mut layers = Vec::new();
        for (spec, end) in layout.cached.iter().zip(ends) {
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
            let bytes = end - spec.arena_offset;
            if bytes <= self.pinnable_bytes {
                layer.mapped = device.pin(layer.host, bytes);
                // After a refusal the system is short of pinnable memory, so ask for no more.
                self.pinnable_bytes = layer.mapped.map_or(0, |_| self.pinnable_bytes - bytes);
            }
            layers.push(layer);
        }
        Ok(layers)
    }
}
