// A half, a 6-bit scale for each 32 weights (top pairs, then nibbles), and the nibbles of IQ4_NL.
#pragma once
#include "quants/iq4_nl.cuh"

struct IQ4_XS : Format<256, 136> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    static constexpr bool SIGNED = true;
    uint2 head, low, high;
    DEVICE void load(const u8 *block, u32 piece) {
        head = read<uint2>(block);
        low = read<uint2>(block + 8 + 16 * piece);
        high = read<uint2>(block + 16 + 16 * piece);
    }
    DEVICE Runs decode(u32 piece) const {
        const int six = (head.y >> 4 * piece & 15) | (head.x >> (16 + 2 * piece) & 3) << 4;
        const u32 q[4] = {low.x, low.y, high.x, high.y};
        return look_up_nibbles(q, uneven_levels(), low_half(head.x) * (six - 32));
    }
};
