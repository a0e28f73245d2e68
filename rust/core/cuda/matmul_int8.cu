// Matrix times many vectors on tensor cores: signed bytes in, float sums. It needs sm_80.
//
// One mma takes a *slice* of 32 columns, over which weights and inputs each have one scale. Two
// FMAs then add each of its results to a sum, or three if each run of weights has its own scale.
// Reading their registers is what bounds the kernel. The weights' offsets would need one more, so
// they meet the sums of the inputs in an mma of floats instead, once in a step.
//
// The four lanes of an mma's row must hold the same slice, while a lane decodes a whole piece. So
// each warp passes a step of decoded weights through shared memory of its own. The warps of a block
// share the inputs, which pass through two buffers of two slices each.
//
// Macros: those of matmul.cuh, and SHARED_BYTES. There is no SPLIT, and GATE is the type of TYPES.
// Grid: the blocks of all parts, each for a band of tiles in turn, by bands. A band reads its
// weights from memory once, even if the L2 cache is small.
#include "matmul.cuh"

using Q = Up;
constexpr u32 SLICES = COLUMNS / 32, GROUPS = TOKENS / 8;
constexpr bool RUN_SCALES = Q::SCALE_WEIGHTS < 32;
static_assert(SPLIT == 1 && !(RUN_SCALES && Q::HAS_OFFSET) && TOKENS <= THREADS);

// One step of a warp's weights. A lane's row `i` is row `8 * i + lane / 4` here.
struct WarpWeights {
    uint4 runs[32][8];
    // For each run, or for each slice and then the slices' offsets. Each has a lane's four rows.
    float4 scales[8][8];

    // Neither eight rows of one run nor two rows of four lanes' runs then share a bank.
    static DEVICE u32 place(u32 row, u32 run) { return run ^ row % 8 / 2 ^ (row % 2 ? 7 : 0); }
};

struct Shared {
    WarpWeights weights[WARPS];
    uint4 runs[2][TOKENS][4];
    // These are for two whole steps.
    float scales[8][TOKENS];
    float4 sums[2][TOKENS];

    static DEVICE u32 place(u32 token, u32 run) { return run ^ token / 2 % 4; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiling.rs gave too little shared memory");

DEVICE Shared &shared() { return *(Shared *)dynamic_shared(); }
DEVICE WarpWeights &own_weights() { return shared().weights[threadIdx.x / 32]; }

// A lane's place in shared memory. Shuffling it to its own lane hides its bits from the compiler,
// which would otherwise compute it anew at each use to save a register.
template <class T> struct Place {
    u32 bytes;

    DEVICE Place(const T *at)
        : bytes(__shfl_sync(ALL_LANES, u32((u8 *)at - dynamic_shared()), threadIdx.x % 32)) {}

    // The place that follows from flipping these bits of its index.
    DEVICE T *operator()(u32 flipped = 0) const {
        return (T *)(dynamic_shared() + (bytes ^ flipped * u32(sizeof(T))));
    }
};

// The pieces of a lane's weight rows, on their way from memory to shared memory.
struct Pieces {
    const u8 *rows[4];
    Q pieces[4];
    const u32 row = threadIdx.x % 32 / 4, first = first_run<Q>(threadIdx.x % 4);
    const Place<uint4> runs = &own_weights().runs[row][WarpWeights::place(row, first)];
    const Place<float4> scales = &own_weights().scales[RUN_SCALES ? first : first / 2][row];

    DEVICE Pieces(const LaneRows &lane)
        : rows{lane.data(0), lane.data(1), lane.data(2), lane.data(3)} {}

    DEVICE void load(u32 step) {
        const u32 at = piece_in(step);
#pragma unroll
        for (int i = 0; i < 4; i++)
            pieces[i].load(rows[i] + at / Q::PIECES * Q::BYTES, at % Q::PIECES);
    }

    static DEVICE u32 centred(u32 bytes) {
        return Q::ZERO ? (bytes + (128 - Q::ZERO) * EACH_BYTE) ^ 128 * EACH_BYTE : bytes;
    }

    DEVICE void decode(u32 step) const {
        Runs w[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            w[i] = pieces[i].decode(piece_in(step) % Q::PIECES);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const auto &q = w[i].q[r];
                runs(r * Q::GAP)[64 * i] =
                    make_uint4(centred(q[0]), centred(q[1]), centred(q[2]), centred(q[3]));
            }
        }
#pragma unroll
        for (int r = 0; r < (RUN_SCALES || Q::GAP > 1 ? 2 : 1); r++) {
            float4 *to = scales() + 8 * (RUN_SCALES ? r * Q::GAP : r * Q::GAP / 2);
            to[0] = make_float4(w[0].scale[r], w[1].scale[r], w[2].scale[r], w[3].scale[r]);
            if (Q::HAS_OFFSET)
                to[32] = make_float4(w[0].offset[r], w[1].offset[r], w[2].offset[r], w[3].offset[r]);
        }
    }
};

// Copies the inputs to shared memory: four lanes a token's bytes, and one thread its scales. Tokens
// past the tile's end keep garbage, which reaches only sums that are not stored.
struct Inputs {
    static constexpr u32 AT_ONCE = THREADS / 4, PASSES = TOKENS / AT_ONCE;
    static constexpr bool GATHERED = EXPERTS && HIDDEN;
    const u32 token = threadIdx.x / 4;
    const Place<uint4> runs = &shared().runs[0][token][Shared::place(token, threadIdx.x % 4)];
    u32 first_runs[PASSES], first_step, count;

    DEVICE Inputs(const Matmul &p, const Tile &tile)
        : first_step(input_row(p, tile, threadIdx.x) * STEPS), count(tile.count) {
#pragma unroll
        for (int pass = 0; pass < (GATHERED ? PASSES : 1); pass++)
            first_runs[pass] =
                input_row(p, tile, token + pass * AT_ONCE) * 2 * SLICES + threadIdx.x % 4;
    }

    // Two slices from an even one, and the scales of a step that starts there.
    DEVICE void request(const Matmul &p, u32 slice) const {
        const bool exists = SLICES % 2 == 0 || slice + threadIdx.x % 4 / 2 < SLICES;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const uint4 *from = p.inputs.values + (first_runs[GATHERED ? pass : 0] + 2 * slice);
            if (exists && int(token) < int(count - pass * AT_ONCE))
                copy_async(runs() + (slice & 2) * 2 * TOKENS + 4 * AT_ONCE * pass,
                           from + (GATHERED ? 0 : pass * AT_ONCE * 2 * SLICES));
        }
        if (slice % 4 == 0 && threadIdx.x < count) {
            const StepScales &from = ((const StepScales *)p.inputs.scales)[first_step + slice / 4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                copy_float_async(&shared().scales[(slice & 4) + i][threadIdx.x], &from.scales[i]);
            if (Q::HAS_OFFSET) copy_async(&shared().sums[slice / 4 % 2][threadIdx.x], from.sums);
        }
        commit_copies();
    }
};

// Reads both operands from shared memory, as mma's fragments.
struct Multiplier {
    const u32 lane = threadIdx.x % 32, token = lane % 8 + lane / 16 * 8;
    const Place<uint4> weights = &own_weights().runs[lane % 16][WarpWeights::place(lane, lane / 16)];
    const Place<uint4> inputs = &shared().runs[0][token][Shared::place(token, lane / 8 % 2)];
    const Place<float4> weight_scales = &own_weights().scales[0][lane / 4];
    const Place<float2> input_scales = (float2 *)shared().scales + lane % 4;

    // Lane j of each four brings slice j of the step.
    template <int USED> DEVICE void add_offsets(Sums<GROUPS> &sums, u32 first_slice) const {
        const float4 offsets = weight_scales()[32 + 8 * (lane % 4)];
        const float *input_sums = (const float *)shared().sums[first_slice / 4 % 2] + lane;
        const bool exists = SLICES % 4 == 0 || first_slice + lane % 4 < SLICES;
#pragma unroll
        for (int group = 0; group < USED; group++) {
            const float x = exists ? input_sums[32 * group] : 0.f;
            mma_floats(sums.of[group][0], for_mma(offsets.x), for_mma(offsets.y), x);
            mma_floats(sums.of[group][1], for_mma(offsets.z), for_mma(offsets.w), x);
        }
    }

    // One slice, for the first USED groups of tokens, or for fewer if `count` allows.
    template <int USED> DEVICE void add(Sums<GROUPS> &sums, u32 slice, u32 count) const {
        constexpr int FEWER = USED > 8 ? USED - 4 : USED - 2;
        if constexpr (FEWER > 0)
            if (count <= 8 * FEWER) return add<FEWER>(sums, slice, count);

        u32 w[2][4];
        load_matrices(w[0], weights(slice % 4 * 2));
        load_matrices(w[1], weights(slice % 4 * 2) + 128);
        // An mma's sums start at MAGIC_BITS, so they can be read as floats, less a correction.
        constexpr int RUNS = RUN_SCALES ? 2 : 1;
        float scales[RUNS][4], corrections[4];
#pragma unroll
        for (int r = 0; r < RUNS; r++) {
            const float4 four = weight_scales()[8 * (slice % 4 * RUNS + r)];
            scales[r][0] = four.x, scales[r][1] = four.y;
            scales[r][2] = four.z, scales[r][3] = four.w;
        }
#pragma unroll
        for (int row = 0; row < 4; row++)
            corrections[row] = -MAGIC * (RUNS > 1 ? scales[0][row] + scales[RUNS - 1][row]
                                                  : scales[0][row]);

#pragma unroll
        for (int first = 0; first < USED; first += 2) {
            u32 x[4];
            load_matrices(x, inputs(slice % 2 * 2) + (slice & 2) * 2 * TOKENS + 32 * first);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int group = first + i / 2, half = i % 2;
                const u32 low = x[i / 2 * 2], high = x[i / 2 * 2 + 1];
                int dots[RUNS][4];
#pragma unroll
                for (int j = 0; j < 4 * RUNS; j++) dots[j / 4][j % 4] = MAGIC_BITS;
                if constexpr (RUN_SCALES) {
                    mma_bytes(dots[0], w[half][0], w[half][1], low);
                    mma_bytes(dots[RUNS - 1], w[half][2], w[half][3], high);
                } else {
                    mma_bytes(dots[0], w[half], low, high);
                }
                const float2 by = input_scales()[slice % 8 * (TOKENS / 2) + 4 * group];
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    const int row = 2 * half + j / 2;
                    float product = corrections[row], &sum = sums.of[group][half][j];
#pragma unroll
                    for (int r = 0; r < RUNS; r++)
                        product = fmaf(__int_as_float(dots[r][j]), scales[r][row], product);
                    sum = fmaf(product, j % 2 ? by.y : by.x, sum);
                }
            }
        }
        if (Q::HAS_OFFSET && slice % 4 == 0) add_offsets<USED>(sums, slice);
    }
};

// The values that share a scale are in several warps, so they meet in shared memory, 32 tokens at a
// time. The whole block must take part.
DEVICE void store_hidden(const Matmul &p, const LaneRows &rows, const Tile &tile, u32 block,
                         const Sums<GROUPS> &sums) {
    constexpr u32 WIDTH = WARPS * 8 * LANE_OUTPUTS;
    using Batch = float[32][WIDTH + 4];
    static_assert(sizeof(Batch) <= sizeof(Shared));
    Batch &batch = *(Batch *)dynamic_shared();
#pragma unroll
    for (int first = 0; first < GROUPS; first += 4) {
        if (8 * first >= tile.count) break;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 4 * LANE_OUTPUTS; i++) {
            const int group = i / LANE_OUTPUTS, token = i % 2, row = i % LANE_OUTPUTS / 2 * 2;
            *(float2 *)&batch[token_of(group, token)][rows.output - block * WIDTH + row] =
                make_float2(sums.hidden(first + group, token, row),
                            sums.hidden(first + group, token, row + 1));
        }
        __syncthreads();
#pragma unroll 1
        for (u32 i = threadIdx.x; i < 4 * WIDTH; i += THREADS) {
            const u32 token = i / (WIDTH / 8), column = i % (WIDTH / 8) * 8;
            const EightBytes<4> found(eight_floats(&batch[token][column]));
            const u32 row = 8 * first + token, output = block * WIDTH + column;
            if (row < tile.count && output < rows.part.outputs)
                p.hidden.packed.store(tile.first + row, output, rows.part.outputs, found);
        }
    }
}

KERNEL(THREADS, BLOCKS) matmul_int8(PARAMS(Matmul) p) {
    const u32 block = blockIdx.x / p.band, index = blockIdx.y * p.band + blockIdx.x % p.band;
    if (index >= p.tile_count) return await_previous_kernel();
    if (EXPERTS) await_previous_kernel();
    const Tile tile = tile_at(p, index);
    if (EXPERTS && tile.count == 0) return;

    const LaneRows rows(p, tile, block);
    Pieces pieces(rows);
    pieces.load(0);
    if (!EXPERTS) await_previous_kernel();

    const Inputs inputs(p, tile);
    inputs.request(p, 0);
    const Multiplier multiplier;
    Sums<GROUPS> sums;
#pragma unroll 1
    for (u32 slice = 0; slice < SLICES; slice++) {
        if (slice % 2 == 0) {
            if (slice % 4 == 0) {
                __syncwarp();
                pieces.decode(slice / 4);
                pieces.load(min(slice / 4 + 1, STEPS - 1));
            }
            // The barrier also tells that all warps have left the buffer that is filled next.
            await_copies<0>();
            __syncthreads();
            if (slice + 2 < SLICES) inputs.request(p, slice + 2);
        }
        multiplier.add<GROUPS>(sums, slice, tile.count);
    }

    rows.finish(sums);
    if constexpr (HIDDEN) store_hidden(p, rows, tile, block, sums);
    else if (rows.stores()) store_floats(p, rows, tile, sums);
}
