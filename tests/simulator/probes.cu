// Kernels that test the simulator itself.
#include "prelude.cuh"

struct Arrays {
    void *a, *b, *c;
};

// c = a b + 1, all 16x16 and row-major.
KERNEL(32, 1) product(PARAMS(Arrays) p) {
    await_previous_kernel();
    u32 lane = threadIdx.x;
    u16 *a = (u16 *)dynamic_shared(), *b = a + 256;
    copy_async(a + 8 * lane, (u16 *)p.a + 8 * lane);
    copy_async(b + 8 * lane, (u16 *)p.b + 8 * lane);
    commit_copies();
    await_copies<0>();
    __syncwarp();
    u32 left[4], right[4], row = lane % 16 * 16 + lane / 16 * 8;
    load_matrices(left, a + row);
    load_matrices_transposed(right, b + row);
    for (int half = 0; half < 2; half++) {
        float c[4] = {1, 1, 1, 1};
        mma(c, left, right[2 * half], right[2 * half + 1]);
        for (int i = 0; i < 4; i++)
            ((float *)p.c)[(lane / 4 + i / 2 * 8) * 16 + 8 * half + lane % 4 * 2 + i % 2] = c[i];
    }
}

KERNEL(1, 1) copies(PARAMS(Arrays) p) {
    await_previous_kernel();
    __shared__ float untouched[4];
    float *shared = (float *)dynamic_shared(), *seen = (float *)p.b;
    seen[0] = *(volatile float *)untouched;
    for (int i = 0; i < 8; i += 4) {
        copy_async(shared + i, (float *)p.a + i);
        commit_copies();
    }
    seen[1] = shared[0];
    await_copies<1>();
    seen[2] = shared[0];
    seen[3] = shared[4];
    await_copies<0>();
    seen[4] = shared[4];
}

KERNEL(96, 1) collectives(PARAMS(Arrays) p) {
    await_previous_kernel();
    u32 t = threadIdx.x, *out = (u32 *)p.a + 6 * (blockIdx.x * blockDim.x + t);
    out[0] = block_sum(t);
    out[1] = __shfl_up_sync(ALL_LANES, t, 3, 8);
    out[2] = __shfl_sync(0xffffu << (t & 16), t, 1, 16);
    out[3] = __ballot_sync(ALL_LANES, t % 2);
    out[4] = __match_any_sync(ALL_LANES, t / 4);
    if (t < 40) out[5] = __syncthreads_count(t % 2);
}

KERNEL(32, 1) deadlock(PARAMS(Arrays)) {
    await_previous_kernel();
    if (threadIdx.x % 2) __syncthreads();
    else __syncwarp();
}

KERNEL(32, 1) impatient(PARAMS(Arrays)) {}

KERNEL(32, 1) misaligned(PARAMS(Arrays) p) {
    await_previous_kernel();
    *(float4 *)((float *)p.a + 1) = make_float4(1, 2, 3, 4);
}

KERNEL(32, 1) overrun(PARAMS(Arrays)) {
    await_previous_kernel();
    ((float *)dynamic_shared())[threadIdx.x + 2] = 1;
}

// Waits for the host to set the flag `a`.
KERNEL(128, 1) relay(PARAMS(Arrays) p) {
    await_previous_kernel();
    __shared__ u32 value;
    if (threadIdx.x == 0)
        while (!(value = load_acquire((u32 *)p.a))) __nanosleep(100);
    __syncthreads();
    ((u32 *)p.b)[threadIdx.x] = value + threadIdx.x;
}
