// Matrix times many vectors on tensor cores: halves in, float sums.
//
// A warp takes 32 weight rows (16 of `up` and the same 16 of `gate`, if there is one) and a tile of
// TOKENS inputs. The weights are mma's first operand, so each is decoded once per tile, by the one
// lane that needs it. A lane's weight rows are neighbours, which makes its results one wide store.
//
// The warps of a block share the inputs through STAGES buffers of shared memory. SPLIT neighbouring
// warps have the same weight rows, and each takes one step of a *round*: a few tokens then still
// fill the chip.
//
// Macros: TYPES (just one), GATE (a type, if there is a gate), HIDDEN (write halves, after
// ACTIVATION), EXPERTS, RAGGED (outputs are no multiple of 4), COLUMNS, TOKENS, STAGES, SPLIT,
// PREFETCH_STEPS (zero with a SPLIT), THREADS, BLOCKS (on one multiprocessor).
// Grid: the blocks of all parts, by tiles.
#include "matmul_tiles.cuh"
#include "matmul_weights.cuh"
#include "matrix.cuh"

struct Matmul {
    Product product;
    Packed inputs;
    Hidden hidden;
    const u32 *order;
    const Tile *tiles;
    u32 tile_count, padding;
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
constexpr u32 ROUNDS = (STEPS + SPLIT - 1) / SPLIT, ROUND_CHUNKS = SPLIT * STEP_CHUNKS;
// Eight lanes copy one line.
constexpr u32 COPIED_AT_ONCE = THREADS / 8;

DEVICE u32 first_step() { return threadIdx.x / 32 % SPLIT; }

// Past the last step, a warp repeats it with inputs of zero.
DEVICE u32 step_in(u32 round) {
    const u32 step = round * SPLIT + first_step();
    return STEPS % SPLIT ? min(step, STEPS - 1) : step;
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

// A tile's inputs, passing through shared memory a round at a time. A *line* is what one token
// has for one step.
template <int GROUPS> struct StagedInputs {
    static constexpr u32 LINES = SPLIT * 8 * GROUPS, STAGE = LINES * STEP_CHUNKS;
    static constexpr u32 PASSES = (LINES + COPIED_AT_ONCE - 1) / COPIED_AT_ONCE;
    // Where this lane copies from, and where it reads for `up` and for `gate`.
    u32 starts[PASSES], origins[2];
    const uint4 *current;

    // With any gap between runs, eight neighbouring lanes then read different banks.
    static DEVICE u32 place(u32 line, u32 chunk) {
        return line * STEP_CHUNKS + (chunk ^ (chunk & 8 ? 6 : 0) ^ line % 2);
    }
    static DEVICE uint4 *stage(u32 round) {
        return (uint4 *)dynamic_shared() + round % STAGES * STAGE;
    }
    static DEVICE u32 line_copied(int pass) { return threadIdx.x / 8 + pass * COPIED_AT_ONCE; }
    static DEVICE u32 first_copied(int pass) {
        return line_copied(pass) / (8 * GROUPS) % SPLIT * STEP_CHUNKS + threadIdx.x % 8;
    }

    DEVICE void copy(const Matmul &p, u32 round) {
        const uint4 *halves = p.inputs.halves;
        if (round < ROUNDS && (LINES >= COPIED_AT_ONCE || line_copied(0) < LINES)) {
#pragma unroll
            for (int i = 0; i < 2 * PASSES; i++) {
                const u32 chunk = threadIdx.x % 8 + i % 2 * 8, first = round * ROUND_CHUNKS;
                const bool valid =
                    CHUNKS % ROUND_CHUNKS == 0 || first + first_copied(i / 2) + i % 2 * 8 < CHUNKS;
                copy_async(stage(round) + place(threadIdx.x / 8, chunk) +
                               i / 2 * COPIED_AT_ONCE * STEP_CHUNKS,
                           valid ? halves + (starts[i / 2] + first) + i % 2 * 8 : halves,
                           valid);
            }
        }
        commit_copies();
    }

    DEVICE StagedInputs(const Matmul &p, const Tile &tile) {
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            const u32 token = SPLIT > 1 ? line_copied(i) % (8 * GROUPS) : line_copied(i);
            starts[i] = input_row(p, tile, token) * CHUNKS + first_copied(i);
        }
        // Shuffling a value to its own lane hides its bits from the compiler, which would otherwise
        // compute each read's address apart instead of using constant offsets.
        const u32 lane = threadIdx.x % 32, line = first_step() * 8 * GROUPS + lane / 4;
        origins[0] = __shfl_sync(ALL_LANES, place(line, first_chunk<Up>()), lane);
        origins[1] = place(line, first_chunk<Gate>());
#pragma unroll 1
        for (int round = 0; round < STAGES - 1; round++) copy(p, round);
    }

    // The barrier also tells that all warps have left the buffer that is filled next.
    DEVICE void advance(const Matmul &p, u32 round) {
        await_copies<STAGES - 2>();
        __syncthreads();
        copy(p, round + STAGES - 1);
        current = stage(round);
    }

    template <class Q> DEVICE uint4 get(int group, int i) const {
        const u32 at = origins[Q::GAP != Up::GAP] ^ place(0, later_chunk<Q>(i));
        return (current + at)[8 * group * int(STEP_CHUNKS)];
    }
};

// For each group of eight tokens, two mma results: [2 * weight row + token] of a lane's two and
// two.
template <int GROUPS> struct Sums {
    float of[GROUPS][2][4] = {};

    DEVICE float at(int group, int token, int row) const {
        return of[group][row / 2][row % 2 * 2 + token];
    }

    // Thread t brings the unit of token t. They take the place of the inputs.
    DEVICE void apply_units(float unit) {
        __syncthreads();
        if (threadIdx.x < 8 * GROUPS) ((float *)dynamic_shared())[threadIdx.x] = unit;
        __syncthreads();
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const float2 units = ((const float2 *)dynamic_shared())[4 * group + threadIdx.x % 4];
#pragma unroll
            for (int i = 0; i < 8; i++) of[group][i / 4][i % 4] *= i % 2 ? units.y : units.x;
        }
    }

    DEVICE void scale(float first, float second) {
#pragma unroll
        for (int i = 0; i < 8 * GROUPS; i++) of[i / 8][i / 4 % 2][i % 4] *= i & 4 ? second : first;
    }

    // Leaves the total with the first of each SPLIT warps. The sums take the place of the inputs.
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

DEVICE u32 token_of(int group, int token) { return 8 * group + 2 * (threadIdx.x % 4) + token; }

// The first time, values that are too large only raise their row's unit. AGAIN they obey it.
template <bool AGAIN, int GROUPS>
DEVICE void store_hidden(const Matmul &p, const Part &part, const Tile &tile, u32 output,
                         const Sums<GROUPS> &sums, const float (&bias)[4]) {
    float largest[2 * GROUPS], overall = 0.f;
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
        const auto value = [&](int row) { return sums.at(i / 2, i % 2, row) + bias[row]; };
        const auto result = [&](int row) {
            return GATED ? activate(Activation(ACTIVATION), value(2 + row % 2), value(row))
                         : activate(Activation(ACTIVATION), value(row));
        };
        const u32 token = token_of(i / 2, i % 2);
        const u32 at = tile.first + min(token, tile.count - 1);
        u32 *out = (u32 *)p.hidden.packed.halves + (u64(at) * part.outputs + output) / 2;
        const float times = AGAIN ? 1.f / p.hidden.packed.units[at] : 1.f;
        u32 halves[2];
        largest[i] = 0.f;
#pragma unroll
        for (int row = 0; row < LANE_OUTPUTS; row += 2) {
            const float low = result(row), high = result(row + 1);
            largest[i] = fmaxf(largest[i], fmaxf(fabsf(low), fabsf(high)));
            halves[row / 2] = pack_half2(low * times, high * times);
        }
        overall = fmaxf(overall, largest[i]);
        if (token >= tile.count) continue;
        if (GATED) *out = halves[0];
        else *(uint2 *)out = make_uint2(halves[0], halves[1]);
    }
    if (AGAIN || overall <= MAX_HALF) return;
    *p.hidden.overflowed = 1;
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
        const u32 token = token_of(i / 2, i % 2);
        if (token < tile.count && largest[i] > MAX_HALF)
            atomicMax((u32 *)p.hidden.packed.units + tile.first + token,
                      __float_as_uint(unit_for(largest[i])));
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

template <int GROUPS, bool AGAIN = false> DEVICE void run(const Matmul &p, const Tile &tile) {
    // An expert's last tile is seldom full.
    if constexpr (EXPERTS && !AGAIN && 16 * GROUPS >= TOKENS && GROUPS > 1)
        if (tile.count <= 4 * GROUPS) return run<GROUPS / 2>(p, tile);

    const Part &part = EXPERTS || HIDDEN ? p.product.parts[0] : p.product.part_of(blockIdx.x);
    const u64 base = EXPERTS && p.product.table ? p.product.table[tile.expert] : 0;
    const Weights first = locate(part.matrix, tile.expert, base);
    const Weights second = GATED ? locate(p.product.gate, tile.expert, base) : first;

    const u32 warp = (blockIdx.x - part.first_block) * WARPS + threadIdx.x / 32;
    const u32 output = (warp / SPLIT * 8 + threadIdx.x % 32 / 4) * LANE_OUTPUTS;
    // Lanes past the last weight row repeat it. Whole groups keep their rows a fixed distance
    // apart.
    const auto weight_row = [&](int i) -> u64 {
        return RAGGED ? min(output + i % LANE_OUTPUTS, part.outputs - 1)
                      : u64(min(output, part.outputs - LANE_OUTPUTS)) + i % LANE_OUTPUTS;
    };

    Fragments<Up> a[2];
    Fragments<Gate> b[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        a[i].row = first.data + weight_row(i) * ROW_BYTES<Up>;
        b[i].row = second.data + weight_row(2 + i) * ROW_BYTES<Gate>;
        a[i].load(step_in(0));
        b[i].load(step_in(0));
    }
    // The four lanes that share four weight rows prefetch one each.
    const bool odd = threadIdx.x % 2, of_b = threadIdx.x & 2;
    const u8 *ahead = of_b ? (odd ? b[1].row : b[0].row) : (odd ? a[1].row : a[0].row);
    const auto prefetch = [&](u32 step) {
        if (ROW_BYTES<Up> == ROW_BYTES<Gate> || !of_b) prefetch_step<Up>(ahead, step);
        else prefetch_step<Gate>(ahead, step);
    };
#pragma unroll
    for (int step = 1; step < PREFETCH_STEPS; step++) prefetch(step);
    if (!EXPERTS) await_previous_kernel();

    StagedInputs<GROUPS> inputs(p, tile);
    const float unit = p.inputs.units[input_row(p, tile, threadIdx.x)];
    Sums<GROUPS> sums;
#pragma unroll 1
    for (u32 round = 0; round < ROUNDS; round++) {
        const u32 step = step_in(round), next = step_in(min(round + 1, ROUNDS - 1));
        if (PREFETCH_STEPS) prefetch(step + PREFETCH_STEPS);
        inputs.advance(p, round);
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
    static_assert(SPLIT == 1 || THREADS * sizeof(sums) <= STAGES * StagedInputs<GROUPS>::STAGE * 16);
    sums.apply_units(unit);
    if (SPLIT > 1) sums.gather();
    if (first_step() || output >= part.outputs) return;

    if (SCALED) sums.scale(first.scale(), second.scale());
    const float bias[4] = {first.bias_of(weight_row(0)), first.bias_of(weight_row(1)),
                           second.bias_of(weight_row(2)), second.bias_of(weight_row(3))};
    if constexpr (HIDDEN) store_hidden<AGAIN>(p, part, tile, output, sums, bias);
    else store_floats(p, part, tile, output, sums, bias);
}

DEVICE Tile tile_at(const Matmul &p, u32 index) {
    if (EXPERTS) return p.tiles[index];
    return {0, index * TOKENS, min(p.product.rows - index * TOKENS, u32(TOKENS)), 0};
}

KERNEL(THREADS, BLOCKS) matmul(PARAMS(Matmul) p) {
    if (EXPERTS) await_previous_kernel();
    const Tile tile = tile_at(p, blockIdx.y);
    if (!EXPERTS || tile.count) run<TOKENS / 8>(p, tile);
}

#if HIDDEN
// Follows `matmul`, and nearly always has nothing to do, so its grid is small. It writes each 16
// hidden rows again if one of them overflowed.
KERNEL(THREADS, BLOCKS) matmul_overflows(PARAMS(Matmul) p) {
    await_previous_kernel();
    if (!*p.hidden.overflowed) return;
#pragma unroll 1
    for (u32 i = blockIdx.y; i < p.tile_count * (TOKENS / 16); i += gridDim.y) {
        const Tile whole = tile_at(p, i / (TOKENS / 16));
        const u32 skipped = i % (TOKENS / 16) * 16;
        if (skipped >= whole.count) continue;
        const Tile tile = {whole.expert, whole.first + skipped, min(whole.count - skipped, 16u), 0};
        const u32 row = tile.first + min(threadIdx.x, tile.count - 1);
        if (__syncthreads_or(p.hidden.packed.units[row] > 1.f)) run<2, true>(p, tile);
    }
}
#endif
