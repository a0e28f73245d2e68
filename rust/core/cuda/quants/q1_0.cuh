// A half scale and 128 bits, lowest first, which stand for -1 and 1.
#pragma once
#include "quants/format.cuh"

struct Q1_0 : Format<128, 18> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    static constexpr bool SIGNED = true;
    u16 d, bits[2];
    DEVICE void load(const u8 *block, u32 piece) {
        d = read<u16>(block);
#pragma unroll
        for (int r = 0; r < 2; r++) bits[r] = read<u16>(block + 2 + 4 * piece + 2 * r);
    }
    DEVICE Runs decode(u32) const {
        const float scale = half_to_float(d);
        Runs runs = {{}, {scale, scale}, {}};
#pragma unroll
        for (int i = 0; i < 8; i++)
            runs.q[i / 4][i % 4] = ~0u - 254 * spread_bits(bits[i / 4] >> 4 * (i % 4));
        return runs;
    }
};
