// The grid of IQ1_S. For each 8 weights the low byte of an index, then a nibble with its top bits
// and the sign of the eighth. Four 16-bit words each end with a nibble of the half scale, after
// four 3-bit scales.
#pragma once
#include "quants/iq1_s.cuh"

struct IQ1_M : TernaryFormat<56> {
    u32 q, top;
    uint2 tail;
    DEVICE void load(const u8 *block, u32 piece) {
        q = read<u32>(block + 4 * piece);
        top = read<u16>(block + 32 + 2 * piece);
        tail = read<uint2>(block + 48);
    }
    DEVICE Runs decode(u32 piece) const {
        const u32 d = (tail.x >> 12 & 0xf) | (tail.x >> 24 & 0xf0) | (tail.y >> 4 & 0xf00) |
                      (tail.y >> 16 & 0xf000);
        const u32 scales = (piece < 4 ? tail.x : tail.y) >> (8 * (piece & 2) + 6 * (piece % 2));
        const float unit = low_half(d) * 0.125f;
        Runs runs = {{}, {unit * (2 * (scales & 7) + 1), unit * (2 * (scales >> 3 & 7) + 1)}, {}};
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_ternary(runs, i, byte_of(q, i) | (top >> 4 * i & 7) << 8, top >> 4 * i & 8);
        return runs;
    }
};
