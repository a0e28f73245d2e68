//! Formats whose indices pick runs of 4 or 8 weights from a grid. All have blocks of 256.
//!
//! The work for each run sets their speed. So `prepare` extracts a whole span's indices and signs
//! in a few vector operations, and a run then costs at most two loads and a blend.

use super::{Format, Lookups, Span, block_format};
use crate::simd::Simd;

/// An array with `$value` for each `$i`. Unlike `from_fn` it has no closure, so it always inlines.
macro_rules! lanes {
    ($count:expr, $i:ident => $value:expr) => {{
        let mut lanes = [Default::default(); $count];
        for $i in 0..$count {
            lanes[$i] = $value;
        }
        lanes
    }};
}

/// The byte at `offset`, as an index. Volatile reads stay plain loads, which are cheaper than
/// taking lanes out of a vector.
#[inline(always)]
unsafe fn byte_index(span: Span, offset: usize) -> usize {
    span.at(offset).read_volatile().into()
}

#[inline(always)]
unsafe fn prepared_index(span: Span, run: usize) -> usize {
    (&raw const (*span.lookups).indices[run]).read_volatile().into()
}

/// `N` words of four prepared indices. Shifts then take the place of three loads in four.
#[inline(always)]
unsafe fn packed_indices<const N: usize>(span: Span, quarter: usize) -> [u64; N] {
    let words = (&raw const (*span.lookups).indices).cast::<u64>().add(N * quarter);
    lanes!(N, i => words.add(i).read_volatile())
}

#[inline(always)]
fn unpacked(words: &[u64], index: usize) -> usize {
    ((words[index / 4] >> (16 * (index % 4))) as u16).into()
}

/// The grid's entries for the quarter's eight prepared indices.
#[inline(always)]
unsafe fn long_runs<S: Simd>(span: Span, quarter: usize) -> S::I {
    // With paired registers, these formats have too many instructions already to afford shifts.
    if S::PAIRED {
        return S::gather_u64(span.table.cast(), |i| prepared_index(span, 8 * quarter + i));
    }
    let words = packed_indices::<2>(span, quarter);
    S::gather_u64(span.table.cast(), |i| unpacked(&words, i))
}

/// The grid's entries for the quarter's 16 prepared indices.
#[inline(always)]
unsafe fn short_runs<S: Simd>(span: Span, quarter: usize) -> S::I {
    let words = packed_indices::<4>(span, quarter);
    S::gather_u32(span.table.cast(), |i| unpacked(&words, i))
}

#[inline(always)]
unsafe fn prepared_signs(span: Span) -> *const u8 {
    (&raw const (*span.lookups).signs).cast()
}

#[inline(always)]
unsafe fn set_indices<S: Simd>(to: *mut Lookups, half: usize, indices: S::I) {
    S::store_bytes((&raw mut (*to).indices[32 * half]).cast(), indices);
}

/// For blocks with the low bytes of 64 indices after their f16.
#[inline(always)]
unsafe fn set_short_indices<S: Simd>(to: *mut Lookups, span: Span, high: S::I) {
    for half in 0..2 {
        set_indices::<S>(to, half, S::zip_bytes(S::load_bytes(span.at(2)), high, half));
    }
}

#[inline(always)]
unsafe fn set_signs<S: Simd>(to: *mut Lookups, signs: S::I) {
    S::store_half((&raw mut (*to).signs).cast(), signs);
}

/// The quarter's codes, from its magnitudes and the span's 32 bytes of sign bits.
#[inline(always)]
unsafe fn signed<S: Simd, Q: Format>(magnitudes: S::I, signs: *const u8, quarter: usize) -> S::I {
    S::add_bytes(S::negate_where(magnitudes, signs, quarter), Q::ZERO)
}

/// Completes seven sign bits in each byte with an eighth, which makes their count even.
#[inline(always)]
unsafe fn with_parity<S: Simd>(signs: S::I) -> S::I {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    S::or(signs, S::look_up(ODD, S::xor(signs, S::field(signs, 4, 4, 15))))
}

/// The first four fields of `bits` bits in each word, one to a byte.
#[inline(always)]
unsafe fn four_fields<S: Simd>(words: S::I, bits: u32) -> S::I {
    let (pair, field) = ((1 << (2 * bits)) - 1, ((1 << bits) - 1) * 0x0001_0001);
    let pairs = S::or(S::raised(words, 0, pair), S::raised(words, 16 - 2 * bits, pair << 16));
    S::or(S::raised(pairs, 0, field), S::raised(pairs, 8 - bits, field << 8))
}

/// `(2 * level + 1) * unit` times an f16.
#[inline(always)]
unsafe fn odd_scales<S: Simd>(levels: S::I, unit: f32, factor: u16) -> S::F {
    let odd = S::fma(S::from_i32(levels), S::splat(2.0 * unit), S::splat(unit));
    S::mul(odd, S::splat_f16(factor))
}

#[inline(always)]
unsafe fn sixteen_scales<S: Simd>(span: Span, offset: usize) -> S::F {
    let words = S::from_u32(lanes!(16, i => span.read(offset + i / 8 * 4)));
    let levels = S::word_fields(words, lanes!(16, i => i as u32 % 8 * 4), 15);
    odd_scales::<S>(levels, 0.125, span.read(0))
}

/// IQ2_XXS's words of signs and scales, in both halves.
#[inline(always)]
unsafe fn odd_words<S: Simd>(span: Span) -> S::I {
    S::odd_words(S::load_bytes(span.at(2)))
}

block_format! {
    /// An f16, then for each 32 weights four indices and a word of signs with a scale on top.
    Iq2Xxs { len: 256, bytes: 66, group: 32, top: 86, zero: 43, grid: true }
    fn prepare(span: Span, to: *mut Lookups) {
        set_signs::<S>(to, with_parity::<S>(four_fields::<S>(odd_words::<S>(span), 7)));
    }
    fn scales(span: Span) -> S::F {
        odd_scales::<S>(S::word_fields(odd_words::<S>(span), [28; 16], 15), 0.125, span.read(0))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        let at = 2 + 16 * quarter;
        let runs = S::gather_u64(span.table.cast(), |i| byte_index(span, at + i / 4 * 8 + i % 4));
        signed::<S, Self>(runs, prepared_signs(span), quarter)
    }
}

block_format! {
    /// An f16, 32 words of a nine-bit index under seven signs, and nibbles of scale.
    Iq2Xs { len: 256, bytes: 74, group: 16, top: 86, zero: 43, grid: true }
    fn prepare(span: Span, to: *mut Lookups) {
        let words = S::load_bytes(span.at(2));
        set_indices::<S>(to, 0, S::raised(words, 0, 0x01FF_01FF));
        set_signs::<S>(to, with_parity::<S>(S::top_sevens(words)));
    }
    fn scales(span: Span) -> S::F { sixteen_scales::<S>(span, 66) }
    fn codes(span: Span, quarter: usize) -> S::I {
        signed::<S, Self>(long_runs::<S>(span, quarter), prepared_signs(span), quarter)
    }
}

block_format! {
    /// An f16, 32 indices, sign bits, two more bits for each index, and nibbles of scale.
    Iq2S { len: 256, bytes: 82, group: 16, top: 86, zero: 43, grid: true }
    fn prepare(span: Span, to: *mut Lookups) {
        let (low, high) = (S::load_twice(span.at(2)), S::load_bit_pairs(span.at(66)));
        set_indices::<S>(to, 0, S::zip_bytes(low, high, 0));
    }
    fn scales(span: Span) -> S::F { sixteen_scales::<S>(span, 74) }
    fn codes(span: Span, quarter: usize) -> S::I {
        signed::<S, Self>(long_runs::<S>(span, quarter), span.at(34), quarter)
    }
}

block_format! {
    /// An f16, 64 indices, then for each 32 weights a word of signs with a scale on top.
    ///
    /// Its grid is small enough to be kept as codes for each of the 16 choices of signs.
    Iq3Xxs { len: 256, bytes: 98, group: 32, top: 124, zero: 62, grid: true }
    fn prepare(span: Span, to: *mut Lookups) {
        let signs = with_parity::<S>(four_fields::<S>(S::load_twice(span.at(66)), 7));
        let nibbles = S::zip_bytes(S::field(signs, 0, 0, 15), S::field(signs, 4, 4, 15), 0);
        set_short_indices::<S>(to, span, nibbles);
    }
    fn scales(span: Span) -> S::F {
        let levels = S::word_fields(S::load_twice(span.at(66)), [28; 16], 15);
        odd_scales::<S>(levels, 0.25, span.read(0))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        short_runs::<S>(span, quarter)
    }
}

block_format! {
    /// An f16, 64 indices, a ninth bit for each, sign bits, and nibbles of scale.
    Iq3S { len: 256, bytes: 110, group: 32, top: 30, zero: 15, grid: true }
    fn prepare(span: Span, to: *mut Lookups) {
        set_short_indices::<S>(to, span, S::add_where(S::splat_word(0), span.read(66), 1));
    }
    fn scales(span: Span) -> S::F {
        let shifts = lanes!(16, i => i as u32 % 8 * 4);
        let levels = S::word_fields(S::splat_word(span.read(106)), shifts, 15);
        odd_scales::<S>(levels, 1.0, span.read(0))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        signed::<S, Self>(short_runs::<S>(span, quarter), span.at(74), quarter)
    }
}

/// The IQ1 types move their entries an eighth down or up, and their codes count eighths. The grid
/// is kept as the codes of a move down. This is what to add, by a nibble whose top bit means down.
const MOVES: [u8; 16] = [2, 2, 2, 2, 2, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0, 0];

block_format! {
    /// An f16, 32 indices, then for each 32 weights a word: three more bits for each index,
    /// three of scale, and the direction of the move.
    Iq1S { len: 256, bytes: 50, group: 32, top: 18, zero: 9, grid: true }
    fn prepare(span: Span, to: *mut Lookups) {
        let words = S::load_shorts(span.at(34));
        let (low, high) = (S::load_twice(span.at(2)), four_fields::<S>(words, 3));
        set_indices::<S>(to, 0, S::zip_bytes(low, high, 0));
        let down = S::word_fields(words, [12; 16], 8);
        let down = S::or(down, S::raised(down, 8, !0));
        set_signs::<S>(to, S::look_up(MOVES, S::or(down, S::raised(down, 16, !0))));
    }
    fn scales(span: Span) -> S::F {
        let levels = S::word_fields(S::load_shorts(span.at(34)), [12; 16], 7);
        odd_scales::<S>(levels, 0.125, span.read(0))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        S::or(long_runs::<S>(span, quarter), S::eightfold(prepared_signs(span), quarter))
    }
}

block_format! {
    /// 32 indices, a nibble for each (three more bits and the direction of the move), and four
    /// words that each hold four scales under a nibble of the block's f16.
    Iq1M { len: 256, bytes: 56, group: 16, top: 18, zero: 9, grid: true }
    fn prepare(span: Span, to: *mut Lookups) {
        let nibbles = four_fields::<S>(S::load_shorts(span.at(32)), 4);
        let high = S::field(nibbles, 0, 0, 7);
        set_indices::<S>(to, 0, S::zip_bytes(S::load_twice(span.at(0)), high, 0));
        set_signs::<S>(to, S::look_up(MOVES, nibbles));
    }
    fn scales(span: Span) -> S::F {
        // The product moves each word's nibble to its own place in the top 16 bits.
        let nibbles = span.read::<u64>(48) >> 12 & 0x000F_000F_000F_000F;
        let factor = (nibbles.wrapping_mul(0x0001_0010_0100_1000) >> 48) as u16;
        let words = S::from_u32(lanes!(16, i => span.read(48 + i / 8 * 4)));
        let shifts = lanes!(16, i => i as u32 % 4 * 3 + i as u32 / 4 % 2 * 16);
        odd_scales::<S>(S::word_fields(words, shifts, 7), 0.125, factor)
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        S::or(long_runs::<S>(span, quarter), S::eightfold(prepared_signs(span), quarter))
    }
}
