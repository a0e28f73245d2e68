//! The types that keys and values are stored in.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::simd::Simd;

/// The quantised types use GGUF's blocks of 32 values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvType {
    F16,
    Q8_0,
    Q4_0,
}

impl KvType {
    pub fn row_bytes(self, dim: usize) -> usize {
        match self {
            KvType::F16 => 2 * dim,
            KvType::Q8_0 => dim / 32 * Q8::BYTES,
            KvType::Q4_0 => dim / 32 * Q4::BYTES,
        }
    }

    /// Head sizes are multiples of this.
    pub(super) fn granule(self) -> usize {
        if self == KvType::F16 { 8 } else { 32 }
    }
}

/// Encodes `values` at the start of `out`. Quantised types take whole blocks.
pub fn store_kv(kind: KvType, values: &[f32], out: &mut [u8]) {
    assert!(kind == KvType::F16 || values.len().is_multiple_of(32), "KV blocks hold 32 values");
    let out = &mut out[..kind.row_bytes(values.len())];
    for (values, out) in values.chunks(32).zip(out.chunks_mut(kind.row_bytes(32))) {
        match kind {
            KvType::F16 => {
                let halves = &mut [f16::ZERO; 32][..values.len()];
                halves.convert_from_f32_slice(values);
                for (half, out) in halves.iter().zip(out.chunks_exact_mut(2)) {
                    out.copy_from_slice(&half.to_le_bytes());
                }
            }
            KvType::Q8_0 => {
                let largest = f32::from_bits(values.iter().map(magnitude).fold(0, u32::max));
                let inverse = store_scale(largest / 127.0, out);
                for (value, out) in values.iter().zip(&mut out[2..]) {
                    // Rounds halves away from zero, without a call into the maths library.
                    *out = (value * inverse + 0.5_f32.next_down().copysign(value * inverse)) as i8
                        as u8;
                }
            }
            KvType::Q4_0 => {
                // The value of largest magnitude gets -8, the one level with no opposite.
                let extreme = values
                    .iter()
                    .fold(0.0, |a, b| if magnitude(b) > magnitude(&a) { *b } else { a });
                let inverse = store_scale(extreme / -8.0, out);
                let code = |value: f32| ((value * inverse + 8.5) as u8).min(15);
                for i in 0..16 {
                    out[2 + i] = code(values[i]) | code(values[16 + i]) << 4;
                }
            }
        }
    }
}

/// Orders values by size with NaN the largest, so that one becomes its block's scale.
fn magnitude(value: &f32) -> u32 {
    value.abs().to_bits()
}

/// Returns what values are multiplied by.
fn store_scale(scale: f32, block: &mut [u8]) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// Reads stored rows 32 values at a time.
pub(super) trait Stored: 'static {
    /// The bytes of 32 values.
    const BYTES: usize;

    unsafe fn load<S: Simd>(from: *const u8) -> [S::F; 2];

    /// Reads the piece `index` of a row of `dim` values, with zeros past the row's end.
    #[inline(always)]
    unsafe fn piece<S: Simd>(row: *const u8, index: usize, _dim: usize) -> [S::F; 2] {
        Self::load::<S>(row.add(index * Self::BYTES))
    }
}

pub(super) struct Half;
/// F16 rows that end in part of a piece.
pub(super) struct Ragged;
pub(super) struct Q8;
pub(super) struct Q4;

impl Stored for Half {
    const BYTES: usize = 64;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> [S::F; 2] {
        [S::load_f16(from), S::load_f16(from.add(32))]
    }
}

impl Stored for Ragged {
    const BYTES: usize = Half::BYTES;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> [S::F; 2] {
        Half::load::<S>(from)
    }

    #[inline(always)]
    unsafe fn piece<S: Simd>(row: *const u8, index: usize, dim: usize) -> [S::F; 2] {
        let (from, zero) = (row.add(index * Self::BYTES), S::splat(0.0));
        let eights = from.cast::<[u16; 8]>();
        match dim - 32 * index {
            32.. => Self::load::<S>(from),
            24.. => [S::load_f16(from), S::join(S::from_f16(eights.add(2).read_unaligned()), zero)],
            16.. => [S::load_f16(from), zero],
            _ => [S::join(S::from_f16(eights.read_unaligned()), zero), zero],
        }
    }
}

impl Stored for Q8 {
    const BYTES: usize = 34;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> [S::F; 2] {
        let scale = S::splat_f16(from.cast::<u16>().read_unaligned());
        [S::mul(S::load_i8(from.add(2)), scale), S::mul(S::load_i8(from.add(18)), scale)]
    }
}

impl Stored for Q4 {
    const BYTES: usize = 18;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> [S::F; 2] {
        let scale = S::splat_f16(from.cast::<u16>().read_unaligned());
        let (packed, mut levels) = (from.add(2), [0; 64]);
        let centred = S::add_bytes(S::load_nibbles(packed, packed), 8_u8.wrapping_neg());
        S::store_bytes(levels.as_mut_ptr(), centred);
        [
            S::mul(S::load_i8(levels.as_ptr()), scale),
            S::mul(S::load_i8(levels.as_ptr().add(16)), scale),
        ]
    }
}

/// Evaluates `$body` with the type `$T` standing for the stored type of `$side`.
macro_rules! with_stored {
    ($side:expr, $T:ident => $body:expr) => {
        match $side.kind {
            $crate::KvType::F16 if $side.dim % 32 != 0 => {
                type $T = $crate::attention::kv::Ragged;
                $body
            }
            $crate::KvType::F16 => {
                type $T = $crate::attention::kv::Half;
                $body
            }
            $crate::KvType::Q8_0 => {
                type $T = $crate::attention::kv::Q8;
                $body
            }
            $crate::KvType::Q4_0 => {
                type $T = $crate::attention::kv::Q4;
                $body
            }
        }
    };
}
pub(super) use with_stored;
