use crate::Result;
use crate::base::ensure;
use crate::compile::lowering::{ExpertUsage, Lowering, Reads, Supply};
use crate::kernels::feed_forward::Routing;
use crate::kernels::route::{MAX_EXPERTS, MAX_GROUPS, MAX_USED, Route};
use crate::kernels::transfer::Transfer;
use crate::kernels::{Rows, Target};
use crate::model::ops::Experts;
use crate::offload::channel::Channel;
use crate::offload::channel::experts::{AskForExperts, Choices, Combine, FetchExperts};
use crate::offload::experts::REMEMBERED_ROWS;
use crate::offload::worker::Request;

impl Experts {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let (rows, experts, used) = (step.batch.rows, self.logits.width, self.used);
        ensure!(
            experts <= MAX_EXPERTS && (1..=experts.min(MAX_USED)).contains(&used),
            Unsupported,
            "routing to {used} of {experts} experts is not supported"; "use another model"
        );
        let (groups, groups_used) = self.groups.unwrap_or((1, 1));
        ensure!(
            (1..=groups).contains(&groups_used)
                && groups <= MAX_GROUPS
                && experts % groups == 0
                && (groups == groups_used || experts / groups >= 2)
                && used <= experts / groups * groups_used,
            Unsupported,
            "routing to {used} of {experts} experts in {groups_used} of {groups} groups is not \
             supported"; "use another model"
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
        let choices = Choices {
            experts: route.choices,
            weights: route.weights,
            rows: route.rows,
            used: route.used,
        };
        let mut channel = Channel::default();
        match step.expert_supply() {
            Supply::Resident => {}
            Supply::OnDemand { layer, block_bytes, pace_ns_per_byte } => {
                channel = step.channel.for_pairs(pairs);
                routing.table = channel.table();
                step.requests.push(Request::Experts(layer));
                step.push(AskForExperts { channel, input, choices });
                step.push(FetchExperts { channel, bytes: block_bytes as u32, pace_ns_per_byte });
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
        step.push(Combine { channel, results, out, choices });
        Ok(())
    }
}
