// A half, the low byte of a grid index for each 8 weights, then 16 bits for each 32: the top three
// bits of four indices, a 3-bit scale, and whether an eighth is added to the grid or taken off.
#pragma once
#include "quants/format.cuh"
#include "grids/IQ1_S.cuh"

// Counted in eighths, -1, 0 and 1 plus or minus an eighth are whole numbers from -9 up.
template <int BLOCK_BYTES> struct TernaryFormat : Format<256, BLOCK_BYTES> {
    static constexpr int ZERO = 9;
    static DEVICE void set_ternary(Runs &runs, int eighth, u32 index, bool minus) {
        const uint2 entry = grid_entry<uint2>(IQ1_S_GRID, index);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const u32 levels =
                (((i ? entry.y : entry.x) & 3 * EACH_BYTE) + EACH_BYTE) & 3 * EACH_BYTE;
            runs.q[eighth / 2][eighth % 2 * 2 + i] = 8 * levels + (minus ? 0 : 2 * EACH_BYTE);
        }
    }
};

struct IQ1_S : TernaryFormat<50> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    u16 d;
    Unaligned<1> q;
    u32 top;
    DEVICE void load(const u8 *block, u32 piece) {
        d = read<u16>(block);
        q.load(block + 2, 4 * piece);
        top = read<u16>(block + 34 + 2 * piece);
    }
    DEVICE Runs decode(u32) const {
        const float scale = half_to_float(d) * 0.125f * (2 * (top >> 12 & 7) + 1);
        Runs runs = {{}, {scale, scale}, {}};
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_ternary(runs, i, byte_of(q[0], i) | (top >> 3 * i & 7) << 8, top >> 15);
        return runs;
    }
};
