// What lies between a Llama-shaped layer's matrix products, each in one pass over its rows.
#pragma once

#include "cpu_ops.h"
#include "vector.h"

namespace {

inline void normalise(const RmsNorm& norm, int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
        const int64_t start = row * norm.width;
        Floats squares{};
        by_vectors(norm.width, [&](int64_t i, int64_t count) {
            const Floats x = load(norm.input + start + i, count);
            squares += x * x;
        });
        const float factor = 1 / sqrtf(sum(squares) / norm.width + norm.eps);
        by_vectors(norm.width, [&](int64_t i, int64_t count) {
            Floats y = load(norm.input + start + i, count) * factor * (load(norm.weight + i, count) + norm.offset);
            if (norm.residual) y += load(norm.residual + start + i, count);
            store(norm.output + start + i, y, count);
        });
    }
}

inline void rotate(const Rotary& rotary, int64_t first, int64_t last) {
    const int64_t half = rotary.rotated / 2;
    for (int64_t token = first; token < last; ++token) {
        const float *cos = rotary.cos + token * rotary.rotated, *sin = rotary.sin + token * rotary.rotated;
        for (int64_t head = 0; head < rotary.heads; ++head) {
            float* x = rotary.states.data + token * rotary.states.token_stride + head * rotary.states.head_stride;
            by_vectors(half, [&](int64_t i, int64_t count) {
                const int64_t j = half + i;
                const Floats low = load(x + i, count), high = load(x + j, count);
                store(x + i, low * load(cos + i, count) - high * load(sin + i, count), count);
                store(x + j, high * load(cos + j, count) + low * load(sin + j, count), count);
            });
        }
    }
}

inline void activate(const GatedActivation& activation, int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
        float* gate = activation.gate + row * activation.width;
        const float* up = activation.up + row * activation.width;
        by_vectors(activation.width, [&](int64_t i, int64_t count) {
            const Floats x = load(gate + i, count);
            // GELU's (1 + tanh(u)) / 2 is sigmoid(2u).
            const Floats inner = activation.gelu ? (x + x * x * x * 0.044715f) * 1.5957691216f : x;
            store(gate + i, x * sigmoid(inner) * load(up + i, count), count);
        });
    }
}

}  // namespace
