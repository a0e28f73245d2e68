//! Steps pass through the stages in turn. The chunks of a long prompt follow each other closely, so
//! that every card works at once.

use super::{Append, Runtime};
use crate::Result;
use crate::experts::clerk::Traffic;
use crate::experts::lock;
use crate::kernels::{Rows, Span, slice, slice_mut};
use crate::stage::{Stage, Step};
use crate::step::Shape;

/// The pipeline is empty at both ends of a call, and the caller cannot cancel during one. With this
/// many chunks for each stage, cards idle for under a fifth of the time.
const CHUNKS_PER_STAGE: usize = 4;

impl Runtime {
    /// The most tokens in a step of one span. A CPU stage rules a pipeline out: it would keep the
    /// threads that a card's misses are waiting for.
    pub fn longest_span(&self) -> usize {
        let cards = self.stages.iter().all(|stage| !stage.layout.spec.on_cpu());
        match self.stages.len() {
            stages @ 2.. if cards => self.settings.chunk * CHUNKS_PER_STAGE * stages,
            _ => self.settings.chunk,
        }
    }

    /// Cuts a step of one long span into equal chunks. Its outputs all fall in the last.
    fn chunks(&self, step: Step) -> Vec<Step> {
        let (span, chunk) = (step.spans[0], self.settings.chunk);
        if step.shape.rows <= chunk {
            return vec![step];
        }
        let outputs = step.shape.outputs[0].len();
        let count = span.rows.div_ceil(chunk);
        let last_start = span.rows - span.rows.div_ceil(count).max(outputs);
        let start = |index: usize| match index < count {
            true => index * last_start / (count - 1),
            false => span.rows,
        };
        let piece = |index: usize| {
            let rows = start(index + 1) - start(index);
            let first_position = span.first_position + start(index);
            let spans = vec![Span { rows, first_position, ..span }];
            let outputs = (index + 1 == count).then(|| rows - outputs..rows).into_iter().collect();
            let shape = Shape { spans: spans.clone(), outputs, ..Shape::decode(rows) };
            Step { spans, shape, replay: step.replay }
        };
        (0..count).map(piece).collect()
    }

    pub(super) fn run(&mut self, step: Step, appends: &[Append]) -> Result<()> {
        appends.iter().for_each(|append| self.tokens[append.sequence].extend(&append.tokens));
        let steps = self.chunks(step);
        let mut traffic = Traffic::default();
        for beat in 0..steps.len() + self.stages.len() - 1 {
            match self.beat(&steps, beat) {
                Ok(more) => traffic += more,
                Err(error) => {
                    self.recover(appends.iter().map(|append| append.sequence));
                    return Err(error);
                }
            }
        }
        let shape = &steps[0].shape;
        if shape.replies() {
            self.decode_tokens += if shape.tentative { 0 } else { shape.rows };
            self.traffic += traffic;
        }
        Ok(())
    }

    /// Stage `i` runs step `beat - i`, if there is one.
    fn beat(&mut self, steps: &[Step], beat: usize) -> Result<Traffic> {
        let step_of = |stage: usize| steps.get(beat.checked_sub(stage)?);
        // From the last stage back, so that each residual moves on before it is overwritten.
        for index in (0..self.stages.len()).rev() {
            step_of(index).into_iter().for_each(|step| self.stage_inputs(index, step));
        }
        let budget = &self.pin_budget;
        let run = |(stage, step): (&mut Stage, &Step)| stage.run(step, budget);
        let stages = self.stages.iter_mut().enumerate();
        let mut work = stages.filter_map(|(index, stage)| Some((stage, step_of(index)?)));
        let first = work.next().expect("every beat has work");
        std::thread::scope(|scope| {
            let others: Vec<_> = work.map(|job| scope.spawn(move || run(job))).collect();
            let mut traffic = run(first)?;
            for other in others {
                traffic += other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            Ok(traffic)
        })
    }

    /// Gives a stage its residual and table rows. The step's tokens have joined their sequences.
    fn stage_inputs(&self, index: usize, step: &Step) {
        let histories = step.spans.iter().flat_map(|span| {
            (1..=span.rows).map(|count| &self.tokens[span.sequence][..span.first_position + count])
        });
        let histories: Vec<&[u32]> = histories.collect();
        let (stage, threads) = (&self.stages[index], &mut lock(&self.threads));
        // SAFETY: stages are idle between beats, and have staging rows for a whole chunk.
        unsafe {
            if index == 0 {
                let tokens: Vec<u32> = histories.iter().filter_map(|h| h.last().copied()).collect();
                self.weights.embed(&tokens, stage.residual(), threads);
                let width = (self.carried.len() / tokens.len()).max(1);
                for (row, values) in self.carried.chunks(width).enumerate() {
                    let residual = stage.residual().row_mut(row);
                    residual[self.program.width() - width..].copy_from_slice(values);
                }
            } else {
                let floats = step.shape.rows * self.program.width();
                let handed = slice::<f32>(self.stages[index - 1].residual().addr, floats);
                slice_mut(stage.residual().addr, floats).copy_from_slice(handed);
            }
            for (rows, offset) in &stage.layout.lookups {
                let out = Rows::packed(stage.staged(*offset), rows.width());
                self.weights.look_up(rows, &histories, out, threads);
            }
        }
    }

    /// Forgets the sequences of a failed step, whose state may be half written.
    pub(super) fn recover(&mut self, sequences: impl Iterator<Item = usize>) {
        for stage in &mut self.stages {
            // A device that cannot be reset fails the next step too, with its own error.
            let _ = stage.reset();
        }
        sequences.for_each(|sequence| self.forget(sequence));
    }
}
