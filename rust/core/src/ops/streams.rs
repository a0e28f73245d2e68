use serde::Deserialize;

use super::{Operand, View};
use crate::Result;
use crate::error::ensure;
use crate::kernels::{Input, Rows, streams};
use crate::lowering::Lowering;
use crate::program::WeightId;

/// The number of streams, given views of all of them and a view as wide as one.
fn count(all: &[View], one: View) -> Result<usize> {
    let width = all[0].width;
    ensure!(
        width.checked_rem(one.width) == Some(0)
            && all.iter().all(|view| view.width == width)
            && all.iter().chain([&one]).all(|view| view.start % 4 == 0 && view.width % 4 == 0),
        File,
        "the tensors of the residual streams disagree in width; download the file again"
    );
    Ok(width / one.width)
}

/// An input whose norm, if it has one, has weights for every stream.
fn weighted(step: &mut Lowering, x: Operand) -> Result<Input> {
    ensure!(
        x.norm.is_none_or(|norm| norm.weight.is_some()),
        Usage,
        "a stream's norm needs weights"
    );
    step.input(x)
}

/// See [`streams::ReadStreams`].
#[derive(Debug, Deserialize)]
pub struct ReadStreams {
    normed: View,
    gates: View,
    /// Their weights, and where they go.
    shares: Option<(WeightId, View)>,
    out: View,
}

impl ReadStreams {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let count = count(&[self.normed, self.gates], self.out)?;
        let (weights, shares) = self.shares.unzip();
        ensure!(shares.is_none_or(|view| view.width == count), Usage, "a stream has one share");
        let kernel = streams::ReadStreams {
            normed: step.rows(self.normed)?,
            gates: step.rows(self.gates)?,
            out: step.rows(self.out)?,
            share_weights: step.floats(weights, count * self.normed.width)?,
            shares: shares.map_or(Ok(Rows::default()), |view| step.rows(view))?,
            rows: step.batch.rows as u32,
            count: count as u32,
        };
        step.push(kernel);
        Ok(())
    }
}

/// See [`streams::WriteStreams`].
#[derive(Debug, Deserialize)]
pub struct WriteStreams {
    streams: Operand,
    input: View,
    shares: View,
    normed: View,
    scale: f32,
}

impl WriteStreams {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let count = count(&[self.streams.view, self.normed], self.input)?;
        ensure!(self.shares.width == count, Usage, "a stream has one share");
        let kernel = streams::WriteStreams {
            streams: weighted(step, self.streams)?,
            input: step.rows(self.input)?,
            shares: step.rows(self.shares)?,
            normed: step.rows(self.normed)?,
            scale: self.scale,
            rows: step.batch.rows as u32,
        };
        step.push(kernel);
        Ok(())
    }
}

/// See [`streams::GateStreams`].
#[derive(Debug, Deserialize)]
pub struct GateStreams {
    streams: Operand,
    keys: Operand,
    value: View,
    added: Operand,
}

impl GateStreams {
    pub fn lower(&self, step: &mut Lowering) -> Result<()> {
        let operands = [self.streams, self.keys, self.added];
        let count = count(&operands.map(|x| x.view), self.value)?;
        ensure!(
            operands.iter().all(|x| x.norm.is_some()),
            Usage,
            "gating streams takes three norms"
        );
        let kernel = streams::GateStreams {
            streams: weighted(step, self.streams)?,
            keys: weighted(step, self.keys)?,
            value: step.rows(self.value)?,
            added: weighted(step, self.added)?,
            rows: step.batch.rows as u32,
            count: count as u32,
        };
        step.push(kernel);
        Ok(())
    }
}
