// From a tile of a head's products to each row's top logit and sums, in two passes while the row is in the cache.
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

inline void transform(const TileLogits& head, float* logits, int64_t columns) {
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
        logits[h] = head.products + row * columns;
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
    const auto step = tile.heads[1].products ? sum_row<2, true> : tile.moment ? sum_row<1, true> : sum_row<1, false>;
    for (int64_t row = first; row < last; ++row) step(tile, row);
}

}  // namespace
