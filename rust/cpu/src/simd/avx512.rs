//! AVX-512 with VNNI: a vector is one register.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx2::Avx2;
use super::{LONE_PAIRS, Simd, Unaligned, operations};

pub(crate) struct Avx512;

pub(super) fn detected() -> bool {
    super::avx2::detected()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vnni")
}

type F = __m512;
type I = __m512i;

/// The even and the odd 128-bit lanes of `a` followed by `b`.
#[inline(always)]
unsafe fn deal(a: F, b: F) -> [F; 2] {
    [_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xDD>(a, b)]
}

/// Loads four vectors and transposes the 4 by 4 words in each of their 128-bit lanes.
#[inline(always)]
unsafe fn load_crossed(from: *const f32) -> [F; 4] {
    let (a, b) = (_mm512_loadu_ps(from), _mm512_loadu_ps(from.add(16)));
    let (c, d) = (_mm512_loadu_ps(from.add(32)), _mm512_loadu_ps(from.add(48)));
    let (ab_low, ab_high) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
    let (cd_low, cd_high) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
    [
        _mm512_shuffle_ps::<0x44>(ab_low, cd_low),
        _mm512_shuffle_ps::<0xEE>(ab_low, cd_low),
        _mm512_shuffle_ps::<0x44>(ab_high, cd_high),
        _mm512_shuffle_ps::<0xEE>(ab_high, cd_high),
    ]
}

#[inline(always)]
unsafe fn add_neighbours(a: F, b: F) -> F {
    _mm512_add_ps(_mm512_shuffle_ps::<0x88>(a, b), _mm512_shuffle_ps::<0xDD>(a, b))
}

#[inline(always)]
unsafe fn add_lanes(a: F, b: F) -> F {
    let [even, odd] = deal(a, b);
    _mm512_add_ps(even, odd)
}

#[inline(always)]
unsafe fn halves(first: i32, second: i32) -> I {
    _mm512_mask_blend_epi32(0xFF00, _mm512_set1_epi32(first), _mm512_set1_epi32(second))
}

#[inline(always)]
unsafe fn joined([first, second]: [__m256i; 2]) -> I {
    _mm512_inserti64x4::<1>(_mm512_castsi256_si512(first), second)
}

impl Simd for Avx512 {
    type F = F;
    type I = I;
    const ROOMY: bool = true;
    const PAIRED: bool = false;
    const NARROW: bool = false;

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,bmi1,bmi2")]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    operations! {
        fn splat(value: f32) -> F { _mm512_set1_ps(value) }
        fn load(from: *const f32) -> F { _mm512_loadu_ps(from) }
        fn store(to: *mut f32, v: F) { _mm512_storeu_ps(to, v) }
        fn add(a: F, b: F) -> F { _mm512_add_ps(a, b) }
        fn sub(a: F, b: F) -> F { _mm512_sub_ps(a, b) }
        fn mul(a: F, b: F) -> F { _mm512_mul_ps(a, b) }
        fn div(a: F, b: F) -> F { _mm512_div_ps(a, b) }
        fn fma(a: F, b: F, c: F) -> F { _mm512_fmadd_ps(a, b, c) }
        fn max(a: F, b: F) -> F { _mm512_max_ps(a, b) }
        fn min(a: F, b: F) -> F { _mm512_min_ps(a, b) }
        fn round(v: F) -> F { _mm512_roundscale_ps::<_MM_FROUND_NO_EXC>(v) }
        fn power_of_two(v: F) -> F {
            let biased = _mm512_add_epi32(_mm512_cvtps_epi32(v), _mm512_set1_epi32(127));
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(biased))
        }
        fn if_less(a: F, b: F, then: F, otherwise: F) -> F {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
        }
        fn sum(v: F) -> f32 { _mm512_reduce_add_ps(v) }
        fn largest(v: F) -> f32 { _mm512_reduce_max_ps(v) }
        fn sums(vectors: *const f32) -> F {
            let mut fours = [_mm512_setzero_ps(); 4];
            for i in 0..4 {
                let at = vectors.add(64 * i);
                fours[i] = add_neighbours(
                    add_neighbours(Self::load(at), Self::load(at.add(16))),
                    add_neighbours(Self::load(at.add(32)), Self::load(at.add(48))),
                );
            }
            add_lanes(add_lanes(fours[0], fours[1]), add_lanes(fours[2], fours[3]))
        }
        fn join(a: F, b: F) -> F { _mm512_mask_blend_ps(0xFF00, a, b) }
        fn spread(v: &[f32; 16], group: usize, quarter: usize) -> F {
            let mut index = [0; 16];
            for lane in 0..16 {
                index[lane] = ((64 * quarter + 4 * lane) / group) as u32;
            }
            _mm512_permutexvar_ps(Self::from_u32(index), Self::load(v.as_ptr()))
        }
        fn transpose(tile: *mut f32) {
            let (a, b) = (load_crossed(tile), load_crossed(tile.add(64)));
            let (c, d) = (load_crossed(tile.add(128)), load_crossed(tile.add(192)));
            for i in 0..4 {
                let (ab, cd) = (deal(a[i], b[i]), deal(c[i], d[i]));
                for j in 0..2 {
                    let [near, far] = deal(ab[j], cd[j]);
                    Self::store(tile.add(16 * (4 * j + i)), near);
                    Self::store(tile.add(16 * (4 * j + i + 8)), far);
                }
            }
        }

        fn load_f16(from: *const u8) -> F { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        fn load_bf16(from: *const u8) -> F {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
        }
        fn load_i8(from: *const u8) -> F {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
        }
        fn store_i8(to: *mut i8, v: F) {
            _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(v)))
        }
        fn splat_f16(bits: u16) -> F { _mm512_cvtph_ps(_mm256_set1_epi16(bits as i16)) }
        fn split_f16(bits: u32) -> F {
            let both = _mm512_castps128_ps512(_mm_cvtph_ps(_mm_cvtsi32_si128(bits as i32)));
            _mm512_permutexvar_ps(halves(0, 1), both)
        }
        fn from_f16(bits: [u16; 8]) -> F {
            _mm512_cvtph_ps(_mm256_broadcastsi128_si256(transmute::<[u16; 8], __m128i>(bits)))
        }
        fn low_shorts(words: [u32; 8]) -> [u16; 8] { Avx2::low_shorts(words) }
        fn from_i8(first: u64, second: u64) -> F {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_set_epi64x(second as i64, first as i64)))
        }
        fn from_ue4m3(bytes: [u32; 4]) -> F { _mm512_cvtph_ps(super::avx2::ue4m3_halves(bytes)) }
        fn from_bits(v: I) -> F { _mm512_castsi512_ps(v) }
        fn from_i32(v: I) -> F { _mm512_cvtepi32_ps(v) }

        fn splat_word(word: u32) -> I { _mm512_set1_epi32(word as i32) }
        fn load_bytes(from: *const u8) -> I { _mm512_loadu_si512(from.cast()) }
        fn store_bytes(to: *mut u8, v: I) { _mm512_storeu_si512(to.cast(), v) }
        fn load_halves(first: *const u8, second: *const u8) -> I {
            let first = _mm512_castsi256_si512(_mm256_loadu_si256(first.cast()));
            _mm512_inserti64x4::<1>(first, _mm256_loadu_si256(second.cast()))
        }
        fn load_twice(from: *const u8) -> I {
            _mm512_broadcast_i64x4(_mm256_loadu_si256(from.cast()))
        }
        fn load_nibbles(first: *const u8, second: *const u8) -> I {
            let first = _mm512_broadcast_i32x4(_mm_loadu_si128(first.cast()));
            let both = _mm512_mask_broadcast_i32x4(first, 0xFF00, _mm_loadu_si128(second.cast()));
            let shifted = _mm512_srlv_epi64(both, Self::from_u64([0, 0, 4, 4, 0, 0, 4, 4]));
            _mm512_and_si512(shifted, _mm512_set1_epi8(15))
        }
        fn load_short_nibbles(from: *const u8) -> I {
            let bytes = _mm512_castsi256_si512(_mm256_loadu_si256(from.cast()));
            let twice = _mm512_permutexvar_epi64(Self::from_u64([0, 0, 1, 1, 2, 2, 3, 3]), bytes);
            let shifted = _mm512_srlv_epi64(twice, Self::from_u64([0, 4, 0, 4, 0, 4, 0, 4]));
            _mm512_and_si512(shifted, _mm512_set1_epi8(15))
        }
        fn load_bit_pairs(from: *const u8) -> I {
            let own = Self::from_u32([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]);
            let bytes = _mm512_broadcast_i32x4(_mm_loadu_si128(from.cast()));
            let spread = _mm512_shuffle_epi8(bytes, _mm512_mullo_epi32(own, _mm512_set1_epi8(1)));
            let nibbles = _mm512_srlv_epi16(spread, _mm512_set1_epi32(4 << 16));
            Self::look_up(LONE_PAIRS, _mm512_and_si512(nibbles, _mm512_set1_epi16(0x0C03)))
        }
        fn from_u32(words: [u32; 16]) -> I { transmute::<[u32; 16], I>(words) }
        fn from_u64(words: [u64; 8]) -> I { transmute::<[u64; 8], I>(words) }
        fn field(v: I, first: i32, second: i32, mask: u8) -> I {
            let turned = _mm512_rorv_epi32(v, halves(first & 31, second & 31));
            _mm512_and_si512(turned, _mm512_set1_epi8(mask as i8))
        }
        fn or(a: I, b: I) -> I { _mm512_or_si512(a, b) }
        fn add_bytes(v: I, amount: u8) -> I { _mm512_add_epi8(v, _mm512_set1_epi8(amount as i8)) }
        fn add_where(v: I, bits: u64, amount: u8) -> I {
            _mm512_mask_add_epi8(v, bits, v, _mm512_set1_epi8(amount as i8))
        }
        fn negate_where(v: I, bits: *const u8, quarter: usize) -> I {
            let bits = bits.add(8 * quarter).cast::<Unaligned<u64>>().read_volatile().0;
            _mm512_mask_sub_epi8(v, bits, _mm512_setzero_si512(), v)
        }
        fn eightfold(from: *const u8, quarter: usize) -> I {
            let bytes = from.add(8 * quarter).cast::<Unaligned<i64>>().read_volatile().0;
            let own = Self::from_u32([0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7]);
            let order = _mm512_mullo_epi32(own, _mm512_set1_epi8(1));
            _mm512_shuffle_epi8(_mm512_set1_epi64(bytes), order)
        }
        fn xor(a: I, b: I) -> I { _mm512_xor_si512(a, b) }
        fn word_fields(v: I, shifts: [u32; 16], mask: u32) -> I {
            _mm512_and_si512(_mm512_srlv_epi32(v, Self::from_u32(shifts)), Self::splat_word(mask))
        }
        fn raised(v: I, shift: u32, mask: u32) -> I {
            _mm512_and_si512(_mm512_sllv_epi32(v, Self::splat_word(shift)), Self::splat_word(mask))
        }
        fn top_sevens(v: I) -> I {
            _mm512_zextsi256_si512(_mm512_cvtepi16_epi8(_mm512_srli_epi16::<9>(v)))
        }
        fn odd_words(v: I) -> I {
            let odd = [1, 3, 5, 7, 9, 11, 13, 15, 1, 3, 5, 7, 9, 11, 13, 15];
            _mm512_permutexvar_epi32(Self::from_u32(odd), v)
        }
        fn load_shorts(from: *const u8) -> I {
            _mm512_cvtepu16_epi32(_mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())))
        }
        fn store_half(to: *mut u8, v: I) {
            _mm256_storeu_si256(to.cast(), _mm512_castsi512_si256(v))
        }
        fn zip_bytes(low: I, high: I, half: usize) -> I {
            let low = _mm512_cvtepu8_epi16(transmute::<I, [__m256i; 2]>(low)[half]);
            let high = _mm512_cvtepu8_epi16(transmute::<I, [__m256i; 2]>(high)[half]);
            _mm512_or_si512(low, _mm512_slli_epi16::<8>(high))
        }
        fn gather_u32(table: *const u32, index: impl Fn(usize) -> usize) -> I {
            joined(Avx2::gather_u32(table, index))
        }
        fn gather_u64(table: *const u64, index: impl Fn(usize) -> usize) -> I {
            joined(Avx2::gather_u64(table, index))
        }
        fn ternary_digits(v: I, powers: I) -> I {
            let (high, three) = (_mm512_set1_epi16(-256), _mm512_set1_epi16(3));
            let even = _mm512_mullo_epi16(v, _mm512_slli_epi16::<8>(powers));
            let odd = _mm512_mullo_epi16(_mm512_and_si512(v, high), powers);
            let odd = _mm512_slli_epi16::<8>(_mm512_mulhi_epu16(odd, three));
            _mm512_or_si512(_mm512_mulhi_epu16(even, three), odd)
        }
        fn look_up(table: [u8; 16], v: I) -> I {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(transmute::<[u8; 16], __m128i>(table)), v)
        }

        fn mac(run: I, codes: I, x: I) -> I { _mm512_dpbusd_epi32(run, codes, x) }
        fn end_run(totals: I, run: I) -> I { _mm512_add_epi32(totals, run) }
    }
}
