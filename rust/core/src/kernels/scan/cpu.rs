//! The recurrence on the CPU. Vectors run across a tile's columns, so no sum crosses lanes.

use std::array::from_fn;

use orlop_cpu::Activation;

use super::{Factors, Operands, Rule, Scan, TILE};
use crate::kernels::{Kind, Span, slice, slice_mut};

/// A tile takes this many tokens in turn, while it and their keys stay in the first cache.
const CHUNK: usize = 16;
/// Independent sums, to hide the latency of addition.
const SUMS: usize = 4;

type Columns = [f32; TILE];

/// # Safety
/// All of `scan` must be in host memory, and nothing else may work on this head of this span.
pub(super) unsafe fn head(scan: &Scan, span: Span, head: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn wide(scan: &Scan, span: Span, head: usize) {
            // SAFETY: the caller's promise.
            unsafe { run(scan, span, head) }
        }
        // SAFETY: the caller's promise, and the machine has AVX2.
        return unsafe { wide(scan, span, head) };
    }
    // SAFETY: the caller's promise.
    unsafe { run(scan, span, head) }
}

#[inline(always)]
unsafe fn run(scan: &Scan, span: Span, head: usize) {
    let Operands { q, k, v, step, state, out, step_bias, rate } = scan.operands;
    let (key_dim, value_dim, heads) = (scan.key_dim, scan.value_dim(), scan.heads());
    let key_heads = k.width as usize / key_dim;
    let (key_head, recalls) = match scan.rule {
        Rule::Delta(_) => (head % key_heads, true),
        Rule::Mamba { .. } => (head / (heads / key_heads), false),
    };
    let (keys, first) = (key_head * key_dim..(key_head + 1) * key_dim, head * value_dim);
    let end = span.first_row + span.rows;

    // SAFETY: the caller's promise; only this head's state and output columns are written.
    unsafe {
        let of_head = |addr| slice::<f32>(addr, heads)[head];
        let result = |row| slice_mut::<f32>(out.skip(row).addr + first as u64 * 4, value_dim);
        let state = state.skip(span.sequence).addr + (first * key_dim * 4) as u64;
        let state = slice_mut::<Columns>(state, value_dim / TILE * key_dim);
        let mut copy = (scan.batch.kind == Kind::Verify).then(|| state.to_vec());
        let state = copy.as_deref_mut().unwrap_or(state);
        if span.first_position == 0 {
            state.fill([0.0; TILE]);
        }
        let token = |row| {
            let (q, k) = (&q.row(row)[keys.clone()], &k.row(row)[keys.clone()]);
            let step = softplus(step.row(row)[head] + of_head(step_bias));
            let decay = (step * of_head(rate)).exp();
            let factors = match scan.rule {
                Rule::Delta(delta) => delta.factors(q, k, delta.strength.row(row)[head], decay),
                Rule::Mamba { .. } => Factors { decay, write: step, erase: 0.0, read: 1.0 },
            };
            (row, q, k, factors)
        };
        let mut tokens = Vec::with_capacity(CHUNK);
        for start in (span.first_row..end).step_by(CHUNK) {
            tokens.clear();
            tokens.extend((start..end.min(start + CHUNK)).map(token));
            for (index, tile) in state.chunks_exact_mut(key_dim).enumerate() {
                for &(row, q, k, factors) in &tokens {
                    let values: Columns = v.row(row)[first..].as_chunks().0[index];
                    let recalled = if recalls { recall(tile, k) } else { [0.0; TILE] };
                    let change =
                        from_fn(|c| factors.write * values[c] - factors.erase * recalled[c]);
                    result(row).as_chunks_mut().0[index] = advance(tile, q, k, change, factors);
                }
            }
        }
        if let Rule::Mamba { skip, gate } = scan.rule {
            let (skip, mut gated) = (of_head(skip), vec![0.0; value_dim]);
            for row in span.first_row..end {
                let result = result(row);
                result.iter_mut().zip(&v.row(row)[first..]).for_each(|(y, v)| *y += skip * v);
                gated.copy_from_slice(&gate.row(row)[first..][..value_dim]);
                Activation::Silu.apply(&mut gated, Some(result));
                result.copy_from_slice(&gated);
            }
        }
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

#[inline(always)]
fn total(sums: [Columns; SUMS]) -> Columns {
    from_fn(|c| (sums[0][c] + sums[1][c]) + (sums[2][c] + sums[3][c]))
}

/// `k S`. Both must be a multiple of `SUMS` long, here and in [`advance`].
#[inline(always)]
fn recall(tile: &[Columns], k: &[f32]) -> Columns {
    let mut sums = [[0.0; TILE]; SUMS];
    for (rows, k) in tile.as_chunks::<SUMS>().0.iter().zip(k.as_chunks::<SUMS>().0) {
        for i in 0..SUMS {
            sums[i] = from_fn(|c| sums[i][c] + rows[i][c] * k[i]);
        }
    }
    total(sums)
}

/// `S = decay S + k change`, and then `read q S`.
#[inline(always)]
fn advance(tile: &mut [Columns], q: &[f32], k: &[f32], change: Columns, by: Factors) -> Columns {
    let mut sums = [[0.0; TILE]; SUMS];
    let pairs = q.as_chunks::<SUMS>().0.iter().zip(k.as_chunks::<SUMS>().0);
    for (rows, (&q, &k)) in tile.as_chunks_mut::<SUMS>().0.iter_mut().zip(pairs) {
        for i in 0..SUMS {
            let row: Columns = from_fn(|c| rows[i][c] * by.decay + k[i] * change[c]);
            sums[i] = from_fn(|c| sums[i][c] + row[c] * q[i]);
            rows[i] = row;
        }
    }
    total(sums).map(|sum| sum * by.read)
}
