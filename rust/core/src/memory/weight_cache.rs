//! Copies of host weights in slabs that nothing else is using.
//!
//! Each operation's weights have one fixed slot, counted down from the top of the pool, so no
//! slab has to be owned: a copy lasts until KV grows into it from below or a loan from above.

use std::ops::Range;

use crate::base::Addr;

/// Multiples of this, modulo one, sort so that any run of them is spread evenly over the layers.
/// The link and the CPU then have work at every depth, whichever slots are lost.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

#[derive(Clone, Default)]
struct Slot {
    /// Empty if there was no room.
    memory: Range<Addr>,
    usable: bool,
    filled: bool,
}

#[derive(Default)]
pub struct WeightCache(Vec<Slot>);

impl WeightCache {
    pub fn new(sizes: &[usize], mut memory: Range<Addr>) -> Self {
        let mut order: Vec<usize> = (0..sizes.len()).collect();
        let turn = |index: usize| (index as f64 * GOLDEN_RATIO).fract();
        order.sort_by(|&a, &b| turn(a).total_cmp(&turn(b)));
        let mut slots = vec![Slot::default(); sizes.len()];
        for index in order {
            let start = memory.end.saturating_sub(sizes[index] as u64);
            if start >= memory.start {
                slots[index].memory = start..std::mem::replace(&mut memory.end, start);
            }
        }
        Self(slots)
    }

    /// Every slot's address, if all the weights have one.
    pub fn all(&self) -> Option<Vec<Addr>> {
        self.0.iter().map(|p| (!p.memory.is_empty()).then_some(p.memory.start)).collect()
    }

    /// Gives up all that is not within `idle`. To be called before each step.
    pub fn confine(&mut self, idle: Range<Addr>) {
        for Slot { memory, usable, filled } in &mut self.0 {
            *usable = !memory.is_empty() && idle.start <= memory.start && memory.end <= idle.end;
            *filled &= *usable;
        }
    }

    pub fn filled_slot(&self, index: usize) -> Option<Addr> {
        self.0[index].filled.then(|| self.0[index].memory.start)
    }

    /// The slot, if it can be used in this step, which then has to fill it.
    pub fn claim(&mut self, index: usize) -> Option<Addr> {
        self.0[index].filled = self.0[index].usable;
        self.filled_slot(index)
    }

    /// The memory of every copy.
    pub fn filled(&self) -> impl Iterator<Item = Range<Addr>> {
        self.0.iter().filter(|slot| slot.filled).map(|slot| slot.memory.clone())
    }
}
