//! Long prompts use nearly every expert, so the missing ones are copied a layer ahead, unasked.

use super::clerk::Clerk;
use crate::Result;
use crate::device::{Device, Event, Lane};
use crate::kernels::Addr;

/// Buffers of one layer each: one is read while the next is filled.
pub const RING_LAYERS: usize = 2;

/// The routing of this many of a chunk's last tokens is counted, so that decode starts informed.
pub const REMEMBERED_ROWS: usize = 512;

/// The borrowed memory that one step streams through.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ring {
    pub buffers: [Addr; RING_LAYERS],
    /// Each cached layer's table of expert addresses, `table_entries` apart.
    pub tables: Addr,
    pub table_entries: usize,
}

impl Ring {
    pub fn table(&self, layer: usize) -> Addr {
        self.tables + (layer * self.table_entries * 8) as u64
    }

    /// Writes the tables through `staging`, and starts on the first layers.
    pub fn start(
        &self,
        clerk: &Clerk,
        device: &mut dyn Device,
        staging: &mut [Addr],
    ) -> Result<()> {
        for (index, table) in staging.chunks_mut(self.table_entries).enumerate() {
            let (layer, buffer) = (&clerk.layers[index], self.buffers[index % RING_LAYERS]);
            for (expert, entry) in table[..layer.spec.usage.experts].iter_mut().enumerate() {
                *entry = clerk.cache.home(index, expert).unwrap_or(buffer + layer.offset(expert));
            }
        }
        device.upload(
            Lane::Compute,
            self.tables,
            staging.as_ptr() as Addr,
            size_of_val(staging),
        )?;
        (0..RING_LAYERS).try_for_each(|layer| self.fill(layer, clerk, device))
    }

    fn fill(&self, index: usize, clerk: &Clerk, device: &mut dyn Device) -> Result<()> {
        let Some(layer) = clerk.layers.get(index) else { return Ok(()) };
        let experts = 0..layer.spec.usage.experts;
        let missing: Vec<usize> =
            experts.filter(|&e| clerk.cache.home(index, e).is_none()).collect();
        for run in missing.chunk_by(|a, b| a + 1 == *b) {
            let (offset, bytes) = (layer.offset(run[0]), run.len() * layer.spec.blob_bytes);
            let to = self.buffers[index % RING_LAYERS] + offset;
            device.upload(Lane::Copy, to, layer.host + offset, bytes)?;
        }
        device.signal(Lane::Copy, filled(index))
    }

    /// Holds back the kernels that follow until the layer has arrived.
    pub fn await_layer(&self, layer: usize, device: &mut dyn Device) -> Result<()> {
        device.wait(Lane::Compute, filled(layer))
    }

    /// Reuses the layer's buffer once the kernels so far are done.
    pub fn release(&self, layer: usize, clerk: &Clerk, device: &mut dyn Device) -> Result<()> {
        let drained = Event(RING_LAYERS + layer % RING_LAYERS);
        device.signal(Lane::Compute, drained)?;
        device.wait(Lane::Copy, drained)?;
        self.fill(layer + RING_LAYERS, clerk, device)
    }
}

fn filled(layer: usize) -> Event {
    Event(layer % RING_LAYERS)
}
