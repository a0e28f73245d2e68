//! The transfer plan of one step: what the three policies decide before it is launched.

use super::blocks::{RingSizes, Source};
use super::prefetch::{Accesses, PrefetchQueue};
use super::split::Balance;
use super::store::Store;
use super::{experts, kv, weights};
use crate::base::Addr;
use crate::memory::ring::Ring;

#[derive(Default)]
pub struct TransferPlan {
    pub accesses: Accesses,
    pub queue: PrefetchQueue,
    pub cpu_bytes: usize,
}

impl TransferPlan {
    /// The rings are at the top of the pool. A step that streams its experts has `expert_tables`,
    /// which get the address of each.
    pub fn new(
        store: &mut Store,
        mut kv: kv::Policy,
        rings: RingSizes,
        balance: Option<&Balance>,
        mut expert_tables: Option<&mut [Addr]>,
    ) -> Self {
        let (mut plan, blocks, mut top) =
            (Self::default(), store.blocks.clone(), store.slabs.top());
        let [ring, mut own_kv, mut shared_kv, mut layers] = rings.parts().map(|bytes| {
            top -= bytes as u64;
            Ring::new(top..top + bytes as u64)
        });
        let mut weights = weights::Policy { ring, balance, owed_bytes: 0.0, cpu_bytes: 0 };
        let queue = &mut plan.queue;
        queue.transit = expert_tables.as_ref().and_then(|_| experts::transit(store));
        for &(op, source) in &blocks.sources {
            let access = match source {
                Source::Weights(index) => Some(weights.access(store, index, queue)),
                Source::Experts(layer) => expert_tables.as_mut().map(|tables| {
                    let table = &mut tables[layer * blocks.max_experts()..];
                    experts::stream(store, layer, table, &mut layers, queue)
                }),
                Source::Cache(cache) => {
                    let shared = blocks.caches[cache].readers > 1;
                    kv.access(
                        store,
                        cache,
                        if shared { &mut shared_kv } else { &mut own_kv },
                        queue,
                    )
                }
            };
            plan.accesses.extend(access.map(|access| (op, access)));
        }
        Self { cpu_bytes: weights.cpu_bytes + kv.cpu_bytes, ..plan }
    }

    /// Whether the step finds all that it needs in VRAM, but for experts that it asks for.
    pub fn is_empty(&self) -> bool {
        self.queue.next_item() == 0 && self.cpu_bytes == 0
    }
}
