// bfloat16 in memory, as float32 in the lanes.
#pragma once

#include "cpu_ops.h"
#include "vector.h"

namespace {

struct Bfloat16 {
    uint16_t bits;
};

#if LANES == 1
using Halves = uint16_t;
inline Bits zero_extended(Halves x) { return x; }
inline Halves truncated(Bits x) { return static_cast<Halves>(x); }
#else
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
#if LANES == 8 && defined(__AVX2__)  // GCC would convert each half by itself
inline Bits zero_extended(Halves x) { return bit_cast<Bits>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x))); }
#else
inline Bits zero_extended(Halves x) { return __builtin_convertvector(x, Bits); }
#endif
inline Halves truncated(Bits x) { return __builtin_convertvector(x, Halves); }
#endif

#ifdef __AVX512BF16__
constexpr bool has_bfloat16_dot = true;
inline Floats from_halves(Halves x) { return bit_cast<Floats>(bit_cast<Bits>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(x))) << 16); }
inline Halves to_halves(Floats x) { return bit_cast<Halves>(_mm512_cvtneps_pbh(x)); }
#else
constexpr bool has_bfloat16_dot = false;
inline Floats from_halves(Halves x) { return bit_cast<Floats>(zero_extended(x) << 16); }

// To the nearest, ties to even.
inline Halves to_halves(Floats x) {
    const Bits bits = bit_cast<Bits>(x), nearest = bits + 0x7fffu + (bits >> 16 & 1u);
    return truncated((x == x ? nearest : bits | 0x400000u) >> 16);
}
#endif

inline Floats load(const Bfloat16* from, int64_t count = LANES) {
    Halves x{};
    memcpy(&x, from, count * sizeof(Bfloat16));
    return from_halves(x);
}

inline void store(Bfloat16* to, Floats x, int64_t count = LANES) {
    const Halves halves = to_halves(x);
    memcpy(to, &halves, count * sizeof(Bfloat16));
}

template <typename T>
inline void to_float32(float* to, const T* from, int64_t size) {
    by_vectors(size, [&](int64_t i, int64_t count) { store(to + i, load(from + i, count), count); });
}

inline float as_float(float x) { return x; }
inline float as_float(Bfloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

// As it would be after being stored as a T.
template <typename T>
inline Floats rounded(Floats x) {
    return sizeof(T) == sizeof(float) ? x : from_halves(to_halves(x));
}

// Calls work with a value of the type that float32 or bfloat16 is stored as.
template <typename Work>
inline void with_type(Dtype dtype, Work work) {
    dtype == Dtype::bfloat16 ? work(Bfloat16{}) : work(float{});
}

}  // namespace
