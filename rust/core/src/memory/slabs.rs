//! The elastic pool: equal slabs that hold KV pages or cached experts, or are lent to a step.
//!
//! KV always takes the lowest slab that it does not have, and steps borrow from the top. So if the
//! pool has room for both at their largest, they never meet. Experts have whatever is left, and
//! being clean copies they can be dropped at any time between steps.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::expert_cache::ExpertCache;
use crate::base::Addr;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Owner {
    Nobody,
    Pages { page_bytes: usize, in_use: usize },
    Experts,
    Step,
}

pub struct Slabs {
    base: Addr,
    slab_bytes: usize,
    owners: Vec<Owner>,
    /// By their size. The lowest goes first, so that pages taken together tend to lie together.
    free_pages: BTreeMap<usize, BTreeSet<Addr>>,
    /// The slabs at the top that stay lent between steps.
    kept: usize,
    cache_limit: usize,
}

/// The slab size up to `max_bytes` that wastes least, for `demands` of (item size, total bytes).
pub fn best_slab_bytes(demands: &[(usize, usize)], max_bytes: usize, alignment: usize) -> usize {
    let least = demands.iter().map(|&(item, _)| item).max().unwrap_or(1).max(max_bytes / 2);
    let waste = |slab: usize| -> u128 {
        let each = |&(item, total): &(usize, usize)| total as u128 * (slab % item) as u128;
        demands.iter().map(each).sum::<u128>() / slab as u128
    };
    let largest_demand = demands.iter().max_by_key(|&&(_, total)| total);
    let item = largest_demand.map_or(alignment, |&(item, _)| item);
    let multiples = (least.div_ceil(item)..=max_bytes / item).map(|count| count * item);
    let others = demands.iter().map(|&(item, _)| least.next_multiple_of(item));
    let candidates = multiples.chain(others).map(|slab| slab.next_multiple_of(alignment));
    candidates.min_by_key(|&slab| (waste(slab), slab)).unwrap_or(least.next_multiple_of(alignment))
}

impl Slabs {
    pub fn new(base: Addr, slab_bytes: usize, count: usize, cache_limit: usize) -> Self {
        let owners = vec![Owner::Nobody; count];
        Self { base, slab_bytes, owners, free_pages: BTreeMap::new(), kept: 0, cache_limit }
    }

    fn memory(&self, slabs: Range<usize>) -> Range<Addr> {
        let addr = |slab| self.base + (slab * self.slab_bytes) as u64;
        addr(slabs.start)..addr(slabs.end)
    }

    pub fn top(&self) -> Addr {
        self.memory(0..self.owners.len()).end
    }

    pub fn free_pages(&self, page_bytes: usize) -> usize {
        self.free_pages.get(&page_bytes).map_or(0, BTreeSet::len)
    }

    /// Takes a slab from the cache if no page is free. None means that KV has every slab.
    pub fn take_page(&mut self, page_bytes: usize, cache: &mut ExpertCache) -> Option<Addr> {
        if self.free_pages(page_bytes) == 0 {
            let slab = self.owners.iter().position(|o| !matches!(o, Owner::Pages { .. }))?;
            let memory = self.memory(slab..slab + 1);
            let owner =
                std::mem::replace(&mut self.owners[slab], Owner::Pages { page_bytes, in_use: 0 });
            let pages = 0..self.slab_bytes / page_bytes;
            let pages = pages.map(|page| memory.start + (page * page_bytes) as u64);
            self.free_pages.entry(page_bytes).or_default().extend(pages);
            if owner == Owner::Experts {
                cache.shrink(memory);
            }
        }
        let page = self.free_pages.get_mut(&page_bytes)?.pop_first()?;
        let slab = self.slab_of(page);
        if let Owner::Pages { in_use, .. } = &mut self.owners[slab] {
            *in_use += 1;
        }
        Some(page)
    }

    pub fn release_page(&mut self, page: Addr) {
        let slab = self.slab_of(page);
        let memory = self.memory(slab..slab + 1);
        let Owner::Pages { page_bytes, in_use } = &mut self.owners[slab] else {
            panic!("{page:#x} is not a page");
        };
        let free = self.free_pages.entry(*page_bytes).or_default();
        free.insert(page);
        *in_use -= 1;
        if *in_use == 0 {
            free.retain(|page| !memory.contains(page));
            self.owners[slab] = Owner::Nobody;
        }
    }

    fn slab_of(&self, addr: Addr) -> usize {
        (addr - self.base) as usize / self.slab_bytes
    }

    fn top_slabs(&self, bytes: usize) -> Option<Range<usize>> {
        let count = self.owners.len();
        Some(count.checked_sub(bytes.div_ceil(self.slab_bytes))?..count)
    }

    /// Whether lending `bytes` would take slots from the cache.
    pub fn would_evict(&self, bytes: usize) -> bool {
        self.top_slabs(bytes).is_some_and(|slabs| self.owners[slabs].contains(&Owner::Experts))
    }

    /// Clears the top `bytes` for one step, unless KV is in the way.
    pub fn lend(&mut self, bytes: usize, cache: &mut ExpertCache) -> Option<Range<Addr>> {
        let slabs = self.top_slabs(bytes)?;
        if self.owners[slabs.clone()].iter().any(|owner| matches!(owner, Owner::Pages { .. })) {
            return None;
        }
        if self.would_evict(bytes) {
            cache.shrink(self.memory(slabs.clone()));
        }
        self.owners[slabs.clone()].fill(Owner::Step);
        Some(self.memory(slabs))
    }

    /// Keeps the top `bytes` of any loan from the cache, since the next step will borrow them too.
    pub fn keep_lent(&mut self, bytes: usize) {
        self.kept = bytes.div_ceil(self.slab_bytes).min(self.owners.len());
    }

    /// Ends any loan that is not kept, and offers every idle slab to the cache.
    pub fn end_loan(&mut self, cache: &mut ExpertCache) {
        let mut held = self.owners.iter().filter(|&&owner| owner == Owner::Experts).count();
        for slab in 0..self.owners.len() - self.kept {
            if matches!(self.owners[slab], Owner::Nobody | Owner::Step) {
                let taken = held < self.cache_limit && cache.grow(self.memory(slab..slab + 1));
                self.owners[slab] = if taken { Owner::Experts } else { Owner::Nobody };
                held += taken as usize;
            }
        }
    }

    /// Where the highest slab of KV ends.
    pub fn kv_end(&self) -> Addr {
        let last = self.owners.iter().rposition(|owner| matches!(owner, Owner::Pages { .. }));
        self.memory(0..last.map_or(0, |slab| slab + 1)).end
    }

    /// Bytes of slabs that hold (KV, experts).
    pub fn usage(&self) -> (usize, usize) {
        let bytes =
            |test: fn(&&Owner) -> bool| self.owners.iter().filter(test).count() * self.slab_bytes;
        (bytes(|owner| matches!(owner, Owner::Pages { .. })), bytes(|&&o| o == Owner::Experts))
    }
}
