// An exponent byte and 32 four-bit floats.
#pragma once
#include "quants/format.cuh"

// Twice 0, 0.5, 1, 1.5, 2, 3, 4 and 6, which makes them whole, and then their negatives.
DEVICE uint4 doubled_fp4_levels() {
    return make_uint4(0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc);
}

struct MXFP4 : Format<32, 17> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    static constexpr bool SIGNED = true;
    u32 exponent;
    Unaligned<4> q;
    DEVICE void load(const u8 *block, u32) {
        exponent = *block;
        q.load(block + 1);
    }
    DEVICE Runs decode(u32) const {
        // The levels are doubled, so the scale is 2 ^ (exponent - 128).
        const u32 scale = exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23;
        return look_up_nibbles(q, doubled_fp4_levels(), __uint_as_float(scale));
    }
};
