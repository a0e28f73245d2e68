//! Formats of one or two bits a weight, with one f16 scale for a whole block and no grid.

use super::k_quants::two_bits;
use super::small::each_f16;
use super::{Format, Span, block_format};
use crate::simd::Simd;

/// For each four weights of a TQ1_0 block, the power of 3 that brings their digit to the front,
/// in both halves of a word.
const POWERS: [u32; 64] = {
    let (mut powers, mut word) = ([0; 64], 0);
    while word < 64 {
        let digit = match word {
            0..40 => word / 8,
            40..60 => word / 4 - 10,
            _ => word - 60,
        };
        powers[word] = 0x0001_0001 * 3_u32.pow(digit as u32);
        word += 1;
    }
    powers
};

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
        S::ternary_digits(bytes, S::from_u32(POWERS.as_chunks().0[quarter]))
    }
}

block_format! {
    /// Two-bit planes and an f16 scale.
    Tq2_0 { len: 256, bytes: 66, group: 32, top: 3, zero: 1 }
    fn scales(span: Span) -> S::F { S::splat_f16(span.read(64)) }
    fn codes(span: Span, quarter: usize) -> S::I { two_bits::<S>(span, 0, quarter, 0) }
}
