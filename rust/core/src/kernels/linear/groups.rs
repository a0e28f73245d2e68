//! The work list of a product that is grouped by expert.

use bytemuck::{Pod, Zeroable};

use super::tiling::NARROW_TOKENS;
use crate::kernels::feed_forward::Routing;
use crate::kernels::{Addr, Launch, Unit};

/// Experts take large tiles when they have more rows each than this, on average.
const FEW_EXPERT_ROWS: usize = 8;

/// Pairs sorted by expert and cut into tiles, on the device.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Groups {
    choices: Addr,
    table: Addr,
    pub order: Addr,
    pub tiles: Addr,
    pairs: u32,
    experts: u32,
    pub tile_rows: u32,
    pub max_tiles: u32,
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

    pub fn are_small(rows: usize, routing: Routing) -> bool {
        rows.next_power_of_two() * routing.used <= FEW_EXPERT_ROWS * routing.experts
    }

    pub fn new(rows: usize, routing: Routing, max_tokens: usize, scratch: Addr) -> Self {
        let Routing { experts, used, choices, table } = routing;
        let tile_rows = if Self::are_small(rows, routing) { NARROW_TOKENS } else { max_tokens };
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
        let launch = Unit::new("matmul_prepare.cu").launch("sort_pairs", [1; 3], 1024, self);
        launch.with_shared(4 * (3 * self.experts as usize + 1))
    }
}
