use orlop_cpu::Activation;
use serde::Deserialize;

use super::{ActivationName, Operand, Output, Projection};
use crate::Result;
use crate::kernels::{Input, Target, feed_forward};
use crate::lowering::Lowering;
use crate::program::WeightId;

/// The weights of a dense feed-forward block, or of all the experts of a layer.
#[derive(Clone, Debug, Deserialize)]
pub struct Block {
    gate: Option<Projection>,
    up: Projection,
    down: Projection,
    #[serde(with = "ActivationName")]
    activation: Activation,
}

impl Block {
    pub fn weights(&self) -> impl Iterator<Item = WeightId> {
        let projections = [self.gate, Some(self.up), Some(self.down)].into_iter().flatten();
        projections.flat_map(|each| [Some(each.weight), each.bias, each.scale]).flatten()
    }

    pub(super) fn kernel(
        &self,
        step: &mut Lowering,
        experts: usize,
        input: Input,
        out: Target,
    ) -> Result<feed_forward::FeedForward> {
        let inner = step.weight(self.up.weight)?.rows;
        let widening = [experts, inner, input.rows.width as usize];
        Ok(feed_forward::FeedForward {
            rows: step.batch.rows,
            input,
            gate: self.gate.map(|gate| step.matrix(gate, widening)).transpose()?,
            up: step.matrix(self.up, widening)?,
            down: step.matrix(self.down, [experts, out.rows.width as usize, inner])?,
            activation: self.activation,
            routing: None,
            out,
        })
    }
}

#[derive(Debug, Deserialize)]
pub struct FeedForward {
    input: Operand,
    block: Block,
    out: Output,
}

impl FeedForward {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let (input, out) = (step.input(self.input)?, step.target(self.out)?);
        let kernel = self.block.kernel(step, 1, input, out)?;
        step.push_product(kernel);
        Ok(())
    }
}
