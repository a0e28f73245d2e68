use crate::Result;
use crate::base::ensure;
use crate::compile::lowering::Lowering;
use crate::kernels::{Rows, map};
use crate::model::ops::Map;

impl Map {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let width = self.input.view.width;
        let weight = self.input.norm.and_then(|norm| norm.weight);
        let weights = weight.map(|id| step.weight(id)).transpose()?.map(|w| w.parameters());
        let weights = weights.filter(|&count| count == width).unwrap_or(self.group);
        ensure!(
            width.checked_rem(self.group) == Some(0)
                && self.out.view.width == width
                && self.gate.is_none_or(|gate| width.checked_rem(gate.width) == Some(0)),
            File,
            "the widths of an element-wise operation disagree"; "download the file again"
        );
        let kernel = map::Map {
            input: step.grouped_input(self.input, weights)?,
            gate: self.gate.map_or(Ok(Rows::default()), |gate| step.rows(gate))?,
            out: step.target(self.out)?,
            rows: step.batch.rows as u32,
            group: self.group as u32,
            weights: weights as u32,
            cap: self.cap,
            activation: self.activation,
        };
        step.push(kernel);
        Ok(())
    }
}
