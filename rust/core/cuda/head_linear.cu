// A matrix for each head; see src/kernels/head_linear.rs. blockIdx.z is the head.
//
// A block runs the body of matvec.cu, or with TENSOR_CORES that of matmul.cu, on operands that are
// moved to its head. The other macros are those of that file.
#include "matrix.cuh"

// There is one part. Choosing it at run time would put the moved operands on the stack.
#define part_of(block) parts[0]
#if TENSOR_CORES
#include "matmul.cu"
#else
#include "matvec.cu"
#endif

struct Heads {
    Rows input, out;
    // In floats, from one head to the next.
    u32 input_stride, out_stride;
    u32 rows, kept;

    DEVICE const float *input_of(u32 row) const { return input[row] + blockIdx.z * input_stride; }

    DEVICE void keep(u32 row, u32 lane, u32 lanes) const {
        float *to = out[row] + (blockIdx.z + 1) * out_stride - kept;
        for (u32 i = lane; i < kept; i += lanes) to[i] = input_of(row)[COLUMNS + i];
    }

    DEVICE void move(Part &part) const {
        part.matrix.data += blockIdx.z * part.matrix.expert_stride;
        part.target.rows.data += blockIdx.z * out_stride;
    }
};

#if TENSOR_CORES

struct PackHeads {
    Heads heads;
    Packed packed;
};

// Leaves halves as [head][row][column]. A warp takes one row of one head.
KERNEL(256, 1) pack_heads(PARAMS(PackHeads) p) {
    await_previous_kernel();
    const u32 row = blockIdx.x * 8 + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (row >= p.heads.rows) return;
    const Input input = {{const_cast<float *>(p.heads.input_of(row)), 0, COLUMNS}, {}};
    const u64 at = u64(blockIdx.z) * p.heads.rows + row;
    float largest = 0.f;
    for (u32 i = lane; i < CHUNKS; i += 32)
        largest = fmaxf(largest, Weighted(input, false, 0, 8 * i).largest());
    const float unit = product_unit(warp_max(largest));
    for (u32 i = lane; i < CHUNKS; i += 32)
        p.packed.values[at * CHUNKS + i] =
            eight_halves(Weighted(input, false, 0, 8 * i).x, 1.f / unit);
    if (lane == 0) p.packed.scales[at] = unit;
    p.heads.keep(row, lane, 32);
}

struct HeadLinear {
    Matmul first;
    Heads heads;
};

KERNEL(THREADS, 1) head_linear(PARAMS(HeadLinear) p) {
    Matmul mine = p.first;
    p.heads.move(mine.product.parts[0]);
    mine.inputs.values += u64(blockIdx.z) * p.heads.rows * CHUNKS;
    mine.inputs.scales += blockIdx.z * p.heads.rows;
    const u32 first = blockIdx.y * TOKENS;
    if (first >= p.heads.rows) return await_previous_kernel();
    run_tile(mine, {0, first, min(p.heads.rows - first, u32(TOKENS)), 0});
}

#else

struct HeadLinear {
    Matvec first;
    Heads heads;
};

// A block after those of the product copies what is kept, so that it adds no latency.
KERNEL(THREADS, BLOCKS) head_linear(PARAMS(HeadLinear) p) {
    if (blockIdx.y == p.first.product.parts[0].blocks) {
        await_previous_kernel();
        const u32 row = blockIdx.x * ROWS + threadIdx.x / (THREADS / ROWS);
        if (row < p.heads.rows) p.heads.keep(row, threadIdx.x % (THREADS / ROWS), THREADS / ROWS);
        return;
    }
    Matvec mine = p.first;
    p.heads.move(mine.product.parts[0]);
    mine.input.rows.data += blockIdx.z * p.heads.input_stride;
    run<TYPES, TYPES, false>(mine, mine.product.parts[0]);
}

#endif
