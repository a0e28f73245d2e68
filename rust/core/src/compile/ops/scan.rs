use crate::Result;
use crate::base::ensure;
use crate::compile::lowering::Lowering;
use crate::kernels::delta_net::Delta;
use crate::kernels::scan::{self, MAX_KEY_DIM, Rule, TILE};
use crate::model::ops::{Recurrence, Scan};

impl Scan {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        ensure!(self.gate.width == self.recurrence.v.width, Usage, "bad gate {:?}", self.gate);
        let skip = step.floats(Some(self.skip), self.recurrence.heads())?;
        let gate = step.rows(self.gate)?;
        self.recurrence.lower(step, Rule::Mamba { skip, gate })
    }
}

impl Recurrence {
    pub fn heads(&self) -> usize {
        self.step.width
    }

    pub fn lower(&self, step: &mut Lowering, rule: Rule) -> Result<()> {
        let (heads, key_dim, width) = (self.heads(), self.key_dim, self.v.width);
        ensure!(
            self.k.width.checked_rem(key_dim) == Some(0)
                && heads.checked_rem(self.k.width / key_dim) == Some(0)
                && width.checked_rem(heads) == Some(0)
                && (self.q.width, self.out.width) == (self.k.width, width),
            File,
            "the sizes of a recurrent layer disagree"; "download the file again"
        );
        let value_dim = width / heads;
        ensure!(
            key_dim % 32 == 0 && key_dim <= MAX_KEY_DIM && value_dim % TILE == 0,
            Unsupported,
            "recurrent heads of {key_dim} by {value_dim} are not supported"; "use another model"
        );
        let operands = scan::Operands {
            q: step.rows(self.q)?,
            k: step.rows(self.k)?,
            v: step.rows(self.v)?,
            step: step.rows(self.step)?,
            state: step.state(self.state, width * key_dim)?,
            out: step.rows(self.out)?,
            step_bias: step.floats(Some(self.step_bias), heads)?,
            rate: step.floats(Some(self.rate), heads)?,
        };
        let wide = [operands.q, operands.k, operands.v, operands.out];
        ensure!(
            wide.iter().all(|rows| rows.addr % 16 == 0 && rows.stride % 4 == 0),
            Usage,
            "the rows of a recurrent layer must start on 16-byte boundaries"
        );
        let strength = match rule {
            Rule::Delta(delta) => delta.strength,
            Rule::Mamba { .. } => operands.step,
        };
        let inputs = [operands.k, operands.v, operands.step, strength];
        // Queries and gates have no say in the state, so any rows of their size will do.
        step.commit_later(inputs, move |[k, v, step, strength], batch| {
            let rule = match rule {
                Rule::Delta(delta) => Rule::Delta(Delta { strength, ..delta }),
                Rule::Mamba { skip, .. } => Rule::Mamba { skip, gate: v },
            };
            let operands = scan::Operands { q: k, k, v, step, ..operands };
            vec![scan::Scan { operands, rule, key_dim, batch: batch.clone() }]
        });
        step.push(scan::Scan { operands, rule, key_dim, batch: step.batch.clone() });
        Ok(())
    }
}
