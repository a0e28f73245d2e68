// What the attention kernels are told. Shapes come as macros from src/kernels/attention/cuda.rs.
#pragma once

#include "prelude.cuh"

constexpr int PAGE_TOKENS = 64;
constexpr int HEADS = KV_HEADS * GROUP;
constexpr int MAX_SPANS = 16;

// Consecutive tokens of one sequence, and the first of the query tiles that cover them.
struct SpanTiles {
    u32 first_row, rows, first_tile;
};

struct AttentionParams {
    Input q, k, v;
    Rows out;
    const float *frequencies, *sinks;
    const u32 *positions, *sequences;
    u8 *const *table;
    // Each split's own softmax-weighted values, as [row - first_row][head][split][V_DIM].
    float *partials;
    // The log2 of each one's sum of weights: -INFINITE, and no values, if the split saw no token.
    float *log_sums;
    u32 sequence_stride, page_stride;
    int window;
    float scale, rope_scale;
    u32 first_row, rows, splits;
    // The decode kernel stores each row's K and V before it reads them.
    u32 stores;
    // For prefill. Unused spans start after the last tile.
    u32 query_tiles;
    SpanTiles spans[MAX_SPANS];

    DEVICE u8 *page(u32 sequence, u32 position) const {
        return table[sequence * sequence_stride + position / PAGE_TOKENS * page_stride];
    }

    DEVICE u32 partial(u32 row, u32 head, u32 split) const {
        return ((row - first_row) * HEADS + head) * splits + split;
    }

    // In the base-2 units of the scores.
    DEVICE float sink(u32 head) const { return sinks ? sinks[head] * LOG2_E : -INFINITE; }
};

// Stands for the largest of no scores. It is finite, so that differences from it are never NaN.
constexpr float NO_SCORE = -1e30f;
