use crate::Result;
use crate::compile::lowering::Lowering;
use crate::kernels::{Input, Target, feed_forward};
use crate::model::ops::{Block, FeedForward};

impl Block {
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

impl FeedForward {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let (input, out) = (step.input(self.input)?, step.target(self.out)?);
        let kernel = self.block.kernel(step, 1, input, out)?;
        step.push_product(kernel);
        Ok(())
    }
}
