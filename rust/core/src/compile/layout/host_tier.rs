//! The host's slots for experts: one for each, or as many as the stage's limit allows.

use super::StageLayout;
use crate::offload::blocks::ExpertLayer;
use crate::offload::store::SLOTS_PER_READ;

/// A streamed step needs three sets of slots.
const MIN_SLOTS: usize = 4;

impl StageLayout {
    /// Every layer gets the same share of its experts.
    pub(super) fn place_host_tier(&mut self) {
        let (blocks, rows) = (&self.blocks, self.settings.max_decode_rows());
        let all_bytes: usize = blocks.experts.iter().map(ExpertLayer::bytes).sum();
        let min_slots = |layer: &ExpertLayer| {
            let wanted = (SLOTS_PER_READ * layer.experts.min(rows * layer.used)).max(MIN_SLOTS);
            wanted.div_ceil(blocks.alike(layer).count()).min(layer.experts)
        };
        let limit_bytes = self.spec.host_experts_bytes.unwrap_or(all_bytes).min(all_bytes);
        let (mut min_bytes, mut slots) = (0, Vec::new());
        for layer in &blocks.experts {
            let share = layer.experts as u128 * limit_bytes as u128 / all_bytes as u128;
            min_bytes += min_slots(layer) * layer.block_bytes;
            slots.push((share as usize).max(min_slots(layer)));
        }
        let mut end = self.sizes.arena_bytes;
        for (layer, slots) in self.blocks_mut().experts.iter_mut().zip(slots) {
            (layer.host_slots, layer.arena_offset) = (slots, end);
            end += layer.arena_bytes();
        }
        let sizes = &mut self.sizes;
        (sizes.arena_bytes, sizes.experts_bytes, sizes.min_host_experts_bytes) =
            (end, all_bytes, min_bytes);
    }

    /// The most tokens for which the host's tier can take in all the experts that a layer picks.
    pub(super) fn max_rows_reading(&self) -> usize {
        let rows = |layer: &ExpertLayer| {
            let slots = self.blocks.host_slots(layer);
            let all: usize = self.blocks.alike(layer).map(|other| other.experts).sum();
            let reads = slots / SLOTS_PER_READ;
            (slots < all && reads < layer.experts).then_some(reads / layer.used)
        };
        self.blocks.experts.iter().filter_map(rows).min().unwrap_or(usize::MAX)
    }
}
