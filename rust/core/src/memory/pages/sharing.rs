//! Giving a sequence its pages all at once, some of them shared with another's.

use orlop_cpu::PAGE_TOKENS;

use super::{Cache, List, Pages, Place};
use crate::memory::expert_cache::ExpertCache;
use crate::memory::slabs::Slabs;

/// Where a rebuilt sequence gets its contents. Pages with no source are left to be filled.
#[derive(Clone, Copy, Default)]
pub struct Sources {
    /// The sequence whose pages of unwindowed caches it begins with. It may be itself.
    pub pages: Option<usize>,
    /// The same for windowed caches.
    pub windows: Option<usize>,
}

impl Sources {
    fn of(&self, cache: &Cache) -> Option<usize> {
        if cache.kind.window == 0 { self.pages } else { self.windows }
    }
}

/// A page that a rebuilt sequence has gained, and the one to copy into it.
pub struct NewPage {
    pub cache: usize,
    pub place: Place,
    pub from: Option<Place>,
}

impl Pages {
    /// The shortest length above zero that the sequence could go on from.
    pub fn earliest(&self, sequence: usize) -> usize {
        let reach = |cache: &Cache| match cache.lists[sequence].first {
            0 => 0,
            first => first * PAGE_TOKENS + cache.kind.window - 1,
        };
        self.caches.iter().map(reach).max().unwrap_or(0)
    }

    /// Gives `sequence` the pages of `length` tokens. It shares only full pages of unwindowed
    /// caches, which nothing writes to. New pages beyond the quota start on the host, the oldest
    /// first. After None, trim the sequence to nothing.
    pub fn rebuild(
        &mut self,
        sequence: usize,
        length: usize,
        sources: Sources,
        slabs: &mut Slabs,
        experts: &mut ExpertCache,
    ) -> Option<Vec<NewPage>> {
        self.lengths[sequence] = length;
        let mut new_pages = Vec::new();
        for (index, cache) in self.caches.iter_mut().enumerate() {
            let (source, needed) = (sources.of(cache), cache.kind.needed(length));
            let olds = source.iter().flat_map(|&source| cache.lists[source].pages());
            let mut olds: Vec<_> = olds.filter(|(page, _)| needed.contains(page)).collect();
            let sealed = if cache.kind.window == 0 { length / PAGE_TOKENS } else { 0 };
            let own = |id: usize| source == Some(sequence) && cache.owners[id] == 1;
            let kept = olds.iter().take_while(|&&(page, id)| page < sealed || own(id)).count();

            let ids = olds.drain(..kept).map(|(_, id)| id).collect();
            let list = List { first: needed.start, ids };
            list.ids.iter().for_each(|&id| cache.owners[id] += 1);
            // The pages to be copied have another owner, so they outlive this.
            let before = std::mem::replace(&mut cache.lists[sequence], list);
            before.ids.into_iter().for_each(|id| cache.release(id, slabs));

            let count = needed.len() - kept;
            let room = if cache.kind.leaves { 0 } else { cache.kind.quota - cache.resident() };
            for page in 0..count {
                let place = match count - page <= room {
                    true => Place::Device(slabs.take_page(cache.kind.page_bytes, experts)?),
                    false => Place::Host { slot: cache.slots.take() },
                };
                let from = olds.get(page).map(|&(_, id)| cache.places[id]);
                cache.append(sequence, place);
                new_pages.push(NewPage { cache: index, place, from });
            }
        }
        Some(new_pages)
    }
}
