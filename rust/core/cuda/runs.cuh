// Runs of consecutive tokens of one sequence; see src/kernels/scan/runs.rs.
#pragma once
#include "prelude.cuh"

struct Run {
    u32 first_row, rows, sequence;
    // The sequence starts here, so its state is garbage that stands for zeros.
    bool fresh;
};

struct Runs {
    const u32 *positions, *sequences;
    u32 spans[16][2];
    // The state is to stay as it is.
    u64 tentative;

    DEVICE Run from(u32 row, u32 rows) const { return {row, rows, sequences[row], positions[row] == 0}; }
    DEVICE Run in_decode() const { return from(blockIdx.z, 1); }
    DEVICE Run in_prefill() const { return from(spans[blockIdx.z][0], spans[blockIdx.z][1]); }
};
