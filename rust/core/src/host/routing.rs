//! Decides the road that everything on the host takes in one step: a perch, a ring, or the CPU.

use super::Stored;
use super::balance::{Balance, cpu_passes};
use super::feed::{Feed, Item, Run, Runs};
use super::kv::{HostKv, PageTable};
use crate::experts::clerk::Clerk;
use crate::kernels::attention::OldestPages;
use crate::kernels::{Addr, Span};
use crate::layout::{HostOp, Layout, RingSizes, Stream};
use crate::lowering::{ALIGNMENT, Route, Routes};
use crate::memory::pages::{Pages, Place};
use crate::memory::perches::Perches;
use crate::memory::ring::Ring;

/// With more rows than this, sparse attention may well pick most blocks, and some many times.
const MOST_ROWS_READING_IN_PLACE: usize = 16;

/// One of a step's pages that is on the host.
#[derive(Clone, Copy)]
struct HostPage {
    span: usize,
    index: usize,
    slot: usize,
    stored: Stored,
}

/// What a step has to fetch of each cache.
pub struct HostPages(Vec<Vec<HostPage>>);

impl HostPages {
    /// Those that the device reads where they are go straight into the table.
    pub fn find(
        layout: &Layout,
        pages: &Pages,
        kv: &HostKv,
        spans: &[Span],
        table: &mut PageTable,
    ) -> Self {
        let few_rows = spans.iter().map(|s| s.rows).sum::<usize>() <= MOST_ROWS_READING_IN_PLACE;
        let mut found = vec![Vec::new(); layout.caches.len()];
        for (cache, found) in found.iter_mut().enumerate().filter(|(c, _)| pages.counts(*c).1 > 0) {
            let in_place = few_rows && layout.caches[cache].sparse;
            for (span, &Span { sequence, .. }) in spans.iter().enumerate() {
                for (index, place) in pages.places(cache, sequence, 0) {
                    let Place::Host { slot } = place else { continue };
                    let stored = kv.page(cache, slot);
                    match stored.mapped.filter(|_| in_place) {
                        Some(mapped) => table.set(sequence, index, cache, mapped),
                        None => found.push(HostPage { span, index, slot, stored }),
                    }
                }
            }
            found.sort_by_key(|page: &HostPage| page.slot);
        }
        Self(found)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Vec::is_empty)
    }

    /// A page that several spans share is fetched once.
    pub fn count(&self, cache: usize) -> usize {
        self.0[cache].chunk_by(|a, b| a.slot == b.slot).count()
    }
}

/// The outcome.
#[derive(Default)]
pub struct Itinerary {
    pub routes: Routes,
    pub feed: Feed,
    pub cpu_bytes: usize,
}

/// All that routing reads and changes.
pub struct Router<'a> {
    pub layout: &'a Layout,
    pub spans: &'a [Span],
    /// None if the CPU takes no share in this step.
    pub balance: Option<&'a Balance>,
    pub kv: &'a HostKv,
    pub table: &'a mut PageTable,
    /// Of each of the layout's `host_ops`.
    pub blobs: &'a [Stored],
    pub perches: &'a mut Perches,
    /// If the step streams its experts: the clerk, and the staged tables of their addresses.
    pub experts: Option<(&'a Clerk, &'a mut [Addr])>,
    pub itinerary: Itinerary,
}

impl Router<'_> {
    /// The rings end at `top`.
    pub fn route(mut self, mut pages: HostPages, rings: RingSizes, mut top: Addr) -> Itinerary {
        let [mut dense, mut kv, mut shared_kv, mut experts] = rings.parts().map(|bytes| {
            top -= bytes as u64;
            Ring::new(top..top + bytes as u64)
        });
        let mut owed_bytes = 0.0;
        for &(op, stream) in &self.layout.streams {
            let route = match stream {
                Stream::Dense(index) => self.dense(index, &mut dense, &mut owed_bytes),
                Stream::Experts(layer) => self.experts(layer, &mut experts),
                Stream::Pages(cache) => {
                    let shared = self.layout.caches[cache].readers > 1;
                    let ring = if shared { &mut shared_kv } else { &mut kv };
                    self.pages(cache, std::mem::take(&mut pages.0[cache]), ring)
                }
            };
            self.itinerary.routes.extend(route.map(|route| (op, route)));
        }
        self.itinerary
    }

    fn next_item(&self) -> usize {
        self.itinerary.feed.items.len()
    }

    fn push(&mut self, runs: Runs, after: Option<usize>) -> Option<usize> {
        self.itinerary.feed.items.push(Item { runs, after });
        Some(self.next_item() - 1)
    }

    /// The CPU takes whole operations, each time that it is owed half of one.
    fn dense(&mut self, index: usize, ring: &mut Ring, owed_bytes: &mut f64) -> Option<Route> {
        let (op @ &HostOp { bytes, .. }, blob) = (&self.layout.host_ops[index], self.blobs[index]);
        let (device, after) = match self.perches.claim(index) {
            Some((addr, false)) => return Some(op.route(addr)),
            Some((addr, true)) => (addr, None),
            None => {
                let balance = self.balance.filter(|_| op.cpu_can_help);
                let share = balance.map(|balance| balance.cpu_share(blob.mapped.is_some()));
                *owed_bytes += share.unwrap_or(0.0) * bytes as f64;
                if share.is_some() && *owed_bytes >= bytes as f64 / 2.0 {
                    *owed_bytes -= bytes as f64;
                    self.itinerary.cpu_bytes += bytes;
                    return Some(Route { on_cpu: true, ..op.route(blob.host) });
                }
                ring.place(self.next_item(), bytes)
            }
        };
        let item = self.push(Runs(vec![Run { device, host: blob.host, bytes }]), after);
        Some(Route { item, ..op.route(device) })
    }

    fn experts(&mut self, index: usize, ring: &mut Ring) -> Option<Route> {
        let item = self.next_item();
        let (clerk, tables) = self.experts.as_mut()?;
        let (layer, entries) = (&clerk.layers[index], self.layout.expert_table_entries);
        // Places of one size never overlap the one before, so a whole layer is always on its way.
        let (buffer, after) = ring.place(item, self.layout.largest_cached_layer_bytes());
        let (table, mut runs) = (&mut tables[index * entries..], Runs::default());
        for (expert, entry) in table[..layer.spec.usage.experts].iter_mut().enumerate() {
            let (device, host) = (buffer + layer.offset(expert), layer.host + layer.offset(expert));
            *entry = clerk.cache.home(index, expert).unwrap_or_else(|| {
                runs.push(Run { device, host, bytes: layer.spec.blob_bytes }, false);
                device
            });
        }
        Some(Route { item: self.push(runs, after), ..Route::default() })
    }

    fn pages(&mut self, cache: usize, mut pages: Vec<HostPage>, ring: &mut Ring) -> Option<Route> {
        let mut route = Route::default();
        let page_bytes = self.layout.caches[cache].kind.page_bytes;
        if let Some(balance) = self.balance.filter(|_| self.layout.caches[cache].cpu_can_help) {
            let before = pages.len();
            pages.sort_by_key(|page| (page.span, page.index));
            route.oldest = self.take_oldest(&mut pages, balance);
            self.itinerary.cpu_bytes += (before - pages.len()) * page_bytes;
        }
        if pages.is_empty() {
            return (!route.oldest.is_empty()).then_some(route);
        }
        pages.sort_by_key(|page| page.slot);
        let distinct = pages.chunk_by(|a, b| a.slot == b.slot);
        let bytes = (distinct.clone().count() * page_bytes).next_multiple_of(ALIGNMENT);
        let ((start, after), mut runs) = (ring.place(self.next_item(), bytes), Runs::default());
        for (sharers, addr) in distinct.zip((start..).step_by(page_bytes)) {
            self.kv.copy(cache, sharers[0].slot, addr, &mut runs);
            for page in sharers {
                self.table.set(self.spans[page.span].sequence, page.index, cache, addr);
            }
        }
        Some(Route { item: self.push(runs, after), ..route })
    }

    /// Takes the CPU's share out of `pages`, which are in order of span and index.
    fn take_oldest(&self, pages: &mut Vec<HostPage>, balance: &Balance) -> Vec<OldestPages> {
        let mut shares = vec![0.0; self.spans.len()];
        for page in pages.iter() {
            // The CPU reads a page again for each row, which costs more than a matrix's extra rows.
            let rows = self.spans[page.span].rows;
            let share = balance.cpu_share(page.stored.mapped.is_some());
            shares[page.span] += share / (share + (1.0 - share) * rows as f64 / cpu_passes(rows));
        }
        let empty = |span: &Span| OldestPages { position: span.first_position, pages: Vec::new() };
        let (mut rows, before): (Vec<_>, _) = (self.spans.iter().map(empty).collect(), pages.len());
        pages.retain(|page| {
            let taken = &mut rows[page.span].pages;
            let takes = page.index == taken.len() && taken.len() as f64 + 0.5 <= shares[page.span];
            taken.extend(takes.then_some(page.stored.host));
            !takes
        });
        let each_row = |(first, span): (OldestPages, &Span)| {
            let positions = first.position..first.position + span.rows;
            positions.map(move |position| OldestPages { position, pages: first.pages.clone() })
        };
        let taken = rows.into_iter().zip(self.spans).filter(|_| pages.len() < before);
        taken.flat_map(each_row).collect()
    }
}
