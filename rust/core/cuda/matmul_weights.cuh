// Turns one weight row into tensor-core fragments, with no trip through shared memory.
//
// A product advances 128 columns a *step*: 16 *chunks* of eight. An mma instruction spreads its 16
// columns over four lanes, and does not care which columns they are so long as both operands agree.
// So each of the four decodes a whole piece, and reads the inputs of that piece's four chunks.
#pragma once
#include "quants/all.cuh"

constexpr u32 STEP_COLUMNS = 128, STEP_CHUNKS = 16;

// Where in a step this lane's chunk `i` is.
template <class Q> DEVICE u32 chunk_of(int i) {
    return 2 * (first_run<Q>(threadIdx.x % 4) + i / 2 * Q::GAP) + i % 2;
}

// Past the end of a row these repeat its last weights, which then meet inputs of zero.
template <class Q, bool FLOAT = Q::FLOAT> struct Fragments {
    const u8 *row;
    Q piece;
    u32 q[2][4], scale[2], offset[2];

    static DEVICE u32 index(u32 step, u32 columns) {
        const u32 piece = 4 * step + threadIdx.x % 4;
        return Q::WEIGHTS < STEP_COLUMNS ? min(piece, columns / 32 - 1) : piece;
    }

    DEVICE void load(u32 step, u32 columns) {
        const u32 at = index(step, columns);
        piece.load(row + at / Q::PIECES * Q::BYTES, at % Q::PIECES);
    }

    // Chunk `i` of `step`, taken in order. The loads of step `next` start with chunk RELOAD: a
    // later one needs fewer registers, and hides less latency.
    template <int RELOAD> DEVICE uint4 take(int i, u32 step, u32 next, u32 columns) {
        if (i == 0) {
            const Runs runs = piece.decode(index(step, columns) % Q::PIECES);
#pragma unroll
            for (int r = 0; r < 2; r++) {
#pragma unroll
                for (int j = 0; j < 4; j++) q[r][j] = runs.q[r][j] ^ (Q::SIGNED ? 0x80808080 : 0);
                scale[r] = pack_half2(runs.scale[r], runs.scale[r]);
                offset[r] = Q::HAS_OFFSET ? pack_half2(runs.offset[r], runs.offset[r]) : 0;
            }
        }
        // The half with the bits 0x6400 + n is 1024 + n.
        constexpr u32 ZEROS = (0x6400 + (Q::SIGNED ? 128 : Q::ZERO)) * 0x10001;
        const auto two = [&](int j) {
            const u32 raised = __byte_perm(q[i / 2][i % 2 * 2 + j / 2], 0x64, j % 2 ? 0x4342 : 0x4140);
            return half2_fma(half2_sub(raised, ZEROS), scale[i / 2], offset[i / 2]);
        };
        const uint4 halves = make_uint4(two(0), two(1), two(2), two(3));
        if (i == RELOAD) load(next, columns);
        return halves;
    }
};

template <class Q> struct Fragments<Q, true> {
    const u8 *row;
    Q chunks[4];

    DEVICE void load_chunk(int i, u32 step, u32 columns) {
        chunks[i].load(row + min(STEP_CHUNKS * step + chunk_of<Q>(i), columns / 8 - 1) * Q::BYTES);
    }

    DEVICE void load(u32 step, u32 columns) {
#pragma unroll
        for (int i = 0; i < 4; i++) load_chunk(i, step, columns);
    }

    template <int> DEVICE uint4 take(int i, u32, u32 next, u32 columns) {
        const uint4 halves = chunks[i].halves();
        load_chunk(i, next, columns);
        return halves;
    }
};
