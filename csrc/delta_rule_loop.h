// The gated delta rule over a pack, for one head: a short causal convolution, then a token at a time in float32.
// A head's state is its matrix [key_size, value_size], then the convolution's last inputs, oldest first.
#pragma once

#include "layer_loops.h"
#include "panel.h"

namespace {

// For `vectors` of columns: state = decay * state + key (x) beta * (value - key . decay * state); value = query . state
template <int vectors>
inline void update_columns(float* state, int64_t key_size, int64_t pitch, int64_t count, const float* query,
                           const float* key, float* value, float decay, float beta) {
    Floats change[vectors] = {}, output[vectors] = {};
    for (int64_t i = 0; i < key_size; ++i) {
        UNROLLED for (int v = 0; v < vectors; ++v) change[v] += load(state + i * pitch + v * LANES, count) * key[i];
    }
    UNROLLED for (int v = 0; v < vectors; ++v) change[v] = (load(value + v * LANES, count) - change[v] * decay) * beta;
    for (int64_t i = 0; i < key_size; ++i) {
        const float key_i = key[i], query_i = query[i];
        UNROLLED for (int v = 0; v < vectors; ++v) {
            const Floats cell = load(state + i * pitch + v * LANES, count) * decay + change[v] * key_i;
            store(state + i * pitch + v * LANES, cell, count);
            output[v] += cell * query_i;
        }
    }
    UNROLLED for (int v = 0; v < vectors; ++v) store(value + v * LANES, output[v], count);
}

inline void scale_to(float length, float* values, int64_t size) {
    const float factor = length / sqrtf(sum_of_squares(values, size) + 1e-6f);
    by_vectors(size, [&](int64_t i, int64_t count) { store(values + i, load(values + i, count) * factor, count); });
}

template <typename T>
void recur_as(const DeltaRule r, int64_t head, float* scratch) {
    const int64_t key_width = r.key_heads * r.key_size, key_start = head / (r.heads / r.key_heads) * r.key_size;
    const int64_t channels = 2 * key_width + r.heads * r.value_size, head_channels = 2 * r.key_size + r.value_size;
    const int64_t starts[] = {key_start, key_width + key_start, 2 * key_width + head * r.value_size};
    const int64_t state_size = r.key_size * r.value_size + (r.taps - 1) * head_channels;
    float *state = r.states + head * state_size, *history = state + r.key_size * r.value_size;
    float *query = scratch, *key = query + r.key_size, *value = key + r.key_size;

    for (int64_t token = 0; token < r.tokens; ++token) {
        if (r.loads[token]) memcpy(state, state + r.loads[token] * r.heads * state_size, state_size * sizeof(float));
        for (int part = 0; part < 3; ++part) {
            const T* input = static_cast<const T*>(r.input) + token * channels + starts[part];
            by_vectors(part < 2 ? r.key_size : r.value_size, [&](int64_t i, int64_t count) {
                const int64_t channel = part * r.key_size + i;
                Floats later = load(input + i, count), total{};
                prefetch(input + channels + i);
                for (int64_t tap = r.taps - 1;; --tap) {
                    total += later * load(r.filter + tap * channels + starts[part] + i, count);
                    if (tap == 0) break;
                    const Floats earlier = load(history + (tap - 1) * head_channels + channel, count);
                    store(history + (tap - 1) * head_channels + channel, later, count);
                    later = earlier;
                }
                store(scratch + channel, activated(total, false), count);
            });
        }
        scale_to(1 / sqrtf(r.key_size), query, r.key_size);
        scale_to(1, key, r.key_size);

        const int64_t cell = token * r.heads + head;
        const float decay = r.log_decay[cell] < -60 ? 0 : expf(r.log_decay[cell]), beta = r.beta[cell];
        constexpr int wide = LANES == 16 ? 8 : 4;
        int64_t c = 0;
        for (; c + wide * LANES <= r.value_size; c += wide * LANES)
            update_columns<wide>(state + c, r.key_size, r.value_size, LANES, query, key, value + c, decay, beta);
        by_vectors(r.value_size - c, [&](int64_t i, int64_t count) {
            update_columns<1>(state + c + i, r.key_size, r.value_size, count, query, key, value + c + i, decay, beta);
        });
        T* output = static_cast<T*>(r.output) + cell * r.value_size;
        by_vectors(r.value_size, [&](int64_t i, int64_t count) { store(output + i, load(value + i, count), count); });
        if (r.stores[token]) memcpy(state + r.stores[token] * r.heads * state_size, state, state_size * sizeof(float));
    }
}

inline void recur(const DeltaRule& rule, int64_t head, float* scratch) {
    with_type(rule.dtype, [&](auto stored) { recur_as<decltype(stored)>(rule, head, scratch); });
}

}  // namespace
