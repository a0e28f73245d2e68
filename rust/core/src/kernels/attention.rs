//! Causal attention over paged KV, with the head norms, rotation and KV store that lead up to it.

mod cpu;
mod cuda;
mod tiling;

use orlop_cpu::{KvType, Pool};

use super::{Addr, Batch, Context, Gpu, Input, Kernel, Launch, Rows};

/// Rotary positions for `2 * pairs` values of each head, from value `start` on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rope {
    /// Radians per position, as `pairs` floats.
    pub frequencies: Addr,
    /// Zero for no rotation.
    pub pairs: usize,
    pub start: usize,
    /// Value `i` turns with value `i + pairs`, instead of with its neighbour.
    pub halves: bool,
    /// Multiplies the rotated values.
    pub scale: f32,
}

/// A page holds `PAGE_TOKENS` tokens of one layer: K as `[kv_head][token][k row]`, then V the same.
#[derive(Clone, Copy, Debug)]
pub struct KvCache {
    /// The address of page `p` of sequence `s` is the `u64` at index
    /// `s * sequence_stride + p * page_stride` here. Entries of pages that no row can see are stale,
    /// and slots after a sequence's last token hold garbage.
    pub table: Addr,
    pub sequence_stride: usize,
    pub page_stride: usize,
    pub kv_heads: usize,
    pub k_dim: usize,
    pub v_dim: usize,
    pub k_type: KvType,
    pub v_type: KvType,
    /// Latent KV: V is the first `v_dim` values of K, and is not stored.
    pub v_in_k: bool,
}

/// The norms of `q`, `k` and `v` apply to each head, before rotation. None of the three is changed,
/// and `k` and `v` may be the same rows.
pub struct Attention {
    pub batch: Batch,
    pub heads: usize,
    pub q: Input,
    /// None when another layer has already stored this step's keys and values.
    pub k: Option<Input>,
    /// None then too, and for latent KV.
    pub v: Option<Input>,
    pub rope: Rope,
    pub cache: KvCache,
    pub scale: f32,
    /// Position `p` sees positions above `p - window`. Zero for no window.
    pub window: usize,
    /// Zero, or a float per head: a logit that joins the softmax and has no value.
    pub sinks: Addr,
    pub out: Rows,
}

impl Kernel for Attention {
    fn scratch_bytes(&self, _exact: bool) -> usize {
        cpu::scratch_bytes(self).max(cuda::scratch_bytes(self))
    }

    unsafe fn cpu(&self, context: Context, pool: &mut Pool) {
        // SAFETY: the caller's promise.
        unsafe { cpu::run(self, context.scratch, pool) }
    }

    fn cuda(&self, context: Context, gpu: &Gpu) -> Vec<Launch> {
        cuda::launches(self, context, gpu)
    }
}
