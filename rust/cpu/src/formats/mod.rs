//! GGUF's tensor types. Each block format is a [`Format`]: two short functions that give its
//! scales and its codes. Every kernel is generic over that trait.

mod floats;
mod grids;
mod k_quants;
mod low_bits;
mod small;
mod tables;

use std::mem::MaybeUninit;

pub(crate) use floats::{Float, load_float};
pub use tables::set_table;
pub(crate) use tables::table;

use crate::simd::{Isa, Simd, unrolled, vectorised, with_simd};

/// Kernels take this many weights at a time: one large block, or several small ones.
pub(crate) const SPAN: usize = 256;

/// The bytes of one span. A row of small blocks may end in a short one.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub data: *const u8,
    pub blocks: usize,
    /// The format's grid, if it has one.
    pub table: *const u8,
    /// Null until the span is [prepared](Span::prepared).
    pub lookups: *const Lookups,
}

/// What a format with a grid works out once for a whole span. It sets only the parts that it reads.
#[repr(C, align(64))]
pub(crate) struct Lookups {
    /// For each run of weights, its entry in the grid.
    indices: [u16; 64],
    /// A byte for each 8 weights.
    signs: [u32; 8],
}

impl Span {
    #[inline(always)]
    pub fn new(data: *const u8, blocks: usize, table: *const u8) -> Span {
        Span { data, blocks, table, lookups: std::ptr::null() }
    }

    /// The span as [`Format::codes`] takes it, for as long as `room` is left alone.
    #[inline(always)]
    pub unsafe fn prepared<S: Simd, Q: Format>(self, room: &mut MaybeUninit<Lookups>) -> Span {
        let lookups = room.as_mut_ptr();
        Q::prepare::<S>(self, lookups);
        Span { lookups, ..self }
    }

    #[inline(always)]
    pub unsafe fn at(self, offset: usize) -> *const u8 {
        self.data.add(offset)
    }

    #[inline(always)]
    pub unsafe fn read<T>(self, offset: usize) -> T {
        self.at(offset).cast::<T>().read_unaligned()
    }

    /// A block of the span. A short span repeats its last, so nothing past the row is read.
    #[inline(always)]
    pub unsafe fn block<Q: Format>(self, index: usize) -> Span {
        Span { data: self.at(index.min(self.blocks - 1) * Q::BYTES), ..self }
    }
}

/// A block format in which `weight = scale * (code - ZERO) - min`, and a code is an unsigned byte.
/// Its functions need the span to be readable, and the instruction set to be present.
pub(crate) trait Format: 'static {
    /// Weights in a block: 32, 64, 128 or [`SPAN`].
    const LEN: usize;
    const BYTES: usize;
    /// Weights that share a scale: 16 or 32.
    const GROUP: usize;
    /// The largest code. Above 128, `ZERO` must be 128.
    const TOP: u8;
    /// A format has either this or mins: zero means that it has mins.
    const ZERO: u8;
    const HAS_GRID: bool = false;
    const SPAN_BLOCKS: usize = SPAN / Self::LEN;
    const SPAN_BYTES: usize = Self::SPAN_BLOCKS * Self::BYTES;

    /// With groups of 16, the span's 16 scales. With groups of 32, its 8 scales and then its
    /// 8 mins, or its scales again if it has no mins.
    unsafe fn scales<S: Simd>(span: Span) -> S::F;

    /// With groups of 16, the span's mins, or its scales again if it has none.
    #[inline(always)]
    unsafe fn mins<S: Simd>(span: Span) -> S::F {
        Self::scales::<S>(span)
    }

    /// Works out what the span's four calls of `codes` share. Only blocks of a whole span may.
    #[inline(always)]
    unsafe fn prepare<S: Simd>(_span: Span, _to: *mut Lookups) {}

    /// The codes of weights `64 * quarter..` of a prepared span.
    unsafe fn codes<S: Simd>(span: Span, quarter: usize) -> S::I;
}

/// An action that is generic over a type's format.
pub(crate) trait Visitor {
    type Output;
    fn float<T: Float>(self) -> Self::Output;
    fn blocks<Q: Format>(self) -> Self::Output;
}

macro_rules! types {
    ($($name:ident: $kind:ident $format:path,)*) => {
        /// A GGUF tensor type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(non_camel_case_types)]
        pub enum Quant {
            $($name,)*
        }

        impl Quant {
            pub const ALL: &[Quant] = &[$(Quant::$name,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Quant::$name => stringify!($name),)*
                }
            }

            #[inline]
            pub(crate) fn visit<V: Visitor>(self, visitor: V) -> V::Output {
                match self {
                    $(Quant::$name => visitor.$kind::<$format>(),)*
                }
            }
        }
    };
}

types! {
    F32: float floats::F32,
    F16: float floats::F16,
    BF16: float floats::Bf16,
    Q8_0: blocks small::Q8_0,
    Q4_0: blocks small::Q4_0,
    Q5_0: blocks small::Q5_0,
    Q4_K: blocks k_quants::Q4K,
    Q5_K: blocks k_quants::Q5K,
    Q6_K: blocks k_quants::Q6K,
    Q4_1: blocks small::Q4_1,
    Q5_1: blocks small::Q5_1,
    Q2_K: blocks k_quants::Q2K,
    Q3_K: blocks k_quants::Q3K,
    IQ4_XS: blocks k_quants::Iq4Xs,
    IQ4_NL: blocks small::Iq4Nl,
    IQ3_S: blocks grids::Iq3S,
    IQ3_XXS: blocks grids::Iq3Xxs,
    IQ2_XS: blocks grids::Iq2Xs,
    IQ2_S: blocks grids::Iq2S,
    IQ2_XXS: blocks grids::Iq2Xxs,
    MXFP4: blocks small::Mxfp4,
    IQ1_S: blocks grids::Iq1S,
    IQ1_M: blocks grids::Iq1M,
    NVFP4: blocks small::Nvfp4,
    Q2_0: blocks low_bits::Q2_0,
    Q1_0: blocks low_bits::Q1_0,
    TQ2_0: blocks low_bits::Tq2_0,
    TQ1_0: blocks low_bits::Tq1_0,
    PQ2_0: blocks low_bits::Pq2_0,
    PTQ1_0: blocks low_bits::Ptq1_0,
}

/// The weights and the bytes in a block.
struct BlockSize;

impl Visitor for BlockSize {
    type Output = (usize, usize);
    fn float<T: Float>(self) -> (usize, usize) {
        (1, T::BYTES)
    }
    fn blocks<Q: Format>(self) -> (usize, usize) {
        (Q::LEN, Q::BYTES)
    }
}

impl Quant {
    pub fn from_name(name: &str) -> Option<Quant> {
        Quant::ALL.iter().copied().find(|quant| quant.name() == name)
    }

    pub fn block_len(self) -> usize {
        self.visit(BlockSize).0
    }

    pub fn block_bytes(self) -> usize {
        self.visit(BlockSize).1
    }

    /// `columns` is a multiple of the block's length.
    pub fn row_bytes(self, columns: usize) -> usize {
        let (len, bytes) = self.visit(BlockSize);
        (columns >> len.trailing_zeros()) * bytes
    }

    /// Whether the type is one of F32, F16 and BF16.
    pub fn is_float(self) -> bool {
        self.block_len() == 1
    }
}

/// Expands whole blocks to floats, with the same bits as the gguf Python package gives.
///
/// # Panics
/// If `bytes` does not hold exactly `out.len()` weights, or the type's table has not been set.
pub fn dequantize(quant: Quant, bytes: &[u8], out: &mut [f32]) {
    dequantize_with(Isa::chosen(), quant, bytes, out);
}

pub(crate) fn dequantize_with(isa: Isa, quant: Quant, bytes: &[u8], out: &mut [f32]) {
    assert!(
        out.len().is_multiple_of(quant.block_len()) && bytes.len() == quant.row_bytes(out.len()),
        "{} bytes of {} are not {} weights",
        bytes.len(),
        quant.name(),
        out.len()
    );
    quant.visit(Dequantize { isa, table: table(quant), bytes, out });
}

struct Dequantize<'a> {
    isa: Isa,
    table: *const u8,
    bytes: &'a [u8],
    out: &'a mut [f32],
}

impl Visitor for Dequantize<'_> {
    type Output = ();

    fn float<T: Float>(self) {
        let (from, to, count) = (self.bytes.as_ptr(), self.out.as_mut_ptr(), self.out.len());
        // SAFETY: both slices hold `count` weights, and the machine has every `Isa`.
        with_simd!(self.isa, S => unsafe {
            vectorised!(S, floats::expand::<S, T>(from, to, count))
        })
    }

    fn blocks<Q: Format>(self) {
        for (bytes, out) in self.bytes.chunks(Q::SPAN_BYTES).zip(self.out.chunks_mut(SPAN)) {
            let span = Span::new(bytes.as_ptr(), out.len() / Q::LEN, self.table);
            // SAFETY: the chunk holds the span's blocks, and the machine has every `Isa`.
            with_simd!(self.isa, S => unsafe { vectorised!(S, expand::<S, Q>(span, out)) })
        }
    }
}

#[inline(always)]
unsafe fn expand<S: Simd, Q: Format>(span: Span, out: &mut [f32]) {
    let (mut factors, mut codes, mut room) = ([0.0; 32], [0; SPAN], MaybeUninit::uninit());
    let span = span.prepared::<S, Q>(&mut room);
    S::store(factors.as_mut_ptr(), Q::scales::<S>(span));
    S::store(factors[16..].as_mut_ptr(), Q::mins::<S>(span));
    unrolled!(quarter in [0, 1, 2, 3] => {
        let centred = S::add_bytes(Q::codes::<S>(span, quarter), Q::ZERO.wrapping_neg());
        S::store_bytes(codes[64 * quarter..].as_mut_ptr(), centred);
    });
    for (index, out) in out.chunks_exact_mut(16).enumerate() {
        let group = 16 * index / Q::GROUP;
        let mut weights =
            S::mul(S::splat(factors[group]), S::load_i8(codes.as_ptr().add(16 * index)));
        if Q::ZERO == 0 {
            weights = S::sub(weights, S::splat(factors[SPAN / Q::GROUP + group]));
        }
        S::store(out.as_mut_ptr(), weights);
    }
}

/// `byte` in each of the eight bytes of a word.
const fn each_byte(byte: u8) -> u64 {
    u64::from_le_bytes([byte; 8])
}

/// Four fields of `bits` bits, one to a byte.
#[inline(always)]
fn four_fields(packed: u32, bits: u32) -> u64 {
    let pair = (1 << (2 * bits)) - 1;
    let pairs = packed & pair | (packed >> (2 * bits) & pair) << 16;
    let field = ((1 << bits) - 1) * 0x0001_0001;
    u64::from(pairs & field | (pairs >> bits & field) << 8)
}

/// Eight nibbles, one to a byte.
#[inline(always)]
fn eight_nibbles(packed: u32) -> u64 {
    let wide = u64::from(packed);
    let wide = (wide | wide << 16) & 0x0000_FFFF_0000_FFFF;
    let wide = (wide | wide << 8) & 0x00FF_00FF_00FF_00FF;
    (wide | wide << 4) & each_byte(15)
}

/// Implements [`Format`] from its constants and functions, in which `S` is the instruction set.
macro_rules! block_format {
    (
        $(#[$doc:meta])*
        $name:ident {
            len: $len:expr, bytes: $bytes:expr, group: $group:expr, top: $top:expr, zero: $zero:expr
            $(, grid: $grid:expr)?
        }
        $(fn $function:ident($($arg:ident: $kind:ty),*) $(-> $result:ty)? $body:block)*
    ) => {
        $(#[$doc])*
        pub(crate) struct $name;

        impl Format for $name {
            const LEN: usize = $len;
            const BYTES: usize = $bytes;
            const GROUP: usize = $group;
            const TOP: u8 = $top;
            const ZERO: u8 = $zero;
            $(const HAS_GRID: bool = $grid;)?
            $(
                #[inline(always)]
                unsafe fn $function<S: Simd>($($arg: $kind),*) $(-> $result)? $body
            )*
        }
    };
}
use block_format;
