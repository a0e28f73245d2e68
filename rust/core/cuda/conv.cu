// A causal convolution of TAPS taps, DILATION tokens apart; see src/kernels/conv.rs.
// A thread takes one channel of up to 16 tokens, and loads all that they see before it computes.
#include "runs.cuh"

constexpr int HISTORY = (TAPS - 1) * DILATION;

struct Conv {
    Rows input;
    Target out;
    Rows state;
    const float *weight, *bias;
    Runs runs;
};

template <int TOKENS> DEVICE void convolve(const Conv &p) {
    const u32 width = p.input.width, index = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 channel = min(index, width - 1), first = blockIdx.y * TOKENS;
    float weights[TAPS];
#pragma unroll
    for (int i = 0; i < TAPS; i++) weights[i] = p.weight[channel * TAPS + i];
    const float bias = p.bias ? p.bias[channel] : 0.f;
    if (TOKENS == 1) {
        // Rows are usually in the order of their sequences, and a wrong guess does no harm.
#pragma unroll
        for (int i = 0; i < HISTORY; i++) prefetch_l2(p.state[blockIdx.z] + i * width + channel);
    }

    await_previous_kernel();
    const Run run = TOKENS == 1 ? p.runs.in_decode() : p.runs.in_prefill();
    if (index >= width || first >= run.rows) return;
    float *past = p.state[run.sequence] + channel;
    const auto input = [&](u32 i) { return p.input[run.first_row + i][channel]; };
    // The state's rows, followed by the run's.
    const auto seen = [&](u32 i) {
        if (i >= HISTORY) return input(i - HISTORY);
        return run.fresh ? 0.f : past[i * width];
    };
    float window[HISTORY + TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) window[HISTORY + t] = input(min(first + t, run.rows - 1));
#pragma unroll
    for (int i = 0; i < HISTORY; i++) window[i] = seen(TOKENS == 1 ? i : first + i);
    if (first == 0 && (TOKENS == 1 || !p.runs.verify)) {
#pragma unroll
        for (int i = 0; i < HISTORY; i++) past[i * width] = TOKENS == 1 ? window[i + 1] : seen(run.rows + i);
    }
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        float sum = bias;
#pragma unroll
        for (int i = 0; i < TAPS; i++) sum = fmaf(weights[i], window[t + i * DILATION], sum);
        if (first + t < run.rows) p.out.store(run.first_row + first + t, channel, sum * sigmoid(sum));
    }
}

KERNEL(128, 1) conv_decode(PARAMS(Conv) p) { convolve<1>(p); }
KERNEL(128, 4) conv_prefill(PARAMS(Conv) p) { convolve<16>(p); }
