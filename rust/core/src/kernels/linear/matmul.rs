//! Launches of `cuda/matmul.cu` and `cuda/matmul_prepare.cu`.

use bytemuck::{Pod, Zeroable};
use orlop_cpu::Quant;

use super::product::{Product, ProductParams};
use crate::kernels::feed_forward::Routing;
use crate::kernels::{Addr, Gpu, Input, Launch, Matrix, Unit};

const WARPS: usize = 8;
const MAX_STAGES: usize = 3;
/// One token's halves for one step of 128 columns.
const STEP_BYTES: usize = 256;
/// Tokens in the largest tile whose warps can share weight rows.
const NARROW_TOKENS: usize = 32;
/// A tile size is used only if its grid covers this share of the multiprocessors.
const FILL_PERCENT: usize = 45;
/// Experts take large tiles when they have more rows each than this, on average.
const FEW_EXPERT_ROWS: usize = 8;
/// Their tiles are uneven, so smaller blocks load the multiprocessors more evenly.
const EXPERT_SPLIT: usize = 2;
/// How far ahead of their use weights are sent for. Narrow tiles lose more by asking than they gain.
const PREFETCH_STEPS: usize = 4;
const PREPARE: &str = "matmul_prepare.cu";

/// Rows of halves, and a float for each row that its halves are multiples of.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Packed {
    halves: Addr,
    units: Addr,
}

impl Packed {
    /// This leaves a spare word after the units.
    pub fn bytes(rows: usize, width: usize) -> usize {
        (rows * (2 * width + 4) + 4).next_multiple_of(256)
    }

    pub fn new(rows: usize, width: usize, scratch: Addr) -> Self {
        Self { halves: scratch, units: scratch + (2 * rows * width) as u64 }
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
    pub fn new(rows: usize, width: usize, scratch: Addr) -> Self {
        let packed = Packed::new(rows, width, scratch);
        Self { packed, overflowed: packed.units + 4 * rows as u64 }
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

/// Packs the normalised input. `hidden` comes with its number of rows for each input row.
pub fn pack(rows: usize, input: Input, packed: Packed, hidden: Option<(Hidden, usize)>) -> Launch {
    let (hidden, hidden_rows) = hidden.unwrap_or_default();
    let params = Pack { input, packed, hidden, hidden_rows: hidden_rows as u32, padding: 0 };
    Unit::new(PREPARE).launch("pack_rows", [rows, 1, 1], 256, &params)
}

/// Pairs sorted by expert and cut into tiles, on the device.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Groups {
    choices: Addr,
    table: Addr,
    order: Addr,
    tiles: Addr,
    pairs: u32,
    experts: u32,
    tile_rows: u32,
    max_tiles: u32,
}

impl Groups {
    pub fn scratch_bytes(pairs: usize, experts: usize) -> usize {
        Self::order_bytes(pairs) + 16 * Self::max_tiles(pairs, experts, NARROW_TOKENS)
    }

    fn order_bytes(pairs: usize) -> usize {
        (4 * pairs).next_multiple_of(256)
    }

    fn max_tiles(pairs: usize, experts: usize, tile_rows: usize) -> usize {
        pairs / tile_rows + experts.min(pairs)
    }

    pub fn new(rows: usize, routing: Routing, matrices: &[Matrix], scratch: Addr) -> Self {
        let Routing { experts, used, choices, table } = routing;
        let few = rows.next_power_of_two() * used <= FEW_EXPERT_ROWS * experts;
        let tile_rows = if few { NARROW_TOKENS } else { most_tokens(matrices.iter().copied()) };
        Self {
            choices,
            table,
            order: scratch,
            tiles: scratch + Self::order_bytes(rows * used) as u64,
            pairs: (rows * used) as u32,
            experts: experts as u32,
            tile_rows: tile_rows as u32,
            max_tiles: Self::max_tiles(rows * used, experts, tile_rows) as u32,
        }
    }

    pub fn sort(&self) -> Launch {
        let launch = Unit::new(PREPARE).launch("sort_pairs", [1; 3], 1024, self);
        launch.with_shared(4 * (3 * self.experts as usize + 1))
    }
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
    padding: u32,
}

/// A tile's sums and the weights in flight must fit in the registers together.
fn most_tokens(mut matrices: impl Iterator<Item = Matrix>) -> usize {
    if matrices.any(|matrix| matrix.quant == Quant::F32) { 64 } else { 128 }
}

/// All parts have one type.
pub fn launch(product: Product, inputs: Packed, groups: Option<Groups>, gpu: &Gpu) -> Launch {
    plan(product, inputs, Hidden::default(), groups, gpu)
}

/// The first half of a feed-forward block, and the launch that mends rows which overflowed.
pub fn launch_hidden(
    product: Product,
    inputs: Packed,
    hidden: Hidden,
    groups: Option<Groups>,
    gpu: &Gpu,
) -> [Launch; 2] {
    let first = plan(product, inputs, hidden, groups, gpu);
    let [blocks, tiles, _] = first.grid;
    let grid = [blocks, (gpu.multiprocessors as u32 / blocks).clamp(1, tiles), 1];
    [first.clone(), Launch { name: "matmul_overflows", grid, ..first }]
}

fn plan(
    product: Product,
    inputs: Packed,
    hidden: Hidden,
    groups: Option<Groups>,
    gpu: &Gpu,
) -> Launch {
    let warp_outputs = if product.gate.is_some() { 16 } else { 32 };
    let layout =
        |split| product.params(|matrix| matrix.rows.div_ceil(warp_outputs * WARPS / split));

    // Rounding up leaves no unit that the steps of 1, 2, 4 ... rows and the largest would miss.
    let rounded = product.rows.next_power_of_two();
    let fills = |tokens: usize| {
        100 * layout(1).1 * (rounded / tokens) >= FILL_PERCENT * gpu.multiprocessors
    };
    let tokens = groups.map(|groups| groups.tile_rows as usize).unwrap_or_else(|| {
        let wide = [most_tokens(product.matrices()), 64].into_iter().find(|&n| fills(n));
        wide.unwrap_or(rounded.clamp(NARROW_TOKENS / 2, NARROW_TOKENS))
    });
    let tiles = groups.map_or(product.rows.div_ceil(tokens), |groups| groups.max_tiles as usize);

    let narrow = tokens <= NARROW_TOKENS;
    let fitting = gpu.shared_bytes / (tokens * STEP_BYTES);
    let stages = if narrow { 2 } else { fitting.min(MAX_STAGES) };
    let wants_more = |split| match groups {
        Some(_) => split < EXPERT_SPLIT,
        None => rounded.div_ceil(tokens) * layout(split).1 < gpu.multiprocessors,
    };
    let most = WARPS.min(product.columns() / 256).min(fitting / stages);
    let mut split = 1;
    while narrow && 2 * split <= most && wants_more(split) {
        split *= 2;
    }
    let shared_bytes = stages * split * tokens * STEP_BYTES;
    // Pieces of floats need more than half of a multiprocessor's registers.
    let floats = product.matrices().any(|matrix| matrix.quant.is_float());
    let resident = 1 + u8::from(narrow && !floats && 2 * shared_bytes <= gpu.shared_bytes);

    let (params, blocks) = layout(split);
    let Groups { order, tiles: list, .. } = groups.unwrap_or_default();
    let tile_count = tiles as u32;
    let params =
        Params { product: params, inputs, hidden, order, tiles: list, tile_count, padding: 0 };
    let ragged = product.parts.iter().any(|(matrix, _)| matrix.rows % 4 != 0);
    product
        .unit("matmul.cu")
        .define("HIDDEN", u8::from(product.activation.is_some()))
        .define("RAGGED", u8::from(ragged))
        .define("TOKENS", tokens)
        .define("PREFETCH_STEPS", if narrow { 0 } else { PREFETCH_STEPS })
        .define("STAGES", stages)
        .define("SPLIT", split)
        .define("BLOCKS", resident)
        .define("THREADS", 32 * WARPS)
        .launch("matmul", [blocks, tiles, 1], 32 * WARPS, &params)
        .with_shared(shared_bytes)
}
