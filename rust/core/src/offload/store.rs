//! Where every offloaded block of one stage lives, and the memory that it can live in.

mod host_kv;
mod page_table;
mod pinning;

use std::sync::Arc;

use super::blocks::Blocks;
use crate::base::sys::HostMemory;
use crate::base::{Addr, HostAddr, failure};
use crate::device::{Device, Stream};
use crate::memory::expert_cache::ExpertCache;
use crate::memory::pages::{Pages, Place};
use crate::memory::slabs::Slabs;
use crate::memory::weight_cache::WeightCache;
use crate::{Error, Result};

pub use host_kv::HostKvPool;
pub use page_table::PageTable;
pub use pinning::{PinBudget, Pinner};

#[derive(Clone, Copy)]
pub enum Block {
    Expert { layer: usize, expert: usize },
    Weights(usize),
    Page { cache: usize, place: Place },
}

/// The nearest copy of a block.
#[derive(Clone, Copy, Debug)]
pub enum Location {
    Vram(Addr),
    /// Pinned or pageable.
    Host(HostAddr),
}

impl Location {
    pub fn skip(self, bytes: usize) -> Self {
        match self {
            Self::Vram(addr) => Self::Vram(addr + bytes as u64),
            Self::Host(addr) => Self::Host(addr.skip(bytes)),
        }
    }
}

/// Host memory with the offloaded experts and dense weights, as the loader filled it.
pub struct Arena {
    pub memory: HostMemory,
    /// Of each layer's first expert.
    pub experts: Vec<HostAddr>,
    pub weights: Vec<HostAddr>,
}

pub struct Store {
    pub blocks: Arc<Blocks>,
    /// The elastic part of VRAM, which the next three share.
    pub slabs: Slabs,
    pub experts: ExpertCache,
    pub weights: WeightCache,
    pub pages: Pages,
    /// How kernels find a page, wherever it is.
    pub table: PageTable,
    pub arena: Arena,
    pub host_kv: HostKvPool,
    pub pinner: Pinner,
}

impl Store {
    pub fn locate(&self, block: Block) -> Location {
        let in_vram = match block {
            Block::Expert { layer, expert } => self.experts.slot(layer, expert),
            Block::Weights(index) => self.weights.filled_slot(index),
            Block::Page { place: Place::Device(addr), .. } => Some(addr),
            Block::Page { .. } => None,
        };
        in_vram.map_or_else(|| Location::Host(self.on_host(block)), Location::Vram)
    }

    /// The host's copy of a block that has one.
    pub fn on_host(&self, block: Block) -> HostAddr {
        match block {
            Block::Expert { layer, expert } => {
                self.arena.experts[layer].skip(expert * self.blocks.experts[layer].block_bytes)
            }
            Block::Weights(index) => self.arena.weights[index],
            Block::Page { cache, place: Place::Host { slot } } => self.host_kv.page(cache, slot),
            Block::Page { .. } => unreachable!("a page is in one place at a time"),
        }
    }

    /// A sequence's pages of one cache, with their indices.
    pub fn pages(&self, cache: usize, sequence: usize) -> impl Iterator<Item = (usize, Location)> {
        let places = self.pages.places(cache, sequence, 0);
        places.map(move |(index, place)| (index, self.locate(Block::Page { cache, place })))
    }

    /// Waits for background copies, as must be done before the expert cache loses any slot.
    pub fn finish_copies(&mut self, device: &mut dyn Device) -> Result<()> {
        device.finish(Stream::Copy)?;
        self.experts.land();
        Ok(())
    }

    /// Lends the top of the pool to a step, and returns where the loan starts. Its top `kept_bytes`
    /// stay lent afterwards, since the next step will want them too.
    pub fn lend(
        &mut self,
        bytes: usize,
        kept_bytes: usize,
        device: &mut dyn Device,
    ) -> Result<Addr> {
        if self.slabs.would_evict(bytes) {
            self.finish_copies(device)?;
        }
        let lent = self.slabs.lend(bytes, &mut self.experts).ok_or_else(outgrown)?;
        self.slabs.keep_lent(kept_bytes);
        self.weights.confine(self.slabs.kv_end()..lent.start);
        device.discard(lent.clone());
        Ok(lent.start)
    }

    /// Ends any loan that is not kept, and gives idle slabs to the expert cache.
    pub fn end_loan(&mut self) {
        self.slabs.end_loan(&mut self.experts);
    }

    /// Forgets all copies in VRAM, after a failed step may have left them half written.
    pub fn reset(&mut self) {
        self.experts.empty();
        self.end_loan();
        self.weights.confine(0..0);
        self.table.pages_moved();
    }
}

pub fn outgrown() -> Error {
    failure!(Device, "a step outgrew its plan"; "please report this, and try a smaller chunk")
}
