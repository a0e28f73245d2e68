//! What speculation needs: steps that can be taken back, and a second model that drafts.

use std::sync::Arc;

use super::{Append, Progress, Runtime};
use crate::error::ensure;
use crate::kernels::{Addr, Span, slice};
use crate::placement::{Settings, StageSpec};
use crate::program::{Program, Weight};
use crate::{Error, Result};

impl Runtime {
    /// The most tokens in one attempt, or zero if the pool has no room for any.
    pub fn attempt_rows(&self) -> usize {
        self.stages.iter().map(|stage| stage.attempts.room.rows).min().unwrap_or(0)
    }

    /// A step whose tokens all get logits, and stay only as far as [`Self::settle`] says.
    pub fn attempt(&mut self, appends: &[Append]) -> Result<()> {
        let (mut step, most) = (self.prepare(appends, true)?, self.attempt_rows());
        let rows = step.shape.rows;
        ensure!(rows <= most, Usage, "an attempt takes up to {most} tokens, not {rows}");
        let all_wanted = appends.iter().all(|append| append.outputs == append.tokens.len());
        ensure!(all_wanted, Usage, "every token of an attempt gets logits");
        (step.shape.spans, step.shape.tentative) = (step.spans.clone(), true);
        let spans = step.spans.clone();
        self.run(step, appends)?;
        self.attempted = spans;
        Ok(())
    }

    /// Keeps so many first tokens of each of the attempt's spans.
    pub fn settle(&mut self, kept: &[usize]) -> Result<()> {
        let fits = |(span, kept): (&Span, &usize)| (1..=span.rows).contains(kept);
        ensure!(
            !kept.is_empty()
                && kept.len() == self.attempted.len()
                && self.attempted.iter().zip(kept).all(fits),
            Usage,
            "each span of an open attempt keeps from one to all of its tokens"
        );
        let mut spans = std::mem::take(&mut self.attempted);
        for (span, &rows) in spans.iter_mut().zip(kept) {
            span.rows = rows;
            self.tokens[span.sequence].truncate(span.first_position + rows);
            self.decode_tokens += rows;
        }
        let budget = &self.pin_budget;
        let outcome = self.stages.iter_mut().try_for_each(|stage| stage.settle(&spans, budget));
        outcome.inspect_err(|_| self.recover(spans.iter().map(|span| span.sequence)))
    }

    pub(super) fn check_settled(&self) -> Result<()> {
        ensure!(self.attempted.is_empty(), Usage, "the last attempt has not been settled");
        Ok(())
    }

    /// A step in which `carried` replaces the end of each token's embedded residual.
    pub fn step_carrying(&mut self, appends: &[Append], carried: Vec<f32>) -> Result<()> {
        let step = self.prepare(appends, true)?;
        let rows = step.shape.rows;
        ensure!(
            rows <= self.settings.chunk
                && carried.len().is_multiple_of(rows)
                && carried.len() <= rows * self.program.width(),
            Usage,
            "the carried values are not a row for each token"
        );
        self.carried = carried;
        let outcome = self.run(step, appends);
        self.carried = Vec::new();
        outcome
    }

    /// What the last layer left of each row of the last step, or of its last chunk.
    pub fn residuals(&self) -> &[f32] {
        let last = self.stages.last().expect("there is a stage");
        // SAFETY: the staging memory has room for a chunk, and is written only in calls that borrow
        // the runtime mutably.
        unsafe { slice(last.residual().addr, last.residual_rows * self.program.width()) }
    }

    pub fn width(&self) -> usize {
        self.program.width()
    }

    /// Loads a second model that shares this one's threads, and the weights that it borrows.
    pub fn add_drafter(
        &mut self,
        program: Arc<Program>,
        settings: Settings,
        specs: Vec<(StageSpec, Vec<Vec<u8>>)>,
        progress: Progress,
    ) -> Result<()> {
        self.drafter = None;
        self.drafter = Some(Box::new(Self::open(program, settings, specs, Some(self), progress)?));
        Ok(())
    }

    pub fn drafter(&mut self) -> &mut Option<Box<Self>> {
        &mut self.drafter
    }

    /// Where the output layer's stage has a weight that a drafter on `spec` borrows.
    pub(super) fn lend(&self, wanted: &Weight, spec: &StageSpec) -> Result<(Addr, u64)> {
        let last = self.stages.last().filter(|last| last.layout.spec.device == spec.device);
        let facts = |w: &Weight| (w.quant.name(), w.experts, w.rows, w.columns, w.as_floats);
        let same = |weight: &Weight| weight.name == wanted.name && facts(weight) == facts(wanted);
        let place = || last?.place_of(self.program.weights.iter().position(same)?);
        place().ok_or_else(|| Error::Usage(format!("the drafter's device has no {}", wanted.name)))
    }
}
