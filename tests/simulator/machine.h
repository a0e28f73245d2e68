// What the simulated GPU offers to kernels and to the driver. It includes no system header, which
// keeps kernels quick to compile.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace simulator {

constexpr unsigned DEFAULT_SHARED_BYTES = 48 << 10;

struct Kernel {
    const char *name;
    void (*body)(const void *params);
    unsigned long params_bytes;
    unsigned max_threads;
    // Some address in the module's thread-local block, which holds its `__shared__` variables.
    void *(*static_shared)();
};

struct Launch {
    const Kernel *kernel;
    uint3 grid;
    unsigned threads;
    unsigned shared_bytes;
    // The most dynamic shared memory, and the most of both kinds together.
    unsigned dynamic_limit_bytes, total_limit_bytes;
    const void *params;
    unsigned long params_bytes;
};

// Each returns null, or a description of the fault that lasts until this thread's next call.
const char *check(const Launch &launch);
const char *run(const Launch &launch);

// Runs once, when all live lanes of `mask` have arrived, on the slot that each brought.
using Collective = void (*)(void *const *slots, unsigned mask);
void meet(unsigned mask, Collective collective, void *slot);

struct Tally {
    unsigned threads, votes;
};
Tally barrier(bool vote);
// Lets every other thread of the block, and the host, run first.
void pause();
[[noreturn]] void fail(const char *what, const void *code = nullptr);

extern unsigned char *dynamic_shared;
extern bool awaited_previous;
void require_shared_row(const void *row, const char *fault, const void *code);
void copy_async(void *shared, const void *global, unsigned bytes, bool valid);
void commit_copies();
void await_copies(unsigned pending);
unsigned long long nanoseconds();

// Warp collectives, in warp.cpp.
unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source);
unsigned ballot(unsigned mask, bool vote);
unsigned match(unsigned mask, unsigned long long value);
void load_matrices(unsigned *r, const void *row, bool transposed);
void mma(float *c, const unsigned *a, unsigned b0, unsigned b1);
void mma_floats(float *c, unsigned a0, unsigned a1, unsigned b);
void mma_bytes(int *c, const unsigned *a, unsigned b0, unsigned b1);

}  // namespace simulator
