// From a tile of a head's matmul output to each row's top logit and sums or, in the backward pass, to its gradient.
// A row's few passes are made while it is in the cache.
#pragma once

#include "cpu_ops.h"
#include "vector.h"

namespace {

constexpr float no_logit = -3e38f;  // finite, so that a row with every token masked subtracts to no NaN

inline Floats load_logits(const float* from, int64_t count) {
    Floats x = splat(-INFINITY);
    memcpy(&x, from, count * sizeof(float));
    return x;
}

// Applies the head's bias, scale and cap in place.
template <typename Head>
inline void transform(const Head& head, float* logits, int64_t columns) {
    if (!head.bias && head.scale == 1 && head.softcap == 0) return;
    by_vectors(columns, [&](int64_t i, int64_t count) {
        Floats x = (load(logits + i, count) + (head.bias ? load(head.bias + i, count) : Floats{})) * head.scale;
        if (head.softcap != 0) x = tanh_of(x / head.softcap) * head.softcap;
        store(logits + i, x, count);
    });
}

// With `where`, also the first column that has it.
inline float top_of(const float* logits, int64_t columns, int32_t* where) {
    Floats best = splat(no_logit);
    Ints starts{};
    by_vectors(columns, [&](int64_t i, int64_t count) {
        const Floats x = load_logits(logits + i, count);
        if (where) starts = x > best ? Ints{} + static_cast<int32_t>(i) : starts;
        best = x > best ? x : best;
    });
    float lanes[LANES], top = no_logit;
    int32_t lane_starts[LANES], first = INT32_MAX;
    store(lanes, best);
    for (int i = 0; i < LANES; ++i) top = lanes[i] > top ? lanes[i] : top;
    if (!where) return top;
    memcpy(lane_starts, &starts, sizeof starts);
    for (int i = 0; i < LANES; ++i)
        if (lanes[i] == top && lane_starts[i] + i < first) first = lane_starts[i] + i;
    *where = first;
    return top;
}

template <int heads, bool has_moment>
inline void sum_row(const LogitTile& tile, int64_t row) {
    const int64_t cell = row * tile.parts, columns = tile.columns;
    float *logits[heads], top[heads];
    for (int h = 0; h < heads; ++h) {
        const TileLogits& head = tile.heads[h];
        logits[h] = head.values + row * columns;
        transform(head, logits[h], columns);
        head.row_max[cell] = top[h] = top_of(logits[h], columns, head.top_id ? head.top_id + cell : nullptr);
        if (head.top_id) head.top_id[cell] += tile.first_token;
    }
    Floats sums[heads] = {}, moment{};
    by_vectors(columns, [&](int64_t i, int64_t count) {
        Floats gap = load_logits(logits[0] + i, count) - top[0];
        const Floats weight = exp2_negative<false>(gap * log2_e);
        sums[0] += weight;
        if constexpr (heads == 2) {
            const Floats other = load_logits(logits[1] + i, count) - top[1];
            sums[1] += exp2_negative<false>(other * log2_e);
            gap -= other;
        }
        if constexpr (has_moment) moment += weight > 0.0f ? weight * gap : Floats{};
    });
    for (int h = 0; h < heads; ++h) tile.heads[h].sum_exp[cell] = sum(sums[h]);
    if constexpr (has_moment) tile.moment[cell] = sum(moment);
}

inline void sum_rows(const LogitTile& tile, int64_t first, int64_t last) {
    const auto step = tile.heads[1].values ? sum_row<2, true> : tile.moment ? sum_row<1, true> : sum_row<1, false>;
    for (int64_t row = first; row < last; ++row) step(tile, row);
}

// Rounding may take a recomputed logit a little over the row's top. A NaN stays.
inline Floats log_probs_of(Floats logits, const TileGradients& head, int64_t row) {
    const Floats log_probs = logits - head.row_max[row] - head.log_sum[row];
    return log_probs > 0.0f ? Floats{} : log_probs;
}

inline Floats through_cap_and_scale(const TileGradients& head, Floats logits, Floats grads) {
    if (head.softcap == 0) return grads * head.scale;
    const Floats tanh = logits / head.softcap;
    return grads * (1.0f - tanh * tanh) * head.scale;
}

template <int heads, bool has_factor>
inline void differentiate_row(const GradientTile& tile, int64_t row) {
    const TileGradients head_p = tile.heads[0], head_q = tile.heads[1];
    const int64_t columns = tile.columns;
    float *row_p = head_p.values + row * columns, *row_q = heads == 2 ? head_q.values + row * columns : nullptr;
    transform(head_p, row_p, columns);
    if constexpr (heads == 2) transform(head_q, row_q, columns);

    const float constant = tile.constant[row], factor = has_factor ? tile.factor[row] : 0.0f;
    by_vectors(columns, [&](int64_t i, int64_t count) {
        const Floats logits = load(row_p + i, count);
        Floats log_ratio = log_probs_of(logits, head_p, row);
        const Floats p = exp2_negative<false>(log_ratio * log2_e);
        if constexpr (heads == 2) {
            const Floats logits_q = load(row_q + i, count), log_q = log_probs_of(logits_q, head_q, row);
            log_ratio -= log_q;
            if (head_q.needed) {
                const Floats grads_q = (exp2_negative<false>(log_q * log2_e) - p) * factor;
                store(row_q + i, through_cap_and_scale(head_q, logits_q, grads_q), count);
            }
        }
        if (!head_p.needed) return;
        const Floats grads = has_factor ? (p == 0.0f ? Floats{} : p * (log_ratio * factor + constant)) : p * constant;
        store(row_p + i, through_cap_and_scale(head_p, logits, grads), count);
    });
    for (int64_t cell = row * tile.choices; cell < (row + 1) * tile.choices; ++cell) {
        const int64_t column = tile.ids[cell] - tile.first_token;
        if (column >= 0 && column < columns) row_p[column] += tile.id_grads[cell];
    }
}

inline void differentiate_rows(const GradientTile& tile, int64_t first, int64_t last) {
    const auto step = tile.heads[1].values ? differentiate_row<2, true>
                      : tile.factor        ? differentiate_row<1, true>
                                           : differentiate_row<1, false>;
    for (int64_t row = first; row < last; ++row) step(tile, row);
}

}  // namespace
