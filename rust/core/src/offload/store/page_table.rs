//! The device's table of page addresses. The entry of a page on the host holds only for one step.

use std::ops::Range;

use orlop_cpu::PAGE_TOKENS;

use crate::Result;
use crate::base::{Addr, slice_mut};
use crate::batch::Span;
use crate::device::{Device, Stream};
use crate::memory::pages::{Pages, Place};
use crate::model::placement::Settings;

/// Laid out as `[sequence][page][cache]`, so that a step's new pages are one run of entries.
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
    pub fn new(device: Addr, staged: Addr, caches: usize, settings: &Settings) -> Self {
        Self {
            device,
            staged,
            caches,
            pages_per_sequence: settings.context.div_ceil(PAGE_TOKENS),
            stale: vec![false; settings.sequences],
            changed: vec![None; settings.sequences],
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
            device.upload(Stream::Compute, self.device + offset, self.staged + offset, bytes)?;
            *changed = None;
        }
        Ok(())
    }
}
