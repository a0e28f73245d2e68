// A half scale, a half offset, 32 fifth bits and 32 nibbles.
#pragma once
#include "quants/format.cuh"

struct Q5_1 : Format<32, 24> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    static constexpr bool HAS_OFFSET = true;
    uint2 words[3];
    DEVICE void load(const u8 *block, u32) {
#pragma unroll
        for (int i = 0; i < 3; i++) words[i] = read<uint2>(block + 8 * i);
    }
    DEVICE Runs decode(u32) const {
        const u32 head = words[0].x, q[4] = {words[1].x, words[1].y, words[2].x, words[2].y};
        return with_fifth_bits(split_nibbles(q, low_half(head), high_half(head)), words[0].y);
    }
};
