// LANES floats at a time, in the compiler's own vector types.
// Everything has internal linkage: an inline function shared between instruction sets would let the
// linker hand AVX-512 code to a processor without it. That is also why no C++ library template is used.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace {

#if LANES == 1
using Floats = float;
using Ints = int32_t;
using Bits = uint32_t;
#else
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
#endif

template <typename To, typename From>
inline To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline Floats splat(float x) { return x - Floats{}; }

inline Floats load(const float* from, int64_t count = LANES) {
    Floats x{};
    memcpy(&x, from, count * sizeof(float));
    return x;
}

inline void store(float* to, Floats x, int64_t count = LANES) { memcpy(to, &x, count * sizeof(float)); }

inline float sum(Floats x) {
    float lanes[LANES];
    store(lanes, x);
    for (int half = LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; ++i) lanes[i] += lanes[half + i];
    return lanes[0];
}

// Calls step(start, count) over [0, size): whole vectors, then the rest.
template <typename Step>
inline void by_vectors(int64_t size, Step step) {
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) step(i, LANES);
    if (i < size) step(i, size - i);
}

constexpr float log2_e = 1.44269504f;
constexpr float rounder = 12582912.0f + 127;  // 1.5 * 2^23 rounds to an integer; 127 is the exponent's bias

// 2^x for x <= 0, by minimax fits: within 1e-7, or 1e-4 if it is `rough`, for values that go on in bfloat16.
// NaN stays NaN. Below -86 it gives exactly 0, which keeps slow subnormal numbers out of the matmuls that follow.
template <bool rough>
inline Floats exp2_negative(Floats x) {
    const Floats shifted = x + rounder, whole = shifted - rounder, r = x - whole;
    const Floats slope =
        rough ? (r * 0.0550089297f + 0.242210972f) * r + 0.693282929f
              : (((r * 0.00132647271f + 0.00967151286f) * r + 0.0555073375f) * r + 0.240222421f) * r + 0.693146978f;
#ifdef __AVX512F__
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-86), _CMP_NLT_UQ), slope * r + 1.0f, whole);
#else
    return x < -86.0f ? Floats{} : (slope * r + 1.0f) * bit_cast<Floats>(bit_cast<Bits>(shifted) << 23);
#endif
}

inline Floats sigmoid(Floats x) {
    const Floats e = exp2_negative<false>(bit_cast<Floats>(bit_cast<Bits>(x * log2_e) | 0x80000000u));
    return (x < 0.0f ? e : splat(1)) / (e + 1.0f);
}

// SiLU, or GELU in its tanh form, whose (1 + tanh(u)) / 2 is sigmoid(2u).
inline Floats activated(Floats x, bool gelu) {
    return x * sigmoid(gelu ? (x + x * x * x * 0.044715f) * 1.5957691216f : x);
}

// Near 0 the sigmoid's form cancels, and a soft cap multiplies that error by the cap.
inline Floats tanh_of(Floats x) {
    const Floats square = x * x;
    const Floats series = x + x * square * (((square * (62.0f / 2835) - 17.0f / 315) * square + 2.0f / 15) * square - 1.0f / 3);
    return square < 0.0625f ? series : sigmoid(x * 2.0f) * 2.0f - 1.0f;
}

}  // namespace
