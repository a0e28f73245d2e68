//! Picks the blocks of earlier tokens that each token attends to. See `docs/kernels.md`.

mod cpu;
mod cuda;

use orlop_cpu::Pool;

use super::attention::{KvCache, Rope};
use super::history::History;
use super::{Addr, Context, DeviceBatch, Gpu, Input, Kernel, Launch, Norm, Rows};

/// A warp holds all heads of 16 tokens in registers.
pub const MAX_QUERY_FLOATS: usize = 512;
/// Tokens that share one read of the keys.
const TILE_ROWS: usize = 16;
/// Scores beyond this are taken a batch of rows at a time.
const MAX_SCORE_BYTES: usize = 64 << 20;

/// A whole block's key is the mean of its tokens' keys, normalised, and rotated to the position of
/// the first. Its score is the sum over the heads of `max(query · key, 0)`.
pub struct Indexer {
    pub batch: DeviceBatch,
    /// Normalised and rotated head by head.
    pub q: Input,
    pub keys: History,
    pub key_norm: Norm,
    pub rope: Rope,
    /// A page has a row of `k_dim` halves for each of its blocks.
    pub cache: KvCache,
    /// Tokens in a block.
    pub block: usize,
    /// Gets `u32`s: the best `width - 1` whole blocks in ascending order, or all if there are
    /// fewer, and then the block that is not yet whole. Of equal scores the earlier block wins.
    pub picks: Rows,
}

impl Indexer {
    fn budget(&self) -> usize {
        self.picks.width as usize - 1
    }

    /// Scratch starts with the prepared queries, which have room for a float each.
    fn query_bytes(&self) -> usize {
        self.batch.rows * self.q.rows.width as usize * 4
    }

    fn score_width(&self) -> usize {
        self.batch.context.div_ceil(self.block).next_multiple_of(4)
    }

    fn score_bytes(&self) -> usize {
        let row_bytes = self.score_width() * 4;
        (self.batch.rows * row_bytes).min(MAX_SCORE_BYTES).max(row_bytes)
    }

    /// The rows of scores in `scratch`, and how many there are.
    fn scores(&self, scratch: Addr) -> (Rows, usize) {
        let scores = Rows::packed(scratch + self.query_bytes() as u64, self.score_width());
        (scores, self.score_bytes() / (self.score_width() * 4))
    }
}

impl Kernel for Indexer {
    fn scratch_bytes(&self, _exact: bool) -> usize {
        self.query_bytes() + self.score_bytes()
    }

    unsafe fn cpu(&self, context: Context, pool: &mut Pool) {
        // SAFETY: the caller's promise.
        unsafe { cpu::run(self, context.scratch, pool) }
    }

    fn cuda(&self, context: Context, gpu: &Gpu) -> Vec<Launch> {
        cuda::launches(self, context.scratch, gpu)
    }
}
