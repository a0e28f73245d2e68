//! Formats of one or two bits a weight, with one f16 scale for a whole block and no grid.

use super::k_quants::two_bits;
use super::small::each_f16;
use super::{Format, Span, block_format};
use crate::simd::Simd;

/// For each two weights of a ternary block, the power of 3 that brings their digit to the front.
/// The block's bytes are in three planes. The first has `plane` bytes and the second half as many,
/// with five digits in each. The last has an eighth as many, with four.
const fn powers(plane: usize) -> [u16; 128] {
    let (mut powers, mut at) = ([0; 128], 0);
    while at < 8 * plane {
        let digit = match 2 * at / plane {
            0..10 => at / plane,
            halves @ 10..15 => halves - 10,
            _ => 8 * at / plane - 60,
        };
        powers[at / 2] = 3_u16.pow(digit as u32);
        at += 2;
    }
    powers
}

/// The digits of `bytes`, which are those of one quarter of a block with these `powers`.
#[inline(always)]
unsafe fn digits<S: Simd>(bytes: S::I, powers: &[u16; 128], quarter: usize) -> S::I {
    S::ternary_digits(bytes, S::load_bytes(powers[32 * quarter..].as_ptr().cast()))
}

block_format! {
    /// An f16 scale, and a bit for each weight, which is set if the weight is positive.
    Q1_0 { len: 128, bytes: 18, group: 32, top: 2, zero: 1 }
    fn scales(span: Span) -> S::F { each_f16::<S, Self>(span, 0) }
    fn codes(span: Span, quarter: usize) -> S::I {
        let bits = span.block::<Self>(quarter / 2).read(2 + 8 * (quarter % 2));
        S::add_where(S::splat_word(0), bits, 2)
    }
}

block_format! {
    /// An f16 scale, and four consecutive weights in each byte.
    Q2_0 { len: 64, bytes: 18, group: 32, top: 3, zero: 1 }
    fn scales(span: Span) -> S::F { each_f16::<S, Self>(span, 0) }
    fn codes(span: Span, quarter: usize) -> S::I {
        S::load_bit_pairs(span.block::<Self>(quarter).at(2))
    }
}

block_format! {
    /// Planes of 32, 16 and 4 bytes, each a fraction with up to five digits in base 3, and an f16.
    Tq1_0 { len: 256, bytes: 54, group: 32, top: 2, zero: 1 }
    fn scales(span: Span) -> S::F { S::splat_f16(span.read(52)) }
    fn codes(span: Span, quarter: usize) -> S::I {
        let (middle, last) = (span.read::<[u32; 4]>(32), [span.read(48); 4]);
        let bytes = match quarter {
            0 | 1 => S::load_twice(span.data),
            2 => S::load_halves(span.data, [middle; 2].as_ptr().cast()),
            _ => S::load_bytes([middle, middle, middle, last].as_ptr().cast()),
        };
        digits::<S>(bytes, &const { powers(32) }, quarter)
    }
}

block_format! {
    /// Two-bit planes and an f16 scale.
    Tq2_0 { len: 256, bytes: 66, group: 32, top: 3, zero: 1 }
    fn scales(span: Span) -> S::F { S::splat_f16(span.read(64)) }
    fn codes(span: Span, quarter: usize) -> S::I { two_bits::<S>(span, 0, quarter, 0) }
}

block_format! {
    /// Q2_0 with blocks of 128.
    Pq2_0 { len: 128, bytes: 34, group: 32, top: 3, zero: 1 }
    fn scales(span: Span) -> S::F { each_f16::<S, Self>(span, 0) }
    fn codes(span: Span, quarter: usize) -> S::I {
        S::load_bit_pairs(span.block::<Self>(quarter / 2).at(2 + 16 * (quarter % 2)))
    }
}

block_format! {
    /// TQ1_0 with blocks of 128, and so with planes of 16, 8 and 2 bytes.
    Ptq1_0 { len: 128, bytes: 28, group: 32, top: 2, zero: 1 }
    fn scales(span: Span) -> S::F { each_f16::<S, Self>(span, 26) }
    fn codes(span: Span, quarter: usize) -> S::I {
        let block = span.block::<Self>(quarter / 2);
        let [a, b, middle] = block.read::<[u64; 3]>(0);
        let last = u64::from(block.read::<u16>(24)) * 0x0001_0001_0001_0001;
        let bytes = match quarter % 2 {
            0 => [a, b, a, b, a, b, a, b],
            _ => [a, b, middle, middle, middle, middle, middle, last],
        };
        digits::<S>(S::from_u64(bytes), &const { powers(16) }, quarter % 2)
    }
}
