//! Products with a few input rows: the weights stream past once, with lanes along a row.
//!
//! Each input row has accumulators of its own and takes the same steps in the same order for any
//! `N`. That is what makes a result independent of its batch.

use std::mem::MaybeUninit;

use super::input::InputSpan;
use super::{BAND, Weights};
use crate::formats::{Float, Format, SPAN, Span, load_float};
use crate::simd::{Simd, prefetch, unrolled};

/// How far ahead weights are requested. The hardware's own prefetcher stops at each 4 KiB page.
pub(super) const AHEAD_BYTES: usize = 3072;

/// Whether codes are too large for the 16-bit sums of AVX2 unless centred. AVX-VNNI centres them
/// too, so that the two give the same bits.
const fn centred<S: Simd, Q: Format>() -> bool {
    S::PAIRED && Q::TOP > 128
}

/// What a format's mins, or the scales that stand in for them, are multiplied by.
pub(super) const fn min_factor<Q: Format>() -> f32 {
    if Q::ZERO == 0 { 1.0 } else { Q::ZERO as f32 }
}

#[inline(always)]
unsafe fn request_ahead(w: &Weights, at: *const u8, bytes: usize) {
    let ahead = at.wrapping_add(AHEAD_BYTES);
    if ahead < w.stream_end {
        prefetch(ahead, bytes);
    }
}

/// `sums[n * BAND + row]` becomes the product of that row of weights and `inputs[n]`.
#[inline(always)]
pub(super) unsafe fn blocks<S: Simd, Q: Format, const N: usize>(
    w: &Weights,
    inputs: &[*const u8],
    sums: *mut f32,
) {
    let (w, inputs) = (&{ *w }, inputs.as_ptr().cast::<[*const InputSpan; N]>().read());
    let (whole, rest) = (w.columns / SPAN, w.columns % SPAN / Q::LEN);
    // Each span is prepared during the one before, so that its lookups never wait for the stores.
    let mut rooms = [MaybeUninit::uninit(), MaybeUninit::uninit()];
    let [mut room, mut spare] = rooms.each_mut();
    let last = w.row(w.rows).wrapping_sub(Q::SPAN_BYTES);
    let mut span = Span::new(w.data, Q::SPAN_BLOCKS, w.table).prepared::<S, Q>(room);
    for row in 0..w.rows {
        let mut totals = [S::splat(0.0); N];
        for index in 0..whole {
            request_ahead(w, span.data, Q::SPAN_BYTES);
            let data = span.at(Q::SPAN_BYTES);
            let next = Span { data: data.min(last), ..span }.prepared::<S, Q>(spare);
            add_span::<S, Q, N>(&mut totals, span, inputs, index);
            (span, room, spare) = (Span { data, ..next }, spare, room);
        }
        if const { Q::LEN < SPAN } && rest > 0 {
            request_ahead(w, span.data, rest * Q::BYTES);
            add_span::<S, Q, N>(&mut totals, Span { blocks: rest, ..span }, inputs, whole);
            span.data = span.at(rest * Q::BYTES);
        }
        for n in 0..N {
            *sums.add(n * BAND + row) = S::sum(totals[n]);
        }
    }
}

#[inline(always)]
unsafe fn add_span<S: Simd, Q: Format, const N: usize>(
    totals: &mut [S::F; N],
    span: Span,
    inputs: [*const InputSpan; N],
    index: usize,
) {
    let (scales, zero) = (Q::scales::<S>(span), S::splat_word(0));
    let mins = Q::mins::<S>(span);
    let (mut factors, mut parts) = ([[0.0; 16]; N], [S::splat(0.0); N]);
    for n in 0..N {
        let x = &*inputs[n].add(index);
        let own = if Q::GROUP == 32 { &x.coarse } else { &x.fine_scales };
        let both = S::mul(scales, S::load(own.as_ptr()));
        S::store(factors[n].as_mut_ptr(), S::arrange(both, Q::GROUP));
        if !centred::<S, Q>() {
            let times = S::splat(min_factor::<Q>());
            parts[n] = if Q::GROUP == 32 {
                S::join(S::splat(0.0), S::mul(both, times))
            } else {
                S::mul(S::mul(mins, times), S::load(x.fine_sums.as_ptr()))
            };
        }
    }
    unrolled!(quarter in [0, 1, 2, 3] => if 64 * quarter < span.blocks * Q::LEN {
        let codes = Q::codes::<S>(span, quarter);
        for n in 0..N {
            let x = S::load_bytes((*inputs[n].add(index)).codes.as_ptr().add(64 * quarter).cast());
            let run =
                if centred::<S, Q>() { S::mac_centred(codes, x) } else { S::mac(zero, codes, x) };
            let scales = S::spread(&factors[n], Q::GROUP, quarter);
            parts[n] = S::fma(S::from_i32(S::end_run(zero, run)), scales, parts[n]);
            if Q::HAS_GRID {
                parts[n] = S::pin_floats(parts[n]);
            }
        }
    });
    for n in 0..N {
        totals[n] = S::add(totals[n], parts[n]);
    }
}

/// As [`blocks`], for float weights and inputs.
#[inline(always)]
pub(super) unsafe fn floats<S: Simd, T: Float, const N: usize>(
    w: &Weights,
    inputs: &[*const u8],
    sums: *mut f32,
) {
    let inputs: [*const f32; N] = inputs.as_ptr().cast::<[_; N]>().read();
    let whole = w.columns / 32 * 32;
    for row in 0..w.rows {
        let data = w.row(row);
        let mut totals = [[S::splat(0.0); 2]; N];
        for pair in 0..whole / 32 {
            request_ahead(w, data.add(32 * pair * T::BYTES), 32 * T::BYTES);
            for half in 0..2 {
                let column = 32 * pair + 16 * half;
                let weights = T::load::<S>(data.add(column * T::BYTES));
                for n in 0..N {
                    totals[n][half] =
                        S::fma(weights, S::load(inputs[n].add(column)), totals[n][half]);
                }
            }
        }
        for column in (whole..w.columns).step_by(16) {
            let weights = load_float::<S, T>(data, column, w.columns);
            for n in 0..N {
                totals[n][0] = S::fma(weights, S::load(inputs[n].add(column)), totals[n][0]);
            }
        }
        for n in 0..N {
            *sums.add(n * BAND + row) = S::sum(S::add(totals[n][0], totals[n][1]));
        }
    }
}
