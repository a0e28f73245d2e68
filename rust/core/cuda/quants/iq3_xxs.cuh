// A half, a grid index for each 4 weights, then four sets of 7 signs and a 4-bit scale for each 32.
#pragma once
#include "quants/format.cuh"
#include "grids/IQ3_XXS.cuh"

struct IQ3_XXS : Format<256, 98> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    static constexpr bool SIGNED = true;
    u16 d;
    Unaligned<2> q;
    Unaligned<1> signs;
    DEVICE void load(const u8 *block, u32 piece) {
        d = read<u16>(block);
        q.load(block + 2, 8 * piece);
        signs.load(block + 2, 64 + 4 * piece);
    }
    DEVICE u32 entry(int i) const {
        return grid_entry<u32>(IQ3_XXS_GRID, byte_of(q[i / 4], i % 4));
    }
    DEVICE Runs decode(u32) const {
        const float scale = half_to_float(d) * 0.25f * (2 * (signs[0] >> 28) + 1);
        Runs runs = {{}, {scale, scale}, {}};
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_eight(runs, i, entry(2 * i), entry(2 * i + 1), even_signs(signs[0] >> 7 * i));
        return runs;
    }
};
