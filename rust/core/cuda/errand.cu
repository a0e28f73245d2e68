// The GPU's side of an errand (src/host/errands.rs). Each kernel is one block.
#include "prelude.cuh"

// A dead host thread must never hang the GPU.
constexpr u64 PATIENCE_NS = 900000000;
constexpr u32 THREADS = 1024;
// A read over a busy link takes microseconds, so each thread keeps several in flight.
constexpr int IN_FLIGHT = 8;

// Flags are 128 bytes apart.
enum Flag { POSTED, FAILED, DONE };

struct Ticket {
    u8 *tray;
    u32 number, rows;
    DEVICE u32 *flag(Flag which) const { return (u32 *)(tray + 128 * which); }

    // The first timeout cancels all later waits. The barrier extends the acquire to the block.
    DEVICE void await() const {
        if (threadIdx.x == 0) {
            const u64 start = nanoseconds();
            for (u32 tries = 1; load_acquire(flag(DONE)) != number; tries++) {
                if (tries % 16) continue;
                if (load_acquire(flag(FAILED))) break;
                if (nanoseconds() - start > PATIENCE_NS && load_acquire(flag(DONE)) != number)
                    store_release(flag(FAILED), 1);
            }
        }
        __syncthreads();
    }
};

struct Parcel {
    Rows from;
    float *to;
    u64 count;
};

struct Post {
    Ticket ticket;
    Parcel parcels[3];
};

KERNEL(THREADS, 1) errand_post(PARAMS(Post) p) {
    await_previous_kernel();
#pragma unroll
    for (int n = 0; n < 3; n++) {
        const Parcel &parcel = p.parcels[n];
        const u32 width = parcel.from.width;
#pragma unroll 4
        for (u32 i = threadIdx.x; i < u32(parcel.count) * width; i += THREADS)
            parcel.to[i] = parcel.from[i / width][i % width];
    }
    // The barrier extends thread 0's release to the whole block.
    __syncthreads();
    if (threadIdx.x == 0) store_release(p.ticket.flag(POSTED), p.ticket.number);
}

// Calls `take(i, load(i))` for each i under `count`, with the loads of a batch issued together.
template <class Load, class Take> DEVICE void in_batches(u32 count, Load load, Take take) {
    for (u32 first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
        decltype(load(0)) held[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) held[i] = load(min(first + i * THREADS, count - 1));
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * THREADS < count) take(first + i * THREADS, held[i]);
    }
}

struct Collect {
    Ticket ticket;
    Rows results;
    Target out;
};

KERNEL(THREADS, 1) errand_collect(PARAMS(Collect) p) {
    await_previous_kernel();
    p.ticket.await();
    const u32 width = p.results.width;
    in_batches(
        p.ticket.rows * width, [&](u32 i) { return p.results.data[i]; },
        [&](u32 i, float x) { p.out.store(i / width, i % width, x); });
}

struct Join {
    Ticket ticket;
    Rows theirs, their_log_sums, our_log_sums, out;
};

KERNEL(THREADS, 1) errand_join(PARAMS(Join) p) {
    await_previous_kernel();
    p.ticket.await();
    const u32 width = p.out.width, dim = width / p.our_log_sums.width;
    const auto load = [&](u32 i) {
        const float lead = p.our_log_sums.data[i / dim] - p.their_log_sums.data[i / dim];
        return make_float2(p.theirs.data[i], lead);
    };
    in_batches(p.ticket.rows * width, load, [&](u32 i, float2 theirs) {
        float &ours = p.out[i / width][i % width];
        ours = fmaf(theirs.x - ours, 1.f / (1.f + fast_exp2(theirs.y)), ours);
    });
}
