//! Picks the kernels for a type and an instruction set, and covers a band of weights with them.

use std::marker::PhantomData;

use super::dot;
use super::panel::{self, CENTRED, Stream};
use super::{BAND, Weights};
use crate::formats::{Float, Format, Quant, Visitor};
use crate::simd::{Isa, Simd, vectorised, with_simd};

type Dot = unsafe fn(&Weights, &[*const u8], *mut f32);
type Pack = unsafe fn(&Weights, usize, *mut u8, &mut Stream);
type Tile = unsafe fn(*const u8, usize, &[*const u8], *mut f32, &mut Stream);

/// Kernels come in lists, each with the number of inputs that it takes: most first, and one last.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    dots: &'static [(usize, Dot)],
    pack: Pack,
    tiles: &'static [(usize, Tile)],
    /// The rows of weights that a tile takes.
    tile_rows: usize,
    /// From this many inputs on, unpacking into panels pays for itself.
    pub panel_from: usize,
    float: bool,
}

macro_rules! dots {
    ($kernel:ident, $format:ty, $($inputs:literal),*) => {
        &[$(($inputs, |w, inputs, sums| {
            // SAFETY: the closure is called only as an unsafe function with the kernel's contract.
            unsafe { vectorised!(S, dot::$kernel::<S, $format, $inputs>(w, inputs, sums)) }
        })),*]
    };
}

macro_rules! tiles {
    ($kernel:ident, $panels:literal, [$($inputs:literal),*], $more:tt) => {
        &[$(($inputs, tiles!(@one $kernel, $panels, $inputs, $more))),*]
    };
    (@one $kernel:ident, $panels:literal, $inputs:literal, [$($more:ident),*]) => {
        |panels, columns, inputs, sums, stream| {
            // SAFETY: the closure is called only as an unsafe function with the kernel's contract.
            unsafe {
                vectorised!(S, panel::$kernel::<S, $panels, $inputs, $($more),*>(
                    panels, columns, inputs, sums, stream
                ))
            }
        }
    };
}

fn block_tiles<S: Simd, const GROUP: usize, const RUN: usize>() -> &'static [(usize, Tile)] {
    if const { S::ROOMY } {
        tiles!(tile_blocks, 2, [6, 4, 2, 1], [GROUP, RUN])
    } else if const { S::PAIRED } {
        tiles!(tile_blocks, 1, [4, 2, 1], [GROUP, RUN])
    } else {
        tiles!(tile_blocks, 1, [1], [GROUP, RUN])
    }
}

fn float_tiles<S: Simd>() -> &'static [(usize, Tile)] {
    if const { S::ROOMY } {
        tiles!(tile_floats, 2, [8, 4, 2, 1], [])
    } else if const { S::PAIRED } {
        tiles!(tile_floats, 1, [6, 4, 2, 1], [])
    } else {
        tiles!(tile_floats, 1, [2, 1], [])
    }
}

fn block_dots<S: Simd, Q: Format>() -> &'static [(usize, Dot)] {
    // A grid's lookups cost so much that sharing them is worth keeping some sums in memory.
    if const { S::PAIRED && Q::HAS_GRID } {
        dots!(blocks, Q, 4, 3, 2, 1)
    } else if const { S::ROOMY } {
        dots!(blocks, Q, 4, 2, 1)
    } else if const { S::PAIRED } {
        dots!(blocks, Q, 2, 1)
    } else {
        dots!(blocks, Q, 1)
    }
}

fn tiles_for<S: Simd, Q: Format>() -> &'static [(usize, Tile)] {
    // A step adds two products of a code and an activation to a 16-bit sum.
    let safe_steps = if S::NARROW { i16::MAX as usize / (2 * 127 * Q::TOP as usize) } else { 8 };
    match (Q::GROUP, safe_steps) {
        (32, 8..) => block_tiles::<S, 32, 8>(),
        (16, 4..) => block_tiles::<S, 16, 4>(),
        _ if const { !S::NARROW } => unreachable!("wide sums hold a whole group"),
        (32, 4..) => block_tiles::<S, 32, 4>(),
        (32, 1..) => block_tiles::<S, 32, 1>(),
        (32, 0) => block_tiles::<S, 32, CENTRED>(),
        (16, 2..) => block_tiles::<S, 16, 2>(),
        (16, 1) => block_tiles::<S, 16, 1>(),
        _ => unreachable!("no format has such groups and codes"),
    }
}

/// Picks kernels of the instruction set `S`, and of `B` for those that multiply bytes.
struct Pick<S, B = S>(PhantomData<(S, B)>);

fn float_kernels<S: Simd, T: Float>() -> Kernels {
    Kernels {
        dots: if const { S::ROOMY } { dots!(floats, T, 4, 2, 1) } else { dots!(floats, T, 2, 1) },
        // SAFETY: the closure is called only as an unsafe function with the kernel's contract.
        pack: |w, first, to, stream| unsafe {
            vectorised!(S, panel::pack_floats::<S, T>(w, first, to, stream))
        },
        tiles: float_tiles::<S>(),
        tile_rows: if S::ROOMY { 32 } else { 16 },
        panel_from: 12,
        float: true,
    }
}

fn block_pack<S: Simd, Q: Format>() -> Pack {
    // SAFETY: the closure is called only as an unsafe function with the kernel's contract.
    |w, first, to, stream| unsafe {
        vectorised!(S, panel::pack_blocks::<S, Q>(w, first, to, stream))
    }
}

impl<S: Simd, B: Simd> Visitor for Pick<S, B> {
    type Output = Kernels;

    fn float<T: Float>(self) -> Kernels {
        float_kernels::<S, T>()
    }

    fn blocks<Q: Format>(self) -> Kernels {
        Kernels {
            dots: block_dots::<B, Q>(),
            pack: block_pack::<S, Q>(),
            tiles: tiles_for::<B, Q>(),
            tile_rows: if S::ROOMY { 32 } else { 16 },
            panel_from: 5,
            float: false,
        }
    }
}

/// The kernel that takes the most of `left` inputs.
fn widest<K: Copy>(kernels: &[(usize, K)], left: usize) -> (usize, K) {
    *kernels.iter().find(|(inputs, _)| *inputs <= left).expect("the last kernel takes one input")
}

impl Kernels {
    pub fn pick(isa: Isa, quant: Quant) -> Kernels {
        #[cfg(target_arch = "x86_64")]
        if isa == Isa::AvxVnni {
            use crate::simd::avx2::{Avx2, AvxVnni};
            return quant.visit(Pick::<Avx2, AvxVnni>(PhantomData));
        }
        with_simd!(isa, S => quant.visit(Pick::<S>(PhantomData)))
    }

    /// Sets `sums[input * BAND + row]` straight from the weights.
    pub unsafe fn by_dots(&self, w: &Weights, inputs: &[*const u8], sums: *mut f32) {
        let (mut w, mut done) = (*w, 0);
        while done < inputs.len() {
            let (count, dot) = widest(self.dots, inputs.len() - done);
            dot(&w, &inputs[done..done + count], sums.add(done * BAND));
            // Later passes find the band in the cache.
            w.stream_end = w.data;
            done += count;
        }
    }

    /// As `by_dots`, through `panels`, which has room for two.
    pub unsafe fn by_panels(
        &self,
        w: &Weights,
        inputs: &[*const u8],
        sums: *mut f32,
        panels: *mut u8,
    ) {
        let tiles = inputs.len().div_ceil(self.tiles[0].0) * (BAND / self.tile_rows);
        let stream = &mut Stream::after(w, tiles);
        for first in (0..w.rows).step_by(self.tile_rows) {
            for m in 0..self.tile_rows / 16 {
                (self.pack)(
                    w,
                    first + 16 * m,
                    panels.add(m * panel::bytes(self.float, w.columns)),
                    stream,
                );
            }
            let mut done = 0;
            while done < inputs.len() {
                let (count, tile) = widest(self.tiles, inputs.len() - done);
                tile(
                    panels,
                    w.columns,
                    &inputs[done..done + count],
                    sums.add(done * BAND + first),
                    stream,
                );
                done += count;
            }
        }
    }
}
