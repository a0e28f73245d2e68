// The Walsh-Hadamard transform; see src/kernels/rotate.rs. A block takes one run of one row.
#include "prelude.cuh"

struct Rotate {
    Input input;
    Rows out;
    const float *signs;
    u32 size, head_dim, groups, rows;

    // Where a column is in the input, in which the groups of heads take turns.
    DEVICE u32 source(u32 column) const {
        const u32 head = column / head_dim, members = out.width / head_dim / groups;
        return (head % members * groups + head / members) * head_dim + column % head_dim;
    }
};

KERNEL(256, 1) rotate(PARAMS(Rotate) p) {
    await_previous_kernel();
    const float *x = p.input.rows[blockIdx.x];
    float scale = rsqrtf(p.size), *run = (float *)dynamic_shared();
    if (p.input.norm.enabled) {
        float squares = 0.f;
        for (u32 i = threadIdx.x; i < p.out.width; i += blockDim.x)
            squares = fmaf(x[i], x[i], squares);
        scale *= inverse_rms(block_sum(squares), p.out.width, p.input.norm.epsilon);
    }
    const u32 first = blockIdx.y * p.size;
    // The first five stages stay within a warp.
    for (u32 i = threadIdx.x; i < p.size; i += blockDim.x) {
        const u32 from = p.groups > 1 ? p.source(first + i) : first + i;
        float y = x[from] * scale;
        if (p.input.norm.weight) y *= p.input.norm.weight[from];
        if (p.signs) y *= p.signs[first + i];
#pragma unroll
        for (u32 step = 1; step < 32; step *= 2)
            y = __shfl_xor_sync(ALL_LANES, y, step) + (i & step ? -y : y);
        run[i] = y;
    }
    for (u32 step = 32; step < p.size; step *= 2) {
        __syncthreads();
        for (u32 pair = threadIdx.x; pair < p.size / 2; pair += blockDim.x) {
            const u32 i = 2 * pair - (pair & (step - 1));
            const float low = run[i], high = run[i + step];
            run[i] = low + high;
            run[i + step] = low - high;
        }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < p.size; i += blockDim.x) p.out[blockIdx.x][first + i] = run[i];
}
