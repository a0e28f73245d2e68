//! Formats with small blocks. Two blocks of 32 weights, or one of 64, make a quarter of a span.

use super::{Format, Span, block_format, each_byte};
use crate::simd::Simd;

/// For each 32 weights of the span, the f16 at `offset` in their block.
#[inline(always)]
pub(super) unsafe fn each_f16<S: Simd, Q: Format>(span: Span, offset: usize) -> S::F {
    let (mut words, mut shorts) = ([0; 8], [0; 8]);
    for index in 0..8 {
        let block = span.block::<Q>(32 * index / Q::LEN);
        match Q::LEN {
            32 => words[index] = block.read(offset),
            _ => shorts[index] = block.read(offset),
        }
    }
    S::from_f16(if Q::LEN == 32 { S::low_shorts(words) } else { shorts })
}

/// For blocks that start with a scale and then an amount to add.
#[inline(always)]
unsafe fn scales_and_mins<S: Simd, Q: Format>(span: Span) -> S::F {
    S::join(each_f16::<S, Q>(span, 0), S::mul(each_f16::<S, Q>(span, 2), S::splat(-1.0)))
}

#[inline(always)]
unsafe fn blocks<Q: Format>(span: Span, quarter: usize) -> (Span, Span) {
    (span.block::<Q>(2 * quarter), span.block::<Q>(2 * quarter + 1))
}

/// For blocks that end in 16 bytes of nibbles.
#[inline(always)]
unsafe fn four_bits<S: Simd, Q: Format>(span: Span, quarter: usize) -> S::I {
    let (a, b) = blocks::<Q>(span, quarter);
    S::load_nibbles(a.at(Q::BYTES - 16), b.at(Q::BYTES - 16))
}

/// For blocks that have a word of fifth bits before their nibbles.
#[inline(always)]
unsafe fn five_bits<S: Simd, Q: Format>(span: Span, quarter: usize) -> S::I {
    let (a, b) = blocks::<Q>(span, quarter);
    let (first, second) = (a.read::<u32>(Q::BYTES - 20), b.read::<u32>(Q::BYTES - 20));
    S::add_where(four_bits::<S, Q>(span, quarter), u64::from(first) | u64::from(second) << 32, 16)
}

/// The codes of 16 signed levels.
const fn codes_of(levels: [i8; 16], zero: u8) -> [u8; 16] {
    let mut codes = [0; 16];
    let mut index = 0;
    while index < 16 {
        codes[index] = zero.wrapping_add_signed(levels[index]);
        index += 1;
    }
    codes
}

/// The uneven levels of IQ4_NL and IQ4_XS.
pub(super) const IQ4_CODES: [u8; 16] =
    codes_of([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], 128);

/// Twice the values of a float with a sign, two bits of exponent and one of mantissa.
const FP4_CODES: [u8; 16] = codes_of([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], 12);

block_format! {
    /// An f16 scale and 32 signed bytes.
    Q8_0 { len: 32, bytes: 34, group: 32, top: 255, zero: 128 }
    fn scales(span: Span) -> S::F { each_f16::<S, Self>(span, 0) }
    fn codes(span: Span, quarter: usize) -> S::I {
        let (a, b) = blocks::<Self>(span, quarter);
        S::add_bytes(S::load_halves(a.at(2), b.at(2)), 128)
    }
}

block_format! {
    /// An f16 scale and nibbles.
    Q4_0 { len: 32, bytes: 18, group: 32, top: 15, zero: 8 }
    fn scales(span: Span) -> S::F { each_f16::<S, Self>(span, 0) }
    fn codes(span: Span, quarter: usize) -> S::I { four_bits::<S, Self>(span, quarter) }
}

block_format! {
    /// An f16 scale, an f16 to add, and nibbles.
    Q4_1 { len: 32, bytes: 20, group: 32, top: 15, zero: 0 }
    fn scales(span: Span) -> S::F { scales_and_mins::<S, Self>(span) }
    fn codes(span: Span, quarter: usize) -> S::I { four_bits::<S, Self>(span, quarter) }
}

block_format! {
    /// An f16 scale, fifth bits and nibbles.
    Q5_0 { len: 32, bytes: 22, group: 32, top: 31, zero: 16 }
    fn scales(span: Span) -> S::F { each_f16::<S, Self>(span, 0) }
    fn codes(span: Span, quarter: usize) -> S::I { five_bits::<S, Self>(span, quarter) }
}

block_format! {
    /// An f16 scale, an f16 to add, fifth bits and nibbles.
    Q5_1 { len: 32, bytes: 24, group: 32, top: 31, zero: 0 }
    fn scales(span: Span) -> S::F { scales_and_mins::<S, Self>(span) }
    fn codes(span: Span, quarter: usize) -> S::I { five_bits::<S, Self>(span, quarter) }
}

block_format! {
    /// An f16 scale, and nibbles that pick uneven levels.
    Iq4Nl { len: 32, bytes: 18, group: 32, top: 241, zero: 128 }
    fn scales(span: Span) -> S::F { each_f16::<S, Self>(span, 0) }
    fn codes(span: Span, quarter: usize) -> S::I {
        S::look_up(IQ4_CODES, four_bits::<S, Self>(span, quarter))
    }
}

block_format! {
    /// A byte of exponent, and nibbles that are 4-bit floats.
    Mxfp4 { len: 32, bytes: 17, group: 32, top: 24, zero: 12 }
    fn scales(span: Span) -> S::F {
        let mut biased = 0;
        for index in 0..8 {
            biased |= u64::from(span.block::<Self>(index).read::<u8>(0)) << (8 * index);
        }
        let exponents = S::from_i8(biased ^ each_byte(128), biased ^ each_byte(128));
        // The two least scales are subnormal, and so take a second factor.
        let normal = S::max(exponents, S::splat(-126.0));
        S::mul(S::power_of_two(normal), S::power_of_two(S::sub(exponents, normal)))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        S::look_up(FP4_CODES, four_bits::<S, Self>(span, quarter))
    }
}

block_format! {
    /// Four scales that are 8-bit floats, and then for each of them 8 bytes of 4-bit floats.
    Nvfp4 { len: 64, bytes: 36, group: 16, top: 24, zero: 12 }
    fn scales(span: Span) -> S::F {
        let mut bytes = [0; 4];
        for index in 0..4 {
            bytes[index] = span.block::<Self>(index).read(0);
        }
        // The codes are doubled, so this is half of the 256 that restores a scale.
        S::mul(S::from_ue4m3(bytes), S::splat(128.0))
    }
    fn codes(span: Span, quarter: usize) -> S::I {
        S::look_up(FP4_CODES, S::load_short_nibbles(span.block::<Self>(quarter).at(4)))
    }
}
