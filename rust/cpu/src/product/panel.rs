//! Products with many input rows: 16 rows of weights are unpacked once into a panel in the cache.
//!
//! A panel is transposed, so a lane is a row of weights and the inputs are broadcast. A group's
//! products then add up in place, and one float operation scales 16 rows. The tile kernels see
//! only a panel, and so are shared by all formats with the same group and size of code.

use std::mem::MaybeUninit;

use super::dot::min_factor;
use super::input::InputSpan;
use super::{BAND, Weights};
use crate::formats::{Float, Format, SPAN, Span, load_float};
use crate::simd::{Simd, outer_products, prefetch, unrolled};

/// The first index counts words along a row, and the second picks the row.
#[repr(C, align(64))]
pub(super) struct PanelSpan {
    codes: [[u32; 16]; SPAN / 4],
    /// The scales of all groups, and then their mins.
    factors: [[f32; 16]; 32],
}

/// Requests the next band's weights bit by bit, so that they arrive during this band's arithmetic.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    next: *const u8,
    step_bytes: usize,
}

/// Requests for each span of a row while it is unpacked. A tile makes one for each 8 columns.
const PACK_REQUESTS: usize = 2;

impl Stream {
    /// Follows the band `w`, which takes `tiles` calls of a tile kernel.
    pub fn after(w: &Weights, tiles: usize) -> Stream {
        let next = w.row(w.rows);
        let bytes = (w.stream_end.addr() - next.addr()).min(BAND * w.row_bytes);
        let requests = w.columns.div_ceil(SPAN) * BAND * PACK_REQUESTS + tiles * w.columns / 8;
        Stream { next, step_bytes: bytes.div_ceil(requests).min(64) }
    }

    #[inline(always)]
    fn request(&mut self, times: usize) {
        for _ in 0..times {
            prefetch(self.next, 1);
            self.next = self.next.wrapping_add(self.step_bytes);
        }
    }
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
pub(super) unsafe fn pack_blocks<S: Simd, Q: Format>(
    w: &Weights,
    first: usize,
    panel: *mut u8,
    stream: &mut Stream,
) {
    let (w, mut ahead) = (*w, *stream);
    for index in 0..w.columns.div_ceil(SPAN) {
        let to = &mut *panel.cast::<PanelSpan>().add(index);
        let blocks = (w.columns / Q::LEN - index * Q::SPAN_BLOCKS).clamp(1, Q::SPAN_BLOCKS);
        let span_of = |lane: usize| {
            let data = w.row((first + lane).min(w.rows - 1)).add(index * Q::SPAN_BYTES);
            Span::new(data, blocks, w.table)
        };
        // All are prepared first, so that lookups never wait for the stores.
        let mut rooms = [const { MaybeUninit::uninit() }; 16];
        for lane in 0..16 {
            span_of(lane).prepared::<S, Q>(&mut rooms[lane]);
        }
        for lane in 0..16 {
            ahead.request(PACK_REQUESTS);
            let span = Span { lookups: rooms[lane].as_ptr(), ..span_of(lane) };
            let times = S::splat(min_factor::<Q>());
            let scales = Q::scales::<S>(span);
            if Q::GROUP == 32 {
                S::store(to.factors[lane].as_mut_ptr(), S::join(scales, S::mul(scales, times)));
            } else {
                S::store(to.factors[lane].as_mut_ptr(), scales);
                S::store(to.factors[16 + lane].as_mut_ptr(), S::mul(Q::mins::<S>(span), times));
            }
            unrolled!(quarter in [0, 1, 2, 3] => {
                let codes = Q::codes::<S>(span, quarter);
                S::store_bytes(to.codes[16 * quarter + lane].as_mut_ptr().cast(), codes);
            });
        }
        transpose::<S>((&raw mut *to).cast(), 4 + 32 / Q::GROUP);
    }
    *stream = ahead;
}

#[inline(always)]
pub(super) unsafe fn pack_floats<S: Simd, T: Float>(
    w: &Weights,
    first: usize,
    panel: *mut u8,
    stream: &mut Stream,
) {
    for column in (0..w.columns).step_by(16) {
        let tile = panel.cast::<f32>().add(16 * column);
        for lane in 0..16 {
            let row = w.row((first + lane).min(w.rows - 1));
            S::store(tile.add(16 * lane), load_float::<S, T>(row, column, w.columns));
        }
        stream.request(8);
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

/// Floats near this are one apart, so integer sums that start from its bits are floats already.
/// No scale has so many bits that its product with this rounds, so taking it off again is exact.
const OFFSET: f32 = 12_582_912.0;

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
    stream: &mut Stream,
) {
    let inputs: [*const InputSpan; N] = inputs.as_ptr().cast::<[_; N]>().read();
    let (panels, spans) = (panels.cast::<PanelSpan>(), columns.div_ceil(SPAN));
    let mut ahead = *stream;
    let mut totals = [[S::splat(0.0); M]; N];
    for index in 0..spans {
        for group in 0..(columns - index * SPAN).min(SPAN) / GROUP {
            ahead.request(GROUP / 8);
            let mut words = [panels.cast::<[u32; 16]>(); M];
            for m in 0..M {
                words[m] = (*panels.add(m * spans + index)).codes.as_ptr().add(group * GROUP / 4);
            }
            let mut codes = [inputs[0].cast::<u32>(); N];
            for n in 0..N {
                codes[n] = inputs[n].add(index).cast::<u32>().add(group * GROUP / 4);
            }
            let exact = group_sums::<S, M, N, RUN>(words, codes, GROUP / 4);
            for n in 0..N {
                let x = &*inputs[n].add(index);
                let (scale, sum) = match GROUP {
                    32 => (x.coarse[group], x.coarse[8 + group]),
                    _ => (x.fine_scales[group], x.fine_sums[group]),
                };
                for m in 0..M {
                    let factors = &(*panels.add(m * spans + index)).factors;
                    if RUN != CENTRED {
                        let mins = S::load(factors[SPAN / GROUP + group].as_ptr());
                        totals[n][m] = S::fma(mins, S::splat(sum), totals[n][m]);
                    }
                    let scales = S::load(factors[group].as_ptr());
                    let scaled = if S::ROOMY {
                        S::fma(S::from_bits(exact[n][m]), scales, S::mul(scales, S::splat(-OFFSET)))
                    } else {
                        S::mul(S::from_i32(exact[n][m]), scales)
                    };
                    totals[n][m] = S::fma(scaled, S::splat(scale), totals[n][m]);
                }
            }
        }
    }
    *stream = ahead;
    store::<S, M, N>(sums, &totals);
}

/// The integer products of one group, which has `steps` words in each row and each input.
#[inline(always)]
unsafe fn group_sums<S: Simd, const M: usize, const N: usize, const RUN: usize>(
    words: [*const [u32; 16]; M],
    inputs: [*const u32; N],
    steps: usize,
) -> [[S::I; M]; N] {
    let (zero, start) =
        (S::splat_word(0), S::splat_word(if S::ROOMY { OFFSET.to_bits() } else { 0 }));
    let mut sums = [[start; M]; N];
    let mut runs = if S::NARROW { [[zero; M]; N] } else { sums };
    // A run of two is finished for one input before the next, so that it needs no registers.
    let (run_steps, together) = (RUN.max(1), if RUN == 2 { 2 } else { 1 });
    unrolled!(turn in [0, 1, 2, 3, 4, 5, 6, 7] => if turn * together < steps {
        let (first, mut codes) = (turn * together, [[zero; M]; 2]);
        for step in 0..together {
            for m in 0..M {
                codes[step][m] = S::load_bytes(words[m].add(first + step).cast());
            }
        }
        for n in 0..N {
            for step in 0..together {
                let x = S::splat_word(*inputs[n].add(first + step));
                for m in 0..M {
                    runs[n][m] = S::pin(match RUN {
                        CENTRED => S::mac_centred(codes[step][m], x),
                        _ => S::mac(runs[n][m], codes[step][m], x),
                    });
                }
            }
            if S::NARROW && (first + together).is_multiple_of(run_steps) {
                for m in 0..M {
                    sums[n][m] = S::end_run(sums[n][m], runs[n][m]);
                    runs[n][m] = zero;
                    if run_steps <= 2 {
                        sums[n][m] = S::pin(sums[n][m]);
                    }
                }
            }
        }
    });
    if S::NARROW { sums } else { runs }
}

/// As [`tile_blocks`], for float panels and inputs.
#[inline(always)]
pub(super) unsafe fn tile_floats<S: Simd, const M: usize, const N: usize>(
    panels: *const u8,
    columns: usize,
    inputs: &[*const u8],
    sums: *mut f32,
    stream: &mut Stream,
) {
    let inputs: [*const f32; N] = inputs.as_ptr().cast::<[_; N]>().read();
    stream.request(columns / 8);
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
