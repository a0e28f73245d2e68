use crate::Result;
use crate::base::ensure;
use crate::compile::lowering::Lowering;
use crate::kernels::delta_net::Delta;
use crate::kernels::scan::Rule;
use crate::model::ops::DeltaNet;

impl DeltaNet {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let Self { strength, epsilon, .. } = *self;
        ensure!(strength.width == self.recurrence.heads(), Usage, "bad strength {strength:?}");
        let delta = Delta { strength: step.rows(strength)?, epsilon };
        self.recurrence.lower(step, Rule::Delta(delta))
    }
}
