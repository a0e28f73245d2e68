//! Which tensor-core kernel a product takes, and how its blocks are shaped.

use orlop_cpu::Quant;

use super::groups::Groups;
use super::product::{Product, ProductParams};
use crate::kernels::{Gpu, Matrix, Unit};

const WIDE_TOKENS: usize = 128;
/// Tokens in the largest tile whose warps can share weight rows.
pub const NARROW_TOKENS: usize = 32;
const MIN_TOKENS: usize = 8;
const WARPS: usize = 8;
const MAX_STAGES: usize = 3;
/// One token's halves for one step of 128 columns.
const STEP_BYTES: usize = 256;
/// A tile size is used only if its grid covers this share of the multiprocessors.
const FILL_PERCENT: usize = 45;
/// A narrow tile is split until each multiprocessor has this many warps.
const BUSY_WARPS: usize = 14;
/// Experts' tiles are uneven, so smaller blocks load the multiprocessors more evenly.
const EXPERT_SPLIT: usize = 2;
/// How far ahead of their use weights are sent for. Narrow tiles lose more by asking than they gain.
const PREFETCH_STEPS: usize = 4;
/// Two blocks share a multiprocessor, so that one decodes or stores while the other multiplies.
const INT8_WARPS: usize = 4;
const INT8_SHARED_BYTES: usize = 44 << 10;
/// Types with a scale for each 16 weights, which by themselves are faster as halves.
const RUN_SCALES: [Quant; 6] =
    [Quant::Q3_K, Quant::Q6_K, Quant::IQ1_M, Quant::IQ2_XS, Quant::IQ2_S, Quant::NVFP4];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    /// `cuda/matmul.cu`
    Halves,
    /// `cuda/matmul_int8.cu`
    Int8,
}

impl Arithmetic {
    /// Q2_K has an offset for each 16 weights, which the int8 kernel cannot add.
    pub fn int8_reads(matrix: &Matrix) -> bool {
        !matrix.quant.is_float() && matrix.quant != Quant::Q2_K
    }

    /// For products that must agree, because one reads what another writes.
    pub fn of(products: &[Product], gpu: &Gpu) -> Self {
        let suits = |product: &Product| {
            let outputs: usize = product.matrices().map(|matrix| matrix.rows).sum();
            let blocks = outputs.div_ceil(32 * INT8_WARPS) * (rounded_rows(product) / WIDE_TOKENS);
            let wide = match product.routing {
                Some(routing) => !Groups::are_small(product.rows / routing.used, routing),
                None => blocks >= gpu.multiprocessors,
            };
            wide && product.matrices().all(|matrix| Self::int8_reads(&matrix))
                && product.gate.is_none_or(|gate| gate.quant == product.parts[0].0.quant)
        };
        let weights = |run_scales: bool| -> usize {
            let all = products.iter().flat_map(Product::matrices);
            let alike = all.filter(|matrix| RUN_SCALES.contains(&matrix.quant) == run_scales);
            alike.map(|matrix| matrix.rows * matrix.columns).sum()
        };
        let int8 = gpu.is_geforce() && gpu.arch >= 80 && products.iter().all(suits);
        if int8 && weights(false) > weights(true) { Self::Int8 } else { Self::Halves }
    }
}

/// The largest tile. Its sums and the weights in flight must fit in the registers together.
pub fn max_tokens(mut matrices: impl Iterator<Item = Matrix>) -> usize {
    if matrices.any(|matrix| matrix.quant == Quant::F32) { 64 } else { WIDE_TOKENS }
}

/// Choosing by this leaves no unit that the steps of 1, 2, 4 ... rows and the largest would miss.
fn rounded_rows(product: &Product) -> usize {
    product.rows.next_power_of_two()
}

#[derive(Clone, Copy, Default)]
pub struct Tiling {
    pub tokens: usize,
    pub warps: usize,
    /// Warps that share out the columns of the same weight rows.
    split: usize,
    /// Buffers that the inputs pass through.
    stages: usize,
    /// Blocks that share the registers of a multiprocessor.
    resident: usize,
    prefetch_steps: usize,
    half_sums: bool,
    pub shared_bytes: usize,
}

impl Tiling {
    pub fn int8() -> Self {
        let (tokens, warps, shared_bytes) = (WIDE_TOKENS, INT8_WARPS, INT8_SHARED_BYTES);
        Self { tokens, warps, split: 1, resident: 2, shared_bytes, ..Default::default() }
    }

    /// Experts' tiles are already cut, to `expert_tokens`.
    pub fn halves(product: Product, expert_tokens: Option<usize>, gpu: &Gpu) -> Self {
        let rounded = rounded_rows(&product);
        let blocks = |split| Self { warps: WARPS, split, ..Default::default() }.blocks(product).1;
        let fills = |&tokens: &usize| {
            100 * blocks(1) * (rounded / tokens) >= FILL_PERCENT * gpu.multiprocessors
        };
        let tokens = expert_tokens.unwrap_or_else(|| {
            let wide = [max_tokens(product.matrices()), 64].into_iter().find(fills);
            wide.unwrap_or(rounded.clamp(MIN_TOKENS, NARROW_TOKENS))
        });

        let narrow = tokens <= NARROW_TOKENS;
        let fitting = gpu.shared_bytes / (tokens * STEP_BYTES);
        let stages = if narrow { 2 } else { fitting.min(MAX_STAGES) };
        let wants_more = |split| match expert_tokens {
            Some(_) => split < EXPERT_SPLIT,
            None => {
                WARPS * blocks(split) * rounded.div_ceil(tokens) < BUSY_WARPS * gpu.multiprocessors
            }
        };
        let max_split = WARPS.min(product.columns() / 256).min(fitting / stages);
        let mut split = 1;
        while narrow && 2 * split <= max_split && wants_more(split) {
            split *= 2;
        }
        let shared_bytes = stages * split * tokens * STEP_BYTES;
        // With fewer tokens, reading the weights takes longer than even sums of floats.
        let half_sums =
            gpu.is_geforce() && (!narrow || tokens == NARROW_TOKENS && expert_tokens.is_none());
        // Either of these needs more than half of a multiprocessor's registers.
        let greedy = half_sums || product.matrices().any(|matrix| matrix.quant.is_float());
        let resident = 1 + usize::from(narrow && !greedy && 2 * shared_bytes <= gpu.shared_bytes);
        let prefetch_steps = if narrow { 0 } else { PREFETCH_STEPS };
        let warps = WARPS;
        Self { tokens, warps, split, stages, resident, prefetch_steps, half_sums, shared_bytes }
    }

    /// The product's parameters, and its blocks for one tile.
    pub fn blocks(&self, product: Product) -> (ProductParams, usize) {
        let warp_outputs = if product.gate.is_some() { 16 } else { 32 };
        product.params(|matrix| matrix.rows.div_ceil(warp_outputs * self.warps / self.split))
    }

    pub fn specialise(&self, unit: Unit) -> Unit {
        unit.define("TOKENS", self.tokens)
            .define("PREFETCH_STEPS", self.prefetch_steps)
            .define("HALF_SUMS", u8::from(self.half_sums))
            .define("STAGES", self.stages)
            .define("SPLIT", self.split)
            .define("BLOCKS", self.resident)
            .define("THREADS", 32 * self.warps)
            .define("SHARED_BYTES", self.shared_bytes)
    }
}
