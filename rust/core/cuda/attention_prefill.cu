// Attention for spans of many tokens, whose keys and values are already stored.

#include "attention.cuh"

// Grid: query tiles times KV heads, by splits. Late tiles see the most tokens, so they go first.
KERNEL(THREADS, 1) attention_prefill(PARAMS(AttentionParams) p) {
    const u32 tile = p.query_tiles - 1 - blockIdx.x / KV_HEADS;
    u32 index = 0;
#pragma unroll
    for (int i = 1; i < MAX_SPANS; i++) index += p.spans[i].first_tile <= tile;
    const SpanTiles &span = p.spans[index];
    await_previous_kernel();
    attend<false>(p, {span.first_row, (tile - span.first_tile) * QUERIES, span.rows * GROUP},
                  blockIdx.x % KV_HEADS);
}

// The same for a verify step, whose launch is recorded and so cannot know the spans. Each block takes
// its tile of every span in turn.
KERNEL(THREADS, 1) attention_verify(PARAMS(AttentionParams) p) {
    const u32 first = blockIdx.x / KV_HEADS * QUERIES;
    await_previous_kernel();
#pragma unroll 1
    for (u32 row = 0, rows; row < p.rows; row += rows) {
        rows = run_rows(p.sequences, row, p.rows);
        if (first < rows * GROUP) attend<false>(p, {row, first, rows * GROUP}, blockIdx.x % KV_HEADS);
        await_copies<0>();
        __syncthreads();
    }
}
