use serde::Deserialize;

use super::{Block, Op, Operand, Output, View};
use crate::Result;
use crate::error::ensure;
use crate::experts::REMEMBERED_ROWS;
use crate::experts::mailbox::Line;
use crate::kernels::combine::Combine;
use crate::kernels::exchange::{Exchange, Fetch};
use crate::kernels::feed_forward::Routing;
use crate::kernels::route::{MOST_EXPERTS, MOST_GROUPS, MOST_USED, Route};
use crate::kernels::transfer::Transfer;
use crate::kernels::{Rows, Target};
use crate::lowering::{ExpertUsage, Lowering, Reads, Supply};
use crate::program::WeightId;

/// Routes each token to `used` experts and sums their results. See [`Route`] for the choice.
#[derive(Debug, Deserialize)]
pub struct Experts {
    input: Operand,
    logits: View,
    used: usize,
    sigmoid: bool,
    normalise: bool,
    /// How many groups the experts form, and how many of them a token can use.
    groups: Option<(usize, usize)>,
    choice_bias: Option<WeightId>,
    expert_scales: Option<WeightId>,
    block: Block,
    /// Work that does not need the experts' results, to do while the CPU computes its share.
    meanwhile: Vec<Op>,
    out: Output,
}

impl Experts {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let (rows, experts, used) = (step.batch.rows, self.logits.width, self.used);
        ensure!(
            experts <= MOST_EXPERTS && (1..=experts.min(MOST_USED)).contains(&used),
            Unsupported,
            "routing to {used} of {experts} experts is not supported; use another model"
        );
        let (groups, groups_used) = self.groups.unwrap_or((1, 1));
        ensure!(
            (1..=groups).contains(&groups_used)
                && groups <= MOST_GROUPS
                && experts % groups == 0
                && (groups == groups_used || experts / groups >= 2)
                && used <= experts / groups * groups_used,
            Unsupported,
            "routing to {used} of {experts} experts in {groups_used} of {groups} groups is not \
             supported; use another model"
        );
        let (pairs, width) = (rows * used, self.out.view.width);
        let route = Route {
            logits: step.rows(self.logits)?,
            bias: step.floats(self.choice_bias, experts)?,
            scales: step.floats(self.expert_scales, experts)?,
            choices: step.temporary(pairs * 4),
            weights: step.temporary(pairs * 4),
            rows: rows as u32,
            used: used as u32,
            sigmoid: self.sigmoid.into(),
            normalise: self.normalise.into(),
            groups: groups as u32,
            groups_used: groups_used as u32,
        };
        step.push(route);

        let input = step.input(self.input)?;
        let results = Rows::packed(step.temporary(pairs * width * 4), width);
        let mut kernel = self.block.kernel(step, experts, input, Target::plain(results))?;
        let mut routing = Routing { experts, used, choices: route.choices, table: 0 };
        let mut line = Line::default();
        match step.expert_supply() {
            Supply::Resident => {}
            Supply::OnDemand { line: open, blob_bytes, pace_ns_per_byte } => {
                line = open;
                routing.table = line.table();
                let Route { choices, weights, rows, used, .. } = route;
                step.push(Exchange { line, input, choices, weights, rows, used });
                step.push(Fetch { line, bytes: blob_bytes as u32, pace_ns_per_byte });
            }
            Supply::Streamed { table, choices } => {
                routing.table = table;
                let bytes = rows.min(REMEMBERED_ROWS) * used * 4;
                step.push(Transfer::new(
                    choices,
                    route.choices + (pairs * 4 - bytes) as u64,
                    bytes,
                ));
            }
        }
        kernel.routing = Some(routing);
        let usage =
            ExpertUsage { block: self.block.clone(), experts, used, kernel: kernel.clone() };
        ensure!(step.usage().experts.is_none(), Usage, "a layer can have only one set of experts");
        step.usage().experts = Some(usage);
        step.push_reader(kernel, Reads::Experts);
        self.meanwhile.iter().try_for_each(|op| op.lower(step))?;

        let out = step.target(self.out)?;
        let Route { choices, weights, rows, used, .. } = route;
        step.push(Combine { line, results, out, choices, weights, rows, used });
        Ok(())
    }
}
