//! Tentative steps, which check drafted tokens: their memory, and keeping the tokens that were right.

use super::Stage;
use crate::Result;
use crate::device::Lane;
use crate::host::PinBudget;
use crate::kernels::{Addr, Batch, Context, Span};
use crate::layout::Layout;
use crate::lowering::{Commit, NOWHERE};
use crate::step::{Shape, Site};

/// Cached experts stay out of an attempt's memory for this many steps, since another attempt would
/// only evict them again.
const LINGERING_STEPS: usize = 64;

/// What attempts borrow. It is never reserved, so a plan is the same with drafts and without.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub rows: usize,
    pub journal_bytes: usize,
    pub bytes: usize,
}

impl Room {
    /// For as many rows as fit beside all the KV and the rings, in a pool of `slabs`.
    pub fn find(layout: &Layout, slabs: usize, most_rows: usize) -> Result<Self> {
        let sizes = layout.sizes;
        let free_bytes = (slabs - sizes.kv_slabs - sizes.ring_slabs) * sizes.slab_bytes;
        for rows in (2..=most_rows).rev() {
            let shape = Shape::attempt(rows, &layout.settings);
            let step = Site::nowhere(layout).lower(&shape, NOWHERE)?;
            let bytes = step.frame_bytes + step.journal_bytes;
            if bytes <= free_bytes {
                return Ok(Self { rows, journal_bytes: step.journal_bytes, bytes });
            }
        }
        Ok(Self::default())
    }
}

#[derive(Default)]
pub struct Attempts {
    pub room: Room,
    pub(super) lingering_steps: usize,
    pub(super) open: Option<Open>,
}

/// An attempt that has run, and whose loan goes on until it is settled.
pub(super) struct Open {
    pub batch: Batch,
    pub context: Context,
    pub commits: Vec<Commit>,
    pub lent: Addr,
}

impl Attempts {
    pub(super) fn count_step(&mut self, tentative: bool) {
        self.lingering_steps =
            if tentative { LINGERING_STEPS } else { self.lingering_steps.saturating_sub(1) };
    }

    pub(super) fn kept_bytes(&self) -> usize {
        if self.lingering_steps > 0 { self.room.bytes } else { 0 }
    }
}

impl Stage {
    /// Ends the attempt. `spans` are its own, cut to the tokens that stay. After an error, call
    /// [`Self::reset`].
    pub fn settle(&mut self, spans: &[Span], pin_budget: &PinBudget) -> Result<()> {
        let Open { batch, context, commits, lent } =
            self.attempts.open.take().expect("an attempt has run");
        let batch = Batch { spans: spans.to_vec(), tentative: false, ..batch };
        for kernel in commits.iter().flat_map(|commit| commit(&batch)) {
            self.device.run(&kernel, context)?;
        }
        self.device.finish(Lane::Compute)?;
        self.end_step(spans, lent, pin_budget)
    }
}
