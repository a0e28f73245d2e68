//! Activations in the form that the kernels read.

use crate::buffer::Buffer;
use crate::formats::{Quant, SPAN};
use crate::simd::{Simd, load_some};

/// 256 activations as signed bytes, with a scale for each 32.
///
/// The sums let a kernel apply a format's mins or zero point once per group and not per weight.
/// Past the end of a row, scales and sums are zero and codes are arbitrary.
#[repr(C, align(64))]
pub(super) struct InputSpan {
    pub codes: [i8; SPAN],
    /// For groups of 32: 8 scales, then 8 negated sums of the rounded values.
    pub coarse: [f32; 16],
    /// For groups of 16.
    pub fine_scales: [f32; 16],
    pub fine_sums: [f32; 16],
}

/// The bytes of one row for weights of type `quant`. Floats are padded with zeros to a multiple
/// of 32, and then by a cache line so that neighbouring rows do not share cache sets.
pub(super) fn row_bytes(quant: Quant, columns: usize) -> usize {
    if quant.is_float() {
        4 * columns.next_multiple_of(32) + 64
    } else {
        columns.div_ceil(SPAN) * size_of::<InputSpan>()
    }
}

/// Rows of activations in scratch memory, in either form or both. An unused form is null.
#[derive(Clone, Copy)]
pub(super) struct Inputs {
    floats: *mut u8,
    spans: *mut u8,
    pub columns: usize,
}

// SAFETY: tasks write disjoint parts, and read only after a join or a counter orders the writes.
unsafe impl Sync for Inputs {}

impl Inputs {
    /// Room for `rows` rows in the forms that `quants` read.
    pub fn reserve(
        buffer: &mut Buffer,
        rows: usize,
        columns: usize,
        quants: impl Iterator<Item = Quant>,
    ) -> Inputs {
        let mut bytes = [0; 2];
        for quant in quants {
            bytes[usize::from(quant.is_float())] = rows * row_bytes(quant, columns);
        }
        let start = buffer.reserve::<u8>(bytes[0] + bytes[1]);
        let place = |offset, bytes| {
            if bytes > 0 { start.wrapping_add(offset) } else { std::ptr::null_mut() }
        };
        Inputs { spans: place(0, bytes[0]), floats: place(bytes[0], bytes[1]), columns }
    }

    /// Rows from `data` on, in the form that `quant` reads.
    pub fn at(data: *mut u8, quant: Quant, columns: usize) -> Inputs {
        let none = std::ptr::null_mut();
        let (floats, spans) = if quant.is_float() { (data, none) } else { (none, data) };
        Inputs { floats, spans, columns }
    }

    /// The first row and the bytes between rows, in the form that `quant` reads.
    pub fn form(&self, quant: Quant) -> (*const u8, usize) {
        (if quant.is_float() { self.floats } else { self.spans }, row_bytes(quant, self.columns))
    }

    /// Writes the 32 values of `row` from `column`, a multiple of 32, or as many as the row has.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, row: usize, column: usize, values: *const f32) {
        let left = self.columns - column;
        let first = load_some::<S>(values, left);
        let second =
            if left > 16 { load_some::<S>(values.add(16), left - 16) } else { S::splat(0.0) };
        if !self.floats.is_null() {
            let to = self.floats.add(row * row_bytes(Quant::F32, self.columns)).cast::<f32>();
            S::store(to.add(column), first);
            S::store(to.add(column + 16), second);
        }
        if !self.spans.is_null() {
            let span = self
                .spans
                .cast::<InputSpan>()
                .add(row * self.columns.div_ceil(SPAN) + column / SPAN);
            let group = column % SPAN / 32;
            quantise::<S>(span, group, first, second);
            if left <= 32 {
                for unused in group + 1..8 {
                    set_factors(span, unused, 0.0, [0.0; 2]);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn quantise<S: Simd>(span: *mut InputSpan, group: usize, first: S::F, second: S::F) {
    let least = S::sub(S::splat(0.0), S::min(first, second));
    let largest = S::largest(S::max(least, S::max(first, second)));
    let inverse = S::splat(if largest > 1e-30 { 127.0 / largest } else { 0.0 });
    let (first, second) = (S::round(S::mul(first, inverse)), S::round(S::mul(second, inverse)));
    let codes = (&raw mut (*span).codes).cast::<i8>().add(32 * group);
    S::store_i8(codes, first);
    S::store_i8(codes.add(16), second);
    let sums = [S::sum(first), S::sum(second)];
    // Only the sums keep a NaN, and some types never read them.
    set_factors(span, group, largest * (1.0 / 127.0) + 0.0 * (sums[0] + sums[1]), sums);
}

#[inline(always)]
unsafe fn set_factors(span: *mut InputSpan, group: usize, scale: f32, sums: [f32; 2]) {
    (*span).coarse[group] = scale;
    (*span).coarse[8 + group] = -scale * (sums[0] + sums[1]);
    for half in 0..2 {
        (*span).fine_scales[2 * group + half] = scale;
        (*span).fine_sums[2 * group + half] = -scale * sums[half];
    }
}
