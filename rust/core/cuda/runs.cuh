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
    // The rows of a verify step, in which the state stays as it is. Zero in any other step.
    u64 verify;

    DEVICE Run from(u32 row, u32 rows) const { return {row, rows, sequences[row], positions[row] == 0}; }
    DEVICE Run in_decode() const { return from(blockIdx.z, 1); }

    // A verify step has a block for each row, and only those of a run's first row have work.
    DEVICE Run in_prefill() const {
        const u32 z = blockIdx.z;
        if (!verify) return from(spans[z][0], spans[z][1]);
        return from(z, z && sequences[z - 1] == sequences[z] ? 0 : run_rows(sequences, z, verify));
    }
};
