// The GPU's side of a CPU task; see src/offload/channel/tasks.rs. Each kernel is one block.
#include "channel.cuh"

constexpr u32 THREADS = 1024;
// A read over a busy link takes microseconds, so each thread keeps several in flight.
constexpr int IN_FLIGHT = 8;

DEVICE void await_task(const Channel &channel) {
    await_previous_kernel();
    if (threadIdx.x == 0) channel.wait(DONE, channel.state->sequence);
    __syncthreads();
}

struct TaskInput {
    Rows from;
    float *to;
    u64 count;
};

struct Post {
    Channel channel;
    TaskInput inputs[3];
};

KERNEL(THREADS, 1) post_task(PARAMS(Post) p) {
    await_previous_kernel();
#pragma unroll
    for (int n = 0; n < 3; n++) {
        const TaskInput &input = p.inputs[n];
        const u32 width = input.from.width;
#pragma unroll 4
        for (u32 i = threadIdx.x; i < u32(input.count) * width; i += THREADS)
            input.to[i] = input.from[i / width][i % width];
    }
    __syncthreads();
    if (threadIdx.x == 0) p.channel.post(p.channel.state->sequence + 1);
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
    Channel channel;
    u64 rows;
    Rows results;
    Target out;
};

KERNEL(THREADS, 1) collect_task(PARAMS(Collect) p) {
    await_task(p.channel);
    const u32 width = p.results.width;
    in_batches(
        p.rows * width, [&](u32 i) { return p.results.data[i]; },
        [&](u32 i, float x) { p.out.store(i / width, i % width, x); });
}

struct Join {
    Channel channel;
    u64 rows;
    Rows theirs, their_log_sums, our_log_sums, out;
};

KERNEL(THREADS, 1) join_attention(PARAMS(Join) p) {
    await_task(p.channel);
    const u32 width = p.out.width, dim = width / p.our_log_sums.width;
    const auto load = [&](u32 i) {
        const float lead = p.our_log_sums.data[i / dim] - p.their_log_sums.data[i / dim];
        return make_float2(p.theirs.data[i], lead);
    };
    in_batches(p.rows * width, load, [&](u32 i, float2 theirs) {
        float &ours = p.out[i / width][i % width];
        ours = fmaf(theirs.x - ours, 1.f / (1.f + fast_exp2(theirs.y)), ours);
    });
}
