// What the two tensor-core products share: how work is divided, and how sums are stored.
//
// A warp takes 32 weight rows (16 of `up` and the same 16 of `gate`, if there is one) and a tile of
// TOKENS inputs. A lane's weight rows are neighbours, which makes its results one wide store. A
// product advances 128 columns a *step*. SPLIT neighbouring warps have the same weight rows, and
// each takes one step of a *round*: a few tokens then still fill the chip.
//
// Macros: TYPES (just one), GATE (a type, if there is a gate), HIDDEN (write packed rows, after
// ACTIVATION), EXPERTS, RAGGED (outputs are no multiple of 4), COLUMNS, TOKENS, SPLIT, THREADS,
// BLOCKS (on one multiprocessor).
#pragma once
#include "matmul_tiles.cuh"
#include "matrix.cuh"

struct Matmul {
    Product product;
    Packed inputs;
    Hidden hidden;
    const u32 *order;
    const Tile *tiles;
    // Tiles in all, and those whose blocks alternate in the grid of `matmul_int8`.
    u32 tile_count, band;
};

using Up = TYPES;
#ifdef GATE
using Gate = GATE;
constexpr bool GATED = true;
#else
using Gate = Up;
constexpr bool GATED = false;
#endif

constexpr u32 STEPS = (COLUMNS + STEP_COLUMNS - 1) / STEP_COLUMNS;
constexpr u32 ROUNDS = (STEPS + SPLIT - 1) / SPLIT;
constexpr u32 WARPS = THREADS / 32, LANE_OUTPUTS = GATED ? 2 : 4;

DEVICE u32 first_step() { return threadIdx.x / 32 % SPLIT; }

// Past the last step, a warp repeats it, and must add nothing.
DEVICE u32 step_in(u32 round) {
    const u32 step = round * SPLIT + first_step();
    return STEPS % SPLIT ? min(step, STEPS - 1) : step;
}

// The piece of a weight row that this lane decodes in a step. Past the row's end it is the last.
DEVICE u32 piece_in(u32 step) {
    const u32 piece = 4 * step + threadIdx.x % 4;
    return COLUMNS % STEP_COLUMNS ? min(piece, COLUMNS / 32 - 1) : piece;
}

DEVICE Tile tile_at(const Matmul &p, u32 index) {
    if (EXPERTS) return p.tiles[index];
    return {0, index * TOKENS, min(p.product.rows - index * TOKENS, u32(TOKENS)), 0};
}

// Hidden rows are in sorted order; the first input and the last output are in the step's order.
DEVICE u32 input_row(const Matmul &p, const Tile &tile, u32 token) {
    const u32 at = tile.first + min(token, tile.count - 1);
    return EXPERTS && HIDDEN ? p.order[at] / p.product.used : at;
}

DEVICE u32 output_row(const Matmul &p, const Tile &tile, u32 token) {
    const u32 at = tile.first + min(token, tile.count - 1);
    return EXPERTS && !HIDDEN ? p.order[at] : at;
}

DEVICE u32 token_of(int group, int token) { return 8 * group + 2 * (threadIdx.x % 4) + token; }

// For each group of eight tokens, two mma results: [2 * weight row + token] of a lane's two and
// two.
template <int GROUPS> struct Sums {
    float of[GROUPS][2][4] = {};

    DEVICE float at(int group, int token, int row) const {
        return of[group][row / 2][row % 2 * 2 + token];
    }

    // `row` is below LANE_OUTPUTS.
    DEVICE float hidden(int group, int token, int row) const {
        const float up = at(group, token, row);
        return GATED ? activate(Activation(ACTIVATION), at(group, token, 2 + row % 2), up)
                     : activate(Activation(ACTIVATION), up);
    }

    // Leaves the total with the first of each SPLIT warps. It overwrites shared memory.
    DEVICE void gather() {
        float *mine = (float *)dynamic_shared() + threadIdx.x, *flat = &of[0][0][0];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 8 * GROUPS; i++) mine[i * THREADS] = flat[i];
        __syncthreads();
        if (first_step()) return;
#pragma unroll 1
        for (u32 other = 1; other < SPLIT; other++) {
#pragma unroll
            for (int i = 0; i < 8 * GROUPS; i++) flat[i] += mine[i * THREADS + 32 * other];
        }
    }
};

// A lane's four weight rows: the first two are of type Up, and the others of type Gate.
struct LaneRows {
    const Part &part;
    Weights first, second;
    u32 output;

    DEVICE LaneRows(const Matmul &p, const Tile &tile, u32 block)
        : part(EXPERTS || HIDDEN ? p.product.parts[0] : p.product.part_of(block)) {
        const u64 base = EXPERTS && p.product.table ? p.product.table[tile.expert] : 0;
        first = locate(part.matrix, tile.expert, base);
        second = GATED ? locate(p.product.gate, tile.expert, base) : first;
        const u32 warp = (block - part.first_block) * WARPS + threadIdx.x / 32;
        output = (warp / SPLIT * 8 + threadIdx.x % 32 / 4) * LANE_OUTPUTS;
    }

    // Lanes past the last weight row repeat it. Whole groups keep their rows a fixed distance
    // apart.
    DEVICE u64 row(int i) const {
        return RAGGED ? min(output + i % LANE_OUTPUTS, part.outputs - 1)
                      : u64(min(output, part.outputs - LANE_OUTPUTS)) + i % LANE_OUTPUTS;
    }

    DEVICE const u8 *data(int i) const {
        return i < 2 ? first.data + row(i) * ROW_BYTES<Up> : second.data + row(i) * ROW_BYTES<Gate>;
    }

    DEVICE bool stores() const { return first_step() == 0 && output < part.outputs; }

    // Applies the matrices' biases, and their scales unless the sums are already `scaled`.
    template <int GROUPS> DEVICE void finish(Sums<GROUPS> &sums, bool scaled = false) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Weights &weights = i < 2 ? first : second;
            const float scale = scaled ? 1.f : weights.scale(), bias = weights.bias_of(row(i));
#pragma unroll
            for (int j = 0; j < 2 * GROUPS; j++) {
                float &sum = sums.of[j / 2][i / 2][i % 2 * 2 + j % 2];
                sum = fmaf(sum, scale, bias);
            }
        }
    }
};

// Reads come in batches before the writes, or each would wait out the latency of the one before.
template <int GROUPS>
DEVICE void store_floats(const Matmul &p, const LaneRows &rows, const Tile &tile,
                         const Sums<GROUPS> &sums) {
    constexpr int BATCH = GROUPS < 4 ? 2 * GROUPS : 8;
    const Target target = rows.part.target;
#pragma unroll
    for (int first = 0; first < 2 * GROUPS; first += BATCH) {
        if (EXPERTS && 4 * first >= tile.count) break;
        float *out[BATCH];
        float4 before[BATCH] = {};
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            const u32 token = token_of((first + j) / 2, j % 2);
            out[j] = target.rows[output_row(p, tile, token)] + rows.output;
            if (!RAGGED && target.accumulate && token < tile.count) before[j] = *(float4 *)out[j];
        }
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            const int group = (first + j) / 2;
            if (token_of(group, j % 2) >= tile.count) continue;
            const auto result = [&](int row, float old) {
                return fmaf(sums.at(group, j % 2, row), target.scale, old);
            };
            if (RAGGED) {
#pragma unroll
                for (int row = 0; row < 4; row++)
                    if (rows.output + row < rows.part.outputs)
                        out[j][row] = result(row, target.accumulate ? out[j][row] : 0.f);
            } else {
                *(float4 *)out[j] = make_float4(result(0, before[j].x), result(1, before[j].y),
                                                result(2, before[j].z), result(3, before[j].w));
            }
        }
    }
}
