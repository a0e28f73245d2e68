//! The types that store plain floats.

use crate::simd::{Simd, store_some};

pub(crate) trait Float: 'static {
    const BYTES: usize;
    /// Reads 16 values.
    unsafe fn load<S: Simd>(from: *const u8) -> S::F;
}

pub(crate) struct F32;
pub(crate) struct F16;
pub(crate) struct Bf16;

impl Float for F32 {
    const BYTES: usize = 4;
    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> S::F {
        S::load(from.cast())
    }
}

impl Float for F16 {
    const BYTES: usize = 2;
    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> S::F {
        S::load_f16(from)
    }
}

impl Float for Bf16 {
    const BYTES: usize = 2;
    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> S::F {
        S::load_bf16(from)
    }
}

/// Reads up to 16 values from `column` of a row of `columns`, with zeros past its end.
#[inline(always)]
pub(crate) unsafe fn load_float<S: Simd, T: Float>(
    row: *const u8,
    column: usize,
    columns: usize,
) -> S::F {
    let from = row.add(column * T::BYTES);
    if column + 16 <= columns {
        return T::load::<S>(from);
    }
    let mut padded = [0u8; 64];
    from.copy_to_nonoverlapping(padded.as_mut_ptr(), (columns - column) * T::BYTES);
    T::load::<S>(padded.as_ptr())
}

#[inline(always)]
pub(super) unsafe fn expand<S: Simd, T: Float>(from: *const u8, to: *mut f32, count: usize) {
    for at in (0..count).step_by(16) {
        store_some::<S>(to.add(at), count - at, load_float::<S, T>(from, at, count));
    }
}
