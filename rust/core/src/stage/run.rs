//! One step of a stage: find its memory, start its copies, launch it, and wait.
//!
//! Both lanes are idle when a step starts, but for experts on their way to slots of the cache.

use std::time::Instant;

use super::attempt::Open;
use super::{Stage, Step};
use crate::device::Lane;
use crate::experts::REMEMBERED_ROWS;
use crate::experts::clerk::Traffic;
use crate::host::balance::Balance;
use crate::host::feed::Feed;
use crate::host::routing::{HostPages, Itinerary, Router};
use crate::host::{PinBudget, errands};
use crate::kernels::{Addr, Span, slice, slice_mut};
use crate::layout::RingSizes;
use crate::lowering::{Action, Routes};
use crate::memory::pages::Growth;
use crate::step::{Lowered, Shape};
use crate::{Error, Result};

/// The share of the link's idle time that background copies may take.
const BACKGROUND_SHARE: f64 = 0.5;

impl Stage {
    /// Runs a step whose input is in [`Self::residual`]. After an error, call [`Self::reset`].
    pub fn run(&mut self, step: &Step, pin_budget: &PinBudget) -> Result<Traffic> {
        let (start, rows, decode) = (Instant::now(), step.shape.rows, step.shape.spans.is_empty());
        let streamed = self.layout.can_stream && rows > self.rows_on_demand;
        let shape = Shape { streamed, ..step.shape.clone() };
        self.collected = Vec::new();
        self.stage_batch(step);
        self.attempts.count_step(shape.tentative);
        self.move_pages(&Vec::from_iter(step.spans.iter().map(growth)), pin_budget)?;
        step.spans.iter().for_each(|span| self.table.enter(&self.pages, span));
        let pages =
            HostPages::find(&self.layout, &self.pages, &self.kv, &step.spans, &mut self.table);

        // The rings are at the very top. Below are an attempt's journal and any working memory.
        let rings = self.layout.rings(|cache| pages.count(cache), streamed);
        let room = Some(self.attempts.room).filter(|_| shape.tentative).unwrap_or_default();
        let below_rings = self.slabs.top() - (rings.bytes() + room.journal_bytes) as u64;
        let top = if decode { self.decode_top() } else { below_rings };
        // Routes change no size, and a step that has none need not be lowered again.
        let replies = shape.replies();
        let unrouted = (!replies).then(|| self.lower(&shape, top, &Routes::new())).transpose()?;
        let frame_bytes = unrouted.as_ref().map_or(room.bytes, |lowered| lowered.frame_bytes);
        let lent = self.borrow(rings.bytes() + frame_bytes)?;
        self.slabs.keep_lent(if replies { rings.bytes() + self.attempts.kept_bytes() } else { 0 });
        self.perches.confine(self.slabs.kv_end()..lent);
        let Itinerary { routes, mut feed, cpu_bytes } = self.route(step, pages, rings, streamed)?;
        feed.advance(self.device.as_mut())?;

        let mut traffic = Traffic { link_bytes: feed.bytes(), cpu_bytes, ..Traffic::default() };
        let from_host = !feed.items.is_empty() || cpu_bytes > 0;
        let lowered = match unrouted.filter(|_| routes.is_empty()) {
            None if step.replay && decode && !from_host => None,
            None => Some(self.lower(&shape, top, &routes)?),
            lowered => lowered,
        };
        let on_demand = !self.layout.cached.is_empty() && !streamed;
        let (threads, tray) = (self.threads.clone(), self.tray().host);
        let errands = lowered.as_ref().map_or(&[][..], |lowered| &lowered.errands);
        let launch = || {
            if on_demand {
                self.office.begin(rows);
            }
            match &lowered {
                None => self.device.replay(rows - 1)?,
                Some(lowered) => self.launch(lowered, &mut feed)?,
            }
            if on_demand {
                traffic += self.office.end(self.device.as_mut())?;
            }
            // Only the output layer is left to run by now, so this costs the step no time.
            if on_demand && replies && step.replay && self.layout.settings.cpu_takes_misses() {
                let capacity = start.elapsed().as_secs_f64() * self.layout.spec.link_gbs * 1e9;
                let budget = (capacity - traffic.link_bytes as f64) * BACKGROUND_SHARE;
                traffic.link_bytes += self.office.admit(self.device.as_mut(), budget as usize)?;
            }
            self.device.finish(Lane::Compute)
        };
        // SAFETY: the step was lowered for this tray, and none of its kernels has been launched.
        unsafe { errands::serve(errands, tray, &threads, launch)? };
        if self.office.clerk().device_gave_up() {
            return Err(Error::Stalled);
        }

        match replies && from_host && step.replay {
            true => self.balances[balance_of(&shape)].observe(rows, start.elapsed().as_secs_f64()),
            false => self.balances.iter_mut().for_each(Balance::interrupt),
        }
        self.residual_rows = rows * usize::from(self.layout.stages_residual());
        self.staged_logits =
            lowered.as_ref().map_or(rows * self.layout.has_head() as usize, |l| l.staged_logits);
        if streamed {
            self.remember_choices(rows);
        }
        match lowered.filter(|_| shape.tentative) {
            Some(Lowered { batch, context, commits, .. }) => {
                self.attempts.open = Some(Open { batch, context, commits, lent });
            }
            None => self.end_step(&step.spans, lent, pin_budget)?,
        }
        Ok(traffic)
    }

    /// Ends the loan that starts at `lent`, and gives the sequences their new lengths.
    pub(super) fn end_step(
        &mut self,
        spans: &[Span],
        lent: Addr,
        pin_budget: &PinBudget,
    ) -> Result<()> {
        self.device.discard(lent..self.slabs.top());
        spans.iter().map(growth).for_each(|(sequence, length)| self.trim(sequence, length));
        if self.layout.caches.iter().any(|cache| cache.kind.leaves) {
            self.move_pages(&[], pin_budget)?;
            self.slabs.settle(&mut self.office.clerk().cache);
        }
        Ok(())
    }

    fn stage_batch(&mut self, step: &Step) {
        let rows = step.shape.rows;
        // SAFETY: the device is idle between steps, and the layout has room for a chunk.
        let batch = unsafe { slice_mut::<u32>(self.staged(self.layout.staging.batch), 2 * rows) };
        for span in &step.spans {
            for index in 0..span.rows {
                batch[span.first_row + index] = (span.first_position + index) as u32;
                batch[rows + span.first_row + index] = span.sequence as u32;
            }
        }
    }

    fn move_pages(&mut self, growth: &[Growth], pin_budget: &PinBudget) -> Result<()> {
        let (device, mut moves) = (self.device.as_mut(), Vec::new());
        if self.pages.needs_slab(growth, &self.slabs) {
            self.office.land(device)?;
        }
        let placed =
            self.pages.prepare(growth, &mut self.slabs, &mut self.office.clerk().cache, &mut moves);
        if !moves.is_empty() {
            self.table.pages_moved();
            self.kv.make(&moves, device, pin_budget, &self.threads)?;
        }
        placed.ok_or_else(outgrown)
    }

    /// Takes the top of the pool from the cache, and returns where the loan starts.
    fn borrow(&mut self, bytes: usize) -> Result<Addr> {
        if self.slabs.would_evict(bytes) {
            self.office.land(self.device.as_mut())?;
        }
        let lent = self.slabs.lend(bytes, &mut self.office.clerk().cache).ok_or_else(outgrown)?;
        self.device.discard(lent.clone());
        Ok(lent.start)
    }

    /// Queues the tables that say where the step finds its pages and experts. They go ahead of the
    /// feed, which would hold them up on the link.
    fn route(
        &mut self,
        step: &Step,
        pages: HostPages,
        rings: RingSizes,
        streamed: bool,
    ) -> Result<Itinerary> {
        let (layout, staged) = (&self.layout, self.staged(self.layout.staging.expert_tables));
        let mut itinerary = Itinerary::default();
        let entries = layout.cached.len() * layout.expert_table_entries;
        if streamed {
            self.office.land(self.device.as_mut())?;
        }
        if streamed || !pages.is_empty() || !layout.host_ops.is_empty() {
            let shares = step.shape.replies() && layout.cpu_runs_errands();
            let clerk = self.office.clerk();
            let router = Router {
                layout,
                spans: &step.spans,
                balance: shares.then(|| &self.balances[balance_of(&step.shape)]),
                kv: &self.kv,
                table: &mut self.table,
                blobs: &self.blobs,
                perches: &mut self.perches,
                // SAFETY: the layout has room for the tables, and their last upload has finished.
                experts: streamed.then(|| (&*clerk, unsafe { slice_mut(staged, entries) })),
                itinerary,
            };
            itinerary = router.route(pages, rings, self.slabs.top());
        }
        self.table.upload(self.device.as_mut())?;
        if streamed {
            let tables = self.device.pool() + layout.expert_tables;
            self.device.upload(Lane::Compute, tables, staged, entries * 8)?;
        }
        Ok(itinerary)
    }

    fn launch(&mut self, lowered: &Lowered, feed: &mut Feed) -> Result<()> {
        for action in &lowered.actions {
            let device = self.device.as_mut();
            match *action {
                Action::Run(ref kernel) => device.run(kernel, lowered.context)?,
                Action::Await { item } => feed.await_item(item, device)?,
                Action::Release { item } => feed.release(item, device)?,
                Action::CollectLogits { rows } => {
                    device.finish(Lane::Compute)?;
                    let mut collected = std::mem::take(&mut self.collected);
                    collected.extend_from_slice(self.staged_logits(rows));
                    self.collected = collected;
                }
            }
        }
        Ok(())
    }

    fn remember_choices(&mut self, rows: usize) {
        let (staging, cache) = (self.layout.staging, &mut self.office.clerk().cache);
        cache.age(rows.min(REMEMBERED_ROWS));
        for (index, layer) in self.layout.cached.iter().enumerate() {
            let addr = self.staged(staging.choices + index as u64 * staging.choices_stride);
            // SAFETY: the step has finished, and wrote this many choices there.
            let choices = unsafe { slice(addr, rows.min(REMEMBERED_ROWS) * layer.usage.used) };
            cache.request(index, choices, layer.usage.used);
        }
    }
}

fn growth(span: &Span) -> Growth {
    (span.sequence, span.first_position + span.rows)
}

fn balance_of(shape: &Shape) -> usize {
    if shape.tentative { shape.rows } else { 0 }
}

pub fn outgrown() -> Error {
    Error::Device("a step outgrew its plan; please report this, and try a smaller -ub".into())
}
