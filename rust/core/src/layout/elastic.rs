//! The elastic part of a layout: the slabs, each cache's quota of them, and the rings.

use std::collections::BTreeMap;

use super::{Layout, Sizes};
use crate::Result;
use crate::host::kv::Rack;
use crate::lowering::{ALIGNMENT, NOWHERE};
use crate::memory::pages::writing_pages;
use crate::memory::slabs::best_slab_bytes;
use crate::step::{Shape, Site};

/// Small enough that the last, partly used slab matters little; large enough to cut up evenly.
const MOST_SLAB_BYTES: usize = 48 << 20;
const LEAST_SLABS_PER_MODEL: usize = 128;

/// Attention is quick beside the copy of its pages, so the ring needs little more than one layer's.
const MOST_SPARE_KV_BYTES: usize = 64 << 20;

/// The sizes of a step's rings. Each kind of item has its own, so that they do not fragment.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingSizes {
    pub dense_bytes: usize,
    kv_bytes: usize,
    /// Pages that several layers read stay for the whole step, so this one never wraps.
    shared_kv_bytes: usize,
    experts_bytes: usize,
}

impl RingSizes {
    /// From the top of the pool down.
    pub fn parts(&self) -> [usize; 4] {
        [self.dense_bytes, self.kv_bytes, self.shared_kv_bytes, self.experts_bytes]
    }

    pub fn bytes(&self) -> usize {
        self.parts().iter().sum()
    }
}

/// The slabs for items given as (bytes, count).
fn slabs_for(slab_bytes: usize, items: impl Iterator<Item = (usize, usize)>) -> usize {
    let mut counts = BTreeMap::<usize, usize>::new();
    items.for_each(|(bytes, count)| *counts.entry(bytes).or_default() += count);
    counts.iter().map(|(bytes, count)| count.div_ceil(slab_bytes / bytes)).sum()
}

impl Layout {
    pub fn largest_cached_layer_bytes(&self) -> usize {
        self.cached.iter().map(|layer| layer.bytes()).max().unwrap_or(0)
    }

    /// For a step that fetches so many `pages` of each cache, and perhaps all missing experts.
    pub fn rings(&self, pages: impl Fn(usize) -> usize, streams_experts: bool) -> RingSizes {
        let (mut largest_kv, mut shared_kv_bytes) = (0, 0);
        for (index, cache) in self.caches.iter().enumerate() {
            let bytes = (pages(index) * cache.kind.page_bytes).next_multiple_of(ALIGNMENT);
            match cache.readers {
                1 => largest_kv = largest_kv.max(bytes),
                _ => shared_kv_bytes += bytes,
            }
        }
        // The link has to go on for as long as the CPU takes over the largest operation, and the
        // half makes up for what is lost where the ring wraps.
        let largest_op = self.host_ops.iter().map(|op| op.bytes).max().unwrap_or(0);
        RingSizes {
            dense_bytes: (largest_op * 5 / 2).next_multiple_of(ALIGNMENT),
            kv_bytes: largest_kv + largest_kv.min(MOST_SPARE_KV_BYTES),
            shared_kv_bytes,
            experts_bytes: 2 * usize::from(streams_experts) * self.largest_cached_layer_bytes(),
        }
    }

    /// Lets every step stream its experts, if a pool of `slabs` has the room that the plan left out.
    pub fn stream_unplanned(&mut self, slabs: usize) -> bool {
        let Sizes { kv_slabs, prompt_slabs, slab_bytes, .. } = self.sizes;
        let ring_slabs = self.rings(|_| 0, true).experts_bytes.div_ceil(slab_bytes);
        self.can_stream |= kv_slabs + prompt_slabs + ring_slabs <= slabs;
        self.can_stream
    }

    fn choose_slab_bytes(&self) -> usize {
        // The context has no say in the slab size, so that sizes grow steadily with it.
        let pages: BTreeMap<_, _> = self.caches.iter().map(|c| (c.kind.page_bytes, 1)).collect();
        let mut slots = BTreeMap::<usize, usize>::new();
        for layer in &self.cached {
            *slots.entry(layer.blob_bytes).or_default() += layer.bytes();
        }
        let Sizes { weights_bytes, mapped_bytes, arena_bytes, .. } = self.sizes;
        let model_bytes = weights_bytes + mapped_bytes + arena_bytes;
        let most_bytes = (model_bytes / LEAST_SLABS_PER_MODEL).min(MOST_SLAB_BYTES);
        best_slab_bytes(&pages.into_iter().chain(slots).collect::<Vec<_>>(), most_bytes, ALIGNMENT)
    }

    /// Gives all caches the same quota, the largest that fits, so that they spill evenly. Those
    /// with a window stay whole if that is less.
    fn share_out_kv(&mut self) {
        let Self { settings, caches, program, .. } = &*self;
        let slab_bytes = self.sizes.slab_bytes;
        let least = writing_pages(settings.chunk, settings.sequences);
        let quotas = |level: usize| {
            caches.iter().map(move |cache| {
                let shape = &program.caches[cache.id];
                let level = match (cache.kind.leaves, shape.block) {
                    (true, _) => least,
                    (false, 0) => level,
                    // An indexer's keys are few, and it reads them all to spare attention most pages.
                    (false, _) => usize::MAX,
                };
                (cache.kind.page_bytes, shape.most_pages(settings).min(level))
            })
        };
        let slabs = |level| slabs_for(slab_bytes, quotas(level));
        let limit = self.spec.kv_slabs.filter(|_| !self.spec.on_cpu()).unwrap_or(usize::MAX);
        let most = quotas(usize::MAX).map(|(_, pages)| pages).max().unwrap_or(0);
        let (mut level, mut too_high) = (least, most + 1);
        while level + 1 < too_high {
            let middle = level.midpoint(too_high);
            *(if slabs(middle) <= limit { &mut level } else { &mut too_high }) = middle;
        }
        let [least_kv_slabs, kv_slabs, all_kv_slabs] = [least, level, usize::MAX].map(slabs);
        let (quotas, mut offset): (Vec<_>, _) = (quotas(level).collect(), 0);
        for (cache, (page_bytes, quota)) in self.caches.iter_mut().zip(quotas) {
            cache.kind.quota = quota;
            let most_pages = self.program.caches[cache.id].most_pages(&self.settings);
            let slots = cache.kind.host_slots(most_pages, self.settings.sequences);
            cache.rack = Rack { offset, page_bytes, slots };
            offset = cache.rack.end();
        }
        self.sizes =
            Sizes { least_kv_slabs, kv_slabs, all_kv_slabs, host_kv_bytes: offset, ..self.sizes };
    }

    pub(super) fn size_slabs(&mut self) -> Result<()> {
        let slab_bytes = self.choose_slab_bytes();
        self.sizes.slab_bytes = slab_bytes;
        self.share_out_kv();

        let settings = &self.settings;
        let unpinned = settings.pin_limit_bytes.is_some_and(|limit| limit < self.sizes.arena_bytes);
        self.can_stream =
            !self.cached.is_empty() && (settings.chunk > self.rows_on_demand || unpinned);
        let ring_bytes =
            |streamed| self.rings(|cache| self.caches[cache].rack.slots, streamed).bytes();
        let step_bytes = |rows, streamed| -> Result<usize> {
            let shape = Shape::prompt(rows, settings, streamed);
            Ok(Site::nowhere(self).lower(&shape, NOWHERE)?.frame_bytes + ring_bytes(streamed))
        };
        let on_demand =
            if self.cached.is_empty() { 0 } else { step_bytes(self.rows_on_demand, false)? };
        let prompt_bytes = step_bytes(settings.chunk, self.can_stream)?.max(on_demand);
        let [prompt_slabs, ring_slabs] =
            [prompt_bytes, ring_bytes(false)].map(|bytes| bytes.div_ceil(slab_bytes));

        let layers = self.cached.iter();
        let least_slots: BTreeMap<_, _> =
            layers.clone().map(|l| (l.blob_bytes, l.usage.used)).collect();
        let decode_slabs = ring_slabs + slabs_for(slab_bytes, least_slots.into_iter());
        self.sizes = Sizes {
            prompt_slabs,
            ring_slabs,
            min_slabs: self.sizes.kv_slabs + prompt_slabs.max(decode_slabs),
            all_experts_slabs: slabs_for(
                slab_bytes,
                layers.map(|l| (l.blob_bytes, l.usage.experts)),
            ),
            // The last slot may be read a little past its end.
            fixed_bytes: self.sizes.fixed_bytes + ALIGNMENT,
            ..self.sizes
        };
        Ok(())
    }
}
