//! Sparse attention on the CPU: a token's picked blocks are copied into a short, dense history.

use orlop_cpu::{self as cpu, PAGE_TOKENS, Pool};

use super::{Attention, KvCache, Picks};
use crate::kernels::{Addr, slice, slice_mut};

pub struct Token {
    pub row: usize,
    pub sequence: u32,
    pub position: u32,
}

/// A page is a run of `PAGE_TOKENS` rows for each head of K, then of V. These are the rows' sizes.
fn row_sizes(cache: &KvCache) -> impl Iterator<Item = usize> {
    let v_heads = if cache.v_in_k { 0 } else { cache.kv_heads };
    let keys = std::iter::repeat_n(cache.k_type.row_bytes(cache.k_dim), cache.kv_heads);
    keys.chain(std::iter::repeat_n(cache.v_type.row_bytes(cache.v_dim), v_heads))
}

fn page_bytes(cache: &KvCache) -> usize {
    PAGE_TOKENS * row_sizes(cache).sum::<usize>()
}

pub fn scratch_bytes(attention: &Attention) -> usize {
    let pages = attention.picks.map_or(0, |picks| picks.room().div_ceil(PAGE_TOKENS));
    pages * page_bytes(&attention.cache)
}

/// Attends from the first row of `attention`, which is `token`'s.
///
/// # Safety
/// As for [`cpu::attention`], with `scratch_bytes` at `scratch`.
pub unsafe fn attend(
    pool: &mut Pool,
    attention: &cpu::Attention,
    cache: &KvCache,
    picks: Picks,
    token: Token,
    scratch: Addr,
) {
    let (block, seen) = (picks.block, picks.seen(token.position as usize));
    let gathered = |page: usize| scratch + (page * page_bytes(cache)) as u64;
    // SAFETY: the caller's promise. A block lies within one page, and each task fills its own page.
    unsafe {
        let picked = slice::<u32>(picks.rows.skip(token.row).addr, seen.div_ceil(block));
        pool.for_each(seen.div_ceil(PAGE_TOKENS), |page| {
            let blocks = picked[page * PAGE_TOKENS / block..].iter().take(PAGE_TOKENS / block);
            for (index, &pick) in blocks.enumerate() {
                let position = pick as usize * block;
                let source = cache.page(token.sequence as usize, position / PAGE_TOKENS);
                let mut head = 0;
                for bytes in row_sizes(cache) {
                    let from = source + (head + position % PAGE_TOKENS * bytes) as u64;
                    let to = gathered(page) + (head + index * block * bytes) as u64;
                    slice_mut::<u8>(to, block * bytes).copy_from_slice(slice(from, block * bytes));
                    head += PAGE_TOKENS * bytes;
                }
            }
        });
        let last = [seen as u32 - 1];
        cpu::attention(pool, attention, &last, &[0], &|_, page| gathered(page) as *const u8);
    }
}
