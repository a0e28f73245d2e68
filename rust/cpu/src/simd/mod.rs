//! One vector of 16 lanes over several instruction sets, so that each kernel is written once.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod portable;

use std::sync::OnceLock;

/// For a nibble that keeps only one of its two bit pairs, the value of that pair.
#[cfg(target_arch = "x86_64")]
const LONE_PAIRS: [u8; 16] = [0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0];

/// Lets a volatile read be at any address.
#[cfg(target_arch = "x86_64")]
#[repr(C, packed)]
struct Unaligned<T: Copy>(T);

/// An instruction set that this machine has: [`Isa::available`] is the only source of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    /// Slowest first.
    pub fn available() -> Vec<Isa> {
        let sets = [
            (Isa::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx2, avx2::detected()),
            #[cfg(target_arch = "x86_64")]
            (Isa::AvxVnni, avx2::vnni_detected()),
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx512, avx512::detected()),
        ];
        sets.into_iter().filter_map(|(isa, present)| present.then_some(isa)).collect()
    }

    pub fn chosen() -> Isa {
        static CHOSEN: OnceLock<Isa> = OnceLock::new();
        *CHOSEN.get_or_init(|| {
            let cap = std::env::var("ORLOP_CPU").unwrap_or_default();
            let sets = Isa::available();
            sets.iter().copied().find(|isa| isa.name() == cap).unwrap_or(sets[sets.len() - 1])
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Isa::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => "avx512-vnni",
        }
    }
}

/// The best instruction set of this machine, capped by `ORLOP_CPU=avx-vnni|avx2|portable`.
pub fn instruction_set() -> &'static str {
    Isa::chosen().name()
}

/// Evaluates `$body` with the type `$S` standing for the instruction set `$isa`. AVX2 stands in for
/// AVX-VNNI.
macro_rules! with_simd {
    ($isa:expr, $S:ident => $body:expr) => {
        match $isa {
            $crate::simd::Isa::Portable => {
                type $S = $crate::simd::portable::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2 | $crate::simd::Isa::AvxVnni => {
                type $S = $crate::simd::avx2::Avx2;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512 => {
                type $S = $crate::simd::avx512::Avx512;
                $body
            }
        }
    };
}

/// Compiles `$body` with the instructions of `$S` enabled. Whatever it calls must be
/// `#[inline(always)]` and free of closures, or each vector operation becomes a call.
macro_rules! vectorised {
    ($S:ty, $body:expr) => {
        <$S as $crate::simd::Simd>::enter(
            #[inline(always)]
            || $body,
        )
    };
}

/// Repeats `$body` for each listed value, so that whatever depends on it is a constant.
macro_rules! unrolled {
    ($index:ident in [$($value:literal),*] => $body:expr) => {{
        $({
            let $index: usize = $value;
            $body
        })*
    }};
}

pub(crate) use {unrolled, vectorised, with_simd};

/// Operations on 64 bytes. A vector's *halves* are its first and last 32 bytes.
///
/// All are unsafe for the same two reasons: the machine must have the instruction set, and a
/// pointer must be valid for what the operation reads or writes. No pointer needs alignment.
pub(crate) trait Simd: 'static {
    /// 16 floats.
    type F: Copy;
    /// 64 bytes, or 16 integers.
    type I: Copy;
    /// A vector is one of 32 registers, so register tiles can be large.
    const ROOMY: bool;
    /// A vector takes two of 16 registers.
    const PAIRED: bool;
    /// Byte products pass through 16-bit lanes, which can overflow: see [`Simd::mac`].
    const NARROW: bool;

    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R;

    unsafe fn splat(value: f32) -> Self::F;
    unsafe fn load(from: *const f32) -> Self::F;
    unsafe fn store(to: *mut f32, v: Self::F);
    unsafe fn add(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn sub(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn mul(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn div(a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`.
    unsafe fn fma(a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Gives `b` if either is NaN, as does `min`.
    unsafe fn max(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn min(a: Self::F, b: Self::F) -> Self::F;
    /// To the nearest integer, with ties to even.
    unsafe fn round(v: Self::F) -> Self::F;
    /// Two to the power of integers up to 127. The least, -127, gives zero.
    unsafe fn power_of_two(v: Self::F) -> Self::F;
    /// `if a < b { then } else { otherwise }`.
    unsafe fn if_less(a: Self::F, b: Self::F, then: Self::F, otherwise: Self::F) -> Self::F;
    unsafe fn sum(v: Self::F) -> f32;
    unsafe fn largest(v: Self::F) -> f32;
    /// Lane `i` is the sum of the `i`th of 16 vectors.
    unsafe fn sums(vectors: *const f32) -> Self::F;
    /// The first half of `a` and the second half of `b`.
    unsafe fn join(a: Self::F, b: Self::F) -> Self::F;
    /// Reorders a span's factors as `spread` reads them.
    #[inline(always)]
    unsafe fn arrange(v: Self::F, _group: usize) -> Self::F {
        v
    }
    /// From one lane per `group` weights of a span to one lane per 4 weights of its `quarter`.
    unsafe fn spread(v: &[f32; 16], group: usize, quarter: usize) -> Self::F;
    /// Transposes 16 by 16 words in place.
    unsafe fn transpose(tile: *mut f32);

    unsafe fn load_f16(from: *const u8) -> Self::F;
    unsafe fn load_bf16(from: *const u8) -> Self::F;
    unsafe fn load_i8(from: *const u8) -> Self::F;
    /// The lanes must hold integers that fit.
    unsafe fn store_i8(to: *mut i8, v: Self::F);
    unsafe fn splat_f16(bits: u16) -> Self::F;
    /// Two f16 values, one for each half.
    unsafe fn split_f16(bits: u32) -> Self::F;
    /// Eight f16 values, in both halves.
    unsafe fn from_f16(bits: [u16; 8]) -> Self::F;
    /// The low 16 bits of each word.
    unsafe fn low_shorts(words: [u32; 8]) -> [u16; 8];
    /// Eight signed bytes for each half.
    unsafe fn from_i8(first: u64, second: u64) -> Self::F;
    /// 1/256 of 16 floats with four bits of exponent and three of mantissa. The top bit of a byte
    /// is ignored, and the byte 127, which stands for NaN, gives zero.
    unsafe fn from_ue4m3(bytes: [u32; 4]) -> Self::F;
    unsafe fn from_i32(v: Self::I) -> Self::F;
    unsafe fn from_bits(v: Self::I) -> Self::F;

    unsafe fn splat_word(word: u32) -> Self::I;
    unsafe fn load_bytes(from: *const u8) -> Self::I;
    unsafe fn store_bytes(to: *mut u8, v: Self::I);
    unsafe fn load_halves(first: *const u8, second: *const u8) -> Self::I;
    /// The same 32 bytes in both halves.
    unsafe fn load_twice(from: *const u8) -> Self::I;
    /// For each half, the low nibbles of 16 bytes and then their high nibbles.
    unsafe fn load_nibbles(first: *const u8, second: *const u8) -> Self::I;
    /// For each 8 of 32 bytes, their low nibbles and then their high nibbles.
    unsafe fn load_short_nibbles(from: *const u8) -> Self::I;
    /// The four bit pairs of each of 16 bytes, lowest first.
    unsafe fn load_bit_pairs(from: *const u8) -> Self::I;
    unsafe fn from_u32(words: [u32; 16]) -> Self::I;
    unsafe fn from_u64(words: [u64; 8]) -> Self::I;
    /// Shifts each byte right, by a count for each half (left if negative), and keeps `mask`.
    /// The mask must leave out the vacated bits.
    unsafe fn field(v: Self::I, first: i32, second: i32, mask: u8) -> Self::I;
    unsafe fn or(a: Self::I, b: Self::I) -> Self::I;
    unsafe fn add_bytes(v: Self::I, amount: u8) -> Self::I;
    /// Adds `amount` to the bytes whose bit in `bits` is set.
    unsafe fn add_where(v: Self::I, bits: u64, amount: u8) -> Self::I;
    /// Negates the bytes whose bit is set in one `quarter` of the 32 bytes at `bits`.
    unsafe fn negate_where(v: Self::I, bits: *const u8, quarter: usize) -> Self::I;
    /// Each byte in one `quarter` of the 32 at `from`, eight times.
    unsafe fn eightfold(from: *const u8, quarter: usize) -> Self::I;
    unsafe fn xor(a: Self::I, b: Self::I) -> Self::I;
    /// Shifts each word right by its own count, and keeps `mask`.
    unsafe fn word_fields(v: Self::I, shifts: [u32; 16], mask: u32) -> Self::I;
    /// Shifts each word left, and keeps `mask`.
    unsafe fn raised(v: Self::I, shift: u32, mask: u32) -> Self::I;
    /// The top seven bits of each 16, one to a byte, in the first half.
    unsafe fn top_sevens(v: Self::I) -> Self::I;
    /// The eight odd words, in both halves.
    unsafe fn odd_words(v: Self::I) -> Self::I;
    /// Eight 16-bit numbers as words, in both halves.
    unsafe fn load_shorts(from: *const u8) -> Self::I;
    /// Stores the first half.
    unsafe fn store_half(to: *mut u8, v: Self::I);
    /// The bytes of one `half` of `low` and of `high`, in turn.
    unsafe fn zip_bytes(low: Self::I, high: Self::I, half: usize) -> Self::I;
    /// The entries of `table` at `index(0)` and so on. These two use plain loads, since the gather
    /// instructions are slower on most desktop CPUs. `gather_u64` may read an entry's neighbours.
    unsafe fn gather_u32(table: *const u32, index: impl Fn(usize) -> usize) -> Self::I;
    unsafe fn gather_u64(table: *const u64, index: impl Fn(usize) -> usize) -> Self::I;
    /// `(byte * power % 256) * 3 / 256` for each byte, with a 16-bit power for each two bytes.
    unsafe fn ternary_digits(v: Self::I, powers: Self::I) -> Self::I;
    /// Replaces each byte, which must be under 128, with the entry for its low nibble.
    unsafe fn look_up(table: [u8; 16], v: Self::I) -> Self::I;

    /// Adds to each word of `run` the four products of its unsigned `codes` and signed `x`.
    /// A `NARROW` set keeps two 16-bit sums a word, and the caller ends a run before they overflow.
    unsafe fn mac(run: Self::I, codes: Self::I, x: Self::I) -> Self::I;
    /// A run of one step with `codes - 128`: how `PAIRED` sets take codes that use all 8 bits.
    unsafe fn mac_centred(_codes: Self::I, _x: Self::I) -> Self::I {
        unreachable!("only paired instruction sets centre their codes")
    }
    /// Gives `v`, computed by this point. Without it the compiler reorders a tile's sums until
    /// they no longer fit in 16 registers.
    #[inline(always)]
    unsafe fn pin(v: Self::I) -> Self::I {
        v
    }
    /// As [`Simd::pin`].
    #[inline(always)]
    unsafe fn pin_floats(v: Self::F) -> Self::F {
        v
    }
    /// Adds a finished run to 32-bit totals.
    unsafe fn end_run(totals: Self::I, run: Self::I) -> Self::I;
}

/// `e` to the power of each lane, to about 2 parts in 10 million; zero from -88 down.
#[inline(always)]
pub(crate) unsafe fn exp<S: Simd>(x: S::F) -> S::F {
    // ln 2 in two parts, the first so short that its product with `n` is exact.
    const LN2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = S::min(S::splat(88.0), S::max(S::splat(-88.0), x));
    let n = S::round(S::mul(x, S::splat(std::f32::consts::LOG2_E)));
    let r = S::fma(n, S::splat(-LN2[1]), S::fma(n, S::splat(-LN2[0]), x));
    let mut series = S::splat(1.0 / 720.0);
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = S::fma(series, r, S::splat(term));
    }
    S::mul(series, S::power_of_two(n))
}

/// Loads `count` floats, at most 16, and zeros after them.
#[inline(always)]
pub(crate) unsafe fn load_some<S: Simd>(from: *const f32, count: usize) -> S::F {
    if count >= 16 {
        return S::load(from);
    }
    let mut lanes = [0.0; 16];
    from.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
    S::load(lanes.as_ptr())
}

/// Stores the first `count` lanes, at most 16.
#[inline(always)]
pub(crate) unsafe fn store_some<S: Simd>(to: *mut f32, count: usize, v: S::F) {
    if count >= 16 {
        return S::store(to, v);
    }
    let mut lanes = [0.0; 16];
    S::store(lanes.as_mut_ptr(), v);
    to.copy_from_nonoverlapping(lanes.as_ptr(), count);
}

/// The register tile of a float product: `sums[n][m] += a[n][k * a_step] * b[m][k * b_step..]`
/// for each `k` under `depth`, with a scalar from `a` and a vector from `b`.
#[inline(always)]
pub(crate) unsafe fn outer_products<S: Simd, const M: usize, const N: usize>(
    sums: &mut [[S::F; M]; N],
    (a, a_step): ([*const f32; N], usize),
    (b, b_step): ([*const f32; M], usize),
    depth: usize,
) {
    for k in 0..depth {
        let mut vectors = [S::splat(0.0); M];
        for m in 0..M {
            vectors[m] = S::load(b[m].add(k * b_step));
        }
        for n in 0..N {
            let scalar = S::splat(*a[n].add(k * a_step));
            for m in 0..M {
                sums[n][m] = S::fma(vectors[m], scalar, sums[n][m]);
            }
        }
    }
}

/// Asks for `bytes` from `start` in the second-level cache. Any address will do: nothing is read.
#[inline(always)]
pub(crate) fn prefetch(start: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..bytes.div_ceil(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(line * 64).cast()) }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, bytes);
}

/// Marks each operation of an instruction set `#[inline(always)] unsafe`.
#[cfg(target_arch = "x86_64")]
macro_rules! operations {
    ($(fn $name:ident($($arg:ident: $kind:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(#[inline(always)] unsafe fn $name($($arg: $kind),*) $(-> $result)? $body)*
    };
}
#[cfg(target_arch = "x86_64")]
use operations;
