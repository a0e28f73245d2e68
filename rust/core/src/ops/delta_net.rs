use serde::Deserialize;

use super::View;
use super::scan::Recurrence;
use crate::Result;
use crate::error::ensure;
use crate::kernels::delta_net::Delta;
use crate::kernels::scan::Rule;
use crate::lowering::Lowering;

/// See [`Delta`].
#[derive(Debug, Deserialize)]
pub struct DeltaNet {
    recurrence: Recurrence,
    strength: View,
    epsilon: f32,
}

impl DeltaNet {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let Self { strength, epsilon, .. } = *self;
        ensure!(strength.width == self.recurrence.heads(), Usage, "bad strength {strength:?}");
        let delta = Delta { strength: step.rows(strength)?, epsilon };
        self.recurrence.lower(step, Rule::Delta(delta))
    }
}
