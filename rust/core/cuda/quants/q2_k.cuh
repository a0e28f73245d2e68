// A 4-bit scale and minimum for each 16 weights, bit pairs, and two halves. Each 128 weights have
// 32 bytes of pairs, lowest first.
#pragma once
#include "quants/format.cuh"

struct Q2_K : Format<256, 84> {
    static constexpr u32 GAP = 2;
    static constexpr bool HAS_OFFSET = true;
    u32 scales, q[4], tail;
    DEVICE void load(const u8 *block, u32 piece) {
        scales = read<u32>(block + 4 * (piece / 2));
#pragma unroll
        for (int i = 0; i < 4; i++)
            q[i] = read<u32>(block + 16 + 32 * (piece / 4) + 16 * (piece % 2) + 4 * i);
        tail = read<u32>(block + 80);
    }
    DEVICE Runs decode(u32 piece) const {
        Runs runs;
#pragma unroll
        for (int r = 0; r < 2; r++) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                runs.q[r][i] = q[i] >> 2 * ((piece & 2) + r) & 3 * EACH_BYTE;
            const u32 both = byte_of(scales, piece % 2 + 2 * r);
            runs.scale[r] = low_half(tail) * (both & 15);
            runs.offset[r] = -high_half(tail) * (both >> 4);
        }
        return runs;
    }
};
