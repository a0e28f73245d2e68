// Q2_0 with 128 weights in a block.
#pragma once
#include "quants/q2_0.cuh"

struct PQ2_0 : Q2_0 {
    static constexpr u32 WEIGHTS = 128, BYTES = 34, PIECES = 4;
};
