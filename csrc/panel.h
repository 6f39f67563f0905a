// The micro-kernel that matmuls and attention share. One operand is turned into a panel, with its rows across the
// lanes. The other is read where it lies, a word at a time, so weights need no packed copy.
// A word is one float32 or, where the processor multiplies such `pairs`, two neighbouring bfloat16 values.
#pragma once

#include "bfloat16.h"

#if defined(__GNUC__)
#define UNROLLED _Pragma("GCC unroll 16")
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NEVER_INLINE __attribute__((noinline))
#else
#define UNROLLED
#define ALWAYS_INLINE inline
#define NEVER_INLINE
#endif

// With AVX2 a step of the micro-kernel has 12 multiply-adds, too few to hide the loop's own instructions.
// AVX-512 has 24, and SSE would run out of registers.
#if defined(__GNUC__) && LANES == 8
#define UNROLLED_FOR_AVX2 _Pragma("GCC unroll 4")
#else
#define UNROLLED_FOR_AVX2
#endif

namespace {

// Any address will do, since nothing is read from it.
inline void prefetch(const void* address) {
#if defined(__GNUC__)
    __builtin_prefetch(address, 0, 2);
#endif
}

template <bool pairs>
inline Floats multiply_add(Floats total, Floats a, Floats b) {
#ifdef __AVX512BF16__
    if constexpr (pairs) return _mm512_dpbf16_ps(total, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
#endif
    return total + a * b;
}

// sums[r][v] += word_at(r, k) * panel[k][v], over k. The sums stay in registers.
template <bool pairs, int rows, int vectors, typename WordAt>
ALWAYS_INLINE void multiply(Floats (&sums)[rows][vectors], const Floats* panel, int64_t depth, WordAt word_at) {
    UNROLLED_FOR_AVX2 for (int64_t k = 0; k < depth; ++k, panel += vectors) {
        UNROLLED for (int r = 0; r < rows; ++r) {
            float word;
            memcpy(&word, word_at(r, k), sizeof word);
            UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add<pairs>(sums[r][v], splat(word), panel[v]);
        }
    }
}

#if LANES == 4
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#elif LANES == 8
#define FIRST_FOURS 0, 1, 2, 3, 8, 9, 10, 11
#define SECOND_FOURS 4, 5, 6, 7, 12, 13, 14, 15
#define LOW_HALVES 0, 8, 1, 9, 4, 12, 5, 13  // of each four
#define HIGH_HALVES 2, 10, 3, 11, 6, 14, 7, 15
#elif LANES == 16
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#endif
#ifdef __clang__
#define INTERLEAVE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define INTERLEAVE(a, b, lanes) __builtin_shuffle(a, b, Ints{lanes})
#endif

// Interleaving its two halves log2(size) times transposes a square.
template <int size>
ALWAYS_INLINE void transpose_by_interleaving(Floats* square) {
#if LANES > 1
    UNROLLED for (int done = 1; done < size; done *= 2) {
        Floats mixed[size];
        UNROLLED for (int i = 0; i < size / 2; ++i) {
            mixed[2 * i] = INTERLEAVE(square[i], square[size / 2 + i], LOW_HALVES);
            mixed[2 * i + 1] = INTERLEAVE(square[i], square[size / 2 + i], HIGH_HALVES);
        }
        UNROLLED for (int i = 0; i < size; ++i) square[i] = mixed[i];
    }
#endif
}

ALWAYS_INLINE void transpose(Floats (&square)[LANES]) {
#if LANES == 8
    // AVX2 interleaves only within four lanes. So two of the four quarters change places, and then each is transposed.
    UNROLLED for (int i = 0; i < 4; ++i) {
        const Floats upper = square[i], lower = square[4 + i];
        square[i] = INTERLEAVE(upper, lower, FIRST_FOURS);
        square[4 + i] = INTERLEAVE(upper, lower, SECOND_FOURS);
    }
    transpose_by_interleaving<4>(square);
    transpose_by_interleaving<4>(square + 4);
#else
    transpose_by_interleaving<LANES>(square);
#endif
}

// The words that hold so many values, and then zeros.
template <bool pairs, typename T>
inline Floats load_words(const T* from, int64_t values) {
    if constexpr (!pairs) return load(from, values);
    Floats x{};
    memcpy(&x, from, values * sizeof(T));
    return x;
}

// panel[word * pitch] gets that word of each of LANES rows.
template <bool pairs, typename T>
inline void to_panel(const T* const* rows, int64_t width, Floats* panel, int pitch) {
    constexpr int in_word = pairs ? 2 : 1, in_vector = in_word * LANES;
    Floats square[LANES];
    int64_t start = 0;
    for (; start + in_vector <= width; start += in_vector, panel += LANES * pitch) {
        Floats whole[LANES];
        UNROLLED for (int i = 0; i < LANES; ++i) whole[i] = load_words<pairs>(rows[i] + start, in_vector);
        transpose(whole);
        UNROLLED for (int i = 0; i < LANES; ++i) panel[i * pitch] = whole[i];
    }
    if (start == width) return;
    for (int i = 0; i < LANES; ++i) square[i] = load_words<pairs>(rows[i] + start, width - start);
    transpose(square);
    for (int i = 0; i * in_word < width - start; ++i) panel[i * pitch] = square[i];
}

// The way back. column_at(c) is one column of LANES rows; put(row, first column, count, values) takes the first `rows`.
template <typename ColumnAt, typename Put>
inline void from_panel(int64_t rows, int64_t width, ColumnAt column_at, Put put) {
    for (int64_t start = 0; start < width; start += LANES) {
        Floats square[LANES];
        if (rows >= LANES && start + LANES <= width) {
            UNROLLED for (int i = 0; i < LANES; ++i) square[i] = column_at(start + i);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; ++i) put(i, start, LANES, square[i]);
        } else {
            for (int i = 0; i < LANES; ++i) square[i] = column_at(least(start + i, width - 1));
            transpose(square);
            for (int i = 0; i < least(rows, LANES); ++i) put(i, start, least(width - start, LANES), square[i]);
        }
    }
}

}  // namespace
