// The GPU's side of the mailbox (src/experts/mailbox.rs), and the sum of a token's experts.
#include "copy.cuh"

// A dead host thread must never hang the GPU.
constexpr u64 PATIENCE_NS = 900000000;

// Flags are 128 bytes apart, and the host's orders follow them.
enum Flag { ASKED, FAILED, ANSWERED, COMPUTED, ORDERS };

struct Desk {
    u32 ticket, failed, unused[2];
    u32 fetches, cpu_share, also_unused[2];  // the header of the orders
    DEVICE const u64 *table() const { return (const u64 *)(this + 1); }
};

struct FetchOrder {
    uint4 *to;
    const uint4 *from;
};

struct Line {
    u8 *mailbox;
    Desk *desk;
    u32 experts, fetches, choices, weights, inputs, sums, end, cpu_share;
    DEVICE u32 *flag(Flag which) const { return (u32 *)(mailbox + 128 * which); }

    // For one thread of one block. The first timeout cancels all later waits.
    DEVICE void await(Flag which, u32 ticket) const {
        if (desk->failed) return;
        const u64 start = nanoseconds();
        while (load_acquire(flag(which)) != ticket) {
            // The GPU itself may have been away, running another program.
            if (nanoseconds() - start > PATIENCE_NS && load_acquire(flag(which)) != ticket) {
                desk->failed = 1;
                return store_release(flag(FAILED), 1);
            }
        }
    }
};

struct Exchange {
    Line line;
    Input input;
    const u32 *choices;
    const float *weights;
    u32 rows, used;
};

// Writes a normalised row to the mailbox. LANES threads share it: a warp, or with 0 the block.
template <int LANES> DEVICE void post_row(const Exchange &p, u32 row) {
    const u32 quads = p.input.rows.width / 4, step = LANES ? LANES : blockDim.x;
    const u32 first = LANES ? threadIdx.x % 32 : threadIdx.x;
    const float4 *x = (const float4 *)p.input.rows[row], *weight = (const float4 *)p.input.norm.weight;
    float4 *posted = (float4 *)(p.line.mailbox + p.line.inputs) + row * quads;
    float scale = 1.f;
    if (p.input.norm.enabled) {
        float squares = 0.f;
        for (u32 i = first; i < quads; i += step) {
            const float4 v = x[i];
            squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        }
        scale = inverse_rms(LANES ? warp_sum(squares) : block_sum(squares), 4 * quads, p.input.norm.epsilon);
    }
    for (u32 i = first; i < quads; i += step) {
        const float4 v = x[i], w = weight ? weight[i] : make_float4(1.f, 1.f, 1.f, 1.f);
        posted[i] = make_float4(v.x * scale * w.x, v.y * scale * w.y, v.z * scale * w.z, v.w * scale * w.w);
    }
}

KERNEL(1024, 1) exchange(PARAMS(Exchange) p) {
    await_previous_kernel();
    const Line &line = p.line;
    const u32 ticket = line.desk->ticket + 1;
    for (u32 pair = threadIdx.x; pair < p.rows * p.used; pair += blockDim.x) {
        ((u32 *)(line.mailbox + line.choices))[pair] = p.choices[pair];
        ((float *)(line.mailbox + line.weights))[pair] = p.weights[pair];
    }
    if (line.cpu_share && p.rows == 1) {
        post_row<0>(p, 0);
    } else if (line.cpu_share) {
        for (u32 row = threadIdx.x / 32; row < p.rows; row += blockDim.x / 32) post_row<32>(p, row);
    }
    // The barriers extend thread 0's release and acquire to the whole block.
    __syncthreads();
    if (threadIdx.x == 0) {
        line.desk->ticket = ticket;
        store_release(line.flag(ASKED), ticket);
        line.await(ANSWERED, ticket);
    }
    __syncthreads();
    const bool failed = line.desk->failed;
    const uint4 *orders = (const uint4 *)line.flag(ORDERS);
    for (u32 i = threadIdx.x; i < 1 + line.experts / 2 + line.fetches; i += blockDim.x)
        ((uint4 *)line.desk)[1 + i] = failed ? make_uint4(0, 0, 0, 0) : orders[i];
}

struct Fetch {
    Line line;
    u32 bytes;
    float pace_ns_per_byte;
};

KERNEL(1024, 1) fetch(PARAMS(Fetch) p) {
    await_previous_kernel();
    const u64 start = nanoseconds();
    const u32 count = p.line.desk->fetches;
    const FetchOrder *orders = (const FetchOrder *)(p.line.desk->table() + p.line.experts);
    for (u32 i = 0; i < count; i++) grid_copy(orders[i].to, orders[i].from, p.bytes / 16);
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        const u64 paced = u64(p.pace_ns_per_byte * p.bytes * count);
        while (paced && nanoseconds() - start < paced) {}
    }
}

struct Combine {
    Line line;
    Rows results;
    Target out;
    const u32 *choices;
    const float *weights;
    u32 rows, used;
};

KERNEL(32, 1) await_cpu(PARAMS(Combine) p) {
    await_previous_kernel();
    if (threadIdx.x == 0 && p.line.desk->cpu_share) p.line.await(COMPUTED, p.line.desk->ticket);
}

DEVICE void add_scaled(float4 &sum, float weight, float4 x) {
    sum = make_float4(fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y), fmaf(weight, x.z, sum.z), fmaf(weight, x.w, sum.w));
}

KERNEL(1024, 1) combine(PARAMS(Combine) p) {
    __shared__ float weights[32];
    __shared__ bool here[32];
    await_previous_kernel();
    const u32 row = blockIdx.x, quads = p.results.width / 4;
    const Desk *desk = p.line.desk;
    const bool from_cpu = desk && desk->cpu_share;
    if (threadIdx.x < p.used) {
        const u32 pair = row * p.used + threadIdx.x;
        weights[threadIdx.x] = p.weights[pair];
        here[threadIdx.x] = !desk || desk->table()[p.choices[pair]];
    }
    if (from_cpu && p.rows == 1 && threadIdx.x == blockDim.x - 1) p.line.await(COMPUTED, desk->ticket);
    __syncthreads();
    const float4 zero = make_float4(0.f, 0.f, 0.f, 0.f);
    for (u32 i = threadIdx.x; i < quads; i += blockDim.x) {
        float4 *out = (float4 *)p.out.rows[row] + i, sum = zero, before = p.out.accumulate ? *out : zero;
        const float4 cpu = from_cpu ? ((const float4 *)(p.line.mailbox + p.line.sums))[row * quads + i] : zero;
#pragma unroll 8
        for (u32 rank = 0; rank < p.used; rank++)
            add_scaled(sum, weights[rank], here[rank] ? ((const float4 *)p.results[row * p.used + rank])[i] : zero);
        add_scaled(sum, 1.f, cpu);
        add_scaled(before, p.out.scale, sum);
        *out = before;
    }
}
