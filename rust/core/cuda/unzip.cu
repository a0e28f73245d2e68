// See Unzip in src/kernels/conv.rs. A block takes one pair of runs of one row.
#include "prelude.cuh"

struct Unzip {
    Rows input, out;
    u32 rows, run;
};

KERNEL(256, 1) unzip(PARAMS(Unzip) p) {
    await_previous_kernel();
    const float *pair = p.input[blockIdx.x] + blockIdx.y * 2 * p.run;
    float *out = p.out[blockIdx.x] + blockIdx.y * p.run;
    for (u32 i = threadIdx.x; i < p.run; i += blockDim.x) {
        const float even = pair[i], odd = pair[p.run + i];
        out[i] = even;
        out[p.out.width / 2 + i] = odd;
    }
}
