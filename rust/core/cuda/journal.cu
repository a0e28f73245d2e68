// See src/kernels/journal.rs. A block takes a run of columns of one row of one input.
#include "prelude.cuh"

struct Journal {
    Rows from[4], to[4];
};

KERNEL(256, 1) journal(PARAMS(Journal) p) {
    await_previous_kernel();
    const Rows from = p.from[blockIdx.z], to = p.to[blockIdx.z];
    const u32 column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column < from.width) to[blockIdx.y][column] = from[blockIdx.y][column];
}
