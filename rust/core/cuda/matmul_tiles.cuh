// What a tensor-core product is handed: its inputs, and with experts its work list.
#pragma once
#include "prelude.cuh"

// Rows of halves, each a multiple of its row's unit.
struct Packed {
    uint4 *halves;
    float *units;
};

// The hidden rows of a feed-forward block. They are written before their largest value is known,
// with a unit of one. A row that overflows raises its unit and `overflowed`, and is written again.
struct Hidden {
    Packed packed;
    u32 *overflowed;
};

// Consecutive entries of the sorted list of pairs, all of one expert. Spare tiles are empty.
struct __align__(16) Tile {
    u32 expert, first, count, padding;
};
