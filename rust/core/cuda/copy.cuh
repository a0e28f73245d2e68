#pragma once
#include "prelude.cuh"

// A read over the link takes a microsecond or two, so each thread keeps several in flight.
template <class T> DEVICE void strided_copy(T *to, const T *from, u64 count, u64 thread, u64 threads) {
    constexpr int IN_FLIGHT = 4;
    for (u64 first = thread; first < count; first += IN_FLIGHT * threads) {
        T held[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * threads < count) held[i] = from[first + i * threads];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * threads < count) to[first + i * threads] = held[i];
    }
}

template <class T> DEVICE void grid_copy(T *to, const T *from, u64 count) {
    strided_copy(to, from, count, blockIdx.x * blockDim.x + threadIdx.x, u64(gridDim.x) * blockDim.x);
}

template <class T> DEVICE void block_copy(T *to, const T *from, u64 count) {
    strided_copy(to, from, count, threadIdx.x, blockDim.x);
}
