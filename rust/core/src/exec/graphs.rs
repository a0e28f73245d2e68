//! Steps that are recorded at load and replayed, by their kind and number of rows.
//!
//! Decode and verify steps read their positions and sequences from device memory, so one recording
//! serves any batch of its size that needs nothing from the host but experts.

use std::collections::HashMap;
use std::sync::Arc;

use super::stage::Stage;
use crate::Result;
use crate::batch::Kind;
use crate::compile::step::Step;
use crate::offload::blocks::Source;
use crate::offload::prefetch::{Access, Accesses};

/// The number of each recording on the device, and its step, which has given up its actions.
pub type Graphs = HashMap<(Kind, usize), (usize, Arc<Step>)>;

impl Stage {
    pub(super) fn record_graphs(&mut self) -> Result<()> {
        // Without a slot for every block of dense weights, each step has to fetch some.
        let Some(slots) = self.store().weights.all() else { return Ok(()) };
        let blocks = self.layout.blocks.clone();
        let in_slot = |&(op, source): &(usize, Source)| {
            let Source::Weights(index) = source else { return None };
            Some((
                op,
                Access { weights: blocks.weights[index].at(slots[index]), ..Access::default() },
            ))
        };
        let accesses: Accesses = blocks.sources.iter().filter_map(in_slot).collect();
        let decodes = (1..=self.layout.settings.max_decode_rows()).map(|rows| (Kind::Decode, rows));
        let verifies = (2..=self.verification.max_rows).map(|rows| (Kind::Verify, rows));
        for (kind, rows) in decodes.chain(verifies) {
            let top = self.frame_top(kind, self.store().slabs.top(), blocks.idle_rings());
            let batch = self.layout.largest_batch(kind, rows);
            let mut step = self.compiler(&accesses).lower(&batch, false, top)?;
            self.device.record(step.kernels().cloned().collect(), step.context)?;
            step.actions = Vec::new();
            self.graphs.insert((kind, rows), (self.graphs.len(), Arc::new(step)));
        }
        Ok(())
    }
}
