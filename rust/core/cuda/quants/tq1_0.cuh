// Each byte is a fraction whose digits in base 3 count from -1. The five digits of 32 bytes give
// the first 160 weights, those of 16 bytes the next 80, and four digits of 4 bytes the last 16.
// A half scale follows.
#pragma once
#include "quants/format.cuh"

struct TQ1_0 : Format<256, 54> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    static constexpr int ZERO = 1;
    Unaligned<4> q[2];
    u16 d;
    DEVICE void load(const u8 *block, u32 piece) {
        q[0].load(block, piece < 5 ? 0 : 32);
        q[1].load(block, piece < 5 ? 16 : piece < 7 ? 32 : 48);
        d = read<u16>(block + 52);
    }
    // A product with a power of 3 brings a digit to the front, and one with 3 carries it out.
    static DEVICE u32 digits(u32 bytes, u32 digit) {
        const u32 power = __byte_perm(0x1b090301, 81, 0x5550 + digit);
        const u32 even = ((bytes & 0x00ff00ff) * power & 0x00ff00ff) * 3;
        const u32 odd = (__byte_perm(bytes, 0, 0x4341) * power & 0x00ff00ff) * 3;
        return __byte_perm(even, odd, 0x7351);
    }
    DEVICE Runs decode(u32 piece) const {
        const float scale = half_to_float(d);
        Runs runs = {{}, {scale, scale}, {}};
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const u32 digit = piece < 5 ? piece : 2 * piece + r - 10;
            const bool last = r == 1 && piece == 7;
#pragma unroll
            for (int i = 0; i < 4; i++)
                runs.q[r][i] = digits(last ? q[r][0] : q[r][i], last ? i : digit);
        }
        return runs;
    }
};
