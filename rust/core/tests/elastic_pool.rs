//! Random growth, lending, eviction and release, on a pool that is just large enough for its plan.

use std::collections::HashMap;
use std::ops::Range;

use orlop_core::memory::cache::ExpertCache;
use orlop_core::memory::pages::{PageKind, Pages};
use orlop_core::memory::slabs::Slabs;
use proptest::prelude::*;

const BASE: u64 = 1 << 20;
const SLAB_BYTES: usize = 1000;
const CONTEXT: usize = 640;
const SEQUENCES: usize = 3;
const PROMPT_SLABS: usize = 4;
const KINDS: [PageKind; 3] = [
    PageKind { page_bytes: 300, window: 0 },
    PageKind { page_bytes: 300, window: 100 },
    PageKind { page_bytes: 450, window: 0 },
];
/// Each cache can hold 12 pages: 24 at three to a slab, and 12 at two.
const SLABS: usize = 8 + 6 + PROMPT_SLABS;
const LAYERS: [(usize, usize); 3] = [(24, 240), (24, 330), (24, 240)];

#[derive(Clone, Debug)]
enum Event {
    Append { sequence: usize, tokens: usize, borrowed_bytes: usize },
    Truncate { sequence: usize, length: usize },
    Route { layer: usize, choices: Vec<u32> },
    Admit { bytes: usize },
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        (0..SEQUENCES, 1..200usize, 0..=PROMPT_SLABS * SLAB_BYTES).prop_map(
            |(sequence, tokens, borrowed_bytes)| Event::Append { sequence, tokens, borrowed_bytes }
        ),
        (0..SEQUENCES, 0..300usize)
            .prop_map(|(sequence, length)| Event::Truncate { sequence, length }),
        (0..LAYERS.len(), prop::collection::vec(0..24u32, 1..12))
            .prop_map(|(layer, choices)| Event::Route { layer, choices }),
        (0..5000usize).prop_map(|bytes| Event::Admit { bytes }),
    ]
}

struct Pool {
    slabs: Slabs,
    pages: Pages,
    cache: ExpertCache,
    lengths: [usize; SEQUENCES],
    /// The expert last copied to each address.
    contents: HashMap<u64, (usize, usize)>,
}

impl Pool {
    fn check(&self, lent: Option<Range<u64>>) {
        let mut owned: Vec<_> = self.pages.in_use().chain(self.cache.slots()).chain(lent).collect();
        owned.retain(|memory| !memory.is_empty());
        owned.sort_by_key(|memory| memory.start);
        assert!(owned.windows(2).all(|pair| pair[0].end <= pair[1].start), "two owners");
        assert!(owned.iter().all(|memory| BASE <= memory.start && memory.end <= self.slabs.top()));
        for (layer, &(experts, _)) in LAYERS.iter().enumerate() {
            for expert in 0..experts {
                if let Some(home) = self.cache.home(layer, expert) {
                    assert_eq!(self.contents[&home], (layer, expert));
                    assert!(self.cache.slots().any(|slot| slot.start == home));
                }
            }
        }
    }

    fn resize(&mut self, sequence: usize, length: usize) {
        self.lengths[sequence] = length;
        self.pages.trim(sequence, length, &mut self.slabs);
        self.slabs.settle(&mut self.cache);
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Append { sequence, tokens, borrowed_bytes } => {
                let room = CONTEXT - self.lengths.iter().sum::<usize>();
                let length = self.lengths[sequence] + tokens.min(room);
                if self.pages.needs_slab(sequence, length, &self.slabs) {
                    self.cache.land();
                }
                self.pages.grow(sequence, length, &mut self.slabs, &mut self.cache).unwrap();
                self.cache.land();
                let lent = self.slabs.lend(borrowed_bytes, &mut self.cache).unwrap();
                self.check(Some(lent));
                self.resize(sequence, length);
            }
            Event::Truncate { sequence, length } => {
                let length = length.min(self.lengths[sequence]);
                self.resize(
                    sequence,
                    if self.pages.reaches(sequence, length) { length } else { 0 },
                );
            }
            Event::Route { layer, choices } => {
                let mut victims = self.cache.victims(layer, choices.len());
                self.cache.age(1);
                self.cache.request(layer, &choices, 1);
                self.cache.spare_chosen(&mut victims);
                let mut served = Vec::new();
                for expert in choices.into_iter().map(|expert| expert as usize) {
                    if self.cache.home(layer, expert).is_none()
                        && !self.cache.is_arriving(layer, expert)
                        && let Some(slot) = self.cache.fetch(&mut victims, layer, expert)
                    {
                        self.contents.insert(slot, (layer, expert));
                    }
                    served.extend(self.cache.home(layer, expert).map(|home| (expert, home)));
                }
                assert!(served.iter().all(|&(e, home)| self.cache.home(layer, e) == Some(home)));
            }
            Event::Admit { bytes } => {
                for copy in self.cache.admit(bytes) {
                    self.contents.insert(copy.addr, (copy.layer, copy.expert));
                }
            }
        }
    }
}

proptest! {
    #[test]
    fn no_byte_has_two_owners_and_no_page_leaks(events in prop::collection::vec(event(), 1..60)) {
        let mut pool = Pool {
            slabs: Slabs::new(BASE, SLAB_BYTES, SLABS, SLABS),
            pages: Pages::new(KINDS.to_vec(), SEQUENCES, CONTEXT),
            cache: ExpertCache::new(LAYERS),
            lengths: [0; SEQUENCES],
            contents: HashMap::new(),
        };
        pool.resize(0, 0);
        for event in events {
            pool.apply(event);
            pool.check(None);
        }
        (0..SEQUENCES).for_each(|sequence| pool.resize(sequence, 0));
        prop_assert_eq!(pool.slabs.usage(), (0, SLABS * SLAB_BYTES));
    }
}
