// Bit pairs laid out as in Q2_K, which count from -1, and a half scale.
#pragma once
#include "quants/format.cuh"

struct TQ2_0 : Format<256, 66> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    static constexpr u32 GAP = 2;
    static constexpr int ZERO = 1;
    Unaligned<4> q;
    u16 d;
    DEVICE void load(const u8 *block, u32 piece) {
        q.load(block, 32 * (piece / 4) + 16 * (piece % 2));
        d = read<u16>(block + 64);
    }
    DEVICE Runs decode(u32 piece) const {
        const float scale = half_to_float(d);
        Runs runs = {{}, {scale, scale}, {}};
#pragma unroll
        for (int i = 0; i < 8; i++)
            runs.q[i / 4][i % 4] = q[i % 4] >> 2 * ((piece & 2) + i / 4) & 3 * EACH_BYTE;
        return runs;
    }
};
