//! Formats whose indices pick runs of 4 or 8 weights from a grid. All have blocks of 256.

use super::{Format, Span, block_format, each_byte, eight_nibbles, four_fields};
use crate::simd::Simd;

/// Entry `index` of the grid. Masks keep every index inside the size that `set_table` demands.
/// The read is volatile because the compiler would otherwise use gathers, which are slower.
#[inline(always)]
unsafe fn entry<T>(span: Span, index: usize) -> T {
    span.table.cast::<T>().add(index).read_volatile()
}

#[inline(always)]
unsafe fn byte(span: Span, offset: usize) -> usize {
    usize::from(span.read::<u8>(offset))
}

/// Completes seven sign bits in each byte with an eighth, which makes their count even.
#[inline(always)]
fn with_parity(signs: u64) -> u64 {
    let folded = signs ^ signs << 4;
    let folded = folded ^ folded << 2;
    signs | (folded ^ folded << 1) & each_byte(128)
}

/// The signs of 64 weights from two words, each with four fields of seven bits.
#[inline(always)]
fn packed_signs(words: u64) -> u64 {
    let pairs = words & 0x0000_3FFF_0000_3FFF | words << 2 & 0x3FFF_0000_3FFF_0000;
    with_parity(pairs & 0x007F_007F_007F_007F | pairs << 1 & 0x7F00_7F00_7F00_7F00)
}

#[inline(always)]
unsafe fn signed<S: Simd, Q: Format>(magnitudes: S::I, signs: u64) -> S::I {
    S::add_bytes(S::negate_where(magnitudes, signs), Q::ZERO)
}

/// `(2 * level + 1) * unit` times an f16, with the levels one to a byte.
#[inline(always)]
unsafe fn odd_scales<S: Simd>(first: u64, second: u64, unit: f32, factor: u16) -> S::F {
    let odd = S::fma(S::from_i8(first, second), S::splat(2.0 * unit), S::splat(unit));
    S::mul(odd, S::splat_f16(factor))
}

/// The top nibbles of 8 bytes that are `step` apart, one to a byte.
#[inline(always)]
unsafe fn top_nibbles(span: Span, offset: usize, step: usize) -> u64 {
    let mut bytes = 0;
    for index in 0..8 {
        bytes |= u64::from(span.read::<u8>(offset + index * step)) << (8 * index);
    }
    bytes >> 4 & each_byte(15)
}

#[inline(always)]
unsafe fn sixteen_scales<S: Simd>(span: Span, offset: usize) -> S::F {
    let [first, second] = span.read::<[u32; 2]>(offset);
    odd_scales::<S>(eight_nibbles(first), eight_nibbles(second), 0.125, span.read(0))
}

/// An entry of -1, 0 and 1, moved an eighth up or down, as codes that count eighths from 9.
#[inline(always)]
unsafe fn ternary(span: Span, index: usize, down: bool) -> u64 {
    let from_zero = ((entry::<u64>(span, index) & each_byte(3)) + each_byte(1)) & each_byte(3);
    (from_zero << 3) + if down { 0 } else { each_byte(2) }
}

block_format! {
    /// An f16, then for each 32 weights four indices and a word of signs with a scale on top.
    Iq2Xxs { len: 256, bytes: 66, group: 32, top: 86, zero: 43 }
    fn scales(span: Span) -> S::F {
        let levels = top_nibbles(span, 9, 8);
        odd_scales::<S>(levels, levels, 0.125, span.read(0))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        let (at, mut runs) = (2 + 16 * quarter, [0; 8]);
        for i in 0..8 {
            runs[i] = entry(span, byte(span, at + i / 4 * 8 + i % 4));
        }
        let words = span.read::<u64>(at) >> 32 | span.read::<u64>(at + 8) >> 32 << 32;
        signed::<S, Self>(S::from_u64(runs), packed_signs(words))
    }
}

block_format! {
    /// An f16, 32 words of a nine-bit index under seven signs, and nibbles of scale.
    Iq2Xs { len: 256, bytes: 74, group: 16, top: 86, zero: 43 }
    fn scales(span: Span) -> S::F { sixteen_scales::<S>(span, 66) }
    fn codes(span: Span, quarter: usize) -> S::I {
        let (at, mut runs) = (2 + 16 * quarter, [0; 8]);
        for i in 0..8 {
            runs[i] = entry(span, usize::from(span.read::<u16>(at + 2 * i) & 511));
        }
        signed::<S, Self>(S::from_u64(runs), with_parity(S::top_sevens(span.at(at))))
    }
}

block_format! {
    /// An f16, 32 indices, sign bits, two more bits for each index, and nibbles of scale.
    Iq2S { len: 256, bytes: 82, group: 16, top: 86, zero: 43 }
    fn scales(span: Span) -> S::F { sixteen_scales::<S>(span, 74) }
    fn codes(span: Span, quarter: usize) -> S::I {
        let (top, mut runs) = (usize::from(span.read::<u16>(66 + 2 * quarter)), [0; 8]);
        for i in 0..8 {
            runs[i] = entry(span, byte(span, 2 + 8 * quarter + i) | (top >> (2 * i) & 3) << 8);
        }
        signed::<S, Self>(S::from_u64(runs), span.read(34 + 8 * quarter))
    }
}

block_format! {
    /// An f16, 64 indices, then for each 32 weights a word of signs with a scale on top.
    Iq3Xxs { len: 256, bytes: 98, group: 32, top: 124, zero: 62 }
    fn scales(span: Span) -> S::F {
        let levels = top_nibbles(span, 69, 4);
        odd_scales::<S>(levels, levels, 0.25, span.read(0))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        let mut runs = [0; 16];
        for i in 0..16 {
            runs[i] = entry(span, byte(span, 2 + 16 * quarter + i));
        }
        signed::<S, Self>(S::from_u32(runs), packed_signs(span.read(66 + 8 * quarter)))
    }
}

block_format! {
    /// An f16, 64 indices, a ninth bit for each, sign bits, and nibbles of scale.
    Iq3S { len: 256, bytes: 110, group: 32, top: 30, zero: 15 }
    fn scales(span: Span) -> S::F {
        let levels = eight_nibbles(span.read(106));
        odd_scales::<S>(levels, levels, 1.0, span.read(0))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        let (top, mut runs) = (usize::from(span.read::<u16>(66 + 2 * quarter)), [0; 16]);
        for i in 0..16 {
            runs[i] = entry(span, byte(span, 2 + 16 * quarter + i) | (top >> i & 1) << 8);
        }
        signed::<S, Self>(S::from_u32(runs), span.read(74 + 8 * quarter))
    }
}

block_format! {
    /// An f16, 32 indices, then for each 32 weights a word: three more bits for each index,
    /// three of scale, and the direction of the move.
    Iq1S { len: 256, bytes: 50, group: 32, top: 18, zero: 9 }
    fn scales(span: Span) -> S::F {
        let levels = top_nibbles(span, 35, 2) & each_byte(7);
        odd_scales::<S>(levels, levels, 0.125, span.read(0))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        let mut runs = [0; 8];
        for i in 0..8 {
            let word = usize::from(span.read::<u16>(34 + 4 * quarter + i / 4 * 2));
            let index = byte(span, 2 + 8 * quarter + i) | (word >> (3 * (i % 4)) & 7) << 8;
            runs[i] = ternary(span, index, word >> 15 == 1);
        }
        S::from_u64(runs)
    }
}

block_format! {
    /// 32 indices, a nibble for each (three more bits and the direction of the move), and four
    /// words that each hold four scales under a nibble of the block's f16.
    Iq1M { len: 256, bytes: 56, group: 16, top: 18, zero: 9 }
    fn scales(span: Span) -> S::F {
        let (mut levels, mut factor) = ([0; 2], 0);
        for i in 0..4 {
            let word = span.read::<u16>(48 + 2 * i);
            levels[i / 2] |= four_fields(u32::from(word), 3) << (32 * (i % 2));
            factor |= word >> 12 << (4 * i);
        }
        odd_scales::<S>(levels[0], levels[1], 0.125, factor)
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        let (nibbles, mut runs) = (span.read::<u32>(32 + 4 * quarter) as usize, [0; 8]);
        for i in 0..8 {
            let nibble = nibbles >> (4 * i);
            let index = byte(span, 8 * quarter + i) | (nibble & 7) << 8;
            runs[i] = ternary(span, index, nibble & 8 != 0);
        }
        S::from_u64(runs)
    }
}
