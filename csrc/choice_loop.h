// The choice head: gather the choices' weight rows, project, transform, softmax.
#pragma once

#include "bfloat16.h"

namespace {

// Branch-free, so that it vectorises, and with no subnormal float32 on the way.
inline float from_float16(uint16_t bits) {
    const uint32_t magnitude = uint32_t{bits & 0x7fffu} << 13, exponent = bits & 0x7c00u;
    const uint32_t special = 0u - (exponent == 0x7c00u), tiny = 0u - (exponent == 0u);
    const uint32_t normal = magnitude + (112u << 23) + (special & (112u << 23));
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude + (113u << 23)) - 0x1p-14f);
    return bit_cast<float>((tiny & subnormal) | (~tiny & normal) | uint32_t{bits & 0x8000u} << 16);
}

template <typename Stored, typename Upcast>
inline const float* upcast_row(const Matrix& matrix, int64_t row, int64_t size, float* scratch, Upcast upcast) {
    const Stored* from = static_cast<const Stored*>(matrix.data) + row * matrix.row_stride;
    if (matrix.column_stride == 1)
        for (int64_t i = 0; i < size; ++i) scratch[i] = upcast(from[i]);
    else
        for (int64_t i = 0; i < size; ++i) scratch[i] = upcast(from[i * matrix.column_stride]);
    return scratch;
}

// The row as contiguous float32: where it lies if it can be, else in `scratch`.
inline const float* float_row(const Matrix& matrix, int64_t row, int64_t size, float* scratch) {
    if (matrix.dtype == Dtype::bfloat16)
        return upcast_row<Bfloat16>(matrix, row, size, scratch, [](Bfloat16 x) { return as_float(x); });
    if (matrix.dtype == Dtype::float16)
        return upcast_row<uint16_t>(matrix, row, size, scratch, [](uint16_t x) { return from_float16(x); });
    if (matrix.column_stride == 1) return static_cast<const float*>(matrix.data) + row * matrix.row_stride;
    return upcast_row<float>(matrix, row, size, scratch, [](float x) { return x; });
}

inline void choose(const ChoiceHead& head, int64_t first, int64_t last, float* scratch) {
    constexpr int together = 4;  // choices that share each load of the hidden state
    const float* weights[max_choices + together];
    float biases[max_choices], logits[max_choices + together];
    int slots[max_choices], present = 0;
    for (int64_t row = first; row < last; ++row) {
        if (row == first || !head.shared) {
            const int64_t* ids = head.ids + (head.shared ? 0 : row * head.choices);
            present = 0;
            for (int c = 0; c < head.choices; ++c) {
                if (ids[c] < 0) continue;
                float bias;
                weights[present] = float_row(head.weight, ids[c], head.hidden_size, scratch + (1 + c) * head.hidden_size);
                biases[present] = head.bias.data ? *float_row(head.bias, ids[c], 1, &bias) : 0.0f;
                slots[present++] = c;
            }
            for (int c = present; present && c < present + together; ++c) weights[c] = weights[0];
        }
        const float* hidden = float_row(head.hidden, row, head.hidden_size, scratch);
        for (int c = 0; c < present; c += together) {
            Floats sums[together] = {};
            by_vectors(head.hidden_size, [&](int64_t i, int64_t count) {
                const Floats x = load(hidden + i, count);
                for (int k = 0; k < together; ++k) sums[k] += x * load(weights[c + k] + i, count);
            });
            for (int k = 0; k < together; ++k) logits[c + k] = sum(sums[k]);
        }
        float top = -INFINITY, total = 0;
        for (int c = 0; c < present; ++c) {
            logits[c] = (logits[c] + biases[c]) * head.scale;
            if (head.softcap > 0) logits[c] = head.softcap * tanhf(logits[c] / head.softcap);
            if (logits[c] > top) top = logits[c];
        }
        for (int c = 0; c < present; ++c) total += logits[c] = expf(logits[c] - top);
        float* probs = head.probs + row * head.choices;
        for (int c = 0; c < head.choices; ++c) probs[c] = 0;
        for (int c = 0; c < present; ++c) probs[slots[c]] = logits[c] / total;
    }
}

}  // namespace
