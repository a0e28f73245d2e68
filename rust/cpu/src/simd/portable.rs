//! Plain arrays, for any little-endian machine. The compiler vectorises what it can.

use std::array::from_fn;
use std::mem::transmute;

use super::Simd;

pub(crate) struct Portable;

type F = [f32; 16];
type I = [u8; 64];

#[inline]
fn words(v: I) -> [i32; 16] {
    // SAFETY: both are 64 bytes of plain data.
    unsafe { transmute(v) }
}

#[inline]
fn bytes(v: [i32; 16]) -> I {
    // SAFETY: both are 64 bytes of plain data.
    unsafe { transmute(v) }
}

/// Free of branches and of run-time detection, so that loops over it vectorise.
#[inline]
fn widen(bits: u16) -> f32 {
    let magnitude = u32::from(bits & 0x7FFF) << 13;
    let rebiased = (f32::from_bits(magnitude) * f32::from_bits((127 + 112) << 23)).to_bits();
    let special = if bits & 0x7C00 == 0x7C00 { 0x7F80_0000 } else { 0 };
    f32::from_bits(rebiased | special | u32::from(bits & 0x8000) << 16)
}

/// Leaves inlining to the compiler: forced, these loops would multiply the build time.
macro_rules! operations {
    ($(fn $name:ident($($arg:ident: $kind:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(#[inline] unsafe fn $name($($arg: $kind),*) $(-> $result)? $body)*
    };
}

impl Simd for Portable {
    type F = F;
    type I = I;
    const ROOMY: bool = false;
    const PAIRED: bool = false;
    const NARROW: bool = false;

    #[inline]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    operations! {
        fn splat(value: f32) -> F { [value; 16] }
        fn load(from: *const f32) -> F { from.cast::<F>().read_unaligned() }
        fn store(to: *mut f32, v: F) { to.cast::<F>().write_unaligned(v) }
        fn add(a: F, b: F) -> F { from_fn(|i| a[i] + b[i]) }
        fn sub(a: F, b: F) -> F { from_fn(|i| a[i] - b[i]) }
        fn mul(a: F, b: F) -> F { from_fn(|i| a[i] * b[i]) }
        fn div(a: F, b: F) -> F { from_fn(|i| a[i] / b[i]) }
        fn fma(a: F, b: F, c: F) -> F { from_fn(|i| a[i] * b[i] + c[i]) }
        fn max(a: F, b: F) -> F { from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] }) }
        fn min(a: F, b: F) -> F { from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] }) }
        fn round(v: F) -> F {
            // Floats of this size are one apart, and no caller rounds anything near it.
            const COARSE: f32 = 12_582_912.0;
            v.map(|x| x + COARSE - COARSE)
        }
        fn power_of_two(v: F) -> F { v.map(|x| f32::from_bits(((x as i32 + 127) as u32) << 23)) }
        fn if_less(a: F, b: F, then: F, otherwise: F) -> F {
            from_fn(|i| if a[i] < b[i] { then[i] } else { otherwise[i] })
        }
        fn sum(v: F) -> f32 { (0..4).map(|i| v[i] + v[i + 4] + v[i + 8] + v[i + 12]).sum() }
        fn largest(v: F) -> f32 { v.into_iter().fold(f32::NEG_INFINITY, f32::max) }
        fn sums(vectors: *const f32) -> F {
            from_fn(|i| Self::sum(Self::load(vectors.add(16 * i))))
        }
        fn join(a: F, b: F) -> F { from_fn(|i| if i < 8 { a[i] } else { b[i] }) }
        fn spread(v: &F, group: usize, quarter: usize) -> F {
            from_fn(|i| v[(64 * quarter + 4 * i) / group])
        }
        fn transpose(tile: *mut f32) {
            let tile = tile.cast::<[[u32; 16]; 16]>();
            let rows = tile.read_unaligned();
            tile.write_unaligned(from_fn(|i| from_fn(|j| rows[j][i])))
        }

        fn load_f16(from: *const u8) -> F { from.cast::<[u16; 16]>().read_unaligned().map(widen) }
        fn load_bf16(from: *const u8) -> F {
            from.cast::<[u16; 16]>().read_unaligned().map(|x| f32::from_bits(u32::from(x) << 16))
        }
        fn load_i8(from: *const u8) -> F { from.cast::<[i8; 16]>().read().map(f32::from) }
        fn store_i8(to: *mut i8, v: F) { to.cast::<[i8; 16]>().write(v.map(|x| x as i8)) }
        fn splat_f16(bits: u16) -> F { [widen(bits); 16] }
        fn split_f16(bits: u32) -> F {
            Self::join(Self::splat_f16(bits as u16), Self::splat_f16((bits >> 16) as u16))
        }
        fn from_f16(bits: [u16; 8]) -> F { transmute::<[[f32; 8]; 2], F>([bits.map(widen); 2]) }
        fn low_shorts(words: [u32; 8]) -> [u16; 8] { words.map(|x| x as u16) }
        fn from_i8(first: u64, second: u64) -> F { Self::load_i8([first, second].as_ptr().cast()) }
        fn from_ue4m3(bytes: [u32; 4]) -> F {
            let bytes = transmute::<[u32; 4], [u8; 16]>(bytes);
            bytes.map(|x| widen(if x == 127 { 0 } else { u16::from(x & 127) << 7 }))
        }
        fn from_bits(v: I) -> F { transmute::<I, F>(v) }
        fn from_i32(v: I) -> F { words(v).map(|x| x as f32) }

        fn splat_word(word: u32) -> I { bytes([word as i32; 16]) }
        fn load_bytes(from: *const u8) -> I { from.cast::<I>().read() }
        fn store_bytes(to: *mut u8, v: I) { to.cast::<I>().write(v) }
        fn load_halves(first: *const u8, second: *const u8) -> I {
            transmute::<[[u8; 32]; 2], I>([*first.cast(), *second.cast()])
        }
        fn load_twice(from: *const u8) -> I { Self::load_halves(from, from) }
        fn load_nibbles(first: *const u8, second: *const u8) -> I {
            let [a, b]: [[u8; 16]; 2] = [*first.cast(), *second.cast()];
            let split = |bytes: [u8; 16]| [bytes.map(|x| x & 15), bytes.map(|x| x >> 4)];
            transmute::<[[[u8; 16]; 2]; 2], I>([split(a), split(b)])
        }
        fn load_short_nibbles(from: *const u8) -> I {
            let words = from.cast::<[u64; 4]>().read_unaligned();
            Self::from_u64(from_fn(|i| words[i / 2] >> (4 * (i % 2)) & 0x0F0F_0F0F_0F0F_0F0F))
        }
        fn load_bit_pairs(from: *const u8) -> I {
            let nibbles = from.cast::<[u8; 16]>().read().map(|x| u32::from(x) * 0x1001);
            Self::from_u32(nibbles.map(|x| (x | x << 6) & 0x0303_0303))
        }
        fn from_u32(words: [u32; 16]) -> I { transmute::<[u32; 16], I>(words) }
        fn from_u64(words: [u64; 8]) -> I { transmute::<[u64; 8], I>(words) }
        fn field(v: I, first: i32, second: i32, mask: u8) -> I {
            let (v, mask) = (words(v), i32::from_le_bytes([mask; 4]));
            bytes(from_fn(|i| v[i].rotate_right([first, second][i / 8] as u32) & mask))
        }
        fn or(a: I, b: I) -> I { from_fn(|i| a[i] | b[i]) }
        fn add_bytes(v: I, amount: u8) -> I { v.map(|x| x.wrapping_add(amount)) }
        fn add_where(v: I, bits: u64, amount: u8) -> I {
            from_fn(|i| v[i].wrapping_add(amount * (bits >> i & 1) as u8))
        }
        fn negate_where(v: I, bits: *const u8, quarter: usize) -> I {
            let bits = Self::eightfold(bits, quarter);
            from_fn(|i| if bits[i] & 1 << (i % 8) != 0 { v[i].wrapping_neg() } else { v[i] })
        }
        fn eightfold(from: *const u8, quarter: usize) -> I {
            Self::from_u64(from_fn(|i| u64::from_ne_bytes([*from.add(8 * quarter + i); 8])))
        }
        fn xor(a: I, b: I) -> I { from_fn(|i| a[i] ^ b[i]) }
        fn word_fields(v: I, shifts: [u32; 16], mask: u32) -> I {
            let v = words(v);
            Self::from_u32(from_fn(|i| v[i].cast_unsigned() >> shifts[i] & mask))
        }
        fn raised(v: I, shift: u32, mask: u32) -> I {
            Self::from_u32(words(v).map(|x| x.cast_unsigned() << shift & mask))
        }
        fn top_sevens(v: I) -> I { from_fn(|i| v[2 * (i % 32) + 1] >> 1) }
        fn odd_words(v: I) -> I {
            let v = words(v);
            bytes(from_fn(|i| v[2 * (i % 8) + 1]))
        }
        fn load_shorts(from: *const u8) -> I {
            let shorts = from.cast::<[u16; 8]>().read_unaligned();
            Self::from_u32(from_fn(|i| shorts[i % 8].into()))
        }
        fn store_half(to: *mut u8, v: I) { to.copy_from_nonoverlapping(v.as_ptr(), 32) }
        fn zip_bytes(low: I, high: I, half: usize) -> I {
            from_fn(|i| if i % 2 == 0 { low[32 * half + i / 2] } else { high[32 * half + i / 2] })
        }
        fn gather_u32(table: *const u32, index: impl Fn(usize) -> usize) -> I {
            Self::from_u32(from_fn(|i| *table.add(index(i))))
        }
        fn gather_u64(table: *const u64, index: impl Fn(usize) -> usize) -> I {
            Self::from_u64(from_fn(|i| *table.add(index(i))))
        }
        fn ternary_digits(v: I, powers: I) -> I {
            let fronts: I = from_fn(|i| v[i].wrapping_mul(powers[i & !1]));
            fronts.map(|x| ((u16::from(x) * 3) >> 8) as u8)
        }
        fn look_up(table: [u8; 16], v: I) -> I { v.map(|x| table[usize::from(x & 15)]) }

        fn mac(run: I, codes: I, x: I) -> I {
            let products: [i16; 64] = from_fn(|i| i16::from(codes[i]) * i16::from(x[i] as i8));
            let (run, at) = (words(run), |i: usize| i32::from(products[i]));
            bytes(from_fn(|i| run[i] + at(4 * i) + at(4 * i + 1) + at(4 * i + 2) + at(4 * i + 3)))
        }
        fn end_run(totals: I, run: I) -> I {
            let (totals, run) = (words(totals), words(run));
            bytes(from_fn(|i| totals[i] + run[i]))
        }
    }
}
