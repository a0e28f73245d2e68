// Gated delta-net (DELTA) and Mamba-2, for heads of KEY_DIM rows; see src/kernels/scan.rs.
//
// A warp keeps one tile of 8 columns in registers for a whole step. Lane 4 * part + pair holds two
// columns of the rows 32 * j + 4 * part + i. So each key that a lane loads serves two columns,
// neighbouring lanes load the same keys, and a sum over rows takes three shuffles.
//
// Both kernels do the same arithmetic in the same order, with every rounding spelled out, so a
// token's bits do not depend on which of them ran it.
#include "runs.cuh"

constexpr int TILE = 8, PARTS = 8, THREADS = 128, BLOCK_COLUMNS = THREADS / 32 * TILE;
constexpr int LANE_ROWS = KEY_DIM / PARTS;

struct Scan {
    Rows q, k, v, step, state, out;
    const float *step_bias, *rate;
    Rows strength, gate;
    const float *skip;
    float epsilon;
    u32 value_dim;
    Runs runs;
};

struct alignas(16) Factors {
    float decay, write, erase, read;
};

DEVICE u32 part() { return threadIdx.x % 32 / 4; }

DEVICE float sum_parts(float x) {
#pragma unroll
    for (int step = 16; step >= 4; step /= 2) x = __fadd_rn(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

// A lane's part of a key or a query.
struct Key {
    float x[LANE_ROWS];

    DEVICE explicit Key(const float *whole) {
#pragma unroll
        for (int j = 0; j < LANE_ROWS / 4; j++) {
            const float4 four = ((const float4 *)whole)[j * PARTS + part()];
            x[4 * j] = four.x, x[4 * j + 1] = four.y, x[4 * j + 2] = four.z, x[4 * j + 3] = four.w;
        }
    }

    DEVICE float dot(const float (&y)[LANE_ROWS]) const {
        float sums[2] = {};
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) sums[i % 2] = fmaf(x[i], y[i], sums[i % 2]);
        return __fadd_rn(sums[0], sums[1]);
    }

    DEVICE float inverse_length(float epsilon) const { return rsqrtf(__fadd_rn(sum_parts(dot(x)), epsilon)); }
};

// A token's inputs that are one number for a head.
struct Scalars {
    float step, strength;
};

// Where a lane works, and its head's weights.
struct Place {
    u32 head, first_key;
    // The lane's first column, among those of all heads. Warps past the end of a head repeat the
    // head's last tile, and store nothing.
    u32 column;
    bool active;
    float step_bias, rate, skip;

    DEVICE explicit Place(const Scan &p) : head(blockIdx.y) {
        const u32 key_heads = p.k.width / KEY_DIM, tile = blockIdx.x * BLOCK_COLUMNS + threadIdx.x / 32 * TILE;
        first_key = (DELTA ? head % key_heads : head / (p.step.width / key_heads)) * KEY_DIM;
        active = tile < p.value_dim;
        column = head * p.value_dim + min(tile, p.value_dim - TILE) + threadIdx.x % 4 * 2;
        step_bias = p.step_bias[head], rate = p.rate[head], skip = DELTA ? 0.f : p.skip[head];
    }

    DEVICE float *tile(const Scan &p, u32 sequence) const {
        return p.state[sequence] + column / TILE * TILE * KEY_DIM;
    }

    DEVICE Scalars scalars(const Scan &p, u32 row) const {
        return {p.step[row][head], DELTA ? p.strength[row][head] : 0.f};
    }

    DEVICE Factors factors(const Scan &p, Scalars token, const Key &q, const Key &k) const {
        const float x = __fadd_rn(token.step, step_bias), dt = x > 20.f ? x : log1pf(expf(x));
        const float decay = expf(__fmul_rn(dt, rate));
        if (!DELTA) return {decay, dt, 0.f, 1.f};
        const float key_scale = k.inverse_length(p.epsilon), write = sigmoid(token.strength) * key_scale;
        return {decay, write, write * key_scale * decay, q.inverse_length(p.epsilon) * rsqrtf(float(KEY_DIM))};
    }

    DEVICE float2 gate(const Scan &p, u32 row) const {
        return DELTA ? make_float2(0.f, 0.f) : make_float2(p.gate[row][column], p.gate[row][column + 1]);
    }

    DEVICE void finish(const Scan &p, u32 row, const float (&sums)[2], float read, float2 v, float2 gate) const {
        const auto result = [&](float sum, float v, float gate) {
            return DELTA ? sum * read : fmaf(skip, v, sum) * (gate * sigmoid(gate));
        };
        *(float2 *)(p.out[row] + column) = make_float2(result(sums[0], v.x, gate.x), result(sums[1], v.y, gate.y));
    }
};

struct Tile {
    float s[2][LANE_ROWS];

    static DEVICE float2 &at(float *tile, int i) {
        return ((float2 *)tile)[(i / 4 * 32 + part() * 4 + i % 4) * (TILE / 2) + threadIdx.x % 4];
    }

    DEVICE Tile(float *tile, bool zero) {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            const float2 two = zero ? make_float2(0.f, 0.f) : at(tile, i);
            s[0][i] = two.x, s[1][i] = two.y;
        }
    }

    DEVICE void store(float *tile) const {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) at(tile, i) = make_float2(s[0][i], s[1][i]);
    }

    // Takes in one token, and gives this lane's part of what its query reads.
    DEVICE void advance(const Key &q, const Key &k, float2 v, Factors by, float (&partial)[2]) {
        float change[2] = {__fmul_rn(by.write, v.x), __fmul_rn(by.write, v.y)};
        if (DELTA) {
#pragma unroll
            for (int c = 0; c < 2; c++) change[c] = fmaf(-by.erase, sum_parts(k.dot(s[c])), change[c]);
        }
#pragma unroll
        for (int c = 0; c < 2; c++) {
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++) s[c][i] = fmaf(k.x[i], change[c], __fmul_rn(s[c][i], by.decay));
            partial[c] = q.dot(s[c]);
        }
    }
};

KERNEL(THREADS, 2) scan_decode(PARAMS(Scan) p) {
    const Place place(p);
    // Rows are usually in the order of their sequences, and a wrong guess does no harm.
    for (u32 i = threadIdx.x % 32 * 32; i < TILE * KEY_DIM; i += 32 * 32) prefetch_l2(place.tile(p, blockIdx.z) + i);
    await_previous_kernel();
    if (!place.active) return;

    const Run run = p.runs.in_decode();
    const u32 row = run.first_row;
    const Key q(p.q[row] + place.first_key), k(p.k[row] + place.first_key);
    const float2 v = *(const float2 *)(p.v[row] + place.column), gate = place.gate(p, row);
    const Scalars scalars = place.scalars(p, row);
    Tile tile(place.tile(p, run.sequence), run.fresh);

    const Factors factors = place.factors(p, scalars, q, k);
    float sums[2];
    tile.advance(q, k, v, factors, sums);
    tile.store(place.tile(p, run.sequence));
    sums[0] = sum_parts(sums[0]), sums[1] = sum_parts(sums[1]);
    if (part() == 0) place.finish(p, row, sums, factors.read, v, gate);
}

// Two chunks fit in 48 KB of shared memory.
constexpr int CHUNK = KEY_DIM <= 128 ? 16 : 8;

struct alignas(16) Chunk {
    // The padding puts the four tokens whose lengths a warp measures at once in different banks.
    float q[CHUNK][KEY_DIM + 8], k[CHUNK][KEY_DIM + 8], v[CHUNK][BLOCK_COLUMNS];

    // Starts copying the tokens from `row` on. Those from `end` on are zeros.
    DEVICE void fetch(const Scan &p, const Place &place, u32 row, u32 end) {
        constexpr int LANES = THREADS / CHUNK;
        const u32 token = threadIdx.x / LANES, lane = threadIdx.x % LANES * 4, from = min(row + token, end - 1);
        const bool valid = row + token < end;
        const float *queries = p.q[from] + place.first_key, *keys = p.k[from] + place.first_key;
#pragma unroll
        for (int first = 0; first < KEY_DIM; first += LANES * 4) {
            const u32 i = first + lane;
            if (KEY_DIM % (LANES * 4) && i >= KEY_DIM) break;
            copy_async(&q[token][i], queries + i, valid);
            copy_async(&k[token][i], keys + i, valid);
        }
        const u32 column = min(blockIdx.x * BLOCK_COLUMNS + lane, p.value_dim - 4);
        if (lane < BLOCK_COLUMNS) copy_async(&v[token][lane], p.v[from] + place.head * p.value_dim + column, valid);
        commit_copies();
    }
};

// One round of `sum_parts` for 2 * COUNT tokens, after which a lane is left with half of them.
// Three rounds leave part t with the sums of token t in `x[0]`, for 14 shuffles in place of 48.
template <int COUNT> DEVICE void fold(float (&x)[PARTS][2]) {
    const bool upper = part() & COUNT;
#pragma unroll
    for (int t = 0; t < COUNT; t++) {
#pragma unroll
        for (int c = 0; c < 2; c++) {
            const float low = x[t][c], high = x[t + COUNT][c];
            x[t][c] = __fadd_rn(upper ? high : low, __shfl_xor_sync(ALL_LANES, upper ? low : high, 4 * COUNT));
        }
    }
}

KERNEL(THREADS, 2) scan_prefill(PARAMS(Scan) p) {
    __shared__ Chunk chunks[2];
    __shared__ Factors factors[CHUNK];
    const Place place(p);
    await_previous_kernel();

    const Run run = p.runs.in_prefill();
    if (!run.rows) return;
    const u32 end = run.first_row + run.rows;
    // Eight lanes work out the factors of each token of a chunk.
    const u32 own = threadIdx.x / 32 * 4 + threadIdx.x % 4;
    const u32 column = threadIdx.x / 32 * TILE + threadIdx.x % 4 * 2;
    chunks[0].fetch(p, place, run.first_row, end);
    Scalars scalars = place.scalars(p, min(run.first_row + own, end - 1));
    Tile tile(place.tile(p, run.sequence), run.fresh || !place.active);

    for (u32 row = run.first_row, turn = 0; row < end; row += CHUNK, turn ^= 1) {
        await_copies<0>();
        __syncthreads();
        const Chunk &chunk = chunks[turn];
        if (row + CHUNK < end) chunks[turn ^ 1].fetch(p, place, row + CHUNK, end);
        if (own < CHUNK) {
            const Factors found = place.factors(p, scalars, Key(chunk.q[own]), Key(chunk.k[own]));
            // Tokens past the end leave the state as it is.
            if (part() == 0) factors[own] = row + own < end ? found : Factors{1.f, 0.f, 0.f, 0.f};
            scalars = place.scalars(p, min(row + CHUNK + own, end - 1));
        }
        __syncthreads();
        if (!place.active) continue;

#pragma unroll 1
        for (u32 first = 0; first < CHUNK && row + first < end; first += PARTS) {
            const auto values = [&](u32 token) { return *(const float2 *)&chunk.v[token][column]; };
            const u32 kept = first + part();
            const float2 gate = place.gate(p, min(row + kept, end - 1));
            float sums[PARTS][2];
#pragma unroll
            for (int t = 0; t < PARTS; t++) {
                const u32 token = first + t;
                tile.advance(Key(chunk.q[token]), Key(chunk.k[token]), values(token), factors[token], sums[t]);
            }
            fold<4>(sums), fold<2>(sums), fold<1>(sums);
            if (row + kept < end) place.finish(p, row + kept, sums[0], factors[kept].read, values(kept), gate);
        }
    }
    if (place.active && !p.runs.verify) tile.store(place.tile(p, run.sequence));
}
