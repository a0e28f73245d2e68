// Copies to and from mapped host memory.
#include "copy.cuh"

struct Transfer {
    u8 *to;
    const u8 *from;
    u64 bytes;
};

KERNEL(512, 1) transfer(PARAMS(Transfer) p) {
    await_previous_kernel();
    if ((u64(p.to) | u64(p.from) | p.bytes) % 16 == 0) {
        grid_copy((uint4 *)p.to, (const uint4 *)p.from, p.bytes / 16);
    } else {
        grid_copy((u32 *)p.to, (const u32 *)p.from, p.bytes / 4);
    }
}

struct Transfers {
    const Transfer *list;
    u64 count;
};

// A block takes whole transfers. The list is in host memory, so one thread reads each entry.
KERNEL(512, 1) transfers(PARAMS(Transfers) p) {
    __shared__ Transfer entry;
    await_previous_kernel();
    for (u64 index = blockIdx.x; index < p.count; index += gridDim.x) {
        if (threadIdx.x == 0) entry = p.list[index];
        __syncthreads();
        const Transfer t = entry;
        __syncthreads();
        if ((u64(t.to) | u64(t.from) | t.bytes) % 16 == 0) {
            block_copy((uint4 *)t.to, (const uint4 *)t.from, t.bytes / 16);
        } else {
            block_copy((u32 *)t.to, (const u32 *)t.from, t.bytes / 4);
        }
    }
}

// Emulates a slower link: waits until the last copy should have ended, and books the next.
struct Pace {
    u64 *busy_until;
    u64 nanoseconds;
};

KERNEL(32, 1) pace(PARAMS(Pace) p) {
    await_previous_kernel();
    if (threadIdx.x) return;
    while (nanoseconds() < *p.busy_until) {}
    *p.busy_until = nanoseconds() + p.nanoseconds;
}
