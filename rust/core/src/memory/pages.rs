//! The KV pages of every sequence of one stage: which are on the device, and which on the host.
//!
//! Each cache has a quota of pages on the device. The pages that a step writes are always among
//! them, and so are the newest of the others. A page keeps its identity wherever it moves,
//! and a full one may belong to several sequences.

mod sharing;

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::ops::Range;

use orlop_cpu::PAGE_TOKENS;

use super::expert_cache::ExpertCache;
use super::slabs::Slabs;
use crate::base::Addr;

pub use sharing::{NewPage, Sources};

#[derive(Clone, Copy, Debug)]
pub struct PageKind {
    pub page_bytes: usize,
    /// Zero keeps every token.
    pub window: usize,
    /// The most pages on the device. At least [`writing_pages`], or else all that there can be.
    pub quota: usize,
    /// Whether pages leave the device as soon as they are full.
    pub leaves: bool,
}

impl PageKind {
    /// The pages that a sequence of `length` tokens needs in order to go on.
    pub fn needed(&self, length: usize) -> Range<usize> {
        let first = if self.window == 0 { 0 } else { (length + 1).saturating_sub(self.window) };
        first / PAGE_TOKENS..length.div_ceil(PAGE_TOKENS)
    }

    /// The host slots that it takes to hold `max_pages` in all. Each sequence may have a page on
    /// its way back while others leave.
    pub fn host_slots(&self, max_pages: usize, sequences: usize) -> usize {
        match max_pages.saturating_sub(self.quota) {
            _ if self.leaves => max_pages,
            0 => 0,
            beyond => max_pages.min(beyond + sequences),
        }
    }
}

/// The most pages of one cache that a step writes, or that other sequences have partly filled.
pub fn writing_pages(chunk: usize, sequences: usize) -> usize {
    (chunk + 2 * (PAGE_TOKENS - 1) * sequences) / PAGE_TOKENS
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Device(Addr),
    /// Each cache numbers its own slots, and fills the lowest, so that its pages lie together.
    Host {
        slot: usize,
    },
}

/// A copy of one page. Moves must be made in order, since a later one may reuse a place.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    pub cache: usize,
    pub addr: Addr,
    pub slot: usize,
    pub to_host: bool,
}

/// A sequence, and its length after a step.
pub type Growth = (usize, usize);

/// Hands out the lowest number that is not in use.
#[derive(Default)]
struct Numbers {
    end: usize,
    free: BTreeSet<usize>,
}

impl Numbers {
    fn take(&mut self) -> usize {
        self.free.pop_first().unwrap_or_else(|| {
            self.end += 1;
            self.end - 1
        })
    }

    fn in_use(&self) -> usize {
        self.end - self.free.len()
    }
}

type PageId = usize;

/// One sequence's pages of one cache.
#[derive(Clone, Default)]
struct List {
    first: usize,
    ids: VecDeque<PageId>,
}

impl List {
    fn end(&self) -> usize {
        self.first + self.ids.len()
    }

    fn pages(&self) -> impl Iterator<Item = (usize, PageId)> {
        (self.first..).zip(self.ids.iter().copied())
    }
}

struct Cache {
    kind: PageKind,
    /// By sequence.
    lists: Vec<List>,
    /// By [`PageId`].
    places: Vec<Place>,
    /// By [`PageId`]: the number of lists that have it.
    owners: Vec<usize>,
    ids: Numbers,
    slots: Numbers,
}

/// What one cache has to do before a step.
struct Shuffle {
    leaving: Vec<PageId>,
    returning: Vec<PageId>,
    new: usize,
}

impl Cache {
    fn resident(&self) -> usize {
        self.ids.in_use() - self.slots.in_use()
    }

    fn on_host(&self, id: PageId) -> bool {
        matches!(self.places[id], Place::Host { .. })
    }

    fn shuffle(&self, lengths: &[usize], step: &[Growth]) -> Shuffle {
        let (mut new, mut returning) = (0, Vec::new());
        for &(sequence, length) in step {
            let list = &self.lists[sequence];
            new += length.div_ceil(PAGE_TOKENS).saturating_sub(list.end());
            // A sequence that was cut back may end in a page that had been full.
            let open = list.ids.back().filter(|_| !lengths[sequence].is_multiple_of(PAGE_TOKENS));
            returning.extend(open.filter(|&&id| self.on_host(id)));
        }
        let wanted = self.resident() + new + returning.len();
        let excess = if self.kind.leaves { wanted } else { wanted.saturating_sub(self.kind.quota) };
        let room = if self.kind.leaves { 0 } else { self.kind.quota.saturating_sub(wanted) };

        let full_pages = |sequence: usize, on_host: bool| {
            let full = lengths[sequence] / PAGE_TOKENS;
            let pages = self.lists[sequence].pages();
            pages.filter(move |&(index, id)| index < full && self.on_host(id) == on_host)
        };
        let mut leaving = Vec::new();
        if excess > 0 {
            for sequence in 0..lengths.len() {
                let busy = step.iter().any(|&(other, _)| other == sequence);
                let oldest = full_pages(sequence, false).take(excess);
                leaving.extend(oldest.map(|(index, id)| (busy, index, id)));
            }
            leaving.sort_unstable();
            let mut seen = HashSet::new();
            leaving.retain(|&(_, _, id)| seen.insert(id));
            leaving.truncate(excess);
        } else if room > 0 && self.slots.in_use() > 0 {
            let mut away: Vec<_> = step.iter().flat_map(|&(s, _)| full_pages(s, true)).collect();
            away.sort_unstable();
            away.dedup();
            returning.extend(away[away.len().saturating_sub(room)..].iter().map(|&(_, id)| id));
        }
        Shuffle { leaving: leaving.into_iter().map(|(_, _, id)| id).collect(), returning, new }
    }

    fn append(&mut self, sequence: usize, place: Place) {
        let id = self.ids.take();
        self.places.resize(self.ids.end, place);
        self.owners.resize(self.ids.end, 0);
        (self.places[id], self.owners[id]) = (place, 1);
        self.lists[sequence].ids.push_back(id);
    }

    fn release(&mut self, id: PageId, slabs: &mut Slabs) {
        self.owners[id] -= 1;
        if self.owners[id] > 0 {
            return;
        }
        match self.places[id] {
            Place::Device(addr) => slabs.release_page(addr),
            Place::Host { slot } => drop(self.slots.free.insert(slot)),
        }
        self.ids.free.insert(id);
    }
}

pub struct Pages {
    caches: Vec<Cache>,
    lengths: Vec<usize>,
}

impl Pages {
    pub fn new(kinds: &[PageKind], sequences: usize) -> Self {
        let cache = |&kind| Cache {
            kind,
            lists: vec![List::default(); sequences],
            places: Vec::new(),
            owners: Vec::new(),
            ids: Numbers::default(),
            slots: Numbers::default(),
        };
        Self { caches: kinds.iter().map(cache).collect(), lengths: vec![0; sequences] }
    }

    /// The index and place of a sequence's pages, from index `first` on.
    pub fn places(
        &self,
        cache: usize,
        sequence: usize,
        first: usize,
    ) -> impl Iterator<Item = (usize, Place)> {
        let (places, list) = (&self.caches[cache].places, &self.caches[cache].lists[sequence]);
        let ids = list.ids.range(first.clamp(list.first, list.end()) - list.first..);
        (first.max(list.first)..).zip(ids.map(|&id| places[id]))
    }

    /// How many of a cache's pages are (on the device, on the host).
    pub fn counts(&self, cache: usize) -> (usize, usize) {
        (self.caches[cache].resident(), self.caches[cache].slots.in_use())
    }

    pub fn any_on_host(&self) -> bool {
        self.caches.iter().any(|cache| cache.slots.in_use() > 0)
    }

    /// Whether [`Self::prepare`] might take a slab.
    pub fn needs_slab(&self, step: &[Growth], slabs: &Slabs) -> bool {
        let (mut taken, mut moves) = (Vec::new(), false);
        for cache in &self.caches {
            let Shuffle { leaving, returning, new } = cache.shuffle(&self.lengths, step);
            moves |= leaving.len() + returning.len() > 0;
            taken.extend(std::iter::repeat_n(cache.kind.page_bytes, new + returning.len()));
        }
        taken.sort_unstable();
        // A page that leaves may take its slab with it, and the slab's free pages too.
        let short = |alike: &[usize]| moves || alike.len() > slabs.free_pages(alike[0]);
        taken.chunk_by(|a, b| a == b).any(short)
    }

    /// Puts the pages that a step writes on the device, and as many of those it reads as the quota
    /// allows. With no step, only sends away what has to leave. None if the slabs ran out, in which
    /// case the `moves` so far must still be made.
    pub fn prepare(
        &mut self,
        step: &[Growth],
        slabs: &mut Slabs,
        experts: &mut ExpertCache,
        moves: &mut Vec<Move>,
    ) -> Option<()> {
        for (index, cache) in self.caches.iter_mut().enumerate() {
            let Shuffle { leaving, returning, .. } = cache.shuffle(&self.lengths, step);
            for id in leaving.into_iter().chain(returning) {
                let (addr, slot, to_host) = match cache.places[id] {
                    Place::Device(addr) => {
                        slabs.release_page(addr);
                        (addr, cache.slots.take(), true)
                    }
                    Place::Host { slot } => {
                        let addr = slabs.take_page(cache.kind.page_bytes, experts)?;
                        cache.slots.free.insert(slot);
                        (addr, slot, false)
                    }
                };
                cache.places[id] = if to_host { Place::Host { slot } } else { Place::Device(addr) };
                moves.push(Move { cache: index, addr, slot, to_host });
            }
            for &(sequence, length) in step {
                while cache.lists[sequence].end() < length.div_ceil(PAGE_TOKENS) {
                    let place = Place::Device(slabs.take_page(cache.kind.page_bytes, experts)?);
                    cache.append(sequence, place);
                }
            }
        }
        Some(())
    }

    /// Sets a sequence's length, and releases the pages that it does not need, at either end.
    /// Only [`Self::rebuild`] may cut it back to the middle of a page, which could be shared.
    pub fn trim(&mut self, sequence: usize, length: usize, slabs: &mut Slabs) {
        self.lengths[sequence] = length;
        for cache in &mut self.caches {
            let (keep, mut list) =
                (cache.kind.needed(length), std::mem::take(&mut cache.lists[sequence]));
            let end = keep.end.clamp(list.first, list.end()) - list.first;
            list.ids.drain(end..).for_each(|id| cache.release(id, slabs));
            let start = keep.start.clamp(list.first, list.end()) - list.first;
            list.ids.drain(..start).for_each(|id| cache.release(id, slabs));
            cache.lists[sequence] = List { first: keep.start, ..list };
        }
    }
}
