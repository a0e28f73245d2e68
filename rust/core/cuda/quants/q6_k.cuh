// Nibbles, top bit pairs, a signed byte scale for each 16 weights, and a half. Each 128 weights
// have 64 bytes of nibbles (low ones first) and 32 bytes of pairs (lowest first).
#pragma once
#include "quants/format.cuh"

struct Q6_K : Format<256, 210> {
    static constexpr u32 GAP = 4;
    static constexpr int ZERO = 32;
    Unaligned<4> q, top;
    int scales[2];
    u16 d;
    DEVICE void load(const u8 *block, u32 piece) {
        q.load(block, 16 * piece);
        top.load(block, 128 + 32 * (piece / 4) + 16 * (piece % 2));
        scales[0] = read<i8>(block + 192 + first_run<Q6_K>(piece));
        scales[1] = read<i8>(block + 196 + first_run<Q6_K>(piece));
        d = read<u16>(block + 208);
    }
    DEVICE Runs decode(u32 piece) const {
        Runs runs = split_nibbles(q, 0);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 bits = top[i] >> (piece & 2);
            runs.q[0][i] |= bits << 4 & 48 * EACH_BYTE;
            runs.q[1][i] |= bits & 48 * EACH_BYTE;
        }
        runs.scale[0] = half_to_float(d) * scales[0];
        runs.scale[1] = half_to_float(d) * scales[1];
        return runs;
    }
};
