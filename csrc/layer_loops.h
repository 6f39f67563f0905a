// What lies between a Llama-shaped layer's matmuls, each in one pass over its rows.
// In bfloat16 they round where the models do.
#pragma once

#include "bfloat16.h"

namespace {

template <typename T>
inline float sum_of_squares(const T* values, int64_t size) {
    Floats squares{};
    by_vectors(size, [&](int64_t i, int64_t count) {
        const Floats x = load(values + i, count);
        squares += x * x;
    });
    return sum(squares);
}

inline void normalise(const RmsNorm& given, int64_t first, int64_t last) {
    const RmsNorm norm = given;  // a copy, which the compiler knows that no store changes
    with_type(norm.dtype, [&](auto stored) {
        using T = decltype(stored);
        const T *weight = static_cast<const T*>(norm.weight), *residual = static_cast<const T*>(norm.residual);
        for (int64_t start = first * norm.hidden_size; start < last * norm.hidden_size; start += norm.hidden_size) {
            const T* input = static_cast<const T*>(norm.input) + start;
            const float factor = 1 / sqrtf(sum_of_squares(input, norm.hidden_size) / norm.hidden_size + norm.eps);
            by_vectors(norm.hidden_size, [&](int64_t i, int64_t count) {
                const Floats unit = load(input + i, count) * factor;
                Floats y = (norm.offset == 0 ? rounded<T>(unit) : unit) * (load(weight + i, count) + norm.offset);
                if (residual) y = rounded<T>(y) + load(residual + start + i, count);
                store(static_cast<T*>(norm.output) + start + i, y, count);
            });
        }
    });
}

inline void rotate(const Rotary& rotary, int64_t first, int64_t last) {
    with_type(rotary.dtype, [&](auto stored) {
        using T = decltype(stored);
        const int64_t half = rotary.rotated / 2, heads = rotary.heads, stride = rotary.states.head_stride;
        for (int64_t token = first; token < last; ++token) {
            const T *cos = static_cast<const T*>(rotary.cos) + token * 2 * half, *sin = static_cast<const T*>(rotary.sin) + token * 2 * half;
            T* states = static_cast<T*>(rotary.states.data) + token * rotary.states.token_stride;
            by_vectors(half, [&](int64_t i, int64_t count) {
                const int64_t j = half + i;
                const Floats low_cos = load(cos + i, count), low_sin = load(sin + i, count);
                const Floats high_cos = load(cos + j, count), high_sin = load(sin + j, count);
                for (int64_t head = 0; head < heads; ++head) {
                    T* x = states + head * stride;
                    const Floats low = load(x + i, count), high = load(x + j, count);
                    store(x + i, rounded<T>(low * low_cos) - rounded<T>(high * low_sin), count);
                    store(x + j, rounded<T>(high * high_cos) + rounded<T>(low * high_sin), count);
                }
            });
        }
    });
}

inline void activate(const GatedActivation& activation, int64_t first, int64_t last) {
    with_type(activation.dtype, [&](auto stored) {
        using T = decltype(stored);
        T* gate = static_cast<T*>(activation.gate) + first * activation.columns;
        const T* up = static_cast<const T*>(activation.up) + first * activation.columns;
        by_vectors((last - first) * activation.columns, [&, gelu = activation.gelu](int64_t i, int64_t count) {
            store(gate + i, rounded<T>(activated(load(gate + i, count), gelu)) * load(up + i, count), count);
        });
    });
}

}  // namespace
