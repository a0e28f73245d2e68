//! The host memory for KV pages that leave VRAM. It is touched and pinned a segment at a time.

use std::sync::Arc;

use super::Pinner;
use crate::Result;
use crate::base::sys::{HostMemory, PAGE_BYTES};
use crate::base::{HostAddr, lock, slice_mut};
use crate::device::{Device, SharedPool};
use crate::offload::blocks::{Blocks, CacheLayer};

const HUGE_PAGE_BYTES: usize = 2 << 20;

pub struct HostKvPool {
    blocks: Arc<Blocks>,
    threads: SharedPool,
    memory: HostMemory,
    /// Each cache's segments so far.
    segments: Vec<Vec<HostAddr>>,
    pub committed_bytes: usize,
}

impl HostKvPool {
    pub fn new(blocks: Arc<Blocks>, threads: SharedPool) -> Result<Self> {
        let memory = HostMemory::new(blocks.caches.last().map_or(0, CacheLayer::host_end))?;
        let segments = vec![Vec::new(); blocks.caches.len()];
        Ok(Self { blocks, threads, memory, segments, committed_bytes: 0 })
    }

    pub fn page(&self, cache: usize, slot: usize) -> HostAddr {
        let layer = &self.blocks.caches[cache];
        let each = layer.segment_slots();
        self.segments[cache][slot / each].skip(slot % each * layer.kind.page_bytes)
    }

    /// Makes a slot usable. The threads are free during driver calls: pinning may wait for another
    /// stage's kernel, which may be waiting for them.
    pub fn commit(
        &mut self,
        cache: usize,
        slot: usize,
        pinner: &mut Pinner,
        device: &mut dyn Device,
    ) {
        let (layer, segments) = (&self.blocks.caches[cache], &mut self.segments[cache]);
        while segments.len() <= slot / layer.segment_slots() {
            let segment = layer.segment(segments.len());
            let (start, bytes) = (self.memory.addr() + segment.start as u64, segment.len());
            // The driver would fault the pages in on one thread, which is far slower.
            lock(&self.threads).for_each(bytes.div_ceil(HUGE_PAGE_BYTES), |part| {
                let offset = part * HUGE_PAGE_BYTES;
                let len = HUGE_PAGE_BYTES.min(bytes - offset);
                // SAFETY: no page is in this segment yet, and each task has its own part of it.
                let memory = unsafe { slice_mut::<u8>(start + offset as u64, len) };
                memory.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 1);
            });
            self.committed_bytes += bytes;
            segments.push(pinner.pin(device, start, bytes));
        }
    }
}
