//! The elastic part of a layout: the slabs, and each cache's quota of them.

use std::collections::BTreeMap;

use super::{Sizes, StageLayout};
use crate::Result;
use crate::base::ALIGNMENT;
use crate::batch::Kind;
use crate::memory::pages::writing_pages;
use crate::memory::slabs::best_slab_bytes;

/// Small enough that the last, partly used slab matters little; large enough to cut up evenly.
const MAX_SLAB_BYTES: usize = 48 << 20;
const MIN_SLABS_PER_MODEL: usize = 128;

/// The slabs for items given as (bytes, count).
fn slabs_for(slab_bytes: usize, items: impl Iterator<Item = (usize, usize)>) -> usize {
    let mut counts = BTreeMap::<usize, usize>::new();
    items.for_each(|(bytes, count)| *counts.entry(bytes).or_default() += count);
    counts.iter().map(|(bytes, count)| count.div_ceil(slab_bytes / bytes)).sum()
}

impl StageLayout {
    /// Lets every step stream its experts, if a pool of `slabs` has the room that the plan left out.
    pub fn stream_unplanned(&mut self, slabs: usize) -> bool {
        let Sizes { kv_slabs, prompt_slabs, slab_bytes, .. } = self.sizes;
        let ring_slabs = self.blocks.rings(|_| 0, true).experts_bytes.div_ceil(slab_bytes);
        self.can_stream |= kv_slabs + prompt_slabs + ring_slabs <= slabs;
        self.can_stream
    }

    fn choose_slab_bytes(&self) -> usize {
        // The context has no say in the slab size, so that sizes grow steadily with it.
        let pages: BTreeMap<_, _> =
            self.blocks.caches.iter().map(|c| (c.kind.page_bytes, 1)).collect();
        let mut slots = BTreeMap::<usize, usize>::new();
        for layer in &self.blocks.experts {
            *slots.entry(layer.block_bytes).or_default() += layer.bytes();
        }
        let Sizes { weights_bytes, host_weights_bytes, experts_bytes, .. } = self.sizes;
        let model_bytes = weights_bytes + host_weights_bytes + experts_bytes;
        let max_bytes = (model_bytes / MIN_SLABS_PER_MODEL).min(MAX_SLAB_BYTES);
        best_slab_bytes(&pages.into_iter().chain(slots).collect::<Vec<_>>(), max_bytes, ALIGNMENT)
    }

    /// Gives all caches the same quota, the largest that fits, so that they spill evenly. Those
    /// with a window stay whole if that is less.
    fn share_out_kv(&mut self) {
        let (settings, caches, program) = (&self.settings, &self.blocks.caches, &self.program);
        let slab_bytes = self.sizes.slab_bytes;
        let least = writing_pages(settings.chunk, settings.sequences);
        let quotas = |level: usize| {
            caches.iter().map(move |cache| {
                let shape = &program.caches[cache.id];
                // Compressed entries are few, so those stay of which every step reads all.
                let stays = shape.stays() || (shape.block > 0 && !cache.sparse);
                let level = match (cache.kind.leaves, stays) {
                    (true, _) => least,
                    (false, false) => level,
                    (false, true) => usize::MAX,
                };
                (cache.kind.page_bytes, shape.max_pages(settings).min(level))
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
        for (index, (_, quota)) in quotas.into_iter().enumerate() {
            let max_pages =
                self.program.caches[self.blocks.caches[index].id].max_pages(&self.settings);
            let (sequences, cache) =
                (self.settings.sequences, &mut self.blocks_mut().caches[index]);
            (cache.kind.quota, cache.host_offset) = (quota, offset);
            cache.host_slots = cache.kind.host_slots(max_pages, sequences);
            offset = cache.host_end();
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
            !self.blocks.experts.is_empty() && (settings.chunk > self.rows_on_demand || unpinned);
        let ring_bytes = |streamed| {
            self.blocks.rings(|cache| self.blocks.caches[cache].host_slots, streamed).bytes()
        };
        let step_bytes = |rows, streamed| -> Result<usize> {
            let batch = self.largest_batch(Kind::Prefill, rows);
            Ok(self.dry_run(&batch, streamed)?.frame_bytes + ring_bytes(streamed))
        };
        let on_demand = if self.can_stream { step_bytes(self.rows_on_demand, false)? } else { 0 };
        let prompt_bytes = step_bytes(settings.chunk, self.can_stream)?.max(on_demand);
        let [prompt_slabs, ring_slabs] =
            [prompt_bytes, ring_bytes(false)].map(|bytes| bytes.div_ceil(slab_bytes));

        let layers = self.blocks.experts.iter();
        let least_slots: BTreeMap<_, _> = layers.clone().map(|l| (l.block_bytes, l.used)).collect();
        let decode_slabs = ring_slabs + slabs_for(slab_bytes, least_slots.into_iter());
        let (encoder_slabs, encoder_host_bytes) = self.encoder().map_or((0, 0), |(encoder, at)| {
            (
                at.max_borrowed_bytes(encoder).div_ceil(slab_bytes),
                at.host_bytes(self.encoder_stays_in_file()),
            )
        });
        self.sizes = Sizes {
            encoder_slabs,
            encoder_host_bytes,
            prompt_slabs,
            ring_slabs,
            min_slabs: self.sizes.kv_slabs + prompt_slabs.max(decode_slabs).max(encoder_slabs),
            all_experts_slabs: slabs_for(slab_bytes, layers.map(|l| (l.block_bytes, l.experts))),
            // The last slot may be read a little past its end.
            fixed_bytes: self.sizes.fixed_bytes + ALIGNMENT,
            ..self.sizes
        };
        Ok(())
    }
}
