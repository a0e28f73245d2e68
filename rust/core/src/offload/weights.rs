//! The policy for dense weights. A block is read in its slot of the weight cache, or is prefetched
//! into a ring, or stays on the host for the CPU to compute. No matrix is split.

use super::prefetch::{Access, Copies, PrefetchQueue};
use super::split::Balance;
use super::store::{Block, Location, Store};
use crate::memory::ring::Ring;

/// Decides for the blocks of one step, in the order of their use.
pub struct Policy<'a> {
    pub ring: Ring,
    /// None if the CPU takes no share in this step.
    pub balance: Option<&'a Balance>,
    /// The CPU takes whole operations, each time that it is owed half of one.
    pub owed_bytes: f64,
    pub cpu_bytes: usize,
}

impl Policy<'_> {
    pub fn access(&mut self, store: &mut Store, index: usize, queue: &mut PrefetchQueue) -> Access {
        let block = &store.blocks.weights[index];
        let (host, bytes) = match store.locate(Block::Weights(index)) {
            Location::Vram(addr) => return Access { weights: block.at(addr), ..Access::default() },
            Location::Host(host) => (host, block.bytes),
            Location::File => unreachable!("dense weights are always in memory"),
        };
        let slot = store.weights.claim(index);
        if let Some(balance) = self.balance.filter(|_| slot.is_none() && block.cpu_can_help) {
            self.owed_bytes += balance.cpu_share(host.mapped.is_some()) * bytes as f64;
            if self.owed_bytes >= bytes as f64 / 2.0 {
                self.owed_bytes -= bytes as f64;
                self.cpu_bytes += bytes;
                return Access { weights: block.at(host.host), on_cpu: true, ..Access::default() };
            }
        }
        let (addr, after) =
            slot.map_or_else(|| self.ring.place(queue.next_item(), bytes), |slot| (slot, None));
        Access { weights: block.at(addr), ..queue.push(Copies::one(addr, host, bytes), after) }
    }
}
