// The twin of the kernels' ptx.cuh, for the CPU.
#pragma once

#ifndef ARCH
#define ARCH __CUDA_ARCH__
#endif

#define DEVICE inline
// build.py finds kernels by these marks, and describes each to the simulator.
#define KERNEL(threads, blocks) KERNEL_THREADS threads KERNEL_NAME
#define PARAMS(Type) const Type &

DEVICE u8 *dynamic_shared() { return simulator::dynamic_shared; }
DEVICE void await_previous_kernel() { simulator::awaited_previous = true; }
DEVICE void start_next_kernel() {}

// A card has one NaN, with every bit set but the sign.
DEVICE float half_to_float(u16 h) {
    if ((h & 0x7fff) > 0x7c00) return __builtin_bit_cast(float, 0x7fffffffu);
    return __builtin_bit_cast(_Float16, h);
}
DEVICE u16 float_to_half(float f) { return __builtin_bit_cast(u16, _Float16(f)); }

namespace simulator {
using Floats = float __attribute__((vector_size(16)));
using Halves = short __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));
inline Floats widen(u32 pair) { return __builtin_ia32_vcvtph2ps(Halves(Words{pair})); }
inline u32 narrow(Floats pair) { return Words(__builtin_ia32_vcvtps2ph(pair, 0))[0]; }
}  // namespace simulator

DEVICE u32 pack_half2(float low, float high) { return simulator::narrow(simulator::Floats{low, high}); }

DEVICE u32 half2_both(u32 pair, int which) { return u16(pair >> 16 * which) * 0x10001u; }

// The sum is rounded to a float first, which can move a near tie by one unit in the last place.
DEVICE u32 half2_fma(u32 a, u32 b, u32 c) {
    return simulator::narrow(simulator::widen(a) * simulator::widen(b) + simulator::widen(c));
}

DEVICE u32 half2_sub(u32 a, u32 b) {
    return simulator::narrow(simulator::widen(a) - simulator::widen(b));
}

DEVICE u32 and_or(u32 a, u32 mask, u32 bits) { return (a & mask) | bits; }

DEVICE int dp4a(u32 a, u32 b, int c) {
    return c + i8(a) * i8(b) + i8(a >> 8) * i8(b >> 8) + i8(a >> 16) * i8(b >> 16) +
           i8(a >> 24) * i8(b >> 24);
}

DEVICE float fast_exp2(float x) { return x < -126.f ? 0.f : exp2f(x); }
DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
DEVICE void prefetch_l2(const void *) {}
DEVICE u32 shared_address(const void *p) { return u32(u64(p)); }

DEVICE void copy_async(void *shared, const void *global, bool valid = true) {
#if ARCH >= 800
    simulator::copy_async(shared, global, 16, valid);
#else
    *(uint4 *)shared = valid ? *(const uint4 *)global : make_uint4(0, 0, 0, 0);
#endif
}

DEVICE void copy_float_async(float *shared, const float *global) {
    simulator::copy_async(shared, global, 4, true);
}

DEVICE void commit_copies() { simulator::commit_copies(); }
template <int PENDING> DEVICE void await_copies() { simulator::await_copies(PENDING); }

DEVICE void load_matrices(u32 (&r)[4], const void *shared) {
    simulator::load_matrices(r, shared, false);
}

DEVICE void load_matrices_transposed(u32 (&r)[4], const void *shared) {
    simulator::load_matrices(r, shared, true);
}

DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { simulator::mma(c, a, b0, b1); }

// The sums are rounded once for each instruction.
DEVICE void mma(u32 (&c)[2], const u32 (&a)[4], u32 b0, u32 b1) {
    const simulator::Floats upper = simulator::widen(c[0]), lower = simulator::widen(c[1]);
    float sums[4] = {upper[0], upper[1], lower[0], lower[1]};
    simulator::mma(sums, a, b0, b1);
    c[0] = pack_half2(sums[0], sums[1]), c[1] = pack_half2(sums[2], sums[3]);
}

DEVICE void mma_bytes(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    simulator::mma_bytes(c, a, b0, b1);
}

DEVICE void mma_bytes(int (&c)[4], u32 a0, u32 a1, u32 b) { mma_bytes(c, {a0, a1, 0, 0}, b, 0); }

DEVICE void mma_floats(float (&c)[4], float a0, float a1, float b) {
    const auto cut = [](float x) { return __builtin_bit_cast(u32, x) & ~0x1fffu; };
    simulator::mma_floats(c, cut(a0), cut(a1), cut(b));
}

DEVICE u32 load_acquire(const u32 *p) {
    simulator::pause();
    return __atomic_load_n(p, __ATOMIC_ACQUIRE);
}

// Only a module that calls `store_release` has this symbol, which the driver looks for.
extern "C" [[gnu::visibility("default"), gnu::noipa]] inline void simulator_fence() {}

DEVICE void store_release(u32 *p, u32 v) {
    simulator_fence();
    __atomic_store_n(p, v, __ATOMIC_RELEASE);
}
DEVICE u64 nanoseconds() { return simulator::nanoseconds(); }
