//! Sharing, saving and restoring sequences. `orlop/_core.pyi` describes each call.
//!
//! Saved bytes follow the program's order of caches and states, so placement has no say in them.
//! The *pages* are `[page][unwindowed cache]`, and so begin with those of any shorter length. The
//! *state* is `[windowed cache][page]` and then each recurrent state, and serves one length only.

use orlop_cpu::{PAGE_TOKENS, Pool};

use super::Runtime;
use crate::Result;
use crate::base::{ensure, lock, slice_mut};
use crate::exec::copy::BatchedCopy;
use crate::exec::stage::Stage;
use crate::memory::pages::{PageKind, Sources};
use crate::memory::saved::{Pin, Saved, SavedPool};
use crate::offload::store::Location;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Save,
    Restore,
}

/// Bytes of a stage, and where they belong in a [`Saved`].
struct Run {
    start: Location,
    offset: usize,
    bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Pages,
    State,
}

/// Where each cache and state begins in a part's bytes.
struct Offsets {
    caches: Vec<usize>,
    states: Vec<usize>,
    /// The unwindowed caches' bytes for one page.
    page_stride: usize,
    state_bytes: usize,
}

impl Runtime {
    /// Of every stage, in the program's order.
    fn kinds(&self) -> impl Iterator<Item = PageKind> {
        self.pipeline.program.caches.iter().map(|cache| PageKind {
            page_bytes: cache.page_bytes(&self.pipeline.settings),
            window: cache.window,
            quota: usize::MAX,
            leaves: false,
        })
    }

    fn offsets(&self, length: usize) -> Offsets {
        let take = |total: &mut usize, bytes| std::mem::replace(total, *total + bytes);
        let (mut page_stride, mut state_bytes) = (0, 0);
        let place = |kind: PageKind| match kind.window {
            0 => take(&mut page_stride, kind.page_bytes),
            _ => take(&mut state_bytes, kind.needed(length).len() * kind.page_bytes),
        };
        let caches = self.kinds().map(place).collect();
        let states = self.pipeline.program.states.iter();
        let states = states.map(|floats| take(&mut state_bytes, floats * 4)).collect();
        Offsets { caches, states, page_stride, state_bytes }
    }

    /// The sizes of a sequence's pages and of its state.
    pub fn saved_bytes(&self, length: usize) -> (usize, usize) {
        let offsets = self.offsets(length);
        (length.div_ceil(PAGE_TOKENS) * offsets.page_stride, offsets.state_bytes)
    }

    fn runs(&self, stage: &Stage, sequence: usize, part: Part) -> Vec<Run> {
        let (offsets, mut runs) = (self.offsets(self.tokens[sequence].len()), Vec::new());
        for (index, cache) in stage.layout.blocks.caches.iter().enumerate() {
            let (bytes, windowed) = (cache.kind.page_bytes, cache.kind.window > 0);
            if windowed == (part == Part::State) {
                let stride = if windowed { bytes } else { offsets.page_stride };
                let (store, offsets) =
                    (stage.store(), (offsets.caches[cache.id]..).step_by(stride));
                runs.extend(
                    store.pages(index, sequence).zip(offsets).map(|((_, start), offset)| Run {
                        start,
                        offset,
                        bytes,
                    }),
                );
            }
        }
        if part == Part::State {
            for (id, start, bytes) in stage.states(sequence) {
                runs.push(Run { start, offset: offsets.states[id], bytes });
            }
        }
        runs
    }

    /// Moves a part, except for its first `skipped_bytes`.
    fn transfer(
        &mut self,
        sequence: usize,
        (part, saved): (Part, &Saved),
        skipped_bytes: usize,
        direction: Direction,
    ) -> Result<()> {
        let pinner = self.pinner();
        for index in 0..self.pipeline.stages.len() {
            let runs = self.runs(&self.pipeline.stages[index], sequence, part);
            let mut copies = BatchedCopy::new(&mut self.pipeline.stages[index])?;
            for run in runs {
                let range = run.offset.max(skipped_bytes)..run.offset + run.bytes;
                for (offset, mut stored, bytes) in saved.pieces(range) {
                    // Pinned memory serves every device, but another's address is sure only if it
                    // is the host's too.
                    let host = stored.host;
                    stored.mapped.take_if(|mapped| pinner != Some(index) && *mapped != host);
                    let (inner, outer) =
                        (run.start.skip(offset - run.offset), Location::Host(stored));
                    match direction {
                        Direction::Save => copies.copy(outer, inner, bytes)?,
                        Direction::Restore => copies.copy(inner, outer, bytes)?,
                    }
                }
            }
            copies.flush()?;
        }
        Ok(())
    }

    fn pinner(&self) -> Option<usize> {
        self.pipeline.stages.iter().position(|stage| !stage.layout.spec.on_cpu())
    }

    fn with_store<T>(&mut self, work: impl FnOnce(&mut SavedPool, &mut Pool, Pin) -> T) -> T {
        // KV on the host is read at every step, so it has the first claim on what can be pinned.
        let reserved_bytes =
            self.pipeline.stages.iter().map(|s| s.layout.sizes.host_kv_bytes).sum();
        let pinner = self.pinner();
        work(&mut self.saved, &mut lock(&self.pipeline.threads), &mut |host, bytes| {
            let mappable =
                self.pipeline.stages.iter().all(|stage| stage.can_map(reserved_bytes + bytes));
            let stage = &mut self.pipeline.stages[pinner.filter(|_| mappable)?];
            stage.pin(host, bytes, reserved_bytes)
        })
    }

    pub fn open_store(&mut self, budget_bytes: usize) -> Result<()> {
        ensure!(self.saved.is_unused(), Usage, "the store is already in use");
        let (pages, state) = self.saved_bytes(self.pipeline.settings.context);
        self.saved = SavedPool::new(budget_bytes, pages + state);
        Ok(())
    }

    pub fn prepare_store(&mut self, free_bytes: usize) -> bool {
        self.with_store(|store, threads, pin| {
            store.free_bytes() < free_bytes && store.grow(threads, pin)
        })
    }

    pub fn stored_bytes(&self) -> usize {
        self.saved.used_bytes()
    }

    fn save(
        &mut self,
        sequence: usize,
        (part, bytes): (Part, usize),
        base: Option<(&Saved, usize)>,
        loose: bool,
    ) -> Result<Option<Saved>> {
        self.check_committed()?;
        let room = match loose {
            true => Some((Saved::loose(bytes)?, 0)),
            false => {
                self.with_store(|store, threads, pin| store.allocate(bytes, base, threads, pin))
            }
        };
        let Some((saved, shared_bytes)) = room else { return Ok(None) };
        self.transfer(sequence, (part, &saved), shared_bytes, Direction::Save)?;
        Ok(Some(saved))
    }

    /// `base` is earlier saved pages, with the number of tokens that they have in common.
    pub fn save_pages(
        &mut self,
        sequence: usize,
        base: Option<(&Saved, usize)>,
        loose: bool,
    ) -> Result<Option<Saved>> {
        let bytes = self.saved_bytes(self.length(sequence)?).0;
        let whole = |tokens: usize| self.saved_bytes(tokens / PAGE_TOKENS * PAGE_TOKENS).0;
        let base =
            base.map(|(saved, tokens)| (saved, whole(tokens.min(self.pipeline.settings.context))));
        self.save(sequence, (Part::Pages, bytes), base, loose)
    }

    pub fn save_state(&mut self, sequence: usize, loose: bool) -> Result<Option<Saved>> {
        let bytes = self.saved_bytes(self.length(sequence)?).1;
        self.save(sequence, (Part::State, bytes), None, loose)
    }

    pub fn adopt(&mut self, saved: &Saved) -> Result<Option<Saved>> {
        let room = self
            .with_store(|store, threads, pin| store.allocate(saved.bytes(), None, threads, pin));
        let Some((copy, _)) = room else { return Ok(None) };
        for (offset, place, bytes) in copy.pieces(0..copy.bytes()) {
            // SAFETY: the blocks were free until now, so nothing else refers to them.
            saved.read(offset, unsafe { slice_mut(place.host, bytes) })?;
        }
        Ok(Some(copy))
    }

    pub fn earliest(&self, sequence: usize) -> Result<usize> {
        let length = self.length(sequence)?;
        let windows = self
            .pipeline
            .stages
            .iter()
            .map(|stage| stage.store().pages.earliest(sequence))
            .max()
            .unwrap_or(0);
        Ok(if self.pipeline.program.states.is_empty() { windows } else { length })
    }

    /// Pages inside a window are each sequence's own, so their tokens count for each.
    pub fn shareable_tokens(&self, length: usize) -> usize {
        let windows = self.kinds().filter(|kind| kind.window > 0);
        let first = windows.map(|kind| kind.needed(length).start).min();
        first.unwrap_or(length / PAGE_TOKENS) * PAGE_TOKENS
    }

    pub fn used_tokens(&self, sequences: &[usize]) -> Result<usize> {
        sequences.iter().try_for_each(|&sequence| self.length(sequence).map(drop))?;
        Ok(self.prefixes.used(sequences, |sequence| self.tokens[sequence].len()))
    }

    /// Refuses unless the pool has room for `tokens` besides all sequences but `replaced`.
    pub(super) fn check_room(&self, tokens: usize, replaced: Option<usize>) -> Result<()> {
        let context = self.pipeline.settings.context;
        if self.tokens.iter().map(Vec::len).sum::<usize>() + tokens <= context {
            return Ok(());
        }
        let others: Vec<_> = (0..self.tokens.len()).filter(|&s| Some(s) != replaced).collect();
        let total = self.used_tokens(&others)? + tokens;
        ensure!(
            total <= context,
            Context,
            "{total} tokens do not fit the context of {context}"; "load the model with a larger one"
        );
        Ok(())
    }

    pub(super) fn forget(&mut self, sequence: usize) {
        self.tokens[sequence].clear();
        self.prefixes.branch(sequence, sequence, 0);
        self.pipeline.stages.iter().for_each(|stage| stage.trim(sequence, 0));
    }

    pub fn share(
        &mut self,
        source: usize,
        target: usize,
        length: usize,
        state: Option<&Saved>,
    ) -> Result<()> {
        self.check_committed().and(self.length(target))?;
        let least = if state.is_some() { 0 } else { self.earliest(source)? };
        ensure!(
            (least.max(1)..=self.length(source)?).contains(&length),
            Usage,
            "sequence {source} has no state at {length} tokens"
        );
        ensure!(
            state.is_none_or(|state| state.bytes() == self.saved_bytes(length).1),
            Usage,
            "the saved state is not that of {length} tokens"
        );
        let mut shared = self.shareable_tokens(length);
        if source == target {
            shared = shared.min(self.prefixes.shared(source, 0..self.tokens.len()));
        }
        self.check_room(length - shared, Some(target))?;
        self.tokens[target] = self.tokens[source][..length].to_vec();
        self.prefixes.branch(source, target, shared);
        let sources = Sources { pages: Some(source), windows: state.is_none().then_some(source) };
        self.rebuild(target, sources, state.map(|state| (Part::State, state)))
    }

    pub fn restore(
        &mut self,
        sequence: usize,
        tokens: Vec<u32>,
        pages: &Saved,
        state: Option<&Saved>,
    ) -> Result<()> {
        self.check_committed().and(self.length(sequence))?;
        let (pages_bytes, state_bytes) = self.saved_bytes(tokens.len());
        ensure!(
            !tokens.is_empty()
                && tokens.iter().all(|&token| (token as usize) < self.pipeline.program.token_ids())
                && pages.bytes() >= pages_bytes
                && state.map_or(0, Saved::bytes) == state_bytes,
            Usage,
            "the saved bytes are not those of these {} tokens",
            tokens.len()
        );
        self.check_room(tokens.len(), Some(sequence))?;
        self.tokens[sequence] = tokens;
        self.prefixes.branch(sequence, sequence, 0);
        let parts = [(Part::Pages, pages)].into_iter().chain(state.map(|s| (Part::State, s)));
        self.rebuild(sequence, Sources::default(), parts)
    }

    /// Makes the stages hold what the sequence's tokens say. A failure leaves it empty.
    fn rebuild<'a>(
        &mut self,
        sequence: usize,
        sources: Sources,
        parts: impl IntoIterator<Item = (Part, &'a Saved)>,
    ) -> Result<()> {
        let length = self.tokens[sequence].len();
        let mut stages = self.pipeline.stages.iter_mut();
        let built = stages.try_for_each(|stage| stage.rebuild(sequence, length, sources));
        let fill = |part| self.transfer(sequence, part, 0, Direction::Restore);
        let outcome = built.and_then(|()| parts.into_iter().try_for_each(fill));
        outcome.inspect_err(|_| self.forget(sequence))
    }
}
