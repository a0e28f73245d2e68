use crate::Result;
use crate::base::ensure;
use crate::compile::lowering::{Lowering, Reads};
use crate::kernels::head_linear::{self, Heads};
use crate::model::ops::{HeadLinear, Projection};

impl HeadLinear {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let weight = step.weight(self.weight)?;
        let shape @ [heads, rows, columns] = [weight.experts, weight.rows, weight.columns];
        let inputs = if self.shared_input { 1 } else { heads };
        let kept = (self.input.width / inputs).saturating_sub(columns);
        ensure!(
            [self.input.width, self.out.width]
                == [inputs * (columns + kept), heads * (rows + kept)]
                && self.input.value != self.out.value,
            File,
            "tensor {} disagrees with the head sizes",
            weight.name; "download the file again"
        );
        // Kernels move four floats at a time.
        ensure!(
            rows % 4 == 0 && kept % 4 == 0,
            Unsupported,
            "tensor {} has heads whose size is no multiple of 4",
            weight.name; "use another model"
        );
        let projection = Projection { weight: self.weight, bias: None, scale: None };
        let matrix = step.matrix(projection, shape)?;
        let operands = Heads {
            input: step.rows(self.input)?,
            out: step.rows(self.out)?,
            input_stride: if self.shared_input { 0 } else { (columns + kept) as u32 },
            out_stride: (rows + kept) as u32,
            rows: step.batch.rows as u32,
            kept: kept as u32,
        };
        step.push_reader(head_linear::HeadLinear { heads, matrix, operands }, Reads::Matrices);
        Ok(())
    }
}
