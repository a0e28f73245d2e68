// Before a tensor-core product, inputs become halves or bytes, and pairs are grouped by expert.
#include "matmul_tiles.cuh"
#include "matrix.cuh"

struct Pack {
    Input input;
    Packed packed;
    // Is made ready for `hidden_rows` rows for each input row, which may be none.
    Hidden hidden;
    u32 hidden_rows, padding;
};

// One block per row. The norm's division goes into the unit.
KERNEL(256, 1) pack_rows(PARAMS(Pack) p) {
    await_previous_kernel();
    const u32 width = p.input.rows.width, row = blockIdx.x;
    const bool weighted = p.input.norm.enabled && p.input.norm.weight;
    float squares = 0.f, largest = 0.f;
    for (u32 i = threadIdx.x; i < width / 8; i += blockDim.x) {
        const Weighted in(p.input, weighted, row, 8 * i);
        squares += in.squares;
        largest = fmaxf(largest, in.largest());
    }
    const float unit = product_unit(block_max(largest));
    for (u32 i = threadIdx.x; i < width / 8; i += blockDim.x)
        p.packed.values[u64(row) * (width / 8) + i] =
            eight_halves(Weighted(p.input, weighted, row, 8 * i).x, 1.f / unit);
    const float factor =
        p.input.norm.enabled ? inverse_rms(block_sum(squares), width, p.input.norm.epsilon) : 1.f;
    if (threadIdx.x == 0) p.packed.scales[row] = unit * factor;
    for (u32 i = threadIdx.x; i < p.hidden_rows; i += blockDim.x)
        p.hidden.packed.scales[row * p.hidden_rows + i] = 1.f;
    if (p.hidden_rows && row == 0 && threadIdx.x == 0) *p.hidden.overflowed = 0;
}

// The same for bytes, where the norm's division goes into the scales.
KERNEL(256, 1) quantise_rows(PARAMS(Pack) p) {
    const u32 width = p.input.rows.width, eighths = width / 8, row = blockIdx.x;
    const bool weighted = p.input.norm.enabled && p.input.norm.weight;
    await_previous_kernel();
    float factor = 1.f;
    if (p.input.norm.enabled) {
        float squares = 0.f;
        for (u32 i = threadIdx.x; i < eighths; i += blockDim.x)
            squares += Weighted(p.input, false, row, 8 * i).squares;
        factor = inverse_rms(block_sum(squares), width, p.input.norm.epsilon);
    }
    for (u32 i = threadIdx.x; i - threadIdx.x % 32 < eighths; i += blockDim.x) {
        const EightBytes<4> found(Weighted(p.input, weighted, row, 8 * min(i, eighths - 1)).x);
        if (i < eighths) p.packed.store(row, 8 * i, width, found, factor);
    }
}

struct Sort {
    const u32 *choices;
    const u64 *table;
    u32 *order;
    Tile *tiles;
    u32 pairs, experts, tile_rows, max_tiles;
};

// The sum over this lane and those before it.
DEVICE u32 running_sum(u32 x) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, x, step);
        if (threadIdx.x % 32 >= step) x += earlier;
    }
    return x;
}

// A counting sort in one block, with three words of shared memory per expert and one more. The
// order within an expert varies from run to run, but no result depends on it.
KERNEL(1024, 1) sort_pairs(PARAMS(Sort) p) {
    u32 *counts = (u32 *)dynamic_shared(), *cursors = counts + p.experts;
    u32 *first_tiles = cursors + p.experts;
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) counts[expert] = 0;
    await_previous_kernel();
    __syncthreads();
#pragma unroll 8
    for (u32 pair = threadIdx.x; pair < p.pairs; pair += blockDim.x)
        atomicAdd(&counts[p.choices[pair]], 1u);
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x)
        if (p.table && !p.table[expert]) counts[expert] = 0;
    __syncthreads();

    if (threadIdx.x < 32) {
        u32 pairs = 0, tiles = 0;
        for (u32 first = 0; first < p.experts; first += 32) {
            const u32 expert = first + threadIdx.x, count = expert < p.experts ? counts[expert] : 0;
            const u32 own_tiles = (count + p.tile_rows - 1) / p.tile_rows;
            pairs += running_sum(count);
            tiles += running_sum(own_tiles);
            if (expert < p.experts) {
                cursors[expert] = pairs - count;
                first_tiles[expert] = tiles - own_tiles;
            }
            pairs = __shfl_sync(ALL_LANES, pairs, 31);
            tiles = __shfl_sync(ALL_LANES, tiles, 31);
        }
        if (threadIdx.x == 0) first_tiles[p.experts] = tiles;
    }
    __syncthreads();

    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
        Tile *tile = p.tiles + first_tiles[expert];
        for (u32 done = 0; done < counts[expert]; done += p.tile_rows)
            *tile++ = {expert, cursors[expert] + done, min(p.tile_rows, counts[expert] - done), 0};
    }
    for (u32 i = first_tiles[p.experts] + threadIdx.x; i < p.max_tiles; i += blockDim.x)
        p.tiles[i] = {};
    __syncthreads();
#pragma unroll 8
    for (u32 pair = threadIdx.x; pair < p.pairs; pair += blockDim.x) {
        const u32 expert = p.choices[pair];
        if (counts[expert]) p.order[atomicAdd(&cursors[expert], 1u)] = pair;
    }
}
