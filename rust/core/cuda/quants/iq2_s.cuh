// A half; for each 8 weights the low byte of a grid index, a byte of signs and the top two bits of
// the index, in three arrays; and a 4-bit scale for each 16.
#pragma once
#include "quants/format.cuh"
#include "grids/IQ2_S.cuh"

struct IQ2_S : Format<256, 82> {
    static constexpr bool SIGNED = true;
    u16 d;
    Unaligned<1> q, signs;
    u32 top, scales;
    DEVICE void load(const u8 *block, u32 piece) {
        d = read<u16>(block);
        q.load(block + 2, 4 * piece);
        signs.load(block + 2, 32 + 4 * piece);
        top = block[66 + piece];
        scales = block[74 + piece];
    }
    DEVICE Runs decode(u32) const {
        const float unit = half_to_float(d) * 0.125f;
        Runs runs = {{}, {unit * (2 * (scales & 15) + 1), unit * (2 * (scales >> 4) + 1)}, {}};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 index = byte_of(q[0], i) | (top >> 2 * i & 3) << 8;
            const uint2 entry = grid_entry<uint2>(IQ2_S_GRID, index);
            set_eight(runs, i, entry.x, entry.y, signs[0] >> 8 * i);
        }
        return runs;
    }
};
