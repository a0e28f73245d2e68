// F32, F16 and BF16. Their piece is eight weights, given as floats or as halves.
#pragma once
#include "quants/format.cuh"

template <class Eight> DEVICE uint4 eight_halves(const Eight &x, float times) {
    const auto two = [&](int i) { return pack_half2(x[i] * times, x[i + 1] * times); };
    return make_uint4(two(0), two(2), two(4), two(6));
}

template <int BYTES_EACH> struct FloatFormat : Format<8, 8 * BYTES_EACH> {
    static constexpr bool FLOAT = true;
    // Four neighbouring threads of a tensor-core product then read consecutive bytes.
    static constexpr u32 GAP = 4;
};

struct F32 : FloatFormat<4> {
    Aligned words[2];
    DEVICE void load(const u8 *block, u32 = 0) {
        words[0].load(block);
        words[1].load(block + 16);
    }
    DEVICE float operator[](int i) const { return __uint_as_float(words[i / 4][i % 4]); }
    DEVICE uint4 halves(float times) const { return eight_halves(*this, times); }
};

struct F16 : FloatFormat<2> {
    Aligned words;
    DEVICE void load(const u8 *block, u32 = 0) { words.load(block); }
    DEVICE float operator[](int i) const {
        return i % 2 ? high_half(words[i / 2]) : low_half(words[i / 2]);
    }
    DEVICE uint4 halves(float times) const {
        if (times == 1.f) return words.v;
        const auto two = [&](int i) { return half2_fma(words[i], pack_half2(times, times), 0); };
        return make_uint4(two(0), two(1), two(2), two(3));
    }
};

struct BF16 : FloatFormat<2> {
    Aligned words;
    DEVICE void load(const u8 *block, u32 = 0) { words.load(block); }
    DEVICE float operator[](int i) const {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
    DEVICE uint4 halves(float times) const { return eight_halves(*this, times); }
};
