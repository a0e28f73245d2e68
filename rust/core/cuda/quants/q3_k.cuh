// Third bits laid out as the fifth bits of Q5_K, bit pairs as in Q2_K, a 6-bit scale for each 16
// weights (8 bytes of nibbles, 4 of top pairs), and a half.
#pragma once
#include "quants/format.cuh"

struct Q3_K : Format<256, 110> {
    static constexpr u32 GAP = 2;
    static constexpr int ZERO = 4;
    Unaligned<4> third, q;
    Unaligned<3> scales;
    u16 d;
    DEVICE void load(const u8 *block, u32 piece) {
        third.load(block, 16 * (piece % 2));
        q.load(block, 32 + 32 * (piece / 4) + 16 * (piece % 2));
        scales.load(block, 96);
        d = read<u16>(block + 108);
    }
    DEVICE Runs decode(u32 piece) const {
        const u32 low = (piece & 2 ? scales[1] : scales[0]) >> (piece & 4);
        const u32 six = (low & 15 * EACH_BYTE) | (scales[2] >> (piece & 6) & 3 * EACH_BYTE) << 4;
        Runs runs = {};
#pragma unroll
        for (int r = 0; r < 2; r++) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                runs.q[r][i] = (q[i] >> 2 * ((piece & 2) + r) & 3 * EACH_BYTE) |
                               (third[i] >> ((piece & 6) + r) & EACH_BYTE) << 2;
            runs.scale[r] = half_to_float(d) * (int(byte_of(six, piece % 2 + 2 * r)) - 32);
        }
        return runs;
    }
};
