//! A step's rows, as runs of consecutive tokens of one sequence. Mirrors `cuda/runs.cuh`.

use bytemuck::{Pod, Zeroable};

use crate::kernels::{Addr, DeviceBatch, Kind, Span, slice};

const RUNS_PER_LAUNCH: usize = 16;

/// The runs of one launch, which a block picks from with its third index.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Runs {
    positions: Addr,
    sequences: Addr,
    /// Each run's first row and length. Only a prefill step has them.
    spans: [[u32; 2]; RUNS_PER_LAUNCH],
    /// The rows of a verify step, or zero.
    verify: u64,
}

impl Runs {
    /// For each launch: its runs, their number, and the length of the longest.
    pub fn launches(batch: &DeviceBatch) -> Vec<(Self, usize, usize)> {
        let DeviceBatch { kind, rows, positions, sequences, .. } = *batch;
        let none = Self { positions, sequences, ..Self::zeroed() };
        match kind {
            Kind::Decode => return vec![(none, rows, 1)],
            Kind::Verify => return vec![(Self { verify: rows as u64, ..none }, rows, rows)],
            Kind::Prefill => {}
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
    pub unsafe fn on_cpu(batch: &DeviceBatch) -> Vec<Span> {
        if batch.kind == Kind::Prefill {
            return batch.spans.clone();
        }
        // SAFETY: the caller's promise.
        let [positions, sequences] = unsafe {
            [batch.positions, batch.sequences].map(|addr| slice::<u32>(addr, batch.rows))
        };
        let mut next_row = 0;
        let span = |run: &[u32]| {
            let (first_row, rows) = (next_row, run.len());
            let (sequence, first_position) = (run[0] as usize, positions[first_row] as usize);
            next_row += rows;
            Span { first_row, rows, sequence, first_position, ..Span::default() }
        };
        sequences.chunk_by(|a, b| a == b).map(span).collect()
    }
}
