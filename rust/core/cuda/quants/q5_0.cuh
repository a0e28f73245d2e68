// A half scale, 32 fifth bits and 32 nibbles.
#pragma once
#include "quants/format.cuh"

struct Q5_0 : Format<32, 22> {
    static constexpr u32 SCALE_WEIGHTS = 32;
    static constexpr int ZERO = 16;
    u16 d;
    Unaligned<5> rest;
    DEVICE void load(const u8 *block, u32) {
        d = read<u16>(block);
        rest.load(block + 2);
    }
    DEVICE Runs decode(u32) const {
        const u32 q[4] = {rest[1], rest[2], rest[3], rest[4]};
        return with_fifth_bits(split_nibbles(q, half_to_float(d)), rest[0]);
    }
};
