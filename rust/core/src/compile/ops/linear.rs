use crate::Result;
use crate::compile::lowering::Lowering;
use crate::kernels::linear;
use crate::model::ops::Linear;

impl Linear {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let input = step.input(self.input)?;
        let mut parts = Vec::new();
        for &(projection, out) in &self.parts {
            let matrix = step.matrix(projection, [1, out.view.width, self.input.view.width])?;
            parts.push((matrix, step.target(out)?));
        }
        step.push_product(linear::Linear { rows: step.batch.rows, input, parts });
        Ok(())
    }
}
