//! The policy for experts. A short step asks for those that it picks, and its misses are split
//! between the link and the CPU. A long one streams every missing expert a layer ahead. Between
//! steps, idle link time brings in the experts that are most worth a slot.

mod misses;

use super::prefetch::{Access, Copies, PrefetchQueue};
use super::store::{Block, Location, Store};
use crate::Result;
use crate::base::Addr;
use crate::device::{Device, Stream};
use crate::memory::ring::Ring;

pub use misses::{MissHandler, Traffic};

/// The routing of this many of a streamed step's last tokens is counted, so that decode starts
/// informed.
pub const REMEMBERED_ROWS: usize = 512;

/// Queues a layer's missing experts, and writes the address of every expert to `table`.
pub fn stream(
    store: &Store,
    layer: usize,
    table: &mut [Addr],
    ring: &mut Ring,
    queue: &mut PrefetchQueue,
) -> Access {
    let (spec, mut copies) = (&store.blocks.experts[layer], Copies::default());
    // Places of one size never overlap the one before, so a whole layer is always on its way.
    let (buffer, after) = ring.place(queue.next_item(), store.blocks.max_layer_bytes());
    for (expert, entry) in table[..spec.experts].iter_mut().enumerate() {
        *entry = buffer + (expert * spec.block_bytes) as u64;
        match store.locate(Block::Expert { layer, expert }) {
            Location::Vram(addr) => *entry = addr,
            Location::Host(host) => copies.push(*entry, host, spec.block_bytes),
        }
    }
    queue.push(copies, after)
}

/// Starts copying up to `budget_bytes` of experts that are worth caching, unless the last such
/// copies are still in flight. Returns their size.
pub fn admit(store: &mut Store, budget_bytes: usize, device: &mut dyn Device) -> Result<usize> {
    if store.experts.has_arrivals() && !device.is_idle(Stream::Copy)? {
        return Ok(0);
    }
    store.experts.land();
    let mut total_bytes = 0;
    for (layer, expert, slot) in store.experts.admit(budget_bytes) {
        let bytes = store.blocks.experts[layer].block_bytes;
        let from = store.on_host(Block::Expert { layer, expert });
        device.upload(Stream::Copy, slot, from.host, bytes)?;
        total_bytes += bytes;
    }
    device.flush().map(|()| total_bytes)
}
