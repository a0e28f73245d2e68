//! Random growth, lending, eviction and release, on a pool that is just large enough for its plan.

use std::collections::HashMap;
use std::ops::Range;

use orlop_core::memory::expert_cache::ExpertCache;
use orlop_core::memory::pages::{Move, PageKind, Pages, Place, writing_pages};
use orlop_core::memory::ring::Ring;
use orlop_core::memory::slabs::Slabs;
use orlop_core::memory::weight_cache::WeightCache;
use proptest::prelude::*;

const BASE: u64 = 1 << 20;
const SLAB_BYTES: usize = 1000;
const CONTEXT: usize = 1280;
const CHUNK: usize = 150;
const SEQUENCES: usize = 3;
const MAX_PAGES: usize = CONTEXT / 64 + SEQUENCES - 1;
const PROMPT_SLABS: usize = 4;
/// The size of a page, and the window.
const CACHES: [(usize, usize); 3] = [(300, 0), (300, 100), (450, 0)];
const LAYERS: [(usize, usize); 3] = [(24, 240), (24, 330), (24, 240)];
const OPS: [usize; 7] = [1500, 300, 2200, 700, 1500, 300, 2200];

#[derive(Clone, Debug)]
enum Event {
    Step { tokens: [usize; SEQUENCES], borrowed_bytes: usize, keep: bool },
    Truncate { sequence: usize, length: usize },
    Route { layer: usize, choices: Vec<u32> },
    Admit { bytes: usize },
}

fn event() -> impl Strategy<Value = Event> {
    let tokens = prop::array::uniform3(prop_oneof![0..2usize, 0..=CHUNK]);
    prop_oneof![
        5 => (tokens, 0..=PROMPT_SLABS * SLAB_BYTES, any::<bool>())
            .prop_map(|(tokens, borrowed_bytes, keep)| Event::Step { tokens, borrowed_bytes, keep }),
        1 => (0..SEQUENCES, 0..400usize)
            .prop_map(|(sequence, length)| Event::Truncate { sequence, length }),
        1 => (0..LAYERS.len(), prop::collection::vec(0..24u32, 1..12))
            .prop_map(|(layer, choices)| Event::Route { layer, choices }),
        1 => (0..5000usize).prop_map(|bytes| Event::Admit { bytes }),
    ]
}

fn kinds() -> impl Strategy<Value = Vec<PageKind>> {
    let quota = writing_pages(CHUNK, SEQUENCES)..=MAX_PAGES;
    prop::array::uniform3((quota, prop::bool::weighted(0.2))).prop_map(|choices| {
        let kind = |((page_bytes, window), (quota, leaves))| PageKind {
            page_bytes,
            window,
            quota,
            leaves,
        };
        CACHES.into_iter().zip(choices).map(kind).collect()
    })
}

/// What was last copied or written somewhere.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Content {
    Expert { layer: usize, expert: usize },
    Page { cache: usize, sequence: usize, index: usize },
}

struct Pool {
    kinds: Vec<PageKind>,
    kv_slabs: usize,
    slabs: Slabs,
    pages: Pages,
    cache: ExpertCache,
    weights: WeightCache,
    lengths: [usize; SEQUENCES],
    device: HashMap<u64, Content>,
    /// By cache and slot.
    host: HashMap<(usize, usize), Content>,
}

impl Pool {
    /// Idle slabs go to experts, or else to dense weights.
    fn new(kinds: Vec<PageKind>, experts: bool) -> Self {
        let kv_slabs = (kinds[0].quota + kinds[1].quota).div_ceil(3) + kinds[2].quota.div_ceil(2);
        let slabs = Slabs::new(BASE, SLAB_BYTES, kv_slabs + PROMPT_SLABS, usize::MAX);
        Self {
            pages: Pages::new(&kinds, SEQUENCES),
            cache: ExpertCache::new(LAYERS.into_iter().filter(|_| experts)),
            weights: WeightCache::new(&OPS, BASE..if experts { BASE } else { slabs.top() }),
            kinds,
            kv_slabs,
            slabs,
            lengths: [0; SEQUENCES],
            device: HashMap::new(),
            host: HashMap::new(),
        }
    }

    fn has_experts(&self) -> bool {
        self.cache.slots().next().is_some()
    }

    fn check(&self, lent: Option<Range<u64>>) {
        let mut owned: Vec<_> =
            self.cache.slots().chain(self.weights.filled()).chain(lent).collect();
        for (cache, kind) in self.kinds.iter().enumerate() {
            let mut counts = (0, 0);
            for sequence in 0..SEQUENCES {
                for (index, place) in self.pages.places(cache, sequence, 0) {
                    let content = match place {
                        Place::Device(addr) => {
                            owned.push(addr..addr + kind.page_bytes as u64);
                            counts.0 += 1;
                            self.device[&addr]
                        }
                        Place::Host { slot } => {
                            assert!(slot < kind.host_slots(MAX_PAGES, SEQUENCES), "past the plan");
                            counts.1 += 1;
                            self.host[&(cache, slot)]
                        }
                    };
                    assert_eq!(content, Content::Page { cache, sequence, index });
                }
            }
            assert_eq!(counts, self.pages.counts(cache), "a page leaked");
            assert!(counts.0 <= kind.quota, "past the plan");
        }
        assert!(self.slabs.kv_end() <= BASE + (self.kv_slabs * SLAB_BYTES) as u64, "past the plan");
        owned.retain(|memory| !memory.is_empty());
        owned.sort_by_key(|memory| memory.start);
        assert!(owned.windows(2).all(|pair| pair[0].end <= pair[1].start), "two owners");
        assert!(owned.iter().all(|memory| BASE <= memory.start && memory.end <= self.slabs.top()));
        for (layer, &(experts, _)) in LAYERS.iter().enumerate().filter(|_| self.has_experts()) {
            for expert in 0..experts {
                if let Some(home) = self.cache.slot(layer, expert) {
                    assert_eq!(self.device[&home], Content::Expert { layer, expert });
                    assert!(self.cache.slots().any(|slot| slot.start == home));
                }
            }
        }
    }

    fn resize(&mut self, sequence: usize, length: usize) {
        self.lengths[sequence] = length;
        self.pages.trim(sequence, length, &mut self.slabs);
        self.slabs.end_loan(&mut self.cache);
    }

    fn move_pages(&mut self, growth: &[(usize, usize)]) {
        if self.pages.needs_slab(growth, &self.slabs) {
            self.cache.land();
        }
        let mut moves = Vec::new();
        self.pages.prepare(growth, &mut self.slabs, &mut self.cache, &mut moves).unwrap();
        for Move { cache, addr, slot, to_host } in moves {
            match to_host {
                true => self.host.insert((cache, slot), self.device[&addr]),
                false => self.device.insert(addr, self.host[&(cache, slot)]),
            };
        }
    }

    /// Fills the pages that a sequence starts in a step. All that it writes must be on the device.
    fn write(&mut self, sequence: usize) {
        let length = self.lengths[sequence];
        for cache in 0..self.kinds.len() {
            for (index, place) in self.pages.places(cache, sequence, length / 64) {
                let Place::Device(addr) = place else { panic!("a step writes to the host") };
                if index * 64 >= length {
                    self.device.insert(addr, Content::Page { cache, sequence, index });
                }
            }
        }
    }

    fn step(&mut self, tokens: [usize; SEQUENCES], borrowed_bytes: usize, keep: bool) {
        let mut room = CHUNK.min(CONTEXT - self.lengths.iter().sum::<usize>());
        let mut growth = Vec::new();
        for (sequence, tokens) in tokens.into_iter().enumerate() {
            let tokens = tokens.min(room);
            growth.extend((tokens > 0).then_some((sequence, self.lengths[sequence] + tokens)));
            room -= tokens;
        }
        self.move_pages(&growth);
        growth.iter().for_each(|&(sequence, _)| self.write(sequence));
        if self.slabs.would_evict(borrowed_bytes) {
            self.cache.land();
        }
        let lent = self.slabs.lend(borrowed_bytes, &mut self.cache).unwrap();
        self.slabs.keep_lent(if keep { borrowed_bytes } else { 0 });
        self.weights.confine(self.slabs.kv_end()..lent.start);
        for op in 0..OPS.len() {
            self.weights.claim(op);
        }
        self.check(Some(lent));
        growth.into_iter().for_each(|(sequence, length)| self.resize(sequence, length));
        self.move_pages(&[]);
        for cache in (0..self.kinds.len()).filter(|&cache| self.kinds[cache].leaves) {
            assert!(self.pages.counts(cache).0 <= SEQUENCES, "a full page stayed");
        }
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Step { tokens, borrowed_bytes, keep } => self.step(tokens, borrowed_bytes, keep),
            Event::Route { .. } if !self.has_experts() => {}
            Event::Truncate { sequence, length } => {
                let length = length.min(self.lengths[sequence]);
                self.resize(
                    sequence,
                    if length >= self.pages.earliest(sequence) { length } else { 0 },
                );
            }
            Event::Route { layer, choices } => {
                let mut victims = self.cache.victims(layer, choices.len());
                self.cache.age(1);
                self.cache.request(layer, &choices, 1);
                self.cache.spare_chosen(&mut victims);
                let mut served = Vec::new();
                for expert in choices.into_iter().map(|expert| expert as usize) {
                    if self.cache.slot(layer, expert).is_none()
                        && !self.cache.is_arriving(layer, expert)
                        && let Some(slot) = self.cache.fetch(&mut victims, layer, expert)
                    {
                        self.device.insert(slot, Content::Expert { layer, expert });
                    }
                    served.extend(self.cache.slot(layer, expert).map(|home| (expert, home)));
                }
                assert!(served.iter().all(|&(e, home)| self.cache.slot(layer, e) == Some(home)));
            }
            Event::Admit { bytes } => {
                for (layer, expert, addr) in self.cache.admit(bytes) {
                    let content = Content::Expert { layer, expert };
                    self.device.insert(addr, content);
                }
            }
        }
    }
}

proptest! {
    #[test]
    fn no_byte_has_two_owners_no_page_leaks_and_nothing_passes_the_plan(
        kinds in kinds(),
        experts: bool,
        events in prop::collection::vec(event(), 1..60),
    ) {
        let mut pool = Pool::new(kinds, experts);
        pool.resize(0, 0);
        for event in events {
            pool.apply(event);
            pool.check(None);
        }
        pool.slabs.keep_lent(0);
        (0..SEQUENCES).for_each(|sequence| pool.resize(sequence, 0));
        prop_assert!(!pool.pages.any_on_host());
        prop_assert_eq!(pool.slabs.usage().0, 0);
        // The largest pools have more than a slot for every expert.
        let cache_bytes = (pool.kv_slabs + PROMPT_SLABS).min(20) * SLAB_BYTES;
        prop_assert_eq!(pool.slabs.usage().1, if experts { cache_bytes } else { 0 });
    }

    #[test]
    fn an_item_waits_for_every_earlier_one_in_its_memory(
        sizes in prop::collection::vec(1..=100usize, 1..40),
        ring_bytes in 100..300u64,
    ) {
        let (mut ring, mut holders) = (Ring::new(0..ring_bytes), vec![None; ring_bytes as usize]);
        for (item, bytes) in sizes.into_iter().enumerate() {
            let (addr, after) = ring.place(item, bytes);
            let memory = &mut holders[addr as usize..][..bytes];
            prop_assert_eq!(memory.iter().max(), Some(&after));
            memory.fill(Some(item));
        }
    }
}
