// The work list of a product that is grouped by expert.
#pragma once
#include "prelude.cuh"

// Consecutive entries of the sorted list of pairs, all of one expert. Spare tiles are empty.
struct __align__(16) Tile {
    u32 expert, first, count, padding;
};
