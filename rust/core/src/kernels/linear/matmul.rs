//! Launches of the products on tensor cores, and of the kernels that pack their inputs.

use bytemuck::{Pod, Zeroable};

use super::groups::Groups;
use super::product::{Product, ProductParams};
use super::tiling::{Arithmetic, Tiling};
use crate::kernels::{Addr, Gpu, Input, Launch, Unit};

/// Tiles whose blocks alternate in the grid of the int8 kernel, and so share each read of weights.
const BAND_TILES: usize = 4;

/// Rows of halves or bytes, and their scales. See `cuda/matmul_tiles.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Packed {
    values: Addr,
    scales: Addr,
}

impl Packed {
    /// Enough for either arithmetic. Halves leave a spare word after their scales.
    pub fn bytes(rows: usize, width: usize) -> usize {
        (rows * (2 * width + 4) + 4).next_multiple_of(256)
    }

    pub fn new(arithmetic: Arithmetic, rows: usize, width: usize, scratch: Addr) -> Self {
        let value_bytes = if arithmetic == Arithmetic::Int8 { 1 } else { 2 };
        Self { values: scratch, scales: scratch + (value_bytes * rows * width) as u64 }
    }
}

/// The hidden rows of a feed-forward block, and a flag that says if any overflowed its halves.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Hidden {
    pub packed: Packed,
    overflowed: Addr,
}

impl Hidden {
    pub fn new(arithmetic: Arithmetic, rows: usize, width: usize, scratch: Addr) -> Self {
        let packed = Packed::new(arithmetic, rows, width, scratch);
        Self { packed, overflowed: packed.scales + 4 * rows as u64 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Pack {
    input: Input,
    packed: Packed,
    hidden: Hidden,
    hidden_rows: u32,
    padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    product: ProductParams,
    inputs: Packed,
    hidden: Hidden,
    order: Addr,
    tiles: Addr,
    tile_count: u32,
    band: u32,
}

/// Packed inputs, and what else the products that read them have in common.
#[derive(Clone, Copy)]
pub struct Matmul {
    pub arithmetic: Arithmetic,
    pub inputs: Packed,
    /// Where a product with an activation writes.
    pub hidden: Option<Hidden>,
    pub groups: Option<Groups>,
}

impl Matmul {
    /// For dense products whose inputs are packed at `scratch`.
    pub fn plain(arithmetic: Arithmetic, rows: usize, width: usize, scratch: Addr) -> Self {
        let inputs = Packed::new(arithmetic, rows, width, scratch);
        Self { arithmetic, inputs, hidden: None, groups: None }
    }

    /// Normalises and packs the input. Each of its rows will make `hidden_rows` hidden ones.
    pub fn pack(&self, rows: usize, input: Input, hidden_rows: usize) -> Launch {
        let (hidden, hidden_rows) = (self.hidden.unwrap_or_default(), hidden_rows as u32);
        let params = Pack { input, packed: self.inputs, hidden, hidden_rows, padding: 0 };
        let name = if self.arithmetic == Arithmetic::Int8 { "quantise_rows" } else { "pack_rows" };
        Unit::new("matmul_prepare.cu").launch(name, [rows, 1, 1], 256, &params)
    }

    /// All parts have one type.
    pub fn launch(&self, product: Product, gpu: &Gpu) -> Launch {
        let expert_tokens = self.groups.map(|groups| groups.tile_rows as usize);
        let tiling = match self.arithmetic {
            Arithmetic::Halves => Tiling::halves(product, expert_tokens, gpu),
            Arithmetic::Int8 => Tiling::int8(),
        };
        let (product_params, blocks) = tiling.blocks(product);
        let dense_tiles = product.rows.div_ceil(tiling.tokens);
        let tiles = self.groups.map_or(dense_tiles, |groups| groups.max_tiles as usize);
        let (file, name, band) = match self.arithmetic {
            Arithmetic::Halves => ("matmul.cu", "matmul", 1),
            // An expert's tiles are neighbours anyway.
            Arithmetic::Int8 if self.groups.is_some() => ("matmul_int8.cu", "matmul_int8", 1),
            Arithmetic::Int8 => ("matmul_int8.cu", "matmul_int8", tiles.min(BAND_TILES)),
        };
        let groups = self.groups.unwrap_or_default();
        let params = Params {
            product: product_params,
            inputs: self.inputs,
            hidden: self.hidden.unwrap_or_default(),
            order: groups.order,
            tiles: groups.tiles,
            tile_count: tiles as u32,
            band: band as u32,
        };
        let ragged = product.parts.iter().any(|(matrix, _)| matrix.rows % 4 != 0);
        tiling
            .specialise(product.unit(file))
            .define("HIDDEN", u8::from(product.activation.is_some()))
            .define("RAGGED", u8::from(ragged))
            .launch(name, [blocks * band, tiles.div_ceil(band), 1], 32 * tiling.warps, &params)
            .with_shared(tiling.shared_bytes)
    }

    /// The first half of a feed-forward block. Hidden halves that overflowed are then mended.
    pub fn launch_hidden(&self, product: Product, gpu: &Gpu) -> Vec<Launch> {
        let first = self.launch(product, gpu);
        if self.arithmetic == Arithmetic::Int8 {
            return vec![first];
        }
        let [blocks, tiles, _] = first.grid;
        let grid = [blocks, (gpu.multiprocessors as u32 / blocks).clamp(1, tiles), 1];
        vec![first.clone(), Launch { name: "matmul_overflows", grid, ..first }]
    }
}
