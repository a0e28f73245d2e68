// A half scale and 32 signed bytes.
#pragma once
#include "quants/format.cuh"

struct Q8_0 : Format<32, 34> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    static constexpr bool SIGNED = true;
    u16 d;
    Unaligned<8> q;
    DEVICE void load(const u8 *block, u32) {
        d = read<u16>(block);
        q.load(block + 2);
    }
    DEVICE Runs decode(u32) const {
        const float scale = half_to_float(d);
        return {{{q[0], q[1], q[2], q[3]}, {q[4], q[5], q[6], q[7]}}, {scale, scale}, {}};
    }
};
