//! Host memory for saved sequences: equal blocks within one budget, shared by reference count.
//!
//! It grows a segment at a time and never shrinks, so that saving finds its memory touched and
//! pinned.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use orlop_cpu::Pool;

use crate::Result;
use crate::base::sys::{HostMemory, PAGE_BYTES};
use crate::base::{Addr, HostAddr, ensure, lock, slice, slice_mut};

/// One huge page.
const MAX_BLOCK_BYTES: usize = 2 << 20;
const MIN_BLOCKS_PER_SEQUENCE: usize = 256;
const BLOCKS_PER_SEGMENT: usize = 32;

type FreeBlocks = Arc<Mutex<Vec<HostAddr>>>;

struct Block {
    place: HostAddr,
    _memory: Arc<Mutex<Vec<HostMemory>>>,
    /// None outside a store.
    home: Option<FreeBlocks>,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.home.iter().for_each(|free| lock(free).push(self.place));
    }
}

/// A run of bytes, which may begin with the same blocks as another.
pub struct Saved {
    blocks: Vec<Arc<Block>>,
    block_bytes: usize,
    bytes: usize,
}

impl Saved {
    /// Ordinary zeroed memory, outside any budget.
    pub fn loose(bytes: usize) -> Result<Self> {
        let memory = HostMemory::new(bytes)?;
        let place = HostAddr::new(memory.addr(), None);
        let block = Block { place, _memory: Arc::new(Mutex::new(vec![memory])), home: None };
        Ok(Self { blocks: vec![Arc::new(block)], block_bytes: bytes.max(1), bytes })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The unbroken pieces of `range`, each with its offset and size.
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = (usize, HostAddr, usize)> {
        assert!(range.end <= self.bytes);
        let mut next = range.start;
        std::iter::from_fn(move || {
            let (offset, within) = (next, next % self.block_bytes);
            let bytes = (self.block_bytes - within).min(range.end.saturating_sub(offset));
            next += bytes;
            (bytes > 0)
                .then(|| (offset, self.blocks[offset / self.block_bytes].place.skip(within), bytes))
        })
    }

    fn range(&self, start: usize, bytes: usize) -> Result<Range<usize>> {
        let inside = start.checked_add(bytes).is_some_and(|end| end <= self.bytes);
        ensure!(inside, Usage, "only {} bytes are saved", self.bytes);
        Ok(start..start + bytes)
    }

    pub fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        for (offset, place, bytes) in self.pieces(self.range(start, out.len())?) {
            // SAFETY: the block is alive, and is written only while its first owner is being made.
            out[offset - start..][..bytes].copy_from_slice(unsafe { slice(place.host, bytes) });
        }
        Ok(())
    }

    pub fn write(&mut self, start: usize, data: &[u8]) -> Result<()> {
        let own = self.blocks.iter().all(|block| block.home.is_none());
        ensure!(own, Usage, "bytes in the store cannot be changed");
        for (offset, place, bytes) in self.pieces(self.range(start, data.len())?) {
            // SAFETY: loose blocks are never shared, and this is borrowed mutably.
            unsafe { slice_mut(place.host, bytes) }
                .copy_from_slice(&data[offset - start..][..bytes]);
        }
        Ok(())
    }
}

/// Pins memory, and returns its address for kernels.
pub type Pin<'a> = &'a mut dyn FnMut(Addr, usize) -> Option<Addr>;

#[derive(Default)]
pub struct SavedPool {
    block_bytes: usize,
    max_blocks: usize,
    blocks: usize,
    free: FreeBlocks,
    segments: Arc<Mutex<Vec<HostMemory>>>,
}

impl SavedPool {
    /// `sequence_bytes` is the size of the longest sequence.
    pub fn new(budget_bytes: usize, sequence_bytes: usize) -> Self {
        let block_bytes = (sequence_bytes / MIN_BLOCKS_PER_SEQUENCE).next_power_of_two();
        let block_bytes = block_bytes.clamp(PAGE_BYTES, MAX_BLOCK_BYTES);
        Self { block_bytes, max_blocks: budget_bytes / block_bytes, ..Self::default() }
    }

    pub fn is_unused(&self) -> bool {
        self.blocks == 0
    }

    pub fn used_bytes(&self) -> usize {
        (self.blocks - lock(&self.free).len()) * self.block_bytes
    }

    pub fn free_bytes(&self) -> usize {
        lock(&self.free).len() * self.block_bytes
    }

    /// Adds a segment, unless the budget is spent or the system refuses.
    pub fn grow(&mut self, threads: &mut Pool, pin: Pin) -> bool {
        let (count, block_bytes) =
            (BLOCKS_PER_SEGMENT.min(self.max_blocks - self.blocks), self.block_bytes);
        let Some(Ok(memory)) = (count > 0).then(|| HostMemory::new(count * block_bytes)) else {
            return false;
        };
        let (host, offset) = (memory.addr(), |block: usize| (block * block_bytes) as u64);
        threads.for_each(count, |block| {
            // SAFETY: each task has a block of the new mapping to itself.
            let bytes = unsafe { slice_mut::<u8>(host + offset(block), block_bytes) };
            bytes.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 1);
        });
        let mapped = pin(host, memory.bytes());
        lock(&self.segments).push(memory);
        let place = |block| HostAddr::new(host, mapped).skip(block * block_bytes);
        lock(&self.free).extend((0..count).rev().map(place));
        self.blocks += count;
        true
    }

    /// Room for `bytes`, and how many of them are in place already, being blocks of `base` that lie
    /// within its first `equal_bytes`. None if the budget has no room.
    pub fn allocate(
        &mut self,
        bytes: usize,
        base: Option<(&Saved, usize)>,
        threads: &mut Pool,
        pin: Pin,
    ) -> Option<(Saved, usize)> {
        let block_bytes = self.block_bytes.max(1);
        let ours = |b: &&Arc<Block>| b.home.as_ref().is_some_and(|h| Arc::ptr_eq(h, &self.free));
        let equal = base.iter().flat_map(|&(base, equal_bytes)| {
            base.blocks.iter().take(equal_bytes.min(bytes).min(base.bytes) / block_bytes)
        });
        let mut blocks: Vec<_> = equal.take_while(ours).cloned().collect();
        let (shared, wanted) = (blocks.len(), bytes.div_ceil(block_bytes) - blocks.len());
        if wanted > lock(&self.free).len() + self.max_blocks - self.blocks {
            return None;
        }
        while lock(&self.free).len() < wanted {
            self.grow(threads, pin).then_some(())?;
        }
        let mut free = lock(&self.free);
        let first = free.len() - wanted;
        blocks.extend(free.drain(first..).rev().map(|place| {
            Arc::new(Block { place, _memory: self.segments.clone(), home: Some(self.free.clone()) })
        }));
        Some((Saved { blocks, block_bytes, bytes }, shared * block_bytes))
    }
}
