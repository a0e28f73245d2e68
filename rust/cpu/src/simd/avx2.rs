//! AVX2 with FMA and F16C, and perhaps AVX-VNNI: a vector is a pair of registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{LONE_PAIRS, Simd, Unaligned, operations};

pub(crate) struct Paired<const VNNI: bool>;
pub(crate) type Avx2 = Paired<false>;
/// Differs only in its byte products, so only the kernels that have those are compiled for it.
pub(crate) type AvxVnni = Paired<true>;

pub(super) fn detected() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
}

pub(super) fn vnni_detected() -> bool {
    detected() && is_x86_feature_detected!("avxvnni")
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2")]
unsafe fn enter_plain<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,avxvnni")]
unsafe fn enter_vnni<R>(body: impl FnOnce() -> R) -> R {
    body()
}

type F = [__m256; 2];
type I = [__m256i; 2];

/// Evaluates `$body` for each half.
macro_rules! both {
    ($half:ident => $body:expr) => {
        [
            {
                let $half = 0usize;
                $body
            },
            {
                let $half = 1usize;
                $body
            },
        ]
    };
}

/// Eight rows of four floats, 16 floats apart, as four columns.
#[inline(always)]
unsafe fn load_columns(from: *const f32) -> [__m256; 4] {
    let mut rows = [_mm256_setzero_ps(); 4];
    for i in 0..4 {
        rows[i] = _mm256_loadu2_m128(from.add(16 * (i + 4)), from.add(16 * i));
    }
    let low = both!(h => _mm256_unpacklo_ps(rows[2 * h], rows[2 * h + 1]));
    let high = both!(h => _mm256_unpackhi_ps(rows[2 * h], rows[2 * h + 1]));
    [
        _mm256_shuffle_ps::<0x44>(low[0], low[1]),
        _mm256_shuffle_ps::<0xEE>(low[0], low[1]),
        _mm256_shuffle_ps::<0x44>(high[0], high[1]),
        _mm256_shuffle_ps::<0xEE>(high[0], high[1]),
    ]
}

#[inline(always)]
unsafe fn sums_of_eight(vectors: *const f32) -> __m256 {
    let mut v = [_mm256_setzero_ps(); 8];
    for i in 0..8 {
        let [first, second] = Avx2::load(vectors.add(16 * i));
        v[i] = _mm256_add_ps(first, second);
    }
    let a = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    let b = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    _mm256_add_ps(_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b))
}

/// In byte `i`, bit `i`.
const OWN_BIT: i64 = 0x8040_2010_0804_0201_u64 as i64;

/// The shuffle that repeats each of four bytes eight times.
#[inline(always)]
unsafe fn own_byte() -> __m256i {
    const EACH: i64 = 0x0101_0101_0101_0101;
    _mm256_setr_epi64x(0, EACH, 2 * EACH, 3 * EACH)
}

/// Two of the entries come with a neighbour, in a read that is volatile so that it stays 16 bytes
/// wide and can be the operand of its insertion.
#[inline(always)]
unsafe fn gather_four(table: *const u64, index: impl Fn(usize) -> usize) -> __m256i {
    let pairs = both!(place => {
        let low = pin(_mm256_set1_epi64x(table.add(index(place)).cast::<i64>().read()));
        let high = table.sub(place).add(index(2 + place)).cast::<Unaligned<__m128i>>();
        pin(_mm256_inserti128_si256::<1>(low, high.read_volatile().0))
    });
    _mm256_blend_epi32::<0xCC>(pairs[0], pairs[1])
}

#[inline(always)]
unsafe fn gather_eight(table: *const u32, index: impl Fn(usize) -> usize) -> __m256i {
    let table = table.cast::<i32>();
    let [low, high] = both!(h => {
        let v = pin_half(_mm_cvtsi32_si128(*table.add(index(4 * h))));
        let v = pin_half(_mm_insert_epi32::<1>(v, *table.add(index(4 * h + 1))));
        let v = pin_half(_mm_insert_epi32::<2>(v, *table.add(index(4 * h + 2))));
        pin_half(_mm_insert_epi32::<3>(v, *table.add(index(4 * h + 3))))
    });
    _mm256_set_m128i(high, low)
}

/// All ones in the bytes whose bit is set.
#[inline(always)]
unsafe fn byte_mask(bits: u64) -> I {
    let (own_bit, own_byte) = (_mm256_set1_epi64x(OWN_BIT), own_byte());
    both!(h => {
        let bytes = _mm256_shuffle_epi8(_mm256_set1_epi32((bits >> (32 * h)) as i32), own_byte);
        _mm256_cmpeq_epi8(_mm256_and_si256(bytes, own_bit), own_bit)
    })
}

/// The halves whose values [`Simd::from_ue4m3`] gives.
#[inline(always)]
pub(super) unsafe fn ue4m3_halves(bytes: [u32; 4]) -> __m256i {
    let (bytes, nan) = (transmute::<[u32; 4], __m128i>(bytes), _mm_set1_epi8(127));
    let kept = _mm_andnot_si128(_mm_cmpeq_epi8(bytes, nan), _mm_and_si128(bytes, nan));
    _mm256_slli_epi16::<7>(_mm256_cvtepu8_epi16(kept))
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn pin(mut v: __m256i) -> __m256i {
    std::arch::asm!("/* {0} */", inout(ymm_reg) v, options(nomem, nostack, preserves_flags));
    v
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn pin_half(mut v: __m128i) -> __m128i {
    std::arch::asm!("/* {0} */", inout(xmm_reg) v, options(nomem, nostack, preserves_flags));
    v
}

impl<const VNNI: bool> Simd for Paired<VNNI> {
    type F = F;
    type I = I;
    const ROOMY: bool = false;
    const PAIRED: bool = true;
    const NARROW: bool = !VNNI;

    #[inline(always)]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        if VNNI { enter_vnni(body) } else { enter_plain(body) }
    }

    operations! {
        fn splat(value: f32) -> F { [_mm256_set1_ps(value); 2] }
        fn load(from: *const f32) -> F { both!(h => _mm256_loadu_ps(from.add(8 * h))) }
        fn store(to: *mut f32, v: F) { both!(h => _mm256_storeu_ps(to.add(8 * h), v[h])); }
        fn add(a: F, b: F) -> F { both!(h => _mm256_add_ps(a[h], b[h])) }
        fn sub(a: F, b: F) -> F { both!(h => _mm256_sub_ps(a[h], b[h])) }
        fn mul(a: F, b: F) -> F { both!(h => _mm256_mul_ps(a[h], b[h])) }
        fn div(a: F, b: F) -> F { both!(h => _mm256_div_ps(a[h], b[h])) }
        fn fma(a: F, b: F, c: F) -> F { both!(h => _mm256_fmadd_ps(a[h], b[h], c[h])) }
        fn max(a: F, b: F) -> F { both!(h => _mm256_max_ps(a[h], b[h])) }
        fn min(a: F, b: F) -> F { both!(h => _mm256_min_ps(a[h], b[h])) }
        fn round(v: F) -> F { both!(h => _mm256_round_ps::<_MM_FROUND_NO_EXC>(v[h])) }
        fn power_of_two(v: F) -> F {
            both!(h => {
                let biased = _mm256_add_epi32(_mm256_cvtps_epi32(v[h]), _mm256_set1_epi32(127));
                _mm256_castsi256_ps(_mm256_slli_epi32::<23>(biased))
            })
        }
        fn if_less(a: F, b: F, then: F, otherwise: F) -> F {
            let less = both!(h => _mm256_cmp_ps::<_CMP_LT_OQ>(a[h], b[h]));
            both!(h => _mm256_blendv_ps(otherwise[h], then[h], less[h]))
        }
        fn sum(v: F) -> f32 {
            let v = _mm256_add_ps(v[0], v[1]);
            let v = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps::<1>(v));
            let v = _mm_add_ps(v, _mm_movehl_ps(v, v));
            _mm_cvtss_f32(_mm_add_ss(v, _mm_movehdup_ps(v)))
        }
        fn largest(v: F) -> f32 {
            let v = _mm256_max_ps(v[0], v[1]);
            let v = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps::<1>(v));
            let v = _mm_max_ps(v, _mm_movehl_ps(v, v));
            _mm_cvtss_f32(_mm_max_ss(v, _mm_movehdup_ps(v)))
        }
        fn sums(vectors: *const f32) -> F { both!(h => sums_of_eight(vectors.add(128 * h))) }
        fn join(a: F, b: F) -> F { [a[0], b[1]] }
        fn arrange(v: F, group: usize) -> F {
            // Then one shuffle within lanes gives the two groups of each 32 weights.
            let evens_first = pin(_mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
            if group == 32 { v } else { both!(h => _mm256_permutevar8x32_ps(v[h], evens_first)) }
        }
        fn spread(v: &[f32; 16], group: usize, quarter: usize) -> F {
            both!(h => match (group, Self::load(v.as_ptr())[quarter / 2]) {
                // Volatile reads stay broadcasts from memory, which need no arithmetic port.
                (32, _) => _mm256_set1_ps(v.as_ptr().add(2 * quarter + h).read_volatile()),
                (_, v) => _mm256_permutevar_ps(v, _mm256_set1_epi32((quarter % 2 * 2 + h) as i32)),
            })
        }
        fn transpose(tile: *mut f32) {
            let mut columns = [[[_mm256_setzero_ps(); 4]; 2]; 4];
            for i in 0..4 {
                columns[i] = both!(h => load_columns(tile.add(128 * h + 4 * i)));
            }
            for i in 0..16 {
                Self::store(tile.add(16 * i), both!(h => columns[i / 4][h][i % 4]));
            }
        }

        fn load_f16(from: *const u8) -> F {
            both!(h => _mm256_cvtph_ps(_mm_loadu_si128(from.add(16 * h).cast())))
        }
        fn load_bf16(from: *const u8) -> F {
            let wide = both!(h => _mm256_cvtepu16_epi32(_mm_loadu_si128(from.add(16 * h).cast())));
            both!(h => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide[h])))
        }
        fn load_i8(from: *const u8) -> F {
            let words = from.cast::<[u64; 2]>().read_unaligned();
            Self::from_i8(words[0], words[1])
        }
        fn store_i8(to: *mut i8, v: F) {
            let mixed = _mm256_packs_epi32(_mm256_cvtps_epi32(v[0]), _mm256_cvtps_epi32(v[1]));
            let shorts = _mm256_permute4x64_epi64::<0xD8>(mixed);
            let second = _mm256_extracti128_si256::<1>(shorts);
            _mm_storeu_si128(to.cast(), _mm_packs_epi16(_mm256_castsi256_si128(shorts), second))
        }
        fn splat_f16(bits: u16) -> F { [_mm256_cvtph_ps(_mm_set1_epi16(bits as i16)); 2] }
        fn split_f16(bits: u32) -> F {
            let pairs = _mm256_cvtph_ps(_mm_set1_epi32(bits as i32));
            [_mm256_moveldup_ps(pairs), _mm256_movehdup_ps(pairs)]
        }
        fn from_f16(bits: [u16; 8]) -> F {
            [_mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(bits)); 2]
        }
        fn low_shorts(words: [u32; 8]) -> [u16; 8] {
            // Without the pins the compiler inserts each value into a register that it takes to be
            // free, and so may wait for the last results of the span before.
            let mut v = [_mm_setzero_si128(); 8];
            for i in 0..8 {
                v[i] = pin_half(_mm_cvtsi32_si128(words[i] as i32));
            }
            let fours = both!(h => {
                let pairs = both!(i => _mm_unpacklo_epi16(v[4 * h + 2 * i], v[4 * h + 2 * i + 1]));
                _mm_unpacklo_epi32(pairs[0], pairs[1])
            });
            transmute::<__m128i, [u16; 8]>(_mm_unpacklo_epi64(fours[0], fours[1]))
        }
        fn from_i8(first: u64, second: u64) -> F {
            let bytes = both!(h => _mm_cvtsi64_si128([first, second][h] as i64));
            both!(h => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes[h])))
        }
        fn from_ue4m3(bytes: [u32; 4]) -> F {
            let halves = transmute::<__m256i, [__m128i; 2]>(ue4m3_halves(bytes));
            both!(h => _mm256_cvtph_ps(halves[h]))
        }
        fn from_bits(v: I) -> F { both!(h => _mm256_castsi256_ps(v[h])) }
        fn from_i32(v: I) -> F { both!(h => _mm256_cvtepi32_ps(v[h])) }

        fn splat_word(word: u32) -> I { [_mm256_set1_epi32(word as i32); 2] }
        fn load_bytes(from: *const u8) -> I { Self::load_halves(from, from.add(32)) }
        fn store_bytes(to: *mut u8, v: I) {
            both!(h => _mm256_storeu_si256(to.add(32 * h).cast(), v[h]));
        }
        fn load_halves(first: *const u8, second: *const u8) -> I {
            [_mm256_loadu_si256(first.cast()), _mm256_loadu_si256(second.cast())]
        }
        fn load_twice(from: *const u8) -> I { [_mm256_loadu_si256(from.cast()); 2] }
        fn load_nibbles(first: *const u8, second: *const u8) -> I {
            both!(h => {
                let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128([first, second][h].cast()));
                let shifted = _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4));
                _mm256_and_si256(shifted, _mm256_set1_epi8(15))
            })
        }
        fn load_short_nibbles(from: *const u8) -> I {
            both!(h => {
                let lanes = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.add(16 * h).cast()));
                let twice = _mm256_permute_pd::<12>(_mm256_castsi256_pd(lanes));
                let twice = _mm256_castpd_si256(twice);
                let shifted = _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 4, 0, 4));
                _mm256_and_si256(shifted, _mm256_set1_epi8(15))
            })
        }
        fn load_bit_pairs(from: *const u8) -> I {
            // Each word takes its byte twice, and then the byte's high nibble twice.
            let own = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            let own = _mm256_mullo_epi32(own, _mm256_set1_epi8(1));
            let order = _mm256_add_epi32(own, _mm256_set1_epi32(0x0808_0000));
            Self::look_up(LONE_PAIRS, both!(h => {
                let bytes = _mm256_set1_epi64x(from.add(8 * h).cast::<i64>().read_unaligned());
                let nibbles = _mm256_srlv_epi64(bytes, _mm256_setr_epi64x(0, 4, 0, 4));
                let spread = _mm256_shuffle_epi8(nibbles, order);
                _mm256_and_si256(spread, _mm256_set1_epi16(0x0C03))
            }))
        }
        fn from_u32(words: [u32; 16]) -> I { transmute::<[u32; 16], I>(words) }
        fn from_u64(words: [u64; 8]) -> I { transmute::<[u64; 8], I>(words) }
        fn field(v: I, first: i32, second: i32, mask: u8) -> I {
            both!(h => {
                let shifted = match [first, second][h] {
                    right @ 0.. => _mm256_srl_epi16(v[h], _mm_cvtsi32_si128(right)),
                    left => _mm256_sll_epi16(v[h], _mm_cvtsi32_si128(-left)),
                };
                _mm256_and_si256(shifted, _mm256_set1_epi8(mask as i8))
            })
        }
        fn or(a: I, b: I) -> I { both!(h => _mm256_or_si256(a[h], b[h])) }
        fn add_bytes(v: I, amount: u8) -> I {
            both!(h => _mm256_add_epi8(v[h], _mm256_set1_epi8(amount as i8)))
        }
        fn add_where(v: I, bits: u64, amount: u8) -> I {
            let (mask, amount) = (byte_mask(bits), _mm256_set1_epi8(amount as i8));
            both!(h => _mm256_add_epi8(v[h], _mm256_and_si256(mask[h], amount)))
        }
        fn negate_where(v: I, bits: *const u8, quarter: usize) -> I {
            // Adding 127 to a byte's own bit makes it negative if that is set, and never zero.
            let bytes = Self::eightfold(bits, quarter);
            both!(h => {
                let own = _mm256_and_si256(bytes[h], _mm256_set1_epi64x(OWN_BIT));
                _mm256_sign_epi8(v[h], _mm256_add_epi8(own, _mm256_set1_epi8(127)))
            })
        }
        fn eightfold(from: *const u8, quarter: usize) -> I {
            let bytes = from.add(8 * quarter).cast::<i64>().read_unaligned();
            let bytes = pin(_mm256_set1_epi64x(bytes));
            both!(h => {
                let first = _mm256_set1_epi8(4 * h as i8);
                _mm256_shuffle_epi8(bytes, _mm256_add_epi8(own_byte(), first))
            })
        }
        fn xor(a: I, b: I) -> I { both!(h => _mm256_xor_si256(a[h], b[h])) }
        fn word_fields(v: I, shifts: [u32; 16], mask: u32) -> I {
            let (shifts, mask) = (Self::from_u32(shifts), _mm256_set1_epi32(mask as i32));
            both!(h => _mm256_and_si256(_mm256_srlv_epi32(v[h], shifts[h]), mask))
        }
        fn raised(v: I, shift: u32, mask: u32) -> I {
            let (shift, mask) = (_mm_cvtsi32_si128(shift as i32), _mm256_set1_epi32(mask as i32));
            both!(h => _mm256_and_si256(_mm256_sll_epi32(v[h], shift), mask))
        }
        fn top_sevens(v: I) -> I {
            let tops = both!(h => _mm256_srli_epi16::<9>(v[h]));
            [_mm256_permute4x64_epi64::<0xD8>(_mm256_packus_epi16(tops[0], tops[1])); 2]
        }
        fn odd_words(v: I) -> I {
            let [first, second] = Self::from_bits(v);
            let mixed = _mm256_castps_si256(_mm256_shuffle_ps::<0xDD>(first, second));
            [_mm256_permute4x64_epi64::<0xD8>(mixed); 2]
        }
        fn load_shorts(from: *const u8) -> I {
            [_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())); 2]
        }
        fn store_half(to: *mut u8, v: I) { _mm256_storeu_si256(to.cast(), v[0]) }
        fn zip_bytes(low: I, high: I, half: usize) -> I {
            let low = _mm256_permute4x64_epi64::<0xD8>(low[half]);
            let high = _mm256_permute4x64_epi64::<0xD8>(high[half]);
            [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]
        }
        fn gather_u32(table: *const u32, index: impl Fn(usize) -> usize) -> I {
            both!(h => gather_eight(table, |i| index(8 * h + i)))
        }
        fn gather_u64(table: *const u64, index: impl Fn(usize) -> usize) -> I {
            both!(h => gather_four(table, |i| index(4 * h + i)))
        }
        fn ternary_digits(v: I, powers: I) -> I {
            let (high, three) = (_mm256_set1_epi16(-256), _mm256_set1_epi16(3));
            both!(h => {
                let even = _mm256_mullo_epi16(v[h], _mm256_slli_epi16::<8>(powers[h]));
                let odd = _mm256_mullo_epi16(_mm256_and_si256(v[h], high), powers[h]);
                let odd = _mm256_slli_epi16::<8>(_mm256_mulhi_epu16(odd, three));
                _mm256_or_si256(_mm256_mulhi_epu16(even, three), odd)
            })
        }
        fn look_up(table: [u8; 16], v: I) -> I {
            let table = _mm256_broadcastsi128_si256(transmute::<[u8; 16], __m128i>(table));
            both!(h => _mm256_shuffle_epi8(table, v[h]))
        }

        fn mac(run: I, codes: I, x: I) -> I {
            both!(h => match VNNI {
                true => _mm256_dpbusd_avx_epi32(run[h], codes[h], x[h]),
                false => _mm256_add_epi16(run[h], _mm256_maddubs_epi16(codes[h], x[h])),
            })
        }
        fn mac_centred(codes: I, x: I) -> I {
            let w = Self::add_bytes(codes, 128);
            both!(h => {
                let (sizes, x) = (_mm256_abs_epi8(w[h]), _mm256_sign_epi8(x[h], w[h]));
                match VNNI {
                    true => _mm256_dpbusd_avx_epi32(_mm256_setzero_si256(), sizes, x),
                    false => _mm256_maddubs_epi16(sizes, x),
                }
            })
        }
        fn pin(v: I) -> I { both!(h => pin(v[h])) }
        fn pin_floats(v: F) -> F { Self::from_bits(both!(h => pin(_mm256_castps_si256(v[h])))) }
        fn end_run(totals: I, run: I) -> I {
            let ones = _mm256_set1_epi16(1);
            let wide = if VNNI { run } else { both!(h => _mm256_madd_epi16(run[h], ones)) };
            both!(h => _mm256_add_epi32(totals[h], wide[h]))
        }
    }
}
