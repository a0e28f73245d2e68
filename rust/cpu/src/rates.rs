//! Measures what this machine's kernels reach, for the planner.

use std::hint::black_box;
use std::time::{Duration, Instant};

use crate::buffer::Shared;
use crate::simd::{Simd, prefetch, vectorised, with_simd};
use crate::{Matrix, Pool, Quant, Rows, Target, linear};

#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// Plain reads from memory.
    pub read_gbs: f64,
    /// Q4_K weights from memory, times one row.
    pub matvec_gbs: f64,
    /// Q4_K weights times many rows, when not exact.
    pub matmul_gflops: f64,
}

const COLUMNS: usize = 2048;
const INPUTS: usize = 96;
/// The rows that a thread fills or reads at a time.
const CHUNK_ROWS: usize = 256;

/// The shortest of as many runs as start within `budget`. Each run is told its number.
fn best_seconds(budget: Duration, mut run: impl FnMut(usize)) -> f64 {
    let (start, mut best) = (Instant::now(), Duration::MAX);
    for round in (0..).take_while(|&round| round < 2 || start.elapsed() < budget) {
        let before = Instant::now();
        run(round);
        best = best.min(before.elapsed());
    }
    best.as_secs_f64()
}

/// Takes about half a second, and for that time 144 to 576 MiB: more threads mean larger caches.
pub fn measure(threads: usize) -> Rates {
    let mut pool = Pool::new(threads);
    pool.set_exact(false);
    let (isa, row_bytes) = (pool.isa, Quant::Q4_K.row_bytes(COLUMNS));
    // Runs take turns over eight slices, so each finds its own long gone from the caches.
    let slice_chunks = 32 * pool.threads().clamp(2, 8);
    let (rows, chunk_bytes) = (slice_chunks * CHUNK_ROWS, CHUNK_ROWS * row_bytes);
    let slice_bytes = slice_chunks * chunk_bytes;
    let mut weights = Vec::<u8>::with_capacity(8 * slice_bytes);
    let data = Shared(weights.as_mut_ptr());
    // SAFETY: each task fills its own chunk of the allocation. The byte makes ordinary scales.
    pool.for_each(8 * slice_chunks, |chunk| unsafe {
        data.at(chunk * chunk_bytes).write_bytes(0x2A, chunk_bytes)
    });

    let budget = Duration::from_millis(100);
    let read_s = best_seconds(budget, |round| {
        pool.for_each(slice_chunks, |chunk| {
            let from = data.at(round % 8 * slice_bytes + chunk * chunk_bytes);
            // SAFETY: the chunk has been filled, and the machine has every `Isa`.
            with_simd!(isa, S => unsafe { vectorised!(S, read::<S>(from, chunk_bytes)) })
        })
    });

    let mut x: Vec<f32> = (0..INPUTS * COLUMNS).map(|index| (index % 17) as f32 - 8.0).collect();
    let many_rows = (512 * pool.threads()).min(rows);
    let mut out = vec![0.0; rows.max(INPUTS * many_rows)];
    let mut product_s = |rows: usize, count: usize| {
        let x = Rows { data: x.as_mut_ptr(), stride: COLUMNS, width: COLUMNS };
        let out = Rows { data: out.as_mut_ptr(), stride: rows, width: rows };
        best_seconds(budget, |round| {
            let matrix =
                Matrix::plain(data.at(round % 8 * slice_bytes), Quant::Q4_K, rows, COLUMNS);
            let target = Target { rows: out, scale: 1.0, accumulate: false };
            // SAFETY: a slice holds at least `rows` rows, and `x` and `out` hold `count`.
            unsafe { linear(&mut pool, x, count, &[(matrix, target)]) }
        })
    };
    Rates {
        read_gbs: slice_bytes as f64 / read_s / 1e9,
        matvec_gbs: slice_bytes as f64 / product_s(rows, 1) / 1e9,
        matmul_gflops: (2 * INPUTS * many_rows * COLUMNS) as f64
            / product_s(many_rows, INPUTS)
            / 1e9,
    }
}

#[inline(always)]
unsafe fn read<S: Simd>(from: *const u8, bytes: usize) {
    let mut seen = S::splat_word(0);
    for line in 0..bytes / 64 {
        prefetch(from.wrapping_add(64 * line + 4096), 1);
        seen = S::or(seen, S::load_bytes(from.add(64 * line)));
    }
    black_box(seen);
}
