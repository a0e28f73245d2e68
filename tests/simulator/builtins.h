// What NVRTC declares without a header, for g++.
#pragma once

#include "machine.h"

#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// This gathers a module's shared variables in one block, which the simulator fills with garbage.
#define __shared__ thread_local
#define __builtin_assume(condition) ((condition) ? void() : simulator::fail("a false assumption"))

using size_t = unsigned long;
constexpr int warpSize = 32;

#define VECTORS(name, T)                                                      \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                        \
    struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char)
VECTORS(uchar, unsigned char)
VECTORS(short, short)
VECTORS(ushort, unsigned short)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(longlong, long long)
VECTORS(ulonglong, unsigned long long)
VECTORS(float, float)
VECTORS(double, double)
#undef VECTORS

namespace simulator {

template <class T> struct Identity { using Type = T; };
// A parameter that takes its type from another one.
template <class T> using Same = typename Identity<T>::Type;

template <class T> unsigned long long bits(T value) {
    static_assert(sizeof(T) <= 8);
    unsigned long long all = 0;
    __builtin_memcpy(&all, &value, sizeof value);
    return all;
}

inline unsigned lane() { return threadIdx.x % 32; }

template <class T> T from_lane(unsigned mask, T value, unsigned source) {
    unsigned long long all = shuffle(mask, bits(value), source);
    __builtin_memcpy(&value, &all, sizeof value);
    return value;
}

template <class T, class Combine> T reduce(unsigned mask, T value, Combine combine) {
    T total = value;
    for (unsigned rest = ballot(mask, true); rest; rest &= rest - 1) {
        T other = from_lane(mask, value, __builtin_ctz(rest));
        if (__builtin_ctz(rest) != lane()) total = combine(total, other);
    }
    return total;
}

template <class T, class Change> T update(T *p, Change change) {
    T old = *p;
    *p = change(old);
    return old;
}

template <class Part, class Combine> unsigned each_part(unsigned a, unsigned b, Combine combine) {
    unsigned result = 0;
    for (int at = 0; at < 32; at += 8 * sizeof(Part))
        result |= (combine(Part(a >> at), Part(b >> at)) & ((1u << 8 * sizeof(Part)) - 1)) << at;
    return result;
}

inline int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

// Conversions saturate, and turn NaN into zero.
inline int to_int(float x) {
    return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : int(x);
}
inline unsigned to_uint(float x) { return x >= 0x1p32f ? ~0u : x > 0.f ? unsigned(x) : 0; }

inline void *static_shared() {
    thread_local char anchor;
    return &anchor;
}

template <class Params> Params params_of(void (*)(const Params &));

template <auto BODY> constexpr Kernel describe(const char *name, unsigned max_threads) {
    using Params = decltype(params_of(BODY));
    auto body = [](const void *params) { BODY(*(const Params *)params); };
    return {name, body, sizeof(Params), max_threads, static_shared};
}

}  // namespace simulator

// Barriers and fences.
inline void __syncthreads() { simulator::barrier(false); }
inline int __syncthreads_count(int vote) { return simulator::barrier(vote).votes; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) {
    simulator::meet(mask, [](void *const *, unsigned) {}, nullptr);
}
inline void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __nanosleep(unsigned) { simulator::pause(); }
[[noreturn]] __noinline__ inline void __trap() {
    simulator::fail("__trap()", __builtin_return_address(0));
}

// Warp collectives. The unary plus promotes small integers, as CUDA's overloads do.
template <class T> auto __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return simulator::from_lane(mask, +value, (simulator::lane() & -width) | (source & (width - 1)));
}
template <class T> auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    unsigned lane = simulator::lane(), source = lane ^ (flip & 31);
    return simulator::from_lane(mask, +value, source <= (lane | (width - 1)) ? source : lane);
}
template <class T> auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    unsigned lane = simulator::lane();
    delta %= 32;
    return simulator::from_lane(mask, +value, lane % width >= delta ? lane - delta : lane);
}
template <class T> auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    unsigned lane = simulator::lane();
    delta %= 32;
    return simulator::from_lane(mask, +value, lane % width + delta < width ? lane + delta : lane);
}
inline unsigned __ballot_sync(unsigned mask, int vote) { return simulator::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T> unsigned __match_any_sync(unsigned mask, T value) {
    return simulator::match(mask, simulator::bits(value));
}
template <class T> unsigned __match_all_sync(unsigned mask, T value, int *same) {
    *same = __match_any_sync(mask, value) == __ballot_sync(mask, true);
    return *same ? mask : 0;
}
#if __CUDA_ARCH__ >= 800
#define REDUCE(name, result)                                                    \
    template <class T> T __reduce_##name##_sync(unsigned mask, T value) {       \
        return simulator::reduce(mask, value, [](T a, T b) { return result; }); \
    }
REDUCE(add, a + b) REDUCE(min, a < b ? a : b) REDUCE(max, a > b ? a : b)
REDUCE(and, a & b) REDUCE(or, a | b) REDUCE(xor, a ^ b)
#undef REDUCE
#endif

// Memory. One thread runs at a time, so atomics are plain.
#define LOAD(name) template <class T> T name(const T *p) { return *p; }
LOAD(__ldg) LOAD(__ldca) LOAD(__ldcg) LOAD(__ldcs) LOAD(__ldlu) LOAD(__ldcv)
#undef LOAD
#define STORE(name) template <class T> void name(T *p, simulator::Same<T> value) { *p = value; }
STORE(__stwb) STORE(__stcg) STORE(__stcs) STORE(__stwt)
#undef STORE
#define ATOMIC(name, result)                                           \
    template <class T> T atomic##name(T *p, simulator::Same<T> v) {    \
        return simulator::update(p, [v](T old) { return T(result); }); \
    }
ATOMIC(Add, old + v) ATOMIC(Sub, old - v) ATOMIC(Exch, v)
ATOMIC(Min, old < v ? old : v) ATOMIC(Max, old > v ? old : v)
ATOMIC(And, old & v) ATOMIC(Or, old | v) ATOMIC(Xor, old ^ v)
ATOMIC(Inc, old >= v ? 0 : old + 1) ATOMIC(Dec, old == 0 || old > v ? v : old - 1)
#undef ATOMIC
template <class T> T atomicCAS(T *p, simulator::Same<T> expected, simulator::Same<T> v) {
    return simulator::update(p, [=](T old) { return old == expected ? v : old; });
}

// Integers.
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; bit++) reversed |= (x >> bit & 1) << (31 - bit);
    return reversed;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline int __mulhi(int a, int b) { return 1ll * a * b >> 32; }
// Unlike PTX's prmt, this ignores the top bit of each selector.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned s) {
    unsigned long long all = 1ull * high << 32 | low;
    auto pick = [all](unsigned selector) { return unsigned(all >> 8 * (selector & 7)) & 0xff; };
    return pick(s) | pick(s >> 4) << 8 | pick(s >> 8) << 16 | pick(s >> 12) << 24;
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
    return (1ull * high << 32 | low) << (shift < 32 ? shift : 32) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
    return (1ull * high << 32 | low) >> (shift < 32 ? shift : 32);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return __funnelshift_lc(low, high, shift % 32);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return __funnelshift_rc(low, high, shift % 32);
}
#define PARTS(name, Byte, result)                                                             \
    inline unsigned __v##name##4(unsigned x, unsigned y) {                                    \
        return simulator::each_part<Byte>(x, y, [](int a, int b) { return result; });         \
    }
PARTS(add, unsigned char, a + b) PARTS(sub, unsigned char, a - b)
PARTS(addss, signed char, simulator::clamp(a + b, -128, 127))
PARTS(subss, signed char, simulator::clamp(a - b, -128, 127))
PARTS(addus, unsigned char, simulator::clamp(a + b, 0, 255))
PARTS(subus, unsigned char, simulator::clamp(a - b, 0, 255))
PARTS(cmpeq, unsigned char, -(a == b)) PARTS(cmpne, unsigned char, -(a != b))
PARTS(cmpgtu, unsigned char, -(a > b)) PARTS(cmpltu, unsigned char, -(a < b))
PARTS(cmpgts, signed char, -(a > b)) PARTS(cmplts, signed char, -(a < b))
PARTS(maxu, unsigned char, a > b ? a : b) PARTS(minu, unsigned char, a < b ? a : b)
PARTS(maxs, signed char, a > b ? a : b) PARTS(mins, signed char, a < b ? a : b)
#undef PARTS
inline unsigned __vneg4(unsigned x) { return __vsub4(0, x); }

// Of a number and NaN, both give the number.
template <class A, class B> constexpr auto min(A a, B b) { return a < b || b != b ? +a : +b; }
template <class A, class B> constexpr auto max(A a, B b) { return a > b || b != b ? +a : +b; }
template <class T> constexpr auto abs(T x) { return x < 0 ? -x : +x; }

// Floats.
extern "C" {
float sqrtf(float), expf(float), exp2f(float), expm1f(float), logf(float), log2f(float),
    log1pf(float), sinf(float), cosf(float), tanhf(float), erff(float), fabsf(float), floorf(float),
    ceilf(float), truncf(float), roundf(float), rintf(float), nearbyintf(float), powf(float, float),
    fmodf(float, float), copysignf(float, float), fmaf(float, float, float), ldexpf(float, int);
double sqrt(double), exp(double), exp2(double), log(double), log2(double), sin(double), cos(double),
    fabs(double), floor(double), rint(double), pow(double, double), fma(double, double, double);
void sincosf(float, float *, float *);
void *memcpy(void *, const void *, size_t), *memset(void *, int, size_t);
int printf(const char *, ...);
}
inline float fminf(float a, float b) { return min(a, b); }
inline float fmaxf(float a, float b) { return max(a, b); }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline float sinpif(float x) { return sin(3.141592653589793 * x); }
inline float cospif(float x) { return cos(3.141592653589793 * x); }
inline void sincospif(float x, float *s, float *c) { *s = sinpif(x), *c = cospif(x); }
inline void __sincosf(float x, float *s, float *c) { sincosf(x, s, c); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0.f), 1.f); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0.f : a / b; }
inline float __frcp_rn(float x) { return 1.f / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return 1. / sqrt(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
#define ROUNDING(mode, round)                                                               \
    inline int __float2int_##mode(float x) { return simulator::to_int(round(x)); }          \
    inline unsigned __float2uint_##mode(float x) { return simulator::to_uint(round(x)); }
ROUNDING(rn, rintf) ROUNDING(rz, truncf) ROUNDING(rd, floorf) ROUNDING(ru, ceilf)
#undef ROUNDING
