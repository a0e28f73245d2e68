//! Products with many input rows: 16 rows of weights are unpacked once into a panel in the cache.
//!
//! A panel is transposed, so a lane is a row of weights and the inputs are broadcast. A group's
//! products then add up in place, and one float operation scales 16 rows. The tile kernels see
//! only a panel, and so are shared by all formats with the same group and size of code.

use super::dot::{AHEAD_BYTES, min_factor};
use super::input::InputSpan;
use super::{BAND, Weights};
use crate::formats::{Float, Format, SPAN, Span, load_float};
use crate::simd::{Simd, each_quarter, outer_products, prefetch};

/// The first index counts words along a row, and the second picks the row.
#[repr(C, align(64))]
pub(super) struct PanelSpan {
    codes: [[u32; 16]; SPAN / 4],
    /// The scales of all groups, and then their mins.
    factors: [[f32; 16]; 32],
}

/// The bytes of a panel of 16 rows.
pub(super) fn bytes(float: bool, columns: usize) -> usize {
    if float {
        64 * columns.next_multiple_of(16)
    } else {
        columns.div_ceil(SPAN) * size_of::<PanelSpan>()
    }
}

/// Unpacks the 16 rows from `first`. Rows past the last repeat it.
#[inline(always)]
pub(super) unsafe fn pack_blocks<S: Simd, Q: Format>(w: &Weights, first: usize, panel: *mut u8) {
    for index in 0..w.columns.div_ceil(SPAN) {
        let to = &mut *panel.cast::<PanelSpan>().add(index);
        let blocks = (w.columns / Q::LEN - index * Q::SPAN_BLOCKS).clamp(1, Q::SPAN_BLOCKS);
        for lane in 0..16 {
            let data = w.row((first + lane).min(w.rows - 1)).add(index * Q::SPAN_BYTES);
            prefetch(data.wrapping_add(AHEAD_BYTES / 8), Q::SPAN_BYTES);
            let (span, times) =
                (Span { data, blocks, table: w.table }, S::splat(min_factor::<Q>()));
            let scales = Q::scales::<S>(span);
            if Q::GROUP == 32 {
                S::store(to.factors[lane].as_mut_ptr(), S::join(scales, S::mul(scales, times)));
            } else {
                S::store(to.factors[lane].as_mut_ptr(), scales);
                S::store(to.factors[16 + lane].as_mut_ptr(), S::mul(Q::mins::<S>(span), times));
            }
            each_quarter!(quarter => {
                let codes = Q::codes::<S>(span, quarter);
                S::store_bytes(to.codes[16 * quarter + lane].as_mut_ptr().cast(), codes);
            });
        }
        transpose::<S>((&raw mut *to).cast(), 4 + 32 / Q::GROUP);
    }
}

#[inline(always)]
pub(super) unsafe fn pack_floats<S: Simd, T: Float>(w: &Weights, first: usize, panel: *mut u8) {
    for column in (0..w.columns).step_by(16) {
        let tile = panel.cast::<f32>().add(16 * column);
        for lane in 0..16 {
            let row = w.row((first + lane).min(w.rows - 1));
            S::store(tile.add(16 * lane), load_float::<S, T>(row, column, w.columns));
        }
        transpose::<S>(tile, 1);
    }
}

/// One copy of the shuffles serves every format.
#[inline(never)]
unsafe fn transpose<S: Simd>(tiles: *mut f32, count: usize) {
    crate::simd::vectorised!(
        S,
        for index in 0..count {
            S::transpose(tiles.add(256 * index));
        }
    )
}

/// The `RUN` of codes that must be centred, one step at a time.
pub(super) const CENTRED: usize = 0;

/// `sums[n * BAND + row]` for `M` adjacent panels and `N` inputs. `RUN` is how many steps of four
/// columns the instruction set can add up before it must widen its sums.
#[inline(always)]
pub(super) unsafe fn tile_blocks<
    S: Simd,
    const M: usize,
    const N: usize,
    const GROUP: usize,
    const RUN: usize,
>(
    panels: *const u8,
    columns: usize,
    inputs: &[*const u8],
    sums: *mut f32,
) {
    let inputs: [*const InputSpan; N] = inputs.as_ptr().cast::<[_; N]>().read();
    let (panels, spans) = (panels.cast::<PanelSpan>(), columns.div_ceil(SPAN));
    let (zero, run_steps) = (S::splat_word(0), RUN.max(1));
    let mut totals = [[S::splat(0.0); M]; N];
    for index in 0..spans {
        for group in 0..(columns - index * SPAN).min(SPAN) / GROUP {
            let mut exact = [[zero; M]; N];
            for run in 0..GROUP / 4 / run_steps {
                let mut runs = [[zero; M]; N];
                for step in 0..run_steps {
                    let word = group * GROUP / 4 + run * run_steps + step;
                    let mut codes = [zero; M];
                    for m in 0..M {
                        let words = (*panels.add(m * spans + index)).codes.as_ptr();
                        codes[m] = S::load_bytes(words.add(word).cast());
                    }
                    for n in 0..N {
                        let x = S::splat_word(*inputs[n].add(index).cast::<u32>().add(word));
                        for m in 0..M {
                            runs[n][m] = match RUN {
                                CENTRED => S::mac_centred(codes[m], x),
                                _ => S::mac(runs[n][m], codes[m], x),
                            };
                        }
                    }
                }
                for n in 0..N {
                    for m in 0..M {
                        exact[n][m] = S::end_run(exact[n][m], runs[n][m]);
                    }
                }
            }
            for n in 0..N {
                let x = &*inputs[n].add(index);
                let (scale, sum) = match GROUP {
                    32 => (x.coarse[group], x.coarse[8 + group]),
                    _ => (x.fine_scales[group], x.fine_sums[group]),
                };
                for m in 0..M {
                    let factors = &(*panels.add(m * spans + index)).factors;
                    let scaled = S::mul(S::from_i32(exact[n][m]), S::load(factors[group].as_ptr()));
                    totals[n][m] = S::fma(scaled, S::splat(scale), totals[n][m]);
                    if RUN != CENTRED {
                        let mins = S::load(factors[SPAN / GROUP + group].as_ptr());
                        totals[n][m] = S::fma(mins, S::splat(sum), totals[n][m]);
                    }
                }
            }
        }
    }
    store::<S, M, N>(sums, &totals);
}

/// As [`tile_blocks`], for float panels and inputs.
#[inline(always)]
pub(super) unsafe fn tile_floats<S: Simd, const M: usize, const N: usize>(
    panels: *const u8,
    columns: usize,
    inputs: &[*const u8],
    sums: *mut f32,
) {
    let inputs: [*const f32; N] = inputs.as_ptr().cast::<[_; N]>().read();
    let mut starts = [panels.cast::<f32>(); M];
    for m in 0..M {
        starts[m] = panels.add(m * bytes(true, columns)).cast();
    }
    let mut totals = [[S::splat(0.0); M]; N];
    outer_products::<S, M, N>(&mut totals, (inputs, 1), (starts, 16), columns);
    store::<S, M, N>(sums, &totals);
}

#[inline(always)]
unsafe fn store<S: Simd, const M: usize, const N: usize>(sums: *mut f32, totals: &[[S::F; M]; N]) {
    for n in 0..N {
        for m in 0..M {
            S::store(sums.add(n * BAND + 16 * m), totals[n][m]);
        }
    }
}
