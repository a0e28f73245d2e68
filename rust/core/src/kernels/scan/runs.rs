//! A step's rows, as runs of consecutive tokens of one sequence. Mirrors `cuda/runs.cuh`.

use bytemuck::{Pod, Zeroable};

use crate::kernels::{Addr, Batch, Span, slice};

const RUNS_PER_LAUNCH: usize = 16;

/// The runs of one launch, which a block picks from with its third index.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Runs {
    positions: Addr,
    sequences: Addr,
    /// Each run's first row and length. A decode step leaves them out: there each row is a run.
    spans: [[u32; 2]; RUNS_PER_LAUNCH],
    tentative: u64,
}

impl Runs {
    /// For each launch: its runs, their number, and the length of the longest.
    pub fn launches(batch: &Batch) -> Vec<(Self, usize, usize)> {
        let Batch { positions, sequences, tentative, .. } = *batch;
        let none = Self { positions, sequences, tentative: tentative.into(), ..Self::zeroed() };
        if batch.spans.is_empty() {
            return vec![(none, batch.rows, 1)];
        }
        let launch = |spans: &[Span]| {
            let mut runs = none;
            for (run, span) in runs.spans.iter_mut().zip(spans) {
                *run = [span.first_row as u32, span.rows as u32];
            }
            (runs, spans.len(), spans.iter().map(|span| span.rows).max().unwrap_or(0))
        };
        batch.spans.chunks(RUNS_PER_LAUNCH).map(launch).collect()
    }

    /// # Safety
    /// The batch's positions and sequences must be in host memory.
    pub unsafe fn on_cpu(batch: &Batch) -> Vec<Span> {
        if !batch.spans.is_empty() {
            return batch.spans.clone();
        }
        // SAFETY: the caller's promise.
        let read = |addr, row: usize| unsafe { slice::<u32>(addr, batch.rows)[row] as usize };
        let span = |row| Span {
            first_row: row,
            rows: 1,
            sequence: read(batch.sequences, row),
            first_position: read(batch.positions, row),
        };
        (0..batch.rows).map(span).collect()
    }
}
