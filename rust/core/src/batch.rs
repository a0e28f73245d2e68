//! The one description of a step, which every layer from the runtime to the kernels reads.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Any number of tokens for each sequence.
    Prefill,
    /// One token with logits for each sequence.
    Decode,
    /// Drafted tokens, all with logits. Recurrent state stays as it is until they are committed.
    Verify,
}

/// Consecutive rows of a step that are consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub first_row: usize,
    pub rows: usize,
    pub sequence: usize,
    /// Where the first row's keys and values go.
    pub first_position: usize,
    /// The position by which the first row's queries and keys are rotated. For text it is the same.
    pub first_rotary_position: usize,
    /// So many of its last rows get logits.
    pub outputs: usize,
}

impl Span {
    /// The sequence's length after the step.
    pub fn end(&self) -> usize {
        self.first_position + self.rows
    }
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub kind: Kind,
    /// Each of another sequence, in the order of their rows.
    pub spans: Vec<Span>,
    /// One for each row.
    pub tokens: Vec<u32>,
    /// Empty, or a row for each token, which replaces the end of its embedding or all of it.
    pub embeddings: Vec<f32>,
}

impl Batch {
    /// The most demanding step of its kind and size, which is the one that fills the context.
    pub fn largest(kind: Kind, rows: usize, outputs: usize, context: usize) -> Self {
        let first_position = context.saturating_sub(rows);
        let spans = vec![Span { rows, first_position, outputs, ..Span::default() }];
        Self { kind, spans, tokens: vec![0; rows], embeddings: Vec::new() }
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    /// The rows that get logits.
    pub fn outputs(&self) -> impl Iterator<Item = Range<usize>> {
        let ends = self.spans.iter().map(|span| (span.first_row + span.rows, span.outputs));
        ends.map(|(end, outputs)| end - outputs..end).filter(|rows| !rows.is_empty())
    }

    /// Cuts a batch of one long span into equal chunks. Its outputs all fall in the last.
    pub fn chunks(self, chunk: usize) -> Vec<Self> {
        let (span, count) = (self.spans[0], self.rows().div_ceil(chunk));
        if count == 1 {
            return vec![self];
        }
        let last_start = span.rows - span.rows.div_ceil(count).max(span.outputs);
        let start =
            |index| if index < count { index * last_start / (count - 1) } else { span.rows };
        let width = self.embeddings.len() / span.rows;
        let piece = |index: usize| {
            let (start, end) = (start(index), start(index + 1));
            let span = Span {
                rows: end - start,
                first_position: span.first_position + start,
                first_rotary_position: span.first_rotary_position + start,
                outputs: if index + 1 == count { span.outputs } else { 0 },
                ..span
            };
            Self {
                kind: self.kind,
                spans: vec![span],
                tokens: self.tokens[start..end].to_vec(),
                embeddings: self.embeddings[start * width..end * width].to_vec(),
            }
        };
        (0..count).map(piece).collect()
    }
}
