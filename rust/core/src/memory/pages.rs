//! The KV pages of every sequence on one device, and the table that kernels find them by.

use std::ops::Range;

use orlop_cpu::PAGE_TOKENS;

use super::cache::ExpertCache;
use super::slabs::Slabs;
use crate::kernels::Addr;

#[derive(Clone, Copy, Debug)]
pub struct PageKind {
    pub page_bytes: usize,
    /// Zero keeps every token.
    pub window: usize,
}

impl PageKind {
    /// The pages that a sequence of `length` tokens needs in order to go on.
    fn needed(&self, length: usize) -> Range<usize> {
        let first = if self.window == 0 { 0 } else { (length + 1).saturating_sub(self.window) };
        first / PAGE_TOKENS..length.div_ceil(PAGE_TOKENS)
    }
}

pub struct Pages {
    kinds: Vec<PageKind>,
    pages_per_sequence: usize,
    /// `[sequence][page][cache]`, so that a step's new pages are one run of entries.
    table: Vec<Addr>,
    /// `[sequence][cache]`
    held: Vec<Range<usize>>,
}

impl Pages {
    pub fn new(kinds: Vec<PageKind>, sequences: usize, context: usize) -> Self {
        let pages_per_sequence = context.div_ceil(PAGE_TOKENS);
        let table = vec![0; Self::table_entries(kinds.len(), sequences, context)];
        Self { held: vec![0..0; sequences * kinds.len()], kinds, pages_per_sequence, table }
    }

    pub fn table_entries(caches: usize, sequences: usize, context: usize) -> usize {
        sequences * context.div_ceil(PAGE_TOKENS) * caches
    }

    pub fn table(&self) -> &[Addr] {
        &self.table
    }

    fn entry(&self, sequence: usize, page: usize, cache: usize) -> usize {
        (sequence * self.pages_per_sequence + page) * self.kinds.len() + cache
    }

    fn held(&self, sequence: usize) -> &[Range<usize>] {
        &self.held[sequence * self.kinds.len()..][..self.kinds.len()]
    }

    /// Whether growing to `length` tokens would take a slab.
    pub fn needs_slab(&self, sequence: usize, length: usize, slabs: &Slabs) -> bool {
        let end = self.held(sequence).first().map_or(0, |held| held.end);
        let pages = length.div_ceil(PAGE_TOKENS).saturating_sub(end);
        let alike =
            |kind: &PageKind| self.kinds.iter().filter(|k| k.page_bytes == kind.page_bytes).count();
        pages > 0
            && self.kinds.iter().any(|kind| pages * alike(kind) > slabs.free_pages(kind.page_bytes))
    }

    /// Makes room for `length` tokens, and returns the entries of the table that changed.
    pub fn grow(
        &mut self,
        sequence: usize,
        length: usize,
        slabs: &mut Slabs,
        experts: &mut ExpertCache,
    ) -> Option<Range<usize>> {
        let end = length.div_ceil(PAGE_TOKENS);
        let start = self.held(sequence).iter().map(|held| held.end).min().unwrap_or(end).min(end);
        for page in start..end {
            for cache in 0..self.kinds.len() {
                let entry = self.entry(sequence, page, cache);
                let held = &mut self.held[sequence * self.kinds.len() + cache];
                if held.end == page {
                    self.table[entry] = slabs.take_page(self.kinds[cache].page_bytes, experts)?;
                    held.end += 1;
                }
            }
        }
        Some(self.entry(sequence, start, 0)..self.entry(sequence, end, 0))
    }

    /// Whether the sequence could go on from `length` tokens, which a window may have moved past.
    pub fn reaches(&self, sequence: usize, length: usize) -> bool {
        let mut caches = self.kinds.iter().zip(self.held(sequence));
        length == 0 || caches.all(|(kind, held)| kind.needed(length).start >= held.start)
    }

    /// Releases the pages that a sequence of `length` tokens does not need, at either end.
    pub fn trim(&mut self, sequence: usize, length: usize, slabs: &mut Slabs) {
        for cache in 0..self.kinds.len() {
            let keep = self.kinds[cache].needed(length);
            let held = std::mem::replace(
                &mut self.held[sequence * self.kinds.len() + cache],
                keep.clone(),
            );
            let before = held.start..keep.start.min(held.end);
            for page in before.chain(keep.end.max(held.start)..held.end) {
                slabs.release_page(self.table[self.entry(sequence, page, cache)]);
            }
        }
    }

    /// The memory of every page in use.
    pub fn in_use(&self) -> impl Iterator<Item = Range<Addr>> {
        self.held.iter().enumerate().flat_map(move |(index, pages)| {
            let (sequence, cache) = (index / self.kinds.len(), index % self.kinds.len());
            let addrs =
                pages.clone().map(move |page| self.table[self.entry(sequence, page, cache)]);
            addrs.map(move |addr| addr..addr + self.kinds[cache].page_bytes as u64)
        })
    }
}
