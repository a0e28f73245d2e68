use crate::Result;
use crate::base::ensure;
use crate::compile::lowering::Lowering;
use crate::kernels::rotate;
use crate::model::ops::Rotate;

impl Rotate {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let width = self.input.view.width;
        let turn = self.head_dim.saturating_mul(self.groups);
        ensure!(
            self.size.is_power_of_two()
                && (32..=8192).contains(&self.size)
                && width.is_multiple_of(self.size)
                && width.checked_rem(turn) == Some(0)
                && self.out.width == width,
            File,
            "the widths of a rotation disagree"; "download the file again"
        );
        let kernel = rotate::Rotate {
            input: step.input(self.input)?,
            out: step.rows(self.out)?,
            signs: step.floats(self.signs, width)?,
            size: self.size as u32,
            head_dim: self.head_dim as u32,
            groups: self.groups as u32,
            rows: step.batch.rows as u32,
        };
        step.push(kernel);
        Ok(())
    }
}
