// A half, the low byte of a grid index for each 4 weights, the ninth bits of those, a sign for each
// weight, and a 4-bit scale for each 32.
#pragma once
#include "quants/format.cuh"
#include "grids/IQ3_S.cuh"

struct IQ3_S : Format<256, 110> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    static constexpr bool SIGNED = true;
    u16 d;
    Unaligned<2> q;
    Unaligned<1> signs;
    u32 top, scales;
    DEVICE void load(const u8 *block, u32 piece) {
        d = read<u16>(block);
        q.load(block + 2, 8 * piece);
        top = block[66 + piece];
        signs.load(block + 2, 72 + 4 * piece);
        scales = block[106 + piece / 2];
    }
    DEVICE u32 entry(int i) const {
        return grid_entry<u32>(IQ3_S_GRID, byte_of(q[i / 4], i % 4) | (top >> i & 1) << 8);
    }
    DEVICE Runs decode(u32 piece) const {
        const float scale = half_to_float(d) * (2 * (scales >> 4 * (piece % 2) & 15) + 1);
        Runs runs = {{}, {scale, scale}, {}};
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_eight(runs, i, entry(2 * i), entry(2 * i + 1), signs[0] >> 8 * i);
        return runs;
    }
};
