// Matrix times many vectors on tensor cores: halves in, float sums.
//
// A warp takes 32 weight rows (16 of `up` and the same 16 of `gate`, if there is one) and a tile of
// TOKENS inputs. The weights are mma's first operand, so each is decoded once per tile, by the one
// lane that needs it. A lane's weight rows are neighbours, which makes its results one wide store.
//
// With STAGES, the warps of a block have different weight rows and share the inputs through that
// many buffers of shared memory. With none, inputs come straight from the cache, and `split` warps
// can share the columns of the same weight rows: a few tokens then still fill the chip.
//
// Macros: TYPES (just one), GATE (a type, if there is a gate), HIDDEN (write halves, after
// ACTIVATION), EXPERTS, RAGGED (outputs are no multiple of 4), COLUMNS, TOKENS, STAGES, THREADS,
// PREFETCH_STEPS.
// Grid: the blocks of all parts, by tiles.
#include "matmul_tiles.cuh"
#include "matmul_weights.cuh"
#include "matrix.cuh"

struct Matmul {
    Product product;
    const uint4 *halves;
    const u32 *order;
    const Tile *tiles;
    u32 split, padding;
};

using Up = TYPES;
#ifdef GATE
using Gate = GATE;
constexpr bool GATED = true;
#else
using Gate = Up;
constexpr bool GATED = false;
#endif

constexpr u32 CHUNKS = COLUMNS / 8, STEPS = (COLUMNS + STEP_COLUMNS - 1) / STEP_COLUMNS;
constexpr u32 WARPS = THREADS / 32, LANE_OUTPUTS = GATED ? 2 : 4;
// Eight lanes copy one token.
constexpr u32 COPIED_AT_ONCE = THREADS / 8;

// Hidden rows are in sorted order; the first input and the last output are in the step's order.
DEVICE u32 input_row(const Matmul &p, const Tile &tile, u32 token) {
    const u32 at = tile.first + min(token, tile.count - 1);
    return EXPERTS && HIDDEN ? p.order[at] / p.product.used : at;
}

DEVICE u32 output_row(const Matmul &p, const Tile &tile, u32 token) {
    const u32 at = tile.first + min(token, tile.count - 1);
    return EXPERTS && !HIDDEN ? p.order[at] : at;
}

// A tile's inputs, passing through shared memory a step at a time.
template <int GROUPS> struct StagedInputs {
    static constexpr u32 PASSES = 8 * GROUPS / COPIED_AT_ONCE, STAGE = 8 * GROUPS * STEP_CHUNKS;
    // Where this lane copies from, and where it reads for `up` and for `gate`.
    u32 starts[PASSES], origins[2];
    const uint4 *current;

    // With any gap between runs, eight neighbouring lanes then read different banks.
    static DEVICE u32 place(u32 token, u32 chunk) {
        return token * STEP_CHUNKS + (chunk ^ (chunk & 8 ? 6 : 0) ^ token % 2);
    }
    static DEVICE uint4 *stage(u32 step) {
        return (uint4 *)dynamic_shared() + step % (STAGES ? STAGES : 1) * STAGE;
    }

    DEVICE void copy(const Matmul &p, u32 step) {
        if (step < STEPS) {
#pragma unroll
            for (int i = 0; i < 2 * PASSES; i++) {
                const u32 chunk = threadIdx.x % 8 + i % 2 * 8, at = step * STEP_CHUNKS + chunk;
                const bool valid = CHUNKS % STEP_CHUNKS == 0 || at < CHUNKS;
                copy_async(stage(step) + place(threadIdx.x / 8, chunk) +
                               i / 2 * COPIED_AT_ONCE * STEP_CHUNKS,
                           valid ? p.halves + (starts[i / 2] + step * STEP_CHUNKS) + i % 2 * 8
                                 : p.halves,
                           valid);
            }
        }
        commit_copies();
    }

    DEVICE StagedInputs(const Matmul &p, const Tile &tile) {
#pragma unroll
        for (int i = 0; i < PASSES; i++)
            starts[i] =
                input_row(p, tile, threadIdx.x / 8 + i * COPIED_AT_ONCE) * CHUNKS + threadIdx.x % 8;
        // Shuffling a value to its own lane hides its bits from the compiler, which would otherwise
        // compute each read's address apart instead of using constant offsets.
        const u32 lane = threadIdx.x % 32;
        origins[0] = __shfl_sync(ALL_LANES, place(lane / 4, first_chunk<Up>()), lane);
        origins[1] = place(lane / 4, first_chunk<Gate>());
#pragma unroll 1
        for (int step = 0; step < STAGES - 1; step++) copy(p, step);
    }

    // The barrier also tells that all warps have left the buffer that is filled next.
    DEVICE void advance(const Matmul &p, u32 step) {
        await_copies<(STAGES > 2 ? STAGES - 2 : 0)>();
        __syncthreads();
        copy(p, step + STAGES - 1);
        current = stage(step);
    }

    template <class Q> DEVICE uint4 get(int group, int i) const {
        const u32 at = origins[Q::GAP != Up::GAP] ^ place(0, later_chunk<Q>(i));
        return (current + at)[8 * group * int(STEP_CHUNKS)];
    }
};

template <int GROUPS> struct DirectInputs {
    const uint4 *rows[GROUPS];
    u32 first;

    DEVICE DirectInputs(const Matmul &p, const Tile &tile) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            rows[group] =
                p.halves + u64(input_row(p, tile, 8 * group + threadIdx.x % 32 / 4)) * CHUNKS;
    }

    DEVICE void advance(const Matmul &, u32 step) { first = step * STEP_CHUNKS; }

    template <class Q> DEVICE uint4 get(int group, int i) const {
        const u32 chunk = first + first_chunk<Q>();
        const bool valid = CHUNKS % STEP_CHUNKS == 0 || chunk + later_chunk<Q>(i) < CHUNKS;
        return valid ? (rows[group] + chunk)[later_chunk<Q>(i)] : make_uint4(0, 0, 0, 0);
    }
};

// For each group of eight tokens, two mma results: [2 * weight row + token] of a lane's two and
// two.
template <int GROUPS> struct Sums {
    float of[GROUPS][2][4] = {};

    DEVICE float at(int group, int token, int row) const {
        return of[group][row / 2][row % 2 * 2 + token];
    }

    // Leaves the total with the first of each `split` warps.
    DEVICE void gather(u32 split) {
        float *mine = (float *)dynamic_shared() + threadIdx.x, *flat = &of[0][0][0];
#pragma unroll
        for (int i = 0; i < 8 * GROUPS; i++) mine[i * THREADS] = flat[i];
        __syncthreads();
        if (threadIdx.x / 32 % split) return;
#pragma unroll 1
        for (u32 other = 1; other < split; other++) {
#pragma unroll
            for (int i = 0; i < 8 * GROUPS; i++) flat[i] += mine[i * THREADS + 32 * other];
        }
    }
};

DEVICE u32 token_of(int group, int token) { return 8 * group + 2 * (threadIdx.x % 4) + token; }

template <int GROUPS>
DEVICE void store_hidden(const Part &part, const Tile &tile, u32 output, const Sums<GROUPS> &sums,
                         const float (&bias)[4]) {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
        const auto value = [&](int row) { return sums.at(i / 2, i % 2, row) + bias[row]; };
        const auto result = [&](int row) {
            return GATED ? activate(Activation(ACTIVATION), value(2 + row % 2), value(row))
                         : activate(Activation(ACTIVATION), value(row));
        };
        const u32 token = token_of(i / 2, i % 2);
        u32 *out =
            (u32 *)part.target.rows.data + (u64(tile.first + token) * part.outputs + output) / 2;
        const u32 low = saturated_half2(result(0), result(1));
        if (token >= tile.count) continue;
        if (GATED) *out = low;
        else *(uint2 *)out = make_uint2(low, saturated_half2(result(2), result(3)));
    }
}

// Reads come in batches before the writes, or each would wait out the latency of the one before.
template <int GROUPS>
DEVICE void store_floats(const Matmul &p, const Part &part, const Tile &tile, u32 output,
                         const Sums<GROUPS> &sums, const float (&bias)[4]) {
    constexpr int BATCH = GROUPS < 4 ? 2 * GROUPS : 8;
    const Target target = part.target;
#pragma unroll
    for (int first = 0; first < 2 * GROUPS; first += BATCH) {
        float *out[BATCH];
        float4 before[BATCH] = {};
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            const u32 token = token_of((first + j) / 2, j % 2);
            out[j] = target.rows[output_row(p, tile, token)] + output;
            if (!RAGGED && target.accumulate && token < tile.count) before[j] = *(float4 *)out[j];
        }
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            const int group = (first + j) / 2;
            if (token_of(group, j % 2) >= tile.count) continue;
            const auto result = [&](int row, float old) {
                return fmaf(sums.at(group, j % 2, row) + bias[row], target.scale, old);
            };
            if (RAGGED) {
#pragma unroll
                for (int row = 0; row < 4; row++)
                    if (output + row < part.outputs)
                        out[j][row] = result(row, target.accumulate ? out[j][row] : 0.f);
            } else {
                *(float4 *)out[j] = make_float4(result(0, before[j].x), result(1, before[j].y),
                                                result(2, before[j].z), result(3, before[j].w));
            }
        }
    }
}

DEVICE void multiply(float (&sums)[4], uint4 first_row, uint4 second_row, uint4 x) {
    const u32 low[4] = {first_row.x, second_row.x, first_row.y, second_row.y};
    const u32 high[4] = {first_row.z, second_row.z, first_row.w, second_row.w};
    mma(sums, low, x.x, x.y);
    mma(sums, high, x.z, x.w);
}

template <int GROUPS> DEVICE void run(const Matmul &p, const Tile &tile) {
    // An expert's last tile is seldom full.
    if constexpr (EXPERTS && 4 * GROUPS >= (STAGES ? COPIED_AT_ONCE : 8))
        if (tile.count <= 4 * GROUPS) return run<GROUPS / 2>(p, tile);

    const Part &part = EXPERTS || HIDDEN ? p.product.parts[0] : p.product.part_of(blockIdx.x);
    const u64 base = EXPERTS && p.product.table ? p.product.table[tile.expert] : 0;
    const Weights first = locate(part.matrix, tile.expert, base);
    const Weights second = GATED ? locate(p.product.gate, tile.expert, base) : first;

    const u32 split = STAGES ? 1 : p.split,
              warp = (blockIdx.x - part.first_block) * WARPS + threadIdx.x / 32;
    const u32 output = (warp / split * 8 + threadIdx.x % 32 / 4) * LANE_OUTPUTS;
    // Lanes past the last weight row repeat it. Whole groups keep their rows a fixed distance
    // apart.
    const auto weight_row = [&](int i) -> u64 {
        return RAGGED ? min(output + i % LANE_OUTPUTS, part.outputs - 1)
                      : u64(min(output, part.outputs - LANE_OUTPUTS)) + i % LANE_OUTPUTS;
    };
    const u32 begin = warp % split * STEPS / split, end = (warp % split + 1) * STEPS / split;

    Fragments<Up> a[2];
    Fragments<Gate> b[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        a[i].row = first.data + weight_row(i) * ROW_BYTES<Up>;
        b[i].row = second.data + weight_row(2 + i) * ROW_BYTES<Gate>;
        a[i].load(begin);
        b[i].load(begin);
    }
    // The four lanes that share four weight rows prefetch one each.
    const bool odd = threadIdx.x % 2, of_b = threadIdx.x & 2;
    const u8 *ahead = of_b ? (odd ? b[1].row : b[0].row) : (odd ? a[1].row : a[0].row);
    const auto prefetch = [&](u32 step) {
        if (ROW_BYTES<Up> == ROW_BYTES<Gate> || !of_b) prefetch_step<Up>(ahead, step);
        else prefetch_step<Gate>(ahead, step);
    };
#pragma unroll
    for (int step = 1; step < PREFETCH_STEPS; step++) prefetch(begin + step);
    if (!EXPERTS) await_previous_kernel();

#if STAGES
    StagedInputs<GROUPS> inputs(p, tile);
#else
    DirectInputs<GROUPS> inputs(p, tile);
#endif
    Sums<GROUPS> sums;
#pragma unroll 1
    for (u32 step = begin; step < end; step++) {
        const u32 next = min(step + 1, end - 1);
        prefetch(step + PREFETCH_STEPS);
        inputs.advance(p, step);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint4 w[4] = {a[0].take(i, step, next), a[1].take(i, step, next),
                                b[0].take(i, step, next), b[1].take(i, step, next)};
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const uint4 x = inputs.template get<Up>(group, i);
                multiply(sums.of[group][0], w[0], w[1], x);
                multiply(sums.of[group][1], w[2], w[3],
                         Up::GAP == Gate::GAP ? x : inputs.template get<Gate>(group, i));
            }
        }
    }
    if (split > 1) sums.gather(split);
    if (warp % split || output >= part.outputs) return;

    const float bias[4] = {first.bias_of(weight_row(0)), first.bias_of(weight_row(1)),
                           second.bias_of(weight_row(2)), second.bias_of(weight_row(3))};
    if constexpr (HIDDEN) store_hidden(part, tile, output, sums, bias);
    else store_floats(p, part, tile, output, sums, bias);
}

KERNEL(THREADS, 1) matmul(PARAMS(Matmul) p) {
    const u32 first = blockIdx.y * TOKENS;
    Tile tile = {0, first, min(p.product.rows - first, u32(TOKENS)), 0};
    if (EXPERTS) {
        await_previous_kernel();
        tile = p.tiles[blockIdx.y];
        if (tile.count == 0) return;
    }
    run<TOKENS / 8>(p, tile);
}
