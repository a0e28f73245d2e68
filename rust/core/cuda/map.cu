// Element-wise work; see src/kernels/map.rs. A block takes one group of one row.
#include "prelude.cuh"

struct Map {
    Input input;
    Rows gate;
    Target out;
    u32 group, weights;
    float cap;
    Activation activation;
};

KERNEL(1024, 1) map(PARAMS(Map) p) {
    await_previous_kernel();
    const u32 row = blockIdx.x, width = p.input.rows.width;
    const u32 first = blockIdx.y * p.group + threadIdx.x, end = min((blockIdx.y + 1) * p.group, width);
    const float *x = p.input.rows[row];
    float scale = 1.f;
    if (p.input.norm.enabled) {
        float squares = 0.f;
        for (u32 i = first; i < end; i += blockDim.x) squares = fmaf(x[i], x[i], squares);
        scale = inverse_rms(block_sum(squares), p.group, p.input.norm.epsilon);
    }
    for (u32 i = first; i < end; i += blockDim.x) {
        float y = x[i] * scale;
        if (p.input.norm.weight) y *= p.input.norm.weight[i % p.weights];
        if (p.gate.data) y *= activate(p.activation, p.gate[row][i / (width / p.gate.width)]);
        if (p.cap != 0.f) y = p.cap * tanhf(y / p.cap);
        p.out.store(row, i, y);
    }
}
