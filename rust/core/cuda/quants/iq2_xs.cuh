// A half, a 9-bit grid index and 7 signs for each 8 weights, and a 4-bit scale for each 16.
#pragma once
#include "quants/format.cuh"
#include "grids/IQ2_XS.cuh"

struct IQ2_XS : Format<256, 74> {
    static constexpr bool SIGNED = true;
    u16 d;
    Unaligned<2> q;
    u32 scales;
    DEVICE void load(const u8 *block, u32 piece) {
        d = read<u16>(block);
        q.load(block + 2, 8 * piece);
        scales = block[66 + piece];
    }
    DEVICE Runs decode(u32) const {
        const float unit = half_to_float(d) * 0.125f;
        Runs runs = {{}, {unit * (2 * (scales & 15) + 1), unit * (2 * (scales >> 4) + 1)}, {}};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 code = q[i / 2] >> 16 * (i % 2);
            const uint2 entry = grid_entry<uint2>(IQ2_XS_GRID, code & 511);
            set_eight(runs, i, entry.x, entry.y, even_signs(code >> 9));
        }
        return runs;
    }
};
