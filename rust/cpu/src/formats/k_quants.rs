//! Formats with blocks of 256 weights, in which one f16 multiplies a small integer scale per group.

use super::small::IQ4_CODES;
use super::{Format, Span, block_format, each_byte, eight_nibbles, four_fields};
use crate::simd::Simd;

/// Two f16 factors, then 8 scales and 8 mins of 6 bits in three words. The first two words hold
/// the first four of each, and in their spare bits the tops of the last four, whose low nibbles
/// share the third word.
#[inline(always)]
unsafe fn six_bit_scales<S: Simd>(span: Span) -> S::F {
    let (heads, shared) = (span.read::<u64>(4), u64::from(span.read::<u32>(12)));
    let early = heads & each_byte(63);
    let late = (shared | shared >> 4 << 32) & each_byte(15) | heads >> 2 & each_byte(48);
    let integers = S::from_i8(early & 0xFFFF_FFFF | late << 32, early >> 32 | late >> 32 << 32);
    S::mul(integers, S::split_f16(span.read(0)))
}

/// Each 32 bytes from `offset` hold 32 weights in their low nibbles and 32 in their high ones.
#[inline(always)]
unsafe fn four_bits<S: Simd>(span: Span, offset: usize, quarter: usize) -> S::I {
    S::field(S::load_twice(span.at(offset + 32 * quarter)), 0, 4, 15)
}

/// Each 32 bytes from `offset` hold four planes of two bits. They go to bit `to` and the next.
#[inline(always)]
pub(super) unsafe fn two_bits<S: Simd>(span: Span, offset: usize, quarter: usize, to: i32) -> S::I {
    let from = 4 * (quarter as i32 % 2) - to;
    S::field(S::load_twice(span.at(offset + 32 * (quarter / 2))), from, from + 2, 3 << to)
}

/// The 32 bytes at `offset` hold eight planes of one bit, which goes to bit `to`.
#[inline(always)]
unsafe fn one_bit<S: Simd>(span: Span, offset: usize, quarter: usize, to: i32) -> S::I {
    let from = 2 * quarter as i32 - to;
    S::field(S::load_twice(span.at(offset)), from, from + 1, 1 << to)
}

block_format! {
    /// 16 bytes of a scale and a min each, two-bit planes, and an f16 for each kind of factor.
    Q2K { len: 256, bytes: 84, group: 16, top: 3, zero: 0 }
    fn scales(span: Span) -> S::F {
        let [a, b] = span.read::<[u64; 2]>(0);
        S::mul(S::from_i8(a & each_byte(15), b & each_byte(15)), S::splat_f16(span.read(80)))
    }
    fn mins(span: Span) -> S::F {
        let [a, b] = span.read::<[u64; 2]>(0);
        let integers = S::from_i8(a >> 4 & each_byte(15), b >> 4 & each_byte(15));
        S::mul(integers, S::splat_f16(span.read(82)))
    }
    fn codes(span: Span, quarter: usize) -> S::I { two_bits::<S>(span, 16, quarter, 0) }
}

block_format! {
    /// Third bits, two-bit planes, 16 scales (nibbles, then their top two bits), and an f16.
    Q3K { len: 256, bytes: 110, group: 16, top: 7, zero: 4 }
    fn scales(span: Span) -> S::F {
        let (low, top) = (span.read::<u64>(96), u64::from(span.read::<u32>(104)));
        let top = top | top >> 2 << 32;
        let first = low & each_byte(15) | top << 4 & each_byte(48);
        let second = low >> 4 & each_byte(15) | top & each_byte(48);
        S::mul(S::sub(S::from_i8(first, second), S::splat(32.0)), S::splat_f16(span.read(108)))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        S::or(two_bits::<S>(span, 32, quarter, 0), one_bit::<S>(span, 0, quarter, 2))
    }
}

block_format! {
    /// Six-bit scales and mins, and nibbles.
    Q4K { len: 256, bytes: 144, group: 32, top: 15, zero: 0 }
    fn scales(span: Span) -> S::F { six_bit_scales::<S>(span) }
    fn codes(span: Span, quarter: usize) -> S::I { four_bits::<S>(span, 16, quarter) }
}

block_format! {
    /// Six-bit scales and mins, fifth bits, and nibbles.
    Q5K { len: 256, bytes: 176, group: 32, top: 31, zero: 0 }
    fn scales(span: Span) -> S::F { six_bit_scales::<S>(span) }
    fn codes(span: Span, quarter: usize) -> S::I {
        S::or(four_bits::<S>(span, 48, quarter), one_bit::<S>(span, 16, quarter, 4))
    }
}

block_format! {
    /// Nibbles in planes of 64 weights, two-bit planes, 16 signed scales, and an f16.
    Q6K { len: 256, bytes: 210, group: 16, top: 63, zero: 32 }
    fn scales(span: Span) -> S::F { S::mul(S::load_i8(span.at(192)), S::splat_f16(span.read(208))) }
    fn codes(span: Span, quarter: usize) -> S::I {
        let from = 4 * (quarter as i32 % 2);
        let low = S::field(S::load_bytes(span.at(64 * (quarter / 2))), from, from, 15);
        S::or(low, two_bits::<S>(span, 128, quarter, 4))
    }
}

block_format! {
    /// An f16, 8 scales (their top two bits, then nibbles), and nibbles that pick uneven levels.
    Iq4Xs { len: 256, bytes: 136, group: 32, top: 241, zero: 128 }
    fn scales(span: Span) -> S::F {
        let top = u32::from(span.read::<u16>(2));
        let top = four_fields(top, 2) | four_fields(top >> 8, 2) << 32;
        let biased = eight_nibbles(span.read(4)) | top << 4;
        S::mul(S::sub(S::from_i8(biased, biased), S::splat(32.0)), S::splat_f16(span.read(0)))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        let first = span.at(8 + 32 * quarter);
        S::look_up(IQ4_CODES, S::load_nibbles(first, first.add(16)))
    }
}
